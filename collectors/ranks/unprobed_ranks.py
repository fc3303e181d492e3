"""The ranks that no probe reports: sampled where that works, and otherwise listed with the reason."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from nvtop_py.collectors.probes import other_folder_note
from nvtop_py.collectors.processes.probe_folder_access import why_probe_cannot_write
from nvtop_py.collectors.ranks.perf_events import refusal
from nvtop_py.collectors.ranks.sampling import MpiSampling
from nvtop_py.collectors.source import Moment
from nvtop_py.collectors.stacks.scheduling import is_own
from nvtop_py.model import UNKNOWN
from nvtop_py.model.processes import ProcessInfo, program_of
from nvtop_py.model.ranks import ALONE_IN_MPI, RankInfo, RankOrigin

# A process that carries the probe gets this long to reach MPI_Init before it is sampled instead.
PROBE_GRACE_S = 5.0
# Hysteresis: a note is set at the first share and cleared at the second, so that the layout stays stable.
HIDDEN_SHARES = (0.2, 0.1)
SPINNING_SHARES_OF_SLEEP = (0.1, 0.2)

NO_MPI = "no MPI library is loaded (or it is linked statically), and no NCCL kernel was traced"
NOT_READABLE = "another user's process cannot be sampled: watch as that user or as root"
SWITCHED_OFF = "sampling is switched off"
STARTING = "waiting for MPI_Init"
PROBE_MISSING = "the MPI probe's file is not in the job's container or on its node: see docs/containers.md"
PROBE_SILENT = (
    "the MPI probe is silent: MPI_Init has not returned, or the MPI is unknown or not the first one loaded"
)
ALL_ASLEEP = "the ranks sleep rather than spin, and a sample cannot tell a sleep in MPI from any other"
ASLEEP = "time asleep counts as outside MPI, so the MPI share may be higher"
QUEUED = "ranks queue for a core, so the MPI share is rough"


@dataclass
class _Rank:
    process: ProcessInfo
    sampling: MpiSampling | None = None
    refused: bool = False
    hidden_by_sleep: bool = False
    note: str | None = None
    info: RankInfo | None = None

    @property
    def measured(self) -> MpiSampling | None:
        return None if self.hidden_by_sleep else self.sampling

    def describe(self, wall_s: float) -> RankInfo:
        process = self.process
        source: RankOrigin = "sampled" if self.measured else None
        silent = None if self.note == ALONE_IN_MPI else _why_probe_is_silent(process, wall_s)
        note = "; ".join(filter(None, (silent, self.note))) or None
        if self.info is None or (self.info.source, self.info.note) != (source, note):
            self.info = RankInfo(
                process.job or "",
                process.rank or 0,
                process.size,
                process.pid,
                process.start_ticks,
                program_of(process),
                source,
                process.run,
                note=note,
            )
        return self.info


class UnprobedRanks:
    def __init__(self, sampling: bool, interval_s: float) -> None:
        self._sampling = sampling
        self._interval_s = interval_s
        self._ranks: dict[tuple[int, int], _Rank] = {}

    def read(
        self, processes: Sequence[ProcessInfo], tick: Moment, alone: Container[tuple[int, int]] = ()
    ) -> tuple[list[RankInfo], list[int]]:
        """Gives each rank's description and TIMES. Those `alone` each have an MPI world of their own."""
        earlier, self._ranks = self._ranks, {}
        jobs: dict[str | None, list[_Rank]] = {}
        for process in processes:
            key = (process.pid, process.start_ticks)
            rank = self._ranks[key] = earlier.pop(key) if key in earlier else _Rank(process)
            if rank.process is not process:
                rank.process, rank.info = process, None
            if not rank.refused and key in alone and "c10d" not in (process.libraries or ()):
                rank.refused, rank.note, rank.info = True, ALONE_IN_MPI, None
            self._advance(rank, tick)
            if rank.sampling and rank.sampling.elapsed_s:
                jobs.setdefault(process.job, []).append(rank)
        _stop(earlier)
        for ranks in jobs.values():
            _set_sampling_notes(ranks)
        times: list[int] = []
        for rank in self._ranks.values():
            seen = rank.measured
            times += (int(seen.elapsed_s * 1e6), int(seen.mpi_s * 1e6), UNKNOWN) if seen else (UNKNOWN,) * 3
        return [rank.describe(tick.wall_s) for rank in self._ranks.values()], times

    def _advance(self, rank: _Rank, tick: Moment) -> None:
        process = rank.process
        try:
            if rank.sampling:
                rank.sampling.advance(tick.mono_s, tick.tables)
            elif not rank.refused:
                rank.note = self._why_not_sampled(process, tick)
                if rank.note is None:
                    rank.sampling = MpiSampling(process.pid, tick.mono_s, self._interval_s)
        except (ProcessLookupError, FileNotFoundError):
            pass  # it has ended, and leaves the list of processes with the next tick
        except OSError as error:
            if not rank.sampling:
                rank.refused, rank.note = True, refusal(error, is_own(process.pid))

    def _why_not_sampled(self, process: ProcessInfo, tick: Moment) -> str | None:
        if process.libraries is None:
            return NOT_READABLE
        if "mpi" not in process.libraries:
            return NO_MPI
        if process.mpi_probe == "ours" and _may_yet_report(process, tick.wall_s):
            return STARTING
        return None if self._sampling else SWITCHED_OFF

    def close(self) -> None:
        _stop(self._ranks)


def _may_yet_report(process: ProcessInfo, wall_s: float) -> bool:
    is_young = wall_s - (process.started_wall_s or 0) < PROBE_GRACE_S
    return is_young and not process.probe_folder and not why_probe_cannot_write(process.pid)


def _why_probe_is_silent(process: ProcessInfo, wall_s: float) -> str | None:
    """Tells why a rank that was given the probe does not report through it."""
    if "mpi" not in (process.libraries or ()):
        return None
    if process.mpi_probe == "missing":
        return PROBE_MISSING
    if process.mpi_probe != "ours" or _may_yet_report(process, wall_s):
        return None
    if process.probe_folder:
        return f"the MPI probe {other_folder_note(process.probe_folder)}"
    return f"the MPI probe {why}" if (why := why_probe_cannot_write(process.pid)) else PROBE_SILENT


def _set_sampling_notes(ranks: list[_Rank]) -> None:
    """Note what sampling misses of one job. If any rank spins in MPI, that MPI does not sleep to wait."""
    samplings = [rank.sampling for rank in ranks if rank.sampling]
    was_hidden, note = ranks[0].hidden_by_sleep, ranks[0].note
    asleep = max(sampling.asleep_share for sampling in samplings)
    sleeps = asleep > HIDDEN_SHARES[note in (ASLEEP, ALL_ASLEEP)]
    queues = max(sampling.queued_share for sampling in samplings) > HIDDEN_SHARES[note == QUEUED]
    spins = max(sampling.mpi_share for sampling in samplings) > asleep * SPINNING_SHARES_OF_SLEEP[was_hidden]
    for rank in ranks:
        rank.hidden_by_sleep = sleeps and not spins
        rank.note = ALL_ASLEEP if rank.hidden_by_sleep else ASLEEP if sleeps else QUEUED if queues else None


def _stop(ranks: dict[tuple[int, int], _Rank]) -> None:
    for rank in ranks.values():
        if rank.sampling:
            rank.sampling.close()
