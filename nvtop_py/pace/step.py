"""Finds a job's step in its counters: what it does a whole number of times in each step keeps in step."""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np

from nvtop_py.core.arrays import Floats
from nvtop_py.core.averages import median
from nvtop_py.pace.counters import Count, Counters, LoopCount, PaceSource

# The shortest window that holds enough steps is used, so that a fast job's step follows a change soon.
WINDOWS_S = (6.5, 13.0, 30.0, 120.0, 600.0)
MIN_STEPS, FEW_STEPS, ENOUGH_STEPS = 4, 12, 250
MAX_COMPARED = 64
MIN_STEADY = 0.6
# The share of the counters that must come a whole number of times in a step. The rest are for odd jobs, such
# as logging. Nearly all of a network's kernels come once in each layer, so there the few others must count.
MIN_AGREEING = {"calls": 0.8, "kernels": 0.97}
INNER_LOOP = 12  # what comes so often in a step may be of a solver, whose iterations vary
MAX_STEPS_ASTRAY = 1.5
CERTAIN_STEPS, MIN_TWINS = 25, 4
_UNKNOWN = Count(math.nan, math.nan, math.nan)


class _Timed(Protocol):
    @property
    def at_s(self) -> float: ...


Point = TypeVar("Point", bound=_Timed)


def thinned(points: Sequence[Point], longest_s: float) -> list[Point]:
    """Keeps the points ever further apart as they age, so that a few dozen span seconds and hours alike."""
    now_s, kept = points[-1].at_s, [points[0]]
    for point, later in pairwise(points[1:]):
        if now_s - point.at_s > longest_s:
            kept = [point]
        elif later.at_s - kept[-1].at_s > (now_s - point.at_s) / 6:
            kept.append(point)
    return [*kept, points[-1]] if len(points) > 1 else kept


def rates_between(before: Counters, after: Counters, by_function: bool) -> dict[Hashable, float]:
    """Gives the rate of each counter that has been read again. One that is new is counted from its start."""
    began_s = max((count.read_s for count in before.values()), default=math.inf)
    rates: dict[Hashable, float] = {}
    for what, new in after.items():
        old, key = before.get(what, Count(began_s, 0, began_s)), what[0] if by_function else what
        if new.read_s > old.read_s and new.value >= old.value:
            rates[key] = rates.get(key, 0) + (new.value - old.value) / max(new.rose_s - old.rose_s, 1e-6)
    return rates


def _steady(readings: Sequence[Counters], source: PaceSource) -> Floats:
    """Gives [reading, counter, field] of the counters that rose in both halves of the window."""
    first, middle, last = readings[0], readings[len(readings) // 2], readings[-1]
    rising = [
        what
        for what, count in last.items()
        if first.get(what, _UNKNOWN).value < middle.get(what, _UNKNOWN).value < count.value
    ]
    # If much else has begun since the first reading, these are not the whole step.
    active = sum(not middle.get(what, _UNKNOWN).value >= count.value for what, count in last.items())
    rising = rising if source == "marks" or len(rising) >= MIN_STEADY * active else []
    chosen = rising[:: len(rising) // MAX_COMPARED + 1]
    table = [field for reading in readings for what in chosen for field in reading.get(what, _UNKNOWN)]
    return np.array(table, np.float64).reshape(len(readings), len(chosen), len(Count._fields))


def step_in(readings: Sequence[Counters], source: PaceSource) -> tuple[float, float] | None:
    """Gives the step's seconds, and how many steps the readings span."""
    table = _steady(readings, source)
    steps, spans_s = (table[-1] - table[0]).T[1:]
    if steps.max(initial=0) < MIN_STEPS:
        return None
    times_s, values, read_s = np.moveaxis(table - np.nanmean(table, 0), -1, 0)
    # A line through all readings is far more exact than its two ends, each of which may be a step off.
    rates = np.nansum(times_s * values, 0) / np.maximum(np.nansum(times_s**2, 0), 1e-9)
    if not (rates > 0).all():
        return None
    if source == "marks":
        return 1 / float(rates.max()), float(steps.max())
    # [candidate, counter]: how often the counter comes in one beat of the candidate.
    ratios = rates[None, :] / rates[:, None]
    whole = np.maximum(ratios.round(), 1)
    agrees = abs(ratios / whole - 1) <= 0.01 + 1.2 / np.maximum(rates[:, None] * spans_s[None, :], MIN_STEPS)
    # What comes in bursts has a rate too, but is now far ahead of the others and now far behind.
    ahead_s = values / rates - read_s
    usual_s = np.array([median(row[row == row].tolist() or [0]) for row in ahead_s])
    strays = np.nanmax(abs(ahead_s - usual_s[:, None]), 0) * rates
    even = strays <= np.maximum(MAX_STEPS_ASTRAY, 0.05 * steps)
    # Anything seems to fit a beat that was counted only a few times, so others must have kept it too.
    twins = abs(values[:, :, None] - values[:, None, :]).mean(0) < 0.2
    certain = (steps >= CERTAIN_STEPS) | (twins.sum(1) >= min(MIN_TWINS, len(steps) / 5))
    fitting = np.flatnonzero(
        (steps >= MIN_STEPS)
        & even
        & certain
        & ((agrees | (ratios >= INNER_LOOP)).mean(1) >= MIN_AGREEING[source])
    )
    if not len(fitting):
        return None
    beat = fitting[rates[fitting].argmax()]
    return 1 / median((rates / whole[beat])[agrees[beat]].tolist()), float(steps[beat])


def loop_step(counts: Sequence[LoopCount]) -> float | None:
    """Gives the mean of the latest rounds of an MPI program's loop. The counts come oldest first."""
    now = counts[-1]
    if now.steps <= 0 or now.span_us <= 0 or now.age_us > 1e6 + MIN_STEPS * now.span_us / now.steps:
        return None
    earlier = (each for each in reversed(counts) if each.loop == now.loop)
    enough = (
        each
        for each in earlier
        if now.steps - each.steps >= FEW_STEPS and now.span_us - each.span_us >= 1e6 * WINDOWS_S[0]
    )
    first = next(enough, LoopCount(now.loop, 0, 0, 0))
    return (now.span_us - first.span_us) / (now.steps - first.steps) / 1e6


def find_step(times_s: Sequence[float], readings: Sequence[Counters], source: PaceSource) -> float | None:
    """Gives the step in seconds, or None if nothing repeats. The readings come oldest first."""
    best = None
    for first in dict.fromkeys(np.searchsorted(times_s, times_s[-1] - np.array(WINDOWS_S)).tolist()):
        found = step_in(readings[first:], source) if len(readings) - first > 2 else None
        # A longer window may reach back into another phase, or to another speed.
        if found and (best is None or best[1] < FEW_STEPS or abs(found[0] / best[0] - 1) <= 1 / best[1]):
            best = found
        if best and best[1] >= ENOUGH_STEPS:
            break
    return best[0] if best else None
