"""A summary says what ended a real job, and `report` says the same as `run`."""

import os
import re
import signal
import subprocess

import pytest

from tests.support.commands import NVTOP_PY, nvtop_py, report, report_text
from tests.support.mpi_installs import GIVE_WAY, MPICH_5
from tests.support.processes import terminate_tree

# Rank 0 is the slow one, so that it is the obvious wrong answer.
JOB = """
from mpi4py import MPI
import os, time
world = MPI.COMM_WORLD
for step in range(3000):
    time.sleep(0.05 if world.rank == 0 else 0.005)
    world.Barrier()
    if (step, world.rank) == (30, 1):
        print(os.getpid(), flush=True)
"""


def run_and_then(path, act):
    """The summary as one line. `act` gets the pids of `run` and of rank 1."""
    words = [*NVTOP_PY, "run", "--record", path, "--", *MPICH_5.command(2, MPICH_5.python, "-c", JOB)]
    with subprocess.Popen(words, stdin=-1, stdout=-1, stderr=-1, text=True) as run:
        try:
            act(run.pid, int(run.stdout.readline()))
            errors = run.communicate(timeout=60)[1]
        except BaseException:
            terminate_tree(run)
            raise
    summary = errors[errors.index("── nvtop-py") :]
    assert report_text(path) == summary
    return " ".join(summary.split())


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    path = tmp_path_factory.mktemp("killed") / "r"
    return path, run_and_then(path, lambda _, rank: os.kill(rank, signal.SIGKILL))


def test_the_rank_that_was_killed_is_named_with_the_time(killed):
    path, text = killed
    after_s = float(re.search(r"Rank 1 died first after ([\d.]+) s", text)[1])
    summary = report(path)
    assert 30 * 0.05 <= after_s <= summary["elapsed_s"] + 0.1
    assert "waiting for rank 0" not in text.partition("Ranks")[0]
    death = summary["jobs"][0]["first_death"]
    assert (death["rank"], "killed by SIGKILL" in text) == (1, death["signal"] == signal.SIGKILL)
    (entry,) = (entry for entry in summary["timeline"] if entry["kind"] == "death")
    assert entry["text"].startswith("rank 1 died first")
    assert entry["wall_s"] == pytest.approx(death["wall_s"], abs=1)


def test_a_sigterm_to_run_is_named_and_no_rank_is_blamed(tmp_path):
    text = run_and_then(tmp_path / "r", lambda run, _: os.kill(run, signal.SIGTERM))
    assert re.search(r"The job was ended by SIGTERM after [\d.]+ s\. \S+ loses most to", text)
    assert "failed" not in text
    assert "died first" not in text


def test_a_comparison_says_first_that_one_run_was_killed(killed, tmp_path):
    path, whole = killed[0], tmp_path / "whole"
    nvtop_py("run", "--record", whole, "--", "true")
    assert report_text(path, "--against", whole).startswith("A failed with exit status 9, so")
    assert report_text(whole, "--against", path).startswith("B failed with exit status 9, so")
    assert report_text(whole, "--against", whole).startswith("A: ")
    nvtop_py("report", whole, "--against", path, "--html", tmp_path / "page")
    assert f"{path} failed with exit status 9, so" in (tmp_path / "page").read_text()


def test_a_recording_keeps_the_stall_limit_of_its_run(tmp_path):
    program = f"from mpi4py import MPI; import time; {GIVE_WAY}\n"
    program += "MPI.COMM_WORLD.Barrier(); time.sleep(4 * MPI.COMM_WORLD.rank); MPI.COMM_WORLD.Barrier()"
    job, path = MPICH_5.command(2, MPICH_5.python, "-c", program), tmp_path / "r"
    errors = nvtop_py("run", "--stall", 1, "--record", path, "--", *job).stderr
    summary = errors[errors.index("── nvtop-py") :]
    assert "rank-stalled" in summary
    assert report_text(path) == summary
    assert "rank-stalled" in nvtop_py("replay", path, "--json").stdout
    assert "rank-stalled" not in report_text(path, "--stall", 30)
