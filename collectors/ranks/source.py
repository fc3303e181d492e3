"""This node's ranks: first those with the MPI or NCCL probe, then those known only from their environment."""

from msgspec import structs

from nvtop_py.collectors.nccl.logs import NcclLogs
from nvtop_py.collectors.nccl.source import NcclRanks
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.ranks.probed_ranks import ProbedRanks
from nvtop_py.collectors.ranks.unprobed_ranks import UnprobedRanks
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.model.ranks import RUNNING, RankLayout, RankSample


class RankSource:
    def __init__(self, options: Options) -> None:
        self._probed = ProbedRanks()
        self._nccl = NcclRanks()
        self._logs = NcclLogs()
        self._unprobed = UnprobedRanks(options.sampling, options.interval_s)
        self._real_processes = not options.simulate
        # When each rank with a probe was started, by its job and number.
        self._probed_ticks: dict[tuple[str | None, int | None], int] = {}
        self._pids: dict[str | None, set[int]] = {}  # of each job without a probe, at the last tick

    def read(self, tick: Moment) -> Reading:
        reading = self._nccl.add_to(self._probed.read(tick), tick)
        layout, sample = reading.layout, reading.sample or RankSample()
        assert isinstance(layout, RankLayout) and isinstance(sample, RankSample)
        infos, times = self._unprobed.read(self._unprobed_processes(layout, tick), tick, self._probed.alone)
        logs = self._logs.read(layout.ranks, tick) if self._real_processes else ()
        if not (infos or logs):
            return reading
        return Reading(
            structs.replace(layout, ranks=(*layout.ranks, *infos), nccl_logs=logs),
            structs.replace(
                sample, states=sample.states + RUNNING * len(infos), times=(*sample.times, *times)
            ),
            reading.events,
        )

    def _unprobed_processes(self, probed: RankLayout, tick: Moment) -> list[ProcessInfo]:
        listed = tick.layout.processes.processes if tick.layout.processes and self._real_processes else ()
        # Remember a probed rank after it ends: the shell around it may live on, with the same variables.
        jobs = {process.job for process in listed}
        lingering = {info.job for info in probed.ranks if info.source != "probe" or (info.size or 0) > 1}
        self._probed_ticks = {key: at for key, at in self._probed_ticks.items() if key[0] in jobs}
        self._probed_ticks |= {(i.job, i.rank): i.start_ticks for i in probed.ranks if i.job in lingering}
        pids = {info.pid for info in probed.ranks}
        by_job: dict[str | None, dict[int, ProcessInfo]] = {}
        for process in listed:
            is_rank = process.job_certain or "mpi" in (process.libraries or ())
            if process.rank is not None and is_rank and process.pid not in pids:
                probed_ticks = self._probed_ticks.get((process.job, process.rank))
                if probed_ticks is None or (
                    _is_next_job(process, probed_ticks) and process.job not in lingering
                ):
                    by_job.setdefault(process.job, {})[process.rank] = process
        # A job that takes over an id within one tick waits for the next, so that the first is seen to end.
        before, self._pids = self._pids, {job: {p.pid for p in own.values()} for job, own in by_job.items()}
        return [
            process
            for job, own in by_job.items()
            if job not in before or before[job] & self._pids[job]
            for process in own.values()
        ]

    def close(self) -> None:
        self._unprobed.close()
        self._logs.close()
        self._nccl.close()
        self._probed.close()


def _is_next_job(process: ProcessInfo, probed_ticks: int) -> bool:
    """A port serves one job after another, whereas an MPI launcher makes a new id each time."""
    return process.start_ticks > probed_ticks and (process.job or "").startswith(("torch:", "run:"))
