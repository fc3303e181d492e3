"""The summary of real jobs, against what they know of themselves."""

import json
import re
import statistics
import sys

import pytest

from nvtop_py.budget.parts import MIN_QUEUED_PCT
from screenshots.gromacs_report import record_gromacs
from tests.support.commands import nvtop_py, report
from tests.support.mpi_installs import GIVE_WAY, MPICH_5
from tests.support.paths import PROGRAMS
from tests.support.requirements import require_programs
from tests.support.standin_driver import StandIn

MIB = 2**20


def run_timed_job(folder, steps, *more, status=0):
    job = MPICH_5.command(2, MPICH_5.python, PROGRAMS / "timed_job.py", steps, folder, *more)
    return nvtop_py("run", "--record", folder / "r", "--", *job, status=status).stderr


def calls_and_bytes(job, name):
    return next((row["calls"], row["bytes"]) for row in job["functions"] if row["name"] == name)


def test_a_planted_jobs_times_are_within_3_per_cent_of_its_own_timers(tmp_path):
    text = run_timed_job(tmp_path, 200)
    (job,) = report(tmp_path / "r")["jobs"]
    timers = [json.loads((tmp_path / f"timers-{rank}").read_text()) for rank in (0, 1)]
    pairs = [sorted(pair) for pair in zip(*(own["allreduces"] for own in timers), strict=True)]
    waiting_s = sum(late[0] - early[0] for early, late in pairs) / 2
    # On a busy machine the late rank loses its core inside the call, which is neither waiting nor transfer.
    unclear_s = sum(late[1] for _, late in pairs) / 2
    assert job["elapsed_s"] == pytest.approx(max(own["elapsed_s"] for own in timers), rel=0.03)
    assert job["mpi_s"] == pytest.approx(statistics.mean(own["mpi_s"] for own in timers), rel=0.03)
    assert job["imbalance_s"] == pytest.approx(waiting_s, abs=0.03 * waiting_s + unclear_s)
    assert job["straggler"] == 1
    # Where other programs take its cores, the waiting may be put down to that.
    assert "rank-imbalance: Rank 1 is the straggler" in text or job["budget"]["queued_pct"] >= MIN_QUEUED_PCT
    alerts, heading, rest = text.partition("── nvtop-py")
    # On a busy machine the job lasts until its stacks are in, and the alert is then updated with the cause.
    assert all(re.search(" started: | updated: | ended at ", line) for line in alerts.splitlines()), alerts
    assert heading + rest == nvtop_py("report", tmp_path / "r").stdout


def test_a_job_shorter_than_a_tick_has_exact_counts_and_its_memory_and_files(tmp_path):
    run_timed_job(tmp_path, 3)
    (job,) = report(tmp_path / "r")["jobs"]
    assert (job["program"], job["ranks_per_node"], job["usage_sampled"]) == ("timed_job.py", [2, 2], False)
    assert calls_and_bytes(job, "Allreduce") == (6, 6 * 800)
    assert job["written_bytes"] == pytest.approx(2 * 5_000_000, rel=0.01)
    rank, node = job["resident"]["per_rank"], job["resident"]["per_node"]
    assert (rank["peak_at"], rank["peak_bytes"] - rank["mean_bytes"]) == (
        "rank 1",
        pytest.approx(50 * MIB, rel=0.1),
    )
    assert 300 * MIB < node["peak_bytes"] < 450 * MIB < job["virtual"]["per_node"]["peak_bytes"]


def test_a_job_whose_rank_is_killed_still_gets_its_summary(tmp_path):
    text = run_timed_job(tmp_path, 10, "crash", status=9)
    (job,) = report(tmp_path / "r")["jobs"]
    assert "failed with exit status 9" in text
    assert "Rank 1 died first" in text.replace("\n", " ")
    assert (calls_and_bytes(job, "Allreduce"), job["ranks"][1]["died"]) == ((20, 16_000), True)


def test_a_job_that_hangs_until_it_is_killed_shows_the_call_that_never_returned(tmp_path):
    program = (
        "from mpi4py import MPI; import os, time\n"
        "if MPI.COMM_WORLD.rank: time.sleep(4); os.kill(os.getpid(), 9)\n"
        "MPI.COMM_WORLD.Barrier()"
    )
    job = MPICH_5.command(2, MPICH_5.python, "-c", program)
    nvtop_py("run", "--record", tmp_path / "r", "--", *job, status=9)
    (job,) = report(tmp_path / "r")["jobs"]
    top = job["functions"][0]
    assert (top["name"], top["calls"], [rank["call"] for rank in job["ranks"]]) == (
        "Barrier",
        1,
        ["Barrier", None],
    )
    assert 3 / 2 < top["mean_s"] < 6 / 2  # a death is dated to the sample before it
    assert sum(row["time_pct"] for row in job["functions"]) == pytest.approx(job["mpi_pct"], abs=0.01)


