"""Finds a program's main loop in how often it goes from one call of MPI to the next.

The calls' stacks form a tree. A function holds a loop if it goes round its sites, the places from which it
calls on, more often than it is entered. The step is the outermost loop on the way to most of the work.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MIN_ROUNDS = 3
# What comes up to so many times in each round is a stage of it, as of a Runge-Kutta scheme.
MAX_STAGES = 4
# So many sites that keep in step are the body of a loop. Fewer may be a chore, such as output.
BODY_SITES = 4
# People ask for a chore at round numbers of steps, while a solver takes any number of iterations.
CHORE_PERIODS = (5, *(first * 10**power for power in range(5) for first in (10, 20, 25, 40, 50, 80)))
MANY_ROUNDS = 20  # of an inner loop, in each round of the outer
NEARLY_ALL_WORK, MOST_WORK, SOME_WORK = 0.9, 0.6, 0.25  # shares of the time outside MPI


class CallPath(NamedTuple):
    """The way from one call of MPI to the next, over some stretch of time."""

    number: int  # in the probe's table
    stack: tuple[int, ...]  # the sites of the second call, the outermost first, and then the call's kind
    shared: int  # how many of those the first call had too
    calls: int
    work_share: float
    hollow_calls: int  # with next to none of the path's usual work


class Beat(NamedTuple):
    """How to count a loop's rounds. It has no paths if the loop is in doubt."""

    numbers: tuple[int, ...] = ()  # of the paths whose counts are added up
    per_round: int = 1


class _Function(NamedTuple):
    level: int  # its place in the stacks
    paths: Sequence[CallPath]  # those that end in it, or in what it calls
    entered: int
    visits: Counter[int]  # by site
    work: dict[int, float]  # by site: what is done in it, and on the way to it


class _Loop(NamedTuple):
    function: _Function
    site: int  # it is visited once in each round
    rounds: int
    size: int  # the number of such sites
    work_share: float  # of those sites


def slack(count: int) -> int:
    """Says by how much equal counts may differ, since a reading comes in the middle of a round."""
    return 1 + count // 1000


def _is_equal(count: int, rounds: int, times: int = 1) -> bool:
    return abs(count - times * rounds) <= times * slack(rounds)


def _is_chore(chores: int, sites: int, steps: int) -> bool:
    periods = (period for period in CHORE_PERIODS if sites < BODY_SITES or period >= MANY_ROUNDS)
    return any(_is_equal(steps, chores, period) for period in periods)


def _is_branch(part: _Loop, whole: _Loop) -> bool:
    """Tells whether the other rounds go to one other site instead."""
    others = (count for count in whole.function.visits.values() if not _is_equal(count, part.rounds))
    return any(abs(whole.rounds - part.rounds - other) <= 2 * slack(whole.rounds) < other for other in others)


def _is_around(outer: _Loop, inner: _Loop) -> bool:
    """Judges two loops of one function."""
    if 1.5 * outer.rounds >= inner.rounds or _is_branch(outer, inner):
        return False
    if any(_is_equal(inner.rounds, outer.rounds, stages) for stages in range(2, MAX_STAGES + 1)):
        return 3 * outer.size >= min(inner.size, 3 * BODY_SITES)
    return outer.size >= BODY_SITES and not _is_chore(outer.rounds, outer.size, inner.rounds)


def _way_to_the_work(paths: Sequence[CallPath]) -> Iterator[_Function]:
    """Gives the outermost function, then the one in it that does most of the work, and so on."""
    level = 0
    while paths := [path for path in paths if len(path.stack) > level]:
        visits, work, within = Counter[int](), defaultdict[int, float](float), defaultdict[int, float](float)
        for _, stack, shared, calls, work_share, _ in paths:
            visits[stack[level]] += calls if shared <= level else 0
            work[stack[level]] += work_share if shared >= level else 0
            within[stack[level]] += work_share if shared > level else 0
        yield _Function(level, paths, sum(path.calls for path in paths if path.shared < level), +visits, work)
        site = max(within, key=within.__getitem__)
        paths = [path for path in paths if path.stack[level] == site] if within[site] >= SOME_WORK else []
        level += 1


