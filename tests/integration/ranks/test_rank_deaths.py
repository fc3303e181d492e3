"""One rank dies and its launcher kills the others between two ticks. The stream tells which was first."""

import glob
import os
import signal
import subprocess
import sys
import time

import pytest

from nvtop_py.collectors.ranks import exit_watcher
from nvtop_py.collectors.ranks.exit_watcher import ExitWatcher
from nvtop_py.collectors.ranks.probed_ranks import ProbedRanks
from nvtop_py.collectors.source import Moment
from nvtop_py.model.messages import Layout
from tests.support.mpi_installs import MPICH_5, OPEN_MPI_5
from tests.support.processes import eventually

KERNEL_KEEPS_THE_STATUS = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15)
# Open MPI otherwise waits a second between its signals.
QUICKLY = {"PRTE_MCA_odls_base_sigkill_timeout": 0}


@pytest.fixture
def source():
    source = ProbedRanks()
    yield source
    source.close()


def ranks_of(source):
    return source.read(Moment(time.monotonic(), time.time(), True, Layout())).layout.ranks


def ended_ranks(source):
    """A launcher need not wait for the ranks that it kills."""
    eventually(lambda: all(rank.ended_wall_s for rank in ranks_of(source)))
    return ranks_of(source)


def start(mpi, folder, *arguments):
    return mpi.start(3, mpi.compile("mpi_death.c"), *arguments, cwd=folder, **QUICKLY)


def open_pidfds():
    return sum("pidfd" in os.path.realpath(path) for path in glob.glob("/proc/self/fd/*"))


def assert_status(rank, expected):
    possible = [expected] if KERNEL_KEEPS_THE_STATUS else [expected, (None, None)]
    assert (rank.signal, rank.exit_code) in possible


@pytest.mark.parametrize(
    ("mpi", "arguments", "status"),
    [
        (MPICH_5, ["kill"], (signal.SIGKILL, None)),
        (MPICH_5, ["kill", "fork"], (signal.SIGKILL, None)),
        (MPICH_5, ["exit"], (None, 3)),
        (OPEN_MPI_5, ["kill", "fork"], (signal.SIGKILL, None)),
        (OPEN_MPI_5, ["crash"], (signal.SIGSEGV, None)),
    ],
    ids=str,
)
def test_the_first_death_is_known_though_no_tick_saw_the_job_alive(mpi, arguments, status, source, tmp_path):
    assert ranks_of(source) == ()
    started_s, before = time.time(), open_pidfds()
    job = start(mpi, tmp_path, *arguments)
    # The status of a rank that is gone before the watcher's thread first gets a core cannot be known.
    eventually(lambda: open_pidfds() >= before + 3)
    (tmp_path / "go").touch()
    job.communicate()
    first, *others = sorted(ended_ranks(source), key=lambda rank: rank.ended_wall_s)
    assert (first.rank, first.abort_code) == (1, None)
    assert started_s < first.ended_wall_s < others[0].ended_wall_s < others[1].ended_wall_s < time.time()
    assert_status(first, status)


def test_a_collector_that_starts_after_the_job_sees_its_deaths(source, tmp_path):
    with start(MPICH_5, tmp_path, "kill") as launcher:
        try:
            while len(os.listdir(os.environ["NVTOP_PY_PROBE_DIR"])) < 3 or len(ranks_of(source)) < 3:
                assert launcher.poll() is None
                time.sleep(0.05)
            assert {(rank.ended_wall_s, rank.signal) for rank in ranks_of(source)} == {(None, None)}
        finally:
            killed_s = time.time()
            (tmp_path / "go").touch()
        launcher.communicate()
    first = min(ended_ranks(source), key=lambda rank: rank.ended_wall_s)
    assert first.rank == 1
    assert first.ended_wall_s > killed_s
    assert_status(first, (signal.SIGKILL, None))


@pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
def test_the_rank_that_called_abort_comes_first(mpi, source, tmp_path):
    (tmp_path / "go").touch()
    ranks_of(source)
    start(mpi, tmp_path, "abort").communicate()
    ranks = ended_ranks(source)
    assert [rank.abort_code for rank in ranks] == [None, 7, None]
    assert min(ranks, key=lambda rank: rank.ended_wall_s).rank == 1


def test_deaths_that_nobody_watched_are_unknown(source, tmp_path):
    (tmp_path / "go").touch()
    start(MPICH_5, tmp_path, "kill").communicate()
    assert [(rank.ended_wall_s, rank.signal, rank.exit_code) for rank in ranks_of(source)] == [
        (None,) * 3
    ] * 3


def test_a_kernel_without_pidfds_still_gives_the_signal_of_a_zombie(monkeypatch):
    monkeypatch.setattr(exit_watcher, "_PIDFD_OPEN", -1)
    watcher = ExitWatcher("mpi-")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        watcher.follow("mpi-1", process.pid)
        process.terminate()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert watcher.ending("mpi-1") == (None, signal.SIGTERM)
    watcher.close()
