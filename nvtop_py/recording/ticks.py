"""Groups recorded arrivals into ticks, each with at most one sample of every node."""

from collections.abc import Iterable, Iterator

from nvtop_py.model.messages import Hello, Sample
from nvtop_py.transport.stream import Arrival

_MAX_WAITING = 256


def ticks_of(arrivals: Iterable[Arrival]) -> Iterator[list[Arrival]]:
    """A layout or an event goes with the sample that follows it. Those at the end make a tick alone."""
    tick: list[Arrival] = []
    waiting: list[Arrival] = []
    sampled: set[str] = set()
    interval_s = 1.0
    over_s = 0.0
    for arrival in arrivals:
        if not isinstance(arrival.message, Sample):
            interval_s = arrival.message.interval_s if isinstance(arrival.message, Hello) else interval_s
            waiting.append(arrival)
            if len(waiting) > _MAX_WAITING:
                yield tick + waiting
                tick, waiting, sampled = [], [], set()
            continue
        if arrival.node in sampled or (sampled and arrival.viewer_s > over_s):
            yield tick
            tick, sampled = [], set()
        if not sampled:
            over_s = arrival.viewer_s + interval_s
        sampled.add(arrival.node)
        tick += [*waiting, arrival]
        waiting = []
    yield from filter(None, (tick, waiting))


def has_sample(tick: list[Arrival]) -> bool:
    return any(isinstance(arrival.message, Sample) for arrival in tick)
