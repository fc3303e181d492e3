"""The time that suspended ranks stood in a call. Their probes count it, and a run's totals must not."""

from collections import Counter, defaultdict

import numpy as np

from nvtop_py.core.arrays import Ints, ints
from nvtop_py.core.node import NodeStatus
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.ranks import FUNCTION, TIMES, RankInfo
from nvtop_py.model.stacks import WHOLE_NODE
from nvtop_py.ranks.history.job import JobView

_Rank = tuple[str, int, int, int]  # its job, number, pid and start
_Reading = tuple[Layout, Sample]


def _key(info: RankInfo) -> _Rank:
    return info.job, info.rank, info.pid, info.start_ticks


def _times_us(layout: Layout, sample: Sample) -> dict[_Rank, Ints]:
    if not (layout.ranks and sample.ranks):
        return {}
    rows = ints(sample.ranks.times).reshape(-1, len(TIMES))
    return dict(zip(map(_key, layout.ranks.ranks), rows, strict=False))


def _functions_us(layout: Layout, sample: Sample) -> dict[_Rank, Counter[str]]:
    found: dict[_Rank, Counter[str]] = defaultdict(Counter)
    if (ranks := layout.ranks) and sample.ranks and sample.ranks.functions:
        for index, function, _, time_us, _ in ints(sample.ranks.functions).reshape(-1, len(FUNCTION)):
            found[_key(ranks.ranks[index])][ranks.functions[function]] = int(time_us)
    return found


def _cpu_ms(layout: Layout, sample: Sample) -> dict[int, int]:
    if not (layout.processes and sample.processes):
        return {}
    return dict(zip((each.pid for each in layout.processes.processes), sample.processes.cpu_ms, strict=False))


def _stood_still(before: _Reading, now: _Reading) -> set[int]:
    """Returns the pids. If the collector stood still, those count that hardly used the CPU meanwhile."""
    from_s, stacks = before[1].mono_s, now[0].stacks
    middle_s = (from_s + now[1].mono_s) / 2
    pids = {
        each.pid
        for each in (stacks.suspensions if stacks else ())
        if each.since_s <= middle_s <= (each.until_s or middle_s)
    }
    if WHOLE_NODE in pids:
        earlier_ms, half_ms = _cpu_ms(*before), 1000 * (middle_s - from_s)
        pids |= {pid for pid, cpu_ms in _cpu_ms(*now).items() if cpu_ms - earlier_ms.get(pid, 0) < half_ms}
    return pids


class SuspendedTime:
    """Sums what each rank's times gained while it stood still, to within a tick at either end."""

    def __init__(self) -> None:
        self._latest: dict[str, _Reading] = {}  # by node
        self._tables: dict[str, _Reading] = {}  # the latest that had a table of functions
        self._times_us: dict[_Rank, Ints] = {}
        self._functions_us: dict[_Rank, Counter[str]] = defaultdict(Counter)

    def add(self, node: NodeStatus, sample: Sample) -> None:
        """Takes a sample that the session has accepted."""
        now = node.layout, sample
        before, self._latest[node.name] = self._latest.get(node.name, now), now
        if pids := _stood_still(before, now):
            earlier_us = _times_us(*before)
            for rank, times_us in _times_us(*now).items():
                if rank[2] in pids and rank in earlier_us:
                    gained_us = (times_us - earlier_us[rank]) * (earlier_us[rank] >= 0)
                    self._times_us[rank] = self._times_us.get(rank, 0) + gained_us
        if sample.ranks and sample.ranks.functions is not None:
            before, self._tables[node.name] = self._tables.get(node.name, now), now
            if self._times_us and node.layout.stacks and node.layout.stacks.suspensions:
                self._assign(_functions_us(*before), _functions_us(*now))

    def _unassigned_us(self, rank: _Rank) -> int:
        return int(self._times_us[rank][TIMES.index("mpi_us")]) - self._functions_us[rank].total()

    def _assign(self, before_us: dict[_Rank, Counter[str]], now_us: dict[_Rank, Counter[str]]) -> None:
        """A rank stood in the function that has gained the most since its last table."""
        for rank in self._times_us.keys() & now_us.keys():
            for name, gained_us in (now_us[rank] - before_us[rank]).most_common(1):
                self._functions_us[rank][name] += min(gained_us, self._unassigned_us(rank))

    def of(self, job: JobView) -> Ints:
        """Returns TIMES for each of its ranks."""
        none = np.zeros(len(TIMES), np.int64)
        return np.array([self._times_us.get(_key(info), none) for info in job.members.infos])

    def taken_from(self, job: JobView) -> JobView:
        """The ranks' elapsed time stays, so that they count as asleep outside MPI."""
        if not self._times_us:
            return job
        rows = [
            (info.rank, job.function_names.index(name), 0, time_us, 0)
            for info in job.members.infos
            for name, time_us in self._functions_us.get(_key(info), {}).items()
        ]
        return job.less(self.of(job) * (np.array(TIMES) != "elapsed_us"), ints(*rows))
