"""Which of a program's loops is taken for its step. Each program yields its calls of one step."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from nvtop_py.collectors.ranks.main_loop import CallPath, main_loop

STEPS = 200


def calls(name, how_many=1, depth=0, work=0.0):
    """Gives calls from different places in one function, with the work before the first."""
    return [((name, number), depth, 0 if number else work) for number in range(how_many)]


def one_call(step, chance):
    yield from calls("sum", work=1)


def dynamics(step, chance):
    """Now and then a new neighbour list takes the place of the halo. Each exchange goes in six directions."""
    rebuilds = chance.random() < 0.1
    yield from calls("exchange", 8, 100) if rebuilds else calls("halo", 2) * 6
    yield from calls("forces", 2, work=4 if rebuilds else 1) + calls("forces", 2) * 5


def half_empty_box(step, chance):
    """It sends nothing where no atoms are near, so its work ends in one call or in another."""
    rebuilds = chance.random() < 0.1
    yield from calls("exchange", 8, 100) if rebuilds else calls("halo", 2)
    yield from calls(chance.choice(["send", "wait"]), work=4 if rebuilds else 1) + calls("forces", 2)


def hot_metal(step, chance):
    """Its neighbour lists come every few steps, and take a fifth of the time. Output is rarer still."""
    yield from calls("exchange", 7, work=2) if step % 6 == 0 else calls("halo", work=0.5)
    yield from calls("forces", 7, work=1)
    yield from calls("output", 4) if step % 10 == 0 else ()


def solver_inside(step, chance):
    yield from calls("assemble", 6, work=10)
    for _ in range(2):
        yield from calls("correct", 12, 100)
        yield from calls("iterate", 3, 1000, work=1) * chance.randint(30, 60)


def writes_output(step, chance):
    yield from solver_inside(step, chance)
    yield from calls("write", 20, 200, work=50) if step % 25 == 0 else ()


def runge_kutta(step, chance):
    yield from calls("stage", 4, work=1) * 4 + calls("choose_dt", 3)


def rounds_found(program, steps=STEPS):
    chance = random.Random(0)
    made = [call for step in range(steps) for call in program(step, chance)]
    counts, times = Counter(), Counter()
    for (source, *_), (target, depth, work) in pairwise(made):
        counts[source, target, depth] += 1
        times[source, target, depth] += work
    paths = [
        CallPath(slot, hash(key[1]), key[2], count, times[key] / times.total())
        for slot, (key, count) in enumerate(counts.items())
    ]
    return sum(paths[slot].calls for slot in main_loop(paths)) or None


@pytest.mark.parametrize(
    "program", [one_call, dynamics, half_empty_box, hot_metal, solver_inside, writes_output, runge_kutta]
)
def test_the_step_is_found_among_chores_stages_and_a_solvers_iterations(program):
    assert rounds_found(program) == pytest.approx(STEPS, abs=1)


def test_an_inner_loop_is_not_the_step_while_the_outer_one_has_hardly_come_round():
    assert rounds_found(solver_inside, steps=3) is None


def test_a_loop_that_may_be_either_the_step_or_a_solver_leaves_it_unknown():
    def program(step, chance):
        yield from calls("outer", 5) + calls("inner", 3, 400, work=1) * chance.randint(10, 20)

    assert rounds_found(program) is None