def _loops_in(function: _Function) -> list[_Loop]:
    """Gives the loop that does the function's work, after those around it in the same function."""
    alike: list[list[int]] = []  # sites with equal counts, the rarest first
    for site, count in sorted(function.visits.items(), key=lambda item: item[1]):
        if alike and _is_equal(count, function.visits[alike[-1][0]]):
            alike[-1].append(site)
        elif count >= MIN_ROUNDS + 1.5 * function.entered:
            alike.append([site])
    loops = []
    for sites in alike:
        site, share = max(sites, key=function.work.__getitem__), sum(function.work[each] for each in sites)
        loops.append(_Loop(function, site, function.visits[site], len(sites), share))
    if sum(loop.work_share for loop in loops) <= sum(function.work.values()) / 2:
        return []
    main = max(loops, key=lambda loop: loop.work_share)
    # The rounds without a chore, or those with a costly one, are not all of the rounds.
    for loop in loops:
        left_early = _is_equal(loop.rounds, main.rounds + function.entered)
        if main.rounds < loop.rounds < 1.9 * main.rounds and (left_early or _is_branch(main, loop)):
            main = loop
        elif loop.rounds > 8 * main.rounds and loop.work_share >= SOME_WORK:
            main = loop if _is_chore(main.rounds, main.size, loop.rounds) else main
    return [*(loop for loop in loops if _is_around(loop, main)), main]


def _are_chores(outer: Sequence[_Loop], inner: _Loop, way: Sequence[_Function]) -> bool:
    """A function that makes all the calls of a step seems to loop by itself, and to return only for chores.

    A solver differs in that it also calls MPI before or after its iterations.
    """
    function = outer[0].function
    for between in way[function.level + 1 : inner.function.level + 1]:
        counts = between.visits.values()
        if len(counts) > 1 and any(_is_equal(count, between.entered) for count in counts):
            return False
    on_the_way = inner.function.paths[0].stack[function.level]
    chores = max((count for site, count in function.visits.items() if site != on_the_way), default=1)
    return _is_chore(
        chores, max(loop.size for loop in outer), inner.rounds // _beat(inner, way[0].paths).per_round
    )


def _is_countable(loop: _Loop) -> bool:
    """A loop that is left in the middle, or that repeats a part once, has two counts of its rounds."""
    rounds, entered, margin = loop.rounds, loop.function.entered, slack(loop.rounds)
    missed = (rounds - count for count in loop.function.visits.values())
    in_doubt = entered and any(margin < each <= entered + 2 * margin for each in missed)
    return rounds >= MANY_ROUNDS * entered or not in_doubt


def _beat(loop: _Loop, paths: Sequence[CallPath]) -> Beat:
    level, own, *_ = loop.function
    inside = [(path, level) for path in own]
    if sum(loop.function.work.values()) < NEARLY_ALL_WORK:  # its function may have other callers
        tail = max((path.calls, path.stack[level:]) for path in own if path.stack[level] == loop.site)[1]
        callers = {path.stack[: -len(tail)] for path in paths if path.stack[-len(tail) :] == tail}
        levels = {len(caller) for caller in callers}
        inside = [(path, at) for at in levels for path in paths if path.stack[:at] in callers]
    if sum(path.work_share for path, at in inside if path.shared >= at) < MOST_WORK:
        return Beat()
    ways = [path for path, at in inside if path.shared <= at and loop.site in path.stack[at : at + 1]]
    # A site that is visited several times in a row, as for each neighbour, has work before only one visit.
    visits = sum(path.calls for path in ways)
    in_a_row = visits / max(visits - sum(path.hollow_calls for path in ways), 1)
    if in_a_row < 1.7 or sum(path.work_share for path in ways) < MOST_WORK:
        in_a_row = 1
    whole = abs(in_a_row - round(in_a_row)) <= 0.2
    return Beat(tuple(path.number for path in ways), round(in_a_row)) if whole else Beat()


def main_loops(paths: Sequence[CallPath]) -> tuple[Beat, Beat]:
    """Gives the steps, and the iterations of a loop in them that does most of the work."""
    way = list(_way_to_the_work(paths))
    nested = [*filter(None, map(_loops_in, way))]
    had_chores = False
    while len(nested) > 1 and _are_chores(nested[0], nested[1][0], way):
        nested, had_chores = nested[1:], True
    loops = [loop for each in nested for loop in each]
    # A chore may replace a part of the step, which leaves no doubt about the number of steps.
    steps = _beat(loops[0], paths) if loops and (had_chores or _is_countable(loops[0])) else Beat()
    solves = steps.numbers and len(loops) > 1 and _is_countable(loops[1])
    return steps, _beat(loops[1], paths) if solves else Beat()
