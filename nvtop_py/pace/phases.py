"""Tells a job that has slowed, which does the same things less often, from one that does other things."""

import math
from collections.abc import Hashable, Mapping
from itertools import pairwise

from nvtop_py.core.averages import fmean, median
from nvtop_py.pace.changes import Conditions
from nvtop_py.pace.counters import PaceSource

Rates = Mapping[Hashable, float]

# In one phase, this share of the counters keeps its proportions to within the tolerance.
MIN_AGREEING = 0.75
# Counts are of a few steps, and so coarse. Gauges are smooth, and there are too few of them to spare any.
COUNT_TOLERANCE, GAUGE_TOLERANCE = 0.3, 0.12
# What comes more rarely in a span says nothing either way.
MIN_COUNT, MIN_SHARE_OF_CALLS = 2.5, 0.01
MIN_SPANS = 3  # before a phase has a usual speed
MAX_SPEEDS = 64
# A drop counts from this size, and from so many times the job's own wavering.
MIN_DROP, SPAN_DEVIATIONS, LASTING_DEVIATIONS = 0.1, 1.5, 5.0
# A job settles in its first seconds: clocks fall as the chips warm up, and a simulation leaves its start.
SETTLED_AFTER_S, MIN_EARLY_DROP = 10.0, 0.25


class Phase:
    """One way of working, such as training or evaluation. A speed of 1 is that of its first spans."""

    def __init__(self, source: PaceSource, rates: Rates) -> None:
        self.source = source
        self.seconds = 0.0  # of all its spans, the slow ones too
        self.good: Conditions | None = None  # as they last were at its usual speed
        self._rates = {what: rate for what, rate in rates.items() if rate > 0}
        self._speeds: list[float] = []  # an even choice of the spans that were not slow
        self._good_spans, self._good_s, self._offered, self._stride = 0, 0.0, 0, 1

    def speed_of(self, rates: Rates, seconds: float) -> float | None:
        """Returns None if those rates are of another phase."""
        gauges = self.source in ("gpu", "links")
        rare = 0 if gauges else MIN_COUNT / seconds
        rare = max(rare, MIN_SHARE_OF_CALLS * sum(rates.values())) if self.source == "calls" else rare
        ratios = [
            rates[what] / usual for what, usual in self._rates.items() if what in rates and usual > rare
        ]
        if not ratios or (speed := median(ratios)) <= 0:
            return None
        tolerance = GAUGE_TOLERANCE if gauges else COUNT_TOLERANCE
        agreeing = sum(abs(ratio / speed - 1) <= tolerance for ratio in ratios)
        new = sum(rate > rare and what not in self._rates for what, rate in rates.items())
        return speed if agreeing >= (1 if gauges else MIN_AGREEING) * (len(ratios) + new) else None

    def pace_of(self, speed: float) -> float | None:
        """Returns 1 at the usual speed, and None until that is known."""
        return speed / self._usual if len(self._speeds) >= MIN_SPANS else None

    @property
    def _usual(self) -> float:
        """Takes the mean of the middle half. A median would be one of the few values that counts allow."""
        odd = (len(self._speeds) + 1) // 4
        return fmean(sorted(self._speeds)[odd : len(self._speeds) - odd])

    def is_slow(self, pace: float, spans: float | None = None) -> bool:
        """Judges one span's pace or, far more strictly, that of so many independent spans."""
        usual = self._usual
        # For normal noise, both are about the standard deviation. A slow drift would inflate the first,
        # and a job that alternates the second.
        around_usual = 1.48 * median(abs(speed - usual) for speed in self._speeds)
        between_neighbours = median(abs(later - earlier) for earlier, later in pairwise(self._speeds))
        deviations = SPAN_DEVIATIONS if spans is None else LASTING_DEVIATIONS / math.sqrt(spans)
        least = MIN_DROP if self._good_s >= SETTLED_AFTER_S else MIN_EARLY_DROP
        return 1 - pace > max(least, deviations * min(around_usual, between_neighbours) / usual)

    def add_good(self, rates: Rates, speed: float, seconds: float) -> None:
        self._good_spans, self._good_s = self._good_spans + 1, self._good_s + seconds
        weight = 1 / min(self._good_spans, 8)
        for what in self._rates.keys() & rates.keys():
            # A counter that has stopped fades slowly, and then no longer counts against the phase.
            self._rates[what] += weight * (rates[what] / speed - self._rates[what])
            if self._rates[what] <= 0 or (not rates[what] and self._good_spans <= MIN_SPANS):
                del self._rates[what]
        self._add_speed(speed)

    def add_pace(self, pace: float) -> None:
        """A dip that has soon passed is part of how the job wavers."""
        self._add_speed(pace * self._usual)

    def _add_speed(self, speed: float) -> None:
        self._offered += 1
        if self._offered % self._stride == 0:
            self._speeds.append(speed)
        if len(self._speeds) > MAX_SPEEDS:
            self._speeds, self._stride = self._speeds[::2], 2 * self._stride
