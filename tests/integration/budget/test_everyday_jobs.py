"""Real MPI jobs under `run`, each with one everyday problem."""

import os

import pytest

from tests.support.commands import nvtop_py, report
from tests.support.mpi_installs import MPICH_4, MPICH_5, OPEN_MPI_4
from tests.support.requirements import require_two_cores

BOUND = (*MPICH_5.launcher, "-bind-to", "core", "-n", 2)
# The jobs end early once a file of this name exists. The monitor has the cause after about 11 s.
UNTIL_EXPLAINED = (
    "--on-finding",
    """grep '"id":"rank-imbalance"' | grep -q '"cause":"' && touch enough; true""",
)
COLLECTS_IN_TURNS = """
import gc, os, time
from mpi4py import MPI
world, heap, began = MPI.COMM_WORLD, [[] for _ in range(1_000_000)], time.time()
gc.disable()
step = 0
while world.allreduce(time.time() - began < 17 and not os.path.exists("enough"), MPI.LAND):
    sum(range(10**6))
    if (step := step + 1) % 2 == world.rank:
        gc.collect()
"""


@pytest.fixture
def run(tmp_path):
    def report_of(*command, status=0, flags=()):
        require_two_cores()
        words = ("run", *flags, "--record", tmp_path / "r", "--", *command)
        done = nvtop_py(*words, status=status, cwd=tmp_path, env=os.environ | OPEN_MPI_4.settings)
        summary = report(tmp_path / "r")
        return done.stdout, summary, {finding["id"]: finding for finding in summary["findings"]}

    return report_of


def everyday(mpi=MPICH_5):
    return mpi.compile("everyday.c", "-g", "-fopenmp")


@pytest.mark.alone
def test_ranks_that_take_turns_get_their_function_and_a_budget_that_their_timers_confirm(run):
    output, summary, findings = run(*BOUND, everyday(), "turns", 17, flags=UNTIL_EXPLAINED)
    (job,), late = summary["jobs"], findings["rank-imbalance"]
    assert (late["severity"], late["ranks"], late["where"]["function"]) == ("warning", [], "chemistry")
    assert job["budget"]["work_pct"] == pytest.approx(float(output), abs=5)
    assert {place["function"] for place in job["hot"][:2]} == {"stencil", "chemistry"}


@pytest.mark.alone
def test_ranks_that_collect_garbage_in_turns_get_that_cause(run):
    _, _, findings = run(*BOUND, MPICH_5.python, "-c", COLLECTS_IN_TURNS, flags=UNTIL_EXPLAINED)
    assert findings["rank-imbalance"]["cause"] == "garbage-collection"


@pytest.mark.alone
def test_a_straggler_is_found_in_its_worker_thread(run):
    late = run(*BOUND, everyday(), "worker", 16, flags=UNTIL_EXPLAINED)[2]["rank-imbalance"]
    assert (late["ranks"], late["where"]["function"]) == ([1], "chemistry")


@pytest.mark.alone
def test_a_stragglers_time_in_vector_maths_is_its_callers(run):
    program = OPEN_MPI_4.compile("vector_maths.f90", "-O3", "-g")
    _, summary, findings = run(*OPEN_MPI_4.command(2, program), flags=UNTIL_EXPLAINED)
    assert findings["rank-imbalance"]["where"]["function"] == "radiation"
    assert summary["jobs"][0]["hot"][0]["function"] == "radiation"


def test_four_threads_on_a_core_are_too_many(run):
    _, summary, _ = run(*BOUND, everyday(), "threads", 4)
    first = summary["findings"][0]
    assert (first["id"], first["severity"]) == ("cores-oversubscribed", "warning")
    assert first["summary"].endswith("a process runs its threads on 1 core.")


@pytest.mark.parametrize(
    ("launcher", "mpi", "flags"),
    [(MPICH_5, OPEN_MPI_4, ()), (MPICH_5, OPEN_MPI_4, ["--no-mpi-probe"]), (OPEN_MPI_4, MPICH_4, ())],
    ids=["Open MPI under Hydra", "the same without the probe", "MPICH under Open MPI's mpirun"],
)
def test_another_mpis_launcher_is_named(run, launcher, mpi, flags):
    output, summary, findings = run(*launcher.command(2, everyday(mpi), "none", 3), flags=flags)
    assert len(output.split()) == 2  # each took itself for rank 0
    assert findings["launcher-mismatch"]["lost_pct"] == 50
    assert summary["verdict"].startswith("everyday loses most to")
    assert "launcher" in summary["verdict"]


def test_a_job_at_its_time_limit_was_ended_and_has_not_failed(run):
    _, summary, findings = run(
        "timeout", 4, *OPEN_MPI_4.command(2, everyday(OPEN_MPI_4), "turns", 99), status=124
    )
    assert summary["verdict"].startswith("The job was ended by SIGTERM. everyday loses most to")
    assert "launcher-mismatch" not in findings
    assert "death" not in {entry["kind"] for entry in summary["timeline"]}
