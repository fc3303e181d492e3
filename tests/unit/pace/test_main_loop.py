"""Which of a program's loops is taken for its step. Each program yields its calls of one step."""

import random
from collections import defaultdict
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvtop_py.collectors.ranks.main_loop import CallPath, main_loops

STEPS = 200


def calls(stack, how_many=1, work=0.0):
    """Gives calls from different places in the last function of "a/b/c", with the work before the first."""
    functions = "main", *filter(None, stack.split("/"))
    return [
        ((*functions, f"{functions[-1]} {number}", "MPI"), 0 if number else work)
        for number in range(how_many)
    ]


def one_call(step, chance):
    yield from calls("sum", work=1)


def dynamics(step, chance):
    """Now and then a new neighbour list takes the place of the halo. Each exchange goes in six directions."""
    rebuilds = chance.random() < 0.1
    for name in ("wrap", "exchange", "borders", "build") if rebuilds else ["halo"]:
        yield from calls(name, 2) * 6
    yield from calls("forces", 2, work=4 if rebuilds else 1) + calls("forces", 2) * 5


def work_before_the_halo(step, chance):
    yield from calls("exchange" if chance.random() < 0.1 else "halo", 2, work=1) + calls("decide")


def one_function_makes_all_calls(step, chance):
    yield from calls("partition", 9) if step % 10 == 0 else calls("force/positions", 2)
    yield from calls("force/mesh", 4, work=1) + calls("force/forces", 2, work=1)
    yield from calls("energies") if step % 20 == 0 else ()


def one_chore_replaces_a_part(step, chance):
    yield from calls("partition", 9) if step % 10 == 0 else calls("force/positions", 2)
    yield from calls("force/mesh", 4, work=1) + calls("force/forces", 2, work=1)


def only_a_halo(step, chance):
    yield from calls("halo", 2, work=1) + calls("halo", 2) * 2
    yield from calls("residual") if step % 10 == 0 else ()


def many_sums_for_output(step, chance):
    yield from calls("halo") + calls("choose_dt", work=1)
    yield from calls("", 6) if step % 25 == 0 else ()


def costly_output(step, chance):
    yield from calls("halo") + calls("choose_dt", work=1)
    yield from calls("write", 3, work=40) if step % 20 == 0 else ()


def runge_kutta(step, chance):
    yield from (calls("halo", work=1) + calls("fluxes", work=1)) * 4 + calls("choose_dt", 3)


def solve(caller, iterations):
    iteration = calls(f"{caller}/solve/multiply", work=1) + calls(f"{caller}/solve/dot", work=1)
    return calls(f"{caller}/solve/norm") + iteration * iterations


def solver_inside(step, chance):
    yield from calls("assemble", work=2) + solve("pressure", 20)


def solver_with_two_callers(step, chance):
    yield from calls("move") + solve("gradient", 7) + solve("search/line", 6)


def loop_left_in_the_middle(step, chance):
    diagonalise, mix = calls("scf/diagonalise", work=1), calls("scf/mix")
    yield from calls("move") + calls("scf/start") + (diagonalise + mix) * chance.randint(4, 6) + diagonalise


def loop_that_repeats_a_part(step, chance):
    diagonalise = calls("scf/diagonalise", work=1) + calls("scf/check")
    again = diagonalise if chance.random() < 0.7 else []
    yield from calls("move") + calls("scf/start") + again + (diagonalise + calls("scf/mix")) * 3


def found(program, steps=STEPS):
    """Gives the steps and the iterations that are counted, or None."""
    chance = random.Random(0)
    works = defaultdict(list)
    for (source, _), (target, work) in pairwise(
        call for step in range(steps) for call in program(step, chance)
    ):
        works[source, target].append(work)
    total = sum(map(sum, works.values()))
    paths = [
        CallPath(
            number,
            tuple(map(hash, target)),
            max(length for length in range(len(target)) if source[:length] == target[:length]),
            len(own),
            sum(own) / total,
            own.count(0) if any(own) else 0,
        )
        for number, ((source, target), own) in enumerate(works.items())
    ]
    return [sum(paths[n].calls for n in beat.numbers) / beat.per_round or None for beat in main_loops(paths)]


@pytest.mark.parametrize(
    "program",
    [
        one_call,
        dynamics,
        work_before_the_halo,
        one_function_makes_all_calls,
        one_chore_replaces_a_part,
        only_a_halo,
        many_sums_for_output,
        costly_output,
    ],
)
def test_the_step_is_found_among_chores_and_neighbours(program):
    assert found(program) == [pytest.approx(STEPS, abs=1), None]


@pytest.mark.parametrize(
    ("program", "in_a_step"), [(runge_kutta, 4), (solver_inside, 20), (solver_with_two_callers, 13)]
)
def test_a_loop_inside_the_step_is_told_as_its_iterations(program, in_a_step):
    assert found(program) == [pytest.approx(STEPS, abs=1), pytest.approx(in_a_step * STEPS, abs=1)]


@pytest.mark.parametrize("program", [loop_left_in_the_middle, loop_that_repeats_a_part])
def test_iterations_are_unknown_where_two_sites_count_them_differently(program):
    assert found(program) == [pytest.approx(STEPS, abs=1), None]


def test_a_solver_that_has_run_only_once_is_the_step():
    assert found(solver_inside, steps=1) == [20, None]


def test_the_step_is_unknown_if_the_number_of_calls_in_a_row_varies():
    def program(step, chance):
        yield from calls("receive", work=1) + calls("receive") * chance.randint(1, 2)

    assert found(program) == [None, None]


STACKS = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)
COUNTS = st.integers(1, 400)


@given(st.lists(st.tuples(STACKS, st.integers(0, 3), COUNTS, st.floats(0, 1), COUNTS), max_size=12))
def test_counts_that_no_program_could_give_still_get_a_usable_answer(rows):
    """The probe's file is not trusted."""
    paths = [
        CallPath(n, stack, min(shared, len(stack) - 1), *rest)
        for n, (stack, shared, *rest) in enumerate(rows)
    ]
    assert all(beat.per_round >= 1 and {*beat.numbers} <= {*range(len(paths))} for beat in main_loops(paths))
