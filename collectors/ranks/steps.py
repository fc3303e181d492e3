"""Counts the steps of a job's rank 0, and looks for its main loop again now and then."""

from collections.abc import Container
from typing import NamedTuple

from nvtop_py.collectors.ranks.main_loop import CallPath, main_loop, slack
from nvtop_py.collectors.ranks.mpi_file import MpiFile, PathCounts

# The gap between two searches grows with the time that they cover.
MIN_GAP_S, GAP_PER_AGE, MAX_GAP_S = 1.9, 0.25, 30.0
MAX_READINGS = 12
# The share of the time that must be on paths that were taken before. With less, another phase has begun.
MIN_FAMILIAR = 0.6
# A loop that has come round fewer times is in doubt while many new paths are taken: one around it may follow.
CERTAIN_ROUNDS, MAX_UNSTEADY = 100, 1 / 3
_NEVER = PathCounts(0, 0, 0, 0, 0, 0)


class _Reading(NamedTuple):
    mono_s: float
    paths: dict[int, PathCounts]  # by slot

    def calls(self, slot: int) -> int:
        return self.paths.get(slot, _NEVER).calls


def _risen(before: _Reading, after: _Reading) -> dict[int, int]:
    """Gives the ticks of each path that was taken in between."""
    return {
        slot: path.ticks - old.ticks
        for slot, path in after.paths.items()
        if path.calls > (old := before.paths.get(slot, _NEVER)).calls
    }


class StepCounter:
    def __init__(self, file: MpiFile) -> None:
        self._file = file
        self._readings: list[_Reading] = []  # of the present phase
        self._slots: tuple[int, ...] = ()
        self._loop = self._first_steps = self._first_ticks = 0

    def read(self, mono_s: float) -> tuple[int, int, int, int]:
        """Returns a STEPS row without its index."""
        first_s, last_s = (self._readings[0].mono_s, self._readings[-1].mono_s) if self._readings else (0, 0)
        if mono_s - last_s >= min(max(GAP_PER_AGE * (last_s - first_s), MIN_GAP_S), MAX_GAP_S):
            self._search(_Reading(mono_s, self._file.paths()))
        if not (paths := [self._file.path(slot) for slot in self._slots]):
            return self._loop, 0, 0, 0
        steps, last = sum(path.calls for path in paths), max(path.last for path in paths)
        age_us = int(1e6 * mono_s) - self._file.facts.zero_ns // 1000 - self._file.us(last)
        return self._loop, steps - self._first_steps, self._file.us(last - self._first_ticks), max(age_us, 0)

    def _search(self, now: _Reading) -> None:
        if self._readings:
            latest, before = _risen(self._readings[-1], now), self._readings[-1]
            familiar = sum(ticks for slot, ticks in latest.items() if before.calls(slot))
            if not before.paths or familiar < MIN_FAMILIAR * sum(latest.values()):
                self._readings = []
        self._readings = [*self._readings[:: 2 if len(self._readings) >= MAX_READINGS else 1], now]
        paths = self._steady_paths() if len(self._readings) > 2 else []
        if self._slots and not paths:  # the job has gone over to other paths by degrees
            self._readings = [now]
        slots, calls = main_loop(paths), {path.slot: path.calls for path in paths}
        old, new = (sum(calls.get(slot, 0) for slot in each) for each in (self._slots, slots))
        if slots and new < CERTAIN_ROUNDS and self._unsteady(calls) > MAX_UNSTEADY * len(paths):
            slots, new = (), 0
        # Other paths of the same loop would count just the same.
        if not (old and new and abs(old - new) <= slack(new)) and slots != self._slots:
            self._slots, self._loop = slots, self._loop + 1
            first = next(each for each in self._readings if not slots or any(map(each.calls, slots)))
            self._first_steps = sum(map(first.calls, slots))
            self._first_ticks = max((first.paths.get(slot, _NEVER).last for slot in slots), default=0)

    def _unsteady(self, steady: Container[int]) -> int:
        """Counts the other paths that were taken after the start of the phase."""
        return sum(slot not in steady for slot in _risen(self._reading_at(1 / 4), self._readings[-1]))

    def _reading_at(self, part: float) -> _Reading:
        first_s, now_s = self._readings[0].mono_s, self._readings[-1].mono_s
        return min(
            self._readings[1:-1], key=lambda each: abs(each.mono_s - first_s - part * (now_s - first_s))
        )

    def _steady_paths(self) -> list[CallPath]:
        """Lists the paths that were taken in both halves of the phase, unless they miss much of its time."""
        first, middle, now = self._readings[0], self._reading_at(1 / 2), self._readings[-1]
        early, late = _risen(first, middle), _risen(middle, now)
        all_ticks = 1e9 * (now.mono_s - first.mono_s) / self._file.ns_per_tick
        paths = [
            CallPath(
                slot,
                now.paths[slot].target,
                now.paths[slot].depth_bytes,
                now.calls(slot) - first.calls(slot),
                (early[slot] + late[slot]) / all_ticks,
            )
            for slot in early.keys() & late.keys()
        ]
        return paths if sum(path.time_share for path in paths) >= MIN_FAMILIAR else []
