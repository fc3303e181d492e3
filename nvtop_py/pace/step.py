"""Finds a job's step in its counters: what it does a whole number of times in each step keeps in step."""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np

from nvtop_py.core.arrays import Floats
from nvtop_py.pace.counters import Count, Counters

# The shortest window that holds enough steps is used, so that a fast job's step follows a change soon.
WINDOWS_S = (12.0, 30.0, 120.0, 600.0)
MIN_STEPS, ENOUGH_STEPS = 4, 250
MAX_COMPARED = 64
# The share of the counters that must come a whole number of times in a step. The rest are for odd jobs,
# such as logging.
MIN_AGREEING = 0.8
INNER_LOOP = 12  # what comes so often in a step may be of a solver, whose iterations vary
MAX_STEPS_ASTRAY = 1.5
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


def _steady(readings: Sequence[Counters]) -> Floats:
    """Gives [reading, counter, field] of the counters that rose in both halves of the window."""
    first, middle, last = readings[0], readings[len(readings) // 2], readings[-1]
    rising = [
        what
        for what, count in last.items()
        if first.get(what, _UNKNOWN).value < middle.get(what, _UNKNOWN).value < count.value
    ]
    chosen = rising[:: len(rising) // MAX_COMPARED + 1]
    table = [[reading.get(what, _UNKNOWN) for what in chosen] for reading in readings]
    return np.array(table, np.float64).reshape(len(readings), len(chosen), len(Count._fields))


def step_in(readings: Sequence[Counters], most_frequent: bool) -> tuple[float, float] | None:
    """Gives the step's seconds, and how many steps the readings span."""
    table = _steady(readings)
    table = table[:, table[-1, :, 1] - table[0, :, 1] >= MIN_STEPS]
    if not table.shape[1]:
        return None
    times_s, values, read_s = np.moveaxis(table - np.nanmean(table, 0), -1, 0)
    # A line through all readings is far more exact than its two ends, each of which may be a step off.
    rates = np.nansum(times_s * values, 0) / np.maximum(np.nansum(times_s**2, 0), 1e-9)
    if not (rates > 0).all():
        return None
    steps = table[-1, :, 1] - table[0, :, 1]
    if most_frequent:
        return 1 / float(rates.max()), float(steps.max())
    # [candidate, counter]: how often the counter comes in one beat of the candidate.
    ratios = rates[None, :] / rates[:, None]
    whole = np.maximum(ratios.round(), 1)
    agrees = abs(ratios / whole - 1) <= 0.01 + 1 / steps[:, None]
    # What comes in bursts has a rate too, but is now far ahead of the others and now far behind.
    ahead_s = values / rates - read_s
    strays = np.nanmax(abs(ahead_s - np.nanmedian(ahead_s, 1, keepdims=True)), 0) * rates
    even = strays <= np.maximum(MAX_STEPS_ASTRAY, 0.05 * steps)
    fitting = np.flatnonzero(even & ((agrees | (ratios >= INNER_LOOP)).mean(1) >= MIN_AGREEING))
    if not len(fitting):
        return None
    beat = fitting[rates[fitting].argmax()]
    return 1 / float(np.median((rates / whole[beat])[agrees[beat]])), float(steps[beat])


def find_step(times_s: Sequence[float], readings: Sequence[Counters], most_frequent: bool) -> float | None:
    """Gives the step in seconds, or None if nothing repeats. The readings come oldest first."""
    best = None
    for first in dict.fromkeys(np.searchsorted(times_s, times_s[-1] - np.array(WINDOWS_S)).tolist()):
        found = step_in(readings[first:], most_frequent) if len(readings) - first > 2 else None
        # A longer window may reach back into another phase, or to another speed.
        if found and (best is None or abs(found[0] / best[0] - 1) <= 1 / best[1]):
            best = found
        if best and best[1] >= ENOUGH_STEPS:
            break
    return best[0] if best else None
