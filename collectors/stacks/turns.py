"""What a rank does at the moments when others wait for it. That shows why ranks take turns being late."""

from bisect import bisect
from collections.abc import Sequence

from msgspec.structs import replace

from nvtop_py.model.stacks import Stack

Timeline = Sequence[tuple[float, Stack]]  # each sample with its time, the earliest first


def _waits_at(timeline: Timeline, at_s: float) -> bool:
    """It must have been communicating in both the sample before that moment and the one after."""
    after = bisect(timeline, at_s, key=lambda sample: sample[0])
    around = timeline[max(after - 1, 0) : after + 1]
    return len(around) == 2 and all(stack.activity == "communication" for _, stack in around)


def while_awaited(own: Timeline, others: Sequence[Timeline]) -> list[Stack]:
    """Gives the samples of work during which most of the others waited. Shares are of all its samples."""
    return [
        replace(stack, share=1 / len(own))
        for at_s, stack in own
        if stack.activity not in ("communication", "transfer")
        and 2 * sum(_waits_at(other, at_s) for other in others) > len(others)
    ]
