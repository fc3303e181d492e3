"""What a rank does at the moments when others wait for it. That shows why ranks take turns being late."""

from bisect import bisect
from collections.abc import Sequence

from msgspec.structs import replace

from nvtop_py.model.stacks import Stack

Timeline = Sequence[tuple[float, Stack]]  # each sample with its time, the earliest first


def _waits_at(timeline: Timeline, at_s: float) -> bool:
    """Goes by the sample that is nearest in time, if there is one on either side."""
    after = bisect(timeline, at_s, key=lambda sample: sample[0])
    if not 0 < after < len(timeline):
        return False
    _, nearest = min(timeline[after - 1 : after + 1], key=lambda sample: abs(sample[0] - at_s))
    return nearest.activity == "communication"


def while_awaited(own: Timeline, others: Sequence[Timeline]) -> list[Stack]:
    """Gives the samples of work during which most of the others waited. Shares are of all its samples."""
    return [
        replace(stack, share=1 / len(own))
        for at_s, stack in own
        if stack.activity not in ("communication", "transfer")
        and 2 * sum(_waits_at(other, at_s) for other in others) > len(others)
    ]
