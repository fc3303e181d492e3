"""Finds a program's main loop in how often it goes from one call of MPI to the next.

What is done once in each round of a loop has the same count, so a loop shows as many paths with equal counts.
The step is the outermost such loop. Periodic chores, such as output or a new neighbour list, look like a loop
around the step, but their calls are no higher up the stack than the step's own.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

MIN_ROUNDS = 4
MIN_SIZE_OF_LARGEST = 1 / 3  # fewer paths with one count may be a branch, or chance
# What comes up to so many times in each round is a stage of it, as of a Runge-Kutta scheme.
MAX_STAGES = 4
HOLDS_TIME, HEAVY_PATH = 0.6, 0.1  # shares of the time
# Functions that are called from the same loop differ by about one frame.
SAME_LEVEL_BYTES, NESTED_BYTES = 256, 512


class CallPath(NamedTuple):
    """The way from one place that calls MPI to the next, over some stretch of time."""

    slot: int  # in the probe's table
    target: int
    depth_bytes: int  # of the stack at the target
    calls: int
    time_share: float


class _Loop(NamedTuple):
    rounds: int
    size: int  # its number of paths
    depth_bytes: int  # of its highest call
    slots: tuple[int, ...]  # the paths whose counts add up to its rounds


def slack(count: int) -> int:
    """Says by how much equal counts may differ, since a reading comes in the middle of a round."""
    return 1 + count // 1000


def _is_multiple(count: int, rounds: int) -> bool:
    times = max(round(count / rounds), 1)
    return abs(count - times * rounds) <= times * slack(rounds)


def _loops(paths: Sequence[CallPath]) -> list[_Loop]:
    """Gives the large groups of paths with equal counts, the slowest first."""
    ordered = sorted(paths, key=lambda path: path.calls)
    counts = [path.calls for path in ordered]
    spans = [range(bisect_left(counts, n), bisect_right(counts, n + slack(n))) for n in dict.fromkeys(counts)]
    spans.sort(key=len, reverse=True)
    loops, taken = [], set[int]()
    for span in spans:
        if len(span) >= MIN_SIZE_OF_LARGEST * len(spans[0]) and taken.isdisjoint(span):
            taken.update(span)
            highest = min(ordered[span.start : span.stop], key=lambda path: path.depth_bytes)
            loops.append(_Loop(highest.calls, len(span), highest.depth_bytes, (highest.slot,)))
    return sorted(loops)


def _busy_loop(paths: Sequence[CallPath], outer: _Loop) -> _Loop | None:
    """Gives the loop inside `outer` that does most of the work, if its rounds can be counted."""
    heavy = [
        path
        for path in paths
        if path.time_share >= HEAVY_PATH
        and path.calls > 1.5 * outer.rounds
        and not _is_stage(path.calls, outer)
    ]
    for work in sorted(heavy, key=lambda path: path.calls)[: round(1 / HEAVY_PATH)]:
        # A round that does a chore comes to the end of its work by a rarer path.
        rarer = (path for path in paths if path.calls < work.calls - slack(work.calls))
        loop = _loop_of([work, *(path for path in rarer if path.target == work.target)], paths)
        # The work may also end now in one call and now in another, unless those are two parts of each round.
        as_long = (path for path in paths if 2 * path.time_share / path.calls >= work.time_share / work.calls)
        wider = _loop_of([path for path in as_long if path.time_share >= HEAVY_PATH / 4], paths)
        if loop and (not wider or _is_multiple(wider.rounds, loop.rounds)):
            return loop
        if wider:
            return wider
    return None


def _loop_of(entries: Sequence[CallPath], paths: Sequence[CallPath]) -> _Loop | None:
    """Gives the loop in each round of which one of those paths is taken, if it holds most of the time."""
    rounds = sum(path.calls for path in entries)
    inside = {*entries, *(path for path in paths if 0.7 <= path.calls / rounds <= 2 * MAX_STAGES)}
    if sum(path.time_share for path in inside) < HOLDS_TIME or not _is_confirmed(rounds, entries, paths):
        return None
    size = sum(abs(path.calls - rounds) <= slack(rounds) for path in inside)
    return _Loop(rounds, size, min(path.depth_bytes for path in inside), tuple(path.slot for path in entries))


def _is_confirmed(rounds: int, entries: Sequence[CallPath], paths: Sequence[CallPath]) -> bool:
    """Tells whether another path is taken once in each round, or another place a whole number of times."""
    visits = Counter[int]()
    for path in paths:
        visits[path.target] += path.calls
    twin = any(abs(path.calls - rounds) <= slack(rounds) for path in paths if path not in entries)
    return twin or sum(_is_multiple(calls, rounds) for calls in visits.values()) >= min(2, len(visits))


def _is_stage(count: int, loop: _Loop) -> bool:
    return count < (MAX_STAGES + 0.5) * loop.rounds and _is_multiple(count, loop.rounds)


def main_loop(paths: Sequence[CallPath]) -> tuple[int, ...]:
    """Gives the slots of the paths whose counts add up to the steps, or none if that is in doubt."""
    if not paths:
        return ()
    loops = _loops(paths)
    step = loops[0]
    for inner in loops:
        same_level = inner.depth_bytes <= step.depth_bytes + SAME_LEVEL_BYTES
        if inner.rounds > (MAX_STAGES + 0.5) * step.rounds and (same_level or inner.size >= step.size):
            step = inner
    # The rounds without a chore have equal counts too, but they are not all of the steps.
    for outer in dict.fromkeys((loops[0], step)):
        busy = _busy_loop(paths, outer)
        # One that is slower than the step is a chore that does much work.
        fast_enough = busy and busy.rounds >= step.rounds - slack(step.rounds)
        if busy and fast_enough and busy.depth_bytes <= outer.depth_bytes + SAME_LEVEL_BYTES:
            return busy.slots if busy.rounds >= MIN_ROUNDS else ()
    faster = (path for path in paths if path.calls > (MAX_STAGES + 0.5) * step.rounds)
    beside = sum(path.time_share for path in faster if path.depth_bytes < step.depth_bytes + NESTED_BYTES)
    in_doubt = beside >= HOLDS_TIME / 2 or (busy and 2 * busy.size > step.size)
    return () if in_doubt or step.rounds < MIN_ROUNDS else step.slots
