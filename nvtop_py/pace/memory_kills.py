"""When the kernel has killed a process for memory, and whom that cannot have been."""

from collections.abc import Sequence

from msgspec import Struct

from nvtop_py.core.node import Batch, NodeStatus
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.processes import ProcessInfo

MAX_KILLS = 64  # for each node; the oldest are forgotten
# The kernel counts a kill at once, but a large process takes a while to give its memory back and end.
DYING_S = 5.0


class Kill(Struct, frozen=True):
    after_s: float  # the Unix times between which the kernel's count rose
    until_s: float
    spared_pids: frozenset[int]
    spared_runs: frozenset[str]  # all of their listed processes were spared

    def fits(self, ended_wall_s: float) -> bool:
        return self.after_s <= ended_wall_s <= self.until_s + DYING_S


Kills = Sequence[Kill]


class _Count(Struct, frozen=True):
    wall_s: float
    kills: int
    processes: Sequence[ProcessInfo]


def _kill_between(before: _Count, now: _Count, spared: frozenset[int]) -> Kill:
    runs = [(each.run, each.pid in spared) for each in (*before.processes, *now.processes) if each.run]
    suspected = {run for run, is_spared in runs if not is_spared}
    return Kill(before.wall_s, now.wall_s, spared, frozenset(run for run, _ in runs) - suspected)


class KillHistory:
    def __init__(self) -> None:
        self._processes: dict[int, Sequence[ProcessInfo]] = {}
        self._counts: dict[int, _Count] = {}
        self._kills: dict[int, Kills] = {}

    def set_layout(self, node: NodeStatus, layout: Layout) -> None:
        if layout.processes:
            self._processes[node.index] = layout.processes.processes

    def ingest(self, batch: Batch[Sample]) -> None:
        for time, sample in zip(batch.times, batch.samples, strict=True):
            if sample.host and sample.host.oom_kills is not None:
                now = _Count(sample.wall_s, sample.host.oom_kills, self._processes.get(time.node, ()))
                before, self._counts[time.node] = self._counts.get(time.node, now), now
                if now.kills > before.kills:
                    kill = _kill_between(before, now, frozenset(sample.host.oom_spared))
                    self._kills[time.node] = (*self._kills.get(time.node, ()), kill)[-MAX_KILLS:]

    def freeze(self, nodes: int) -> dict[int, Kills]:
        return dict(self._kills)
