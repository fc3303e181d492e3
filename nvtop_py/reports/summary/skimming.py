"""Plays a long recording of one node: tick by tick around each change, and in long strides in between.

A stride is one or two samples that stand for a whole stretch. Counters are cumulative and the gauges are
averaged, so no total suffers.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from itertools import chain, pairwise

from nvtop_py.model.messages import Layout, Sample
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.steadiness import Habit, Signs, merged, signs_of
from nvtop_py.session.timeline import EVERY_TICK_FOR_S, evaluation_gap_s
from nvtop_py.transport.stream import Arrival
from nvtop_py.transport.thinning import has_tables

# A stretch has this many seconds and samples or more, which is as far back as most rules look.
STRETCH = 38
MAX_ARRIVALS = 5000
# The node's habit is taken from so many of the last stretches that were played with the same findings.
MIN_LEARNT, MAX_LEARNT = 3, 8
STRIDES_PER_COPY = 100


class _Stretch:
    """Some arrivals. The last is a sample at which the rules are due, so a stride does not shift them."""

    def __init__(self, arrivals: list[Arrival], before: list[Arrival]) -> None:
        self.arrivals, self._before = arrivals, before
        self._signs: list[Signs | None] = []

    def signs(self, log: RunLog) -> Signs | None:
        """The log must have taken every layout that came before."""
        if not self._signs:
            earlier, node = _samples(self._before), log.session.statuses.get(self.arrivals[0].node)
            tables = [index for index, sample in enumerate(earlier) if has_tables(sample)]
            if not (node and tables and self._is_plain()):
                return None
            self._signs = [signs_of(node, [*earlier[tables[-1] :], *_samples(self.arrivals)])]
        return self._signs[0]

    def _is_plain(self) -> bool:
        """One answer with stacks may pass. It counts for longer than a stretch, so the rules see it."""
        others = [message for _, message, _ in self.arrivals if not isinstance(message, Sample)]
        stacks = others[0].stacks if others and isinstance(others[0], Layout) else None
        only_stacks = bool(stacks and not stacks.suspensions and others == [Layout(stacks=stacks)])
        return (only_stacks or not others) and len({arrival.node for arrival in self.arrivals}) == 1

    def stride(self, layout: Layout) -> list[Arrival]:
        """Of its samples, it keeps the last, and the last with tables."""
        samples = _samples(self.arrivals)
        last_tables = next(filter(has_tables, reversed(samples)))
        kept, passed = [], _samples(self._before)[-1:]
        for arrival in self.arrivals:
            if not isinstance(sample := arrival.message, Sample):
                kept.append(arrival)
                continue
            passed.append(sample)
            if sample is last_tables or sample is samples[-1]:
                kept.append(arrival._replace(message=merged(layout, passed)))
                passed = [sample]
        return kept


def _samples(arrivals: list[Arrival]) -> list[Sample]:
    return [message for _, message, _ in arrivals if isinstance(message, Sample)]


def _stretches(arrivals: Iterable[Arrival]) -> Iterator[_Stretch]:
    before: list[Arrival] = []
    own: list[Arrival] = []
    origin_s, judged_s, began_s, samples = None, 0.0, 0.0, 0
    for arrival in arrivals:
        own.append(arrival)
        origin_s = arrival.viewer_s if origin_s is None else origin_s
        at_s, due = arrival.viewer_s - origin_s, False
        if isinstance(arrival.message, Sample):
            samples, due = samples + 1, at_s >= judged_s + evaluation_gap_s(at_s)
        judged_s = at_s if due else judged_s
        if (due and min(samples, at_s - began_s) >= STRETCH) or len(own) >= MAX_ARRIVALS:
            yield _Stretch(own, before)
            before, own, began_s, samples = own, [], at_s, 0
    if own:
        yield _Stretch(own, before)


class _Skimmer:
    def __init__(self, log: RunLog) -> None:
        self.log = log
        self._learnt: deque[Signs] = deque(maxlen=MAX_LEARNT)
        self._last: Signs | None = None  # of the stretch before
        self._habit: Habit | None = None
        # The log as it was before the strides that have been taken since.
        self._copy = log
        self._strides: list[list[Arrival]] = []

    def take(self, stretch: _Stretch, following: _Stretch | None) -> None:
        signs = stretch.signs(self.log)
        if not (following and self._is_steady(signs, following) and self._stride(stretch)):
            self._play(stretch, signs)
        self._last = signs

    def _is_steady(self, signs: Signs | None, following: _Stretch) -> bool:
        """The stretches on both sides of a change are played too, since rules look back."""
        if len(self._learnt) < MIN_LEARNT or self.log.length_s < EVERY_TICK_FOR_S:
            return False
        habit = self._habit = self._habit or Habit(self._learnt)
        return habit.covers(self._last) and habit.covers(signs) and habit.covers(following.signs(self.log))

    def _stride(self, stretch: _Stretch) -> bool:
        """Takes the stride back if the findings have changed all the same, as when an error grows old."""
        if not 0 < len(self._strides) < STRIDES_PER_COPY:
            self._copy, self._strides = deepcopy(self.log), []
        changes = self.log.changes
        stride = stretch.stride(self.log.session.statuses[stretch.arrivals[0].node].layout)
        self.log.ingest(stride)
        if self.log.changes == changes:
            self._strides.append(stride)
            return True
        self.log = self._copy
        for earlier in self._strides:
            self.log.ingest(earlier)
        return False

    def _play(self, stretch: _Stretch, signs: Signs | None) -> None:
        changes, self._strides, self._habit = self.log.changes, [], None
        for _ in self.log.play(stretch.arrivals):
            pass
        if self.log.changes != changes or (signs and self._learnt and signs.form != self._learnt[0].form):
            self._learnt.clear()
        elif signs:
            self._learnt.append(signs)


def skimmed(log: RunLog, arrivals: Iterable[Arrival], on_progress: Callable[[float], object]) -> RunLog:
    """Returns the log with the arrivals in it. It may be a copy, so the given one is of no further use."""
    skimmer = _Skimmer(log)
    for stretch, following in pairwise(chain(_stretches(arrivals), [None])):
        if stretch:
            skimmer.take(stretch, following)
            on_progress(skimmer.log.length_s)
    return skimmer.log