def test_a_deadlock_that_is_killed_counts_each_call_once_and_is_not_called_mpi_bound(tmp_path):
    program = (
        f"from mpi4py import MPI; import signal; world = MPI.COMM_WORLD; {GIVE_WAY}\n"
        "world.Barrier(); signal.alarm(6); world.Recv(bytearray(1), 1 - world.rank)"
    )
    job = MPICH_5.command(2, MPICH_5.python, "-c", program)
    nvtop_py("run", "--record", tmp_path / "r", "--", *job, status=14)
    summary = report(tmp_path / "r", "--stall", 3)
    assert calls_and_bytes(summary["jobs"][0], "Recv") == (2, 0)
    assert {finding["id"] for finding in summary["findings"]} == {"rank-stalled"}


def test_waiting_in_finalize_for_a_rank_that_still_works_is_imbalance_and_not_start_up():
    program = "from mpi4py import MPI; import time; time.sleep(4 * MPI.COMM_WORLD.rank)"
    text = nvtop_py("run", "--", *MPICH_5.command(2, MPICH_5.python, "-c", program)).stderr
    assert "rank-imbalance: Rank 1 is the straggler" in text


def test_run_sums_up_its_own_jobs_and_not_a_neighbours(tmp_path):
    job = [MPICH_5.python, PROGRAMS / "timed_job.py"]
    twice = "; ".join(" ".join(MPICH_5.command(2, *job, steps, tmp_path)) for steps in (2, 30))
    with MPICH_5.start(1, *job, 10_000, tmp_path) as neighbour:
        try:
            text = nvtop_py("run", "--record", tmp_path / "r", "--", "sh", "-c", twice).stderr
        finally:
            neighbour.terminate()
    jobs = report(tmp_path / "r")["jobs"]
    assert sorted(calls_and_bytes(job, "Allreduce")[0] for job in jobs) == [4, 60]
    assert "1 more job" in text


def test_link_bytes_are_exact_for_a_job_that_moves_them_at_once_and_ends(tmp_path):
    driver = StandIn(tmp_path, "a100x4")
    # The stand-in's counters follow its file, so the job moves bytes by swapping in a later state.
    before = (driver.root / "machine").read_text()
    with driver.changing() as machine:
        link = machine.gpus[2].links[5]
        link.bytes = (link.bytes[0] + 7 * 2**30, link.bytes[1] + 2**20)
    (driver.root / "machine").rename(tmp_path / "after")
    (driver.root / "machine").write_text(before)
    job = ["mv", tmp_path / "after", driver.root / "machine"]
    text = nvtop_py("run", "--record", tmp_path / "r", "--", *job, env=driver.environment).stderr
    links = report(tmp_path / "r")["links"]
    moved = [
        (link["gpu"], link["link"], link["tx_bytes"], link["rx_bytes"]) for link in links if link["tx_bytes"]
    ]
    assert moved == [(2, 5, 7 * 2**30, 2**20)]
    assert "47 stayed idle" in text
    assert "any job" in text


def test_a_program_without_mpi_or_gpus_gets_a_summary_that_invents_nothing(tmp_path):
    job = [sys.executable, "-c", "import os, time; time.sleep(0.5); os.abort()"]
    result = nvtop_py("run", "--record", tmp_path / "r", "--", *job, status=134)
    summary = report(tmp_path / "r")
    assert "killed by SIGABRT" in result.stderr
    assert summary["elapsed_s"] > 0.5
    assert [job["mpi_s"] for job in summary["jobs"] if job["mpi_s"] is not None] == []


def test_gromacs_gives_the_full_report(tmp_path):
    require_programs("gmx", "gmx_mpi")
    summary = report(record_gromacs(tmp_path, steps=200))
    (job,) = summary["jobs"]
    wall_s = float((tmp_path / "md.log").read_text().split("Time:")[-1].split()[1])
    assert (job["program"], job["size"], summary["exit_status"]) == ("gmx_mpi", 2, 0)
    assert 0 < job["imbalance_s"] <= job["mpi_s"] < job["elapsed_s"] > wall_s
    assert {"Sendrecv", "Alltoall"} <= {function["name"] for function in job["functions"]}
    assert job["written_bytes"] >= (tmp_path / "confout.gro").stat().st_size
    assert None not in (
        job["io_s"],
        job["threads_per_rank"],
        *job["resident"].values(),
        *job["virtual"].values(),
    )


def test_a_script_of_several_steps_is_not_named_after_its_first(tmp_path):
    script = tmp_path / "night.sh"
    script.write_text(f"sleep 3\n{sys.executable} -c 'import time; time.sleep(3)'\n")
    assert "nvtop-py · night.sh · " in nvtop_py("run", "--", "sh", script).stderr
