"""Counts the steps of a job's rank 0, and looks for its main loop again now and then."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import NamedTuple

from nvtop_py.collectors.ranks.main_loop import Beat, CallPath, main_loops, slack
from nvtop_py.collectors.ranks.mpi_file import MpiFile, PathTotals

# The gap between two searches grows with the time that they cover.
MIN_GAP_S, GAP_PER_AGE, MAX_GAP_S = 1.9, 0.25, 30.0
GAP_PER_PATH_S = 0.01  # it grows further for a program with thousands of paths, whose search takes longer
MAX_READINGS = 12
# The share of the work that must be on paths that were taken before. With less, another phase has begun.
MIN_FAMILIAR = 0.6


class _Reading(NamedTuple):
    mono_s: float
    paths: PathTotals


def _risen(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [max(new - old, 0) for old, new in zip(chain(before, repeat(0)), after, strict=False)]


def _of(values: Sequence[int], numbers: Sequence[int]) -> list[int]:
    return [values[number] for number in numbers if number < len(values)]


def _is_mostly(work: Sequence[int], taken: Sequence[int]) -> bool:
    """Tells whether most of that work is on the paths that were taken."""
    return sum(ticks for ticks, calls in zip(work, taken, strict=False) if calls) >= MIN_FAMILIAR * sum(work)


class _Rounds:
    """Counts the rounds of one loop, from the start of the phase."""

    def __init__(self) -> None:
        self.beat = Beat()
        self._loop = self._first_calls = self._first_ticks = 0

    def follow(self, beat: Beat, readings: Sequence[_Reading]) -> None:
        calls = _risen(readings[0].paths.calls, readings[-1].paths.calls)
        old, new = (sum(_of(calls, each.numbers)) // each.per_round for each in (self.beat, beat))
        # Other paths of the same loop would count just the same.
        if beat != self.beat and not (old and new and abs(old - new) <= slack(new)):
            self.beat, self._loop = beat, self._loop + 1
            first = next(
                each.paths for each in readings if not new or any(_of(each.paths.calls, beat.numbers))
            )
            self._first_calls = sum(_of(first.calls, beat.numbers))
            self._first_ticks = max(_of(first.last, beat.numbers), default=0)

    def row(self, file: MpiFile, mono_s: float) -> tuple[int, int, int, int]:
        if not (paths := [*map(file.path, self.beat.numbers)]):
            return self._loop, 0, 0, 0
        rounds = round((sum(path.calls for path in paths) - self._first_calls) / self.beat.per_round)
        last = max(path.last for path in paths)
        age_us = int(1e6 * mono_s) - file.facts.zero_ns // 1000 - file.us(last)
        return self._loop, rounds, file.us(last - self._first_ticks), max(age_us, 0)


class StepCounter:
    def __init__(self, file: MpiFile) -> None:
        self._file = file
        self._readings: list[_Reading] = []  # of the present phase
        self._steps, self._iterations = _Rounds(), _Rounds()
        self._due_s = 0.0

    def read(self, mono_s: float) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns STEPS rows without their index: one for the steps, and one for any iterations in them."""
        if mono_s >= self._due_s:
            self._search(_Reading(mono_s, self._file.paths()))
            gap_s = max(GAP_PER_AGE * (mono_s - self._readings[0].mono_s), MIN_GAP_S)
            self._due_s = mono_s + min(gap_s, max(MAX_GAP_S, GAP_PER_PATH_S * len(self._file.stacks)))
        iterations = self._iterations.row(self._file, mono_s) if self._iterations.beat.numbers else ()
        return self._steps.row(self._file, mono_s), iterations

    def _search(self, now: _Reading) -> None:
        if before := self._readings and self._readings[-1].paths:
            work = _risen(before.work_ticks, now.paths.work_ticks)
            if not (before.calls and _is_mostly(work, before.calls)):
                self._readings = []
        self._readings = [*self._readings[:: 2 if len(self._readings) >= MAX_READINGS else 1], now]
        paths = self._steady_paths() if len(self._readings) > 2 else []
        if self._steps.beat.numbers and not paths:  # the job has gone over to other paths by degrees
            self._readings = [now]
        for rounds, beat in zip((self._steps, self._iterations), main_loops(paths), strict=True):
            rounds.follow(beat, self._readings)

    def _steady_paths(self) -> list[CallPath]:
        """Lists the paths of the phase, if those that both of its halves have taken do most work."""
        first, *between, now = self._readings
        middle = min(between, key=lambda each: abs(2 * each.mono_s - first.mono_s - now.mono_s))
        early = _risen(first.paths.calls, middle.paths.calls)
        late = _risen(middle.paths.calls, now.paths.calls)
        work = _risen(first.paths.work_ticks, now.paths.work_ticks)
        hollow = _risen(first.paths.hollow_calls, now.paths.hollow_calls)
        if not (all_work := sum(work)) or not _is_mostly(work, [*map(min, early, late)]):
            return []
        return [
            CallPath(number, *self._file.stacks[number], calls, work[number] / all_work, hollow[number])
            for number, calls in enumerate(_risen(first.paths.calls, now.paths.calls))
            if calls
        ]
