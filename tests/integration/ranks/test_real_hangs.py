"""Real MPI jobs that stand still, under the real probe."""

import os
import re
import signal

import pytest

from tests.support.job_json import job_json
from tests.support.job_watch import JobWatch
from tests.support.mpi_installs import GIVE_WAY, MPICH_5, OPEN_MPI_5

BOTH = pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
SECONDS = r"[\d.]+ s"


def stall(mpi, ranks, story, pattern, *options):
    """The finding, once its summary matches."""
    with JobWatch() as watch:
        watch.session.stall_s = 1.0
        watch.start(mpi, ranks, *options, mpi.compile("stories.c"), story)
        watch.until(
            lambda: re.fullmatch(pattern, getattr(watch.findings().get("rank-stalled"), "summary", ""))
        )
        return watch.findings()["rank-stalled"], job_json(watch.jobs()[0])


@BOTH
def test_the_rank_that_stays_away_from_an_allreduce_is_named(mpi):
    finding, job = stall(mpi, 3, "absent", rf"2 ranks in Allreduce for {SECONDS}; rank 1 has not arrived\.")
    assert finding.severity == "warning"
    assert [rank["call"] for rank in job["ranks"]] == ["Allreduce", None, "Allreduce"]
    assert "`nvtop-py stacks` shows where rank 1 is" in finding.advice and finding.ranks == (1,)


def test_only_the_members_of_a_communicator_can_be_missing_from_it():
    pattern = rf"Rank 0 in Allreduce for {SECONDS}; rank 2 has not arrived\."
    finding, _ = stall(MPICH_5, 4, "absent-from-half", pattern)
    assert finding.severity == "info"


@BOTH
def test_a_cycle_of_receives_is_a_deadlock(mpi):
    steps = ", ".join(f"rank {rank} waits in Recv for rank {(rank + 1) % 3}" for rank in range(3))
    finding, _ = stall(mpi, 3, "receives", rf"Deadlock for {SECONDS}: {steps}\.")
    assert finding.severity == "critical"


def test_a_rank_that_is_stopped_inside_an_exchange_is_no_deadlock(tmp_path):
    program = (
        f"from mpi4py import MPI; import os, time; world = MPI.COMM_WORLD; {GIVE_WAY}\n"
        f"while world.rank and not os.path.exists('{tmp_path}/go'): time.sleep(0.1)\n"
        "world.Sendrecv(b'x', 1 - world.rank, 0, bytearray(1), 1 - world.rank)\n"
        "world.Sendrecv(b'x', 1 - world.rank, 0, bytearray(1), 1 - world.rank)"
    )
    with JobWatch() as watch:
        watch.session.stall_s = 6.0
        watch.start(MPICH_5, 2, MPICH_5.python, "-c", program)
        watch.until(lambda: watch.jobs() and watch.jobs()[0].current.age_s[0] > 0.5)
        pid = watch.jobs()[0].rank_row(0).pid
        os.kill(pid, signal.SIGSTOP)
        try:
            (tmp_path / "go").touch()
            watch.until(lambda: watch.jobs()[0].current.age_s.min() > 6)
            finding = watch.findings()["rank-stalled"]
        finally:
            os.kill(pid, signal.SIGCONT)
    assert re.fullmatch(
        rf"Rank 1 in Sendrecv for {SECONDS}; rank 0 has not arrived: it is suspended by a signal\.",
        finding.summary,
    )
    assert (finding.severity, finding.cause, finding.ranks) == ("warning", "suspended", (0,))


def test_a_receive_against_a_barrier_is_a_deadlock():
    steps = "rank 0 waits in Recv for rank 1, rank 1 waits in Barrier for rank 0"
    stall(MPICH_5, 2, "receive-and-barrier", rf"Deadlock for {SECONDS}: {steps}\.")


def test_a_killed_rank_is_named_as_dead():
    pattern = rf"Rank 0 in Recv for {SECONDS}; rank 1 died\."
    finding, job = stall(OPEN_MPI_5, 2, "killed", pattern, "--runtime-options", "recoverable")
    assert finding.severity == "critical"
    assert [rank["state"] for rank in job["ranks"]] == ["running", "died"]
    assert job["straggler"] is None


def test_a_loop_of_failed_polls_stands_still_too():
    stall(MPICH_5, 2, "polling", rf"Rank 0 in Test for {SECONDS}; rank 1 has not arrived\.")


def test_a_rank_that_waits_in_finalize_waits_for_those_that_are_not_there():
    stall(OPEN_MPI_5, 2, "finalize-early", rf"Rank 0 in Finalize for {SECONDS}; rank 1 has not arrived\.")


def test_threads_that_listen_for_good_are_no_deadlock_while_their_ranks_get_on():
    with JobWatch() as watch:
        watch.session.stall_s = 12.0
        watch.start(MPICH_5, 2, MPICH_5.compile("stories.c"), "listener")
        watch.until(lambda: watch.jobs() and watch.jobs()[0].current.age_s.min() > 12.5)
        assert "rank-stalled" not in watch.findings()


@pytest.mark.parametrize(
    ("story", "severity"),
    [("listener-beside-work", None), ("main-is-listener", "info"), ("receives-beside-work", "critical")],
)
def test_a_rank_with_a_working_thread_is_in_no_deadlock_unless_that_thread_may_not_call_mpi(story, severity):
    with JobWatch() as watch:
        watch.session.stall_s = 3.0
        watch.start(MPICH_5, 2, MPICH_5.compile("stories.c"), story)
        watch.until(lambda: watch.jobs() and watch.jobs()[0].current.age_s.min() > 7)
        assert getattr(watch.findings().get("rank-stalled"), "severity", None) == severity
        if story == "listener-beside-work":
            assert watch.jobs()[0].mpi_pct < 5
