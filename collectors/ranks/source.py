"""This node's ranks: first those with the MPI or NCCL probe, then those known only from their environment."""

from msgspec import structs

from nvtop_py.collectors.nccl.logs import NcclLogs
from nvtop_py.collectors.nccl.source import NcclRanks
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.ranks.probed_ranks import ProbedRanks
from nvtop_py.collectors.ranks.unprobed_ranks import UnprobedRanks
from nvtop_py.collectors.source import Reading, Tick
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.model.ranks import RUNNING, RankLayout, RankSample


class RankSource:
    def __init__(self, options: Options) -> None:
        self._probed = ProbedRanks()
        self._nccl = NcclRanks()
        self._logs = NcclLogs()
        self._unprobed = UnprobedRanks(options.sampling, options.interval_s)
        self._real_processes = not options.simulate
        self._probed_keys: set[tuple[str | None, int | None]] = set()

    def read(self, tick: Tick) -> Reading:
        reading = self._nccl.add_to(self._probed.read(tick), tick)
        layout, sample = reading.layout, reading.sample or RankSample()
        assert isinstance(layout, RankLayout) and isinstance(sample, RankSample)
        infos, times = self._unprobed.read(self._unprobed_processes(layout, tick), tick)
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

    def _unprobed_processes(self, probed: RankLayout, tick: Tick) -> list[ProcessInfo]:
        listed = tick.layout.processes.processes if tick.layout.processes and self._real_processes else ()
        # Remember a probed rank after it ends: the shell around it may live on, with the same variables.
        jobs = {process.job for process in listed}
        self._probed_keys = {key for key in self._probed_keys if key[0] in jobs}
        self._probed_keys.update((info.job, info.rank) for info in probed.ranks)
        pids = {info.pid for info in probed.ranks}
        candidates = {
            (process.job, process.rank): process
            for process in listed
            if process.rank is not None
            and process.pid not in pids
            and (process.job_certain or "mpi" in (process.libraries or ()))
        }
        return [process for key, process in candidates.items() if key not in self._probed_keys]

    def close(self) -> None:
        self._unprobed.close()
        self._logs.close()
        self._nccl.close()
        self._probed.close()
