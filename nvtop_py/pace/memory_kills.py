"""When the kernel has killed a process for memory."""

from collections.abc import Sequence

from nvtop_py.core.node import Batch, NodeStatus
from nvtop_py.model.messages import Layout, Sample

MAX_KILLS = 64  # for each node; the oldest are forgotten
# The kernel counts a kill at once, but a large process takes a while to give its memory back and end.
DYING_S = 5.0

Kills = Sequence[tuple[float, float]]  # the Unix times between which the kernel's count rose


def killed_for_memory(kills: Kills, wall_s: float) -> bool:
    """Tells whether a process that ended by SIGKILL at this time did so as the kernel's count rose."""
    return any(after_s <= wall_s <= until_s + DYING_S for after_s, until_s in kills)


class KillHistory:
    def __init__(self) -> None:
        self._counts: dict[int, tuple[float, int]] = {}
        self._kills: dict[int, Kills] = {}

    def set_layout(self, node: NodeStatus, layout: Layout) -> None:
        pass

    def ingest(self, batch: Batch[Sample]) -> None:
        for time, sample in zip(batch.times, batch.samples, strict=True):
            if sample.host and (count := sample.host.oom_kills) is not None:
                before_s, before = self._counts.get(time.node, (0.0, count))
                self._counts[time.node] = sample.wall_s, count
                if count > before:
                    kills = (*self._kills.get(time.node, ()), (before_s, sample.wall_s))
                    self._kills[time.node] = kills[-MAX_KILLS:]

    def freeze(self, nodes: int) -> dict[int, Kills]:
        return dict(self._kills)
