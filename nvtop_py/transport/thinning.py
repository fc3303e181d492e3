"""Leaves samples out of one node's stream, so that no total suffers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec import structs

from nvtop_py.core.intervals import tables_every_s
from nvtop_py.model.messages import Event, Message, Sample
from nvtop_py.model.ranks import RankSample


class Thinner:
    """Passes on one sample in `nth`, and those that tell something which a later one would not."""

    def __init__(self, interval_s: float, nth: int = 1) -> None:
        """`interval_s` is that of the whole stream."""
        self.nth = nth
        self._interval_s = interval_s
        self._tables_due_s = -math.inf
        self._held: list[Sample] = []
        self._states: tuple[str | None, ...] = ()  # empty if the next sample must pass

    def thinned(self, messages: Iterable[Message]) -> Iterator[Message]:
        for message in messages:
            if isinstance(message, Sample):
                self._held.append(message)
                if self._is_needed(message) or len(self._held) >= self.nth:
                    yield from self._release()
                continue
            if not isinstance(message, Event) or message.kind in ("lost", "ended"):
                yield from self._release()  # the next samples may follow another layout
                self._states = ()
            yield message

    def _is_needed(self, sample: Sample) -> bool:
        """The sample in which a process ends has its last totals."""
        before = self._states
        self._states = tuple(part.states if part else None for part in (sample.ranks, sample.kernels))
        return self._states != before or (has_tables(sample) and sample.mono_s >= self._tables_due_s)

    def _release(self) -> Iterator[Sample]:
        held, self._held = self._held, []
        if not held:
            return
        last = held[-1]
        if has_tables(last):
            self._tables_due_s = last.mono_s + tables_every_s(self.nth * self._interval_s)
        ranks = last.ranks and with_all_waiting([sample.ranks for sample in held if sample.ranks])
        yield structs.replace(last, ranks=ranks)


def has_tables(sample: Sample) -> bool:
    return bool(
        (sample.gpus and sample.gpus.counters)
        or (sample.ranks and sample.ranks.functions)
        or (sample.host and sample.host.load)
    )


def with_all_waiting(samples: Sequence[RankSample]) -> RankSample:
    """Returns the last of them. Waiting across nodes is not cumulative, so it gets that of the others."""
    ranges: dict[int, tuple[int, int]] = {}
    for covered in (sample.covered for sample in samples):
        for team, after, through in zip(covered[::3], covered[1::3], covered[2::3], strict=False):
            began, reached = ranges.get(team, (after, after))
            ranges[team] = began if reached == after else after, through
    return structs.replace(
        samples[-1],
        covered=tuple(value for team, ends in ranges.items() for value in (team, *ends)),
        instances=tuple(chain.from_iterable(sample.instances for sample in samples)),
        paces=tuple(chain.from_iterable(sample.paces for sample in samples)),
    )
