"""What the probe counts, in real jobs on every MPI."""

import re
import subprocess

import pytest

from nvtop_py.collectors.probes import probe_path
from nvtop_py.model.ranks import ANY_PEER, NO_CALL
from tests.support.commands import nvtop_py, report
from tests.support.mpi_installs import (
    EVERY_MPI,
    INTEL_MPI,
    MPI_5_ABI,
    MPICH_4,
    MPICH_5,
    OPEN_MPI_4,
    OPEN_MPI_5,
    WITH_FORTRAN,
    WITH_MPI4PY,
)
from tests.support.paths import PROGRAMS
from tests.support.rank_watch import RankWatch, counts, finished_jobs

# These need a second job, or stand in for Init.
NOT_IN_EVERY_CALL = {
    "Init_thread",
    "Comm_spawn",
    "Comm_spawn_multiple",
    "Comm_accept",
    "Comm_connect",
}
MPI_4 = re.compile(r"Isendrecv.*|Pready.*|Parrived|(?!(Send|Bsend|Ssend|Rsend|Recv)_).*_init")
LARGE_COUNTS = [(mpi, ("-DLARGE",)) for mpi in (MPICH_5, MPI_5_ABI, INTEL_MPI, MPICH_4)]


@pytest.mark.parametrize(("mpi", "flags"), [(mpi, ()) for mpi in EVERY_MPI] + LARGE_COUNTS, ids=str)
def test_every_function_is_counted_exactly(mpi, flags, tmp_path):
    mpi.run(2, mpi.compile("mpi_every_call.c", *flags), cwd=tmp_path)
    made = {}
    for line in (line for path in tmp_path.glob("calls.?") for line in path.read_text().splitlines()):
        name, size = line.split()
        calls, total = made.get(name, (0, 0))
        made[name] = (calls + 1, total + int(size))
    (job,) = finished_jobs()
    assert counts(job) == made
    assert (job.members.program, job.states, job.members.size, job.members.source) == (
        "mpi_every_call",
        "ee",
        2,
        "probe",
    )
    absent = set(filter(MPI_4.fullmatch, job.function_names)) if mpi is OPEN_MPI_4 else set()
    assert set(job.function_names) - set(made) == NOT_IN_EVERY_CALL | absent
    # Four modes of three 12-byte sends; then persistent, Sendrecv, its replace form, Bsend, Isend, and inter.
    sent = 4 * 3 * 12 + 3 * 28 + 16 + 6 + 3 * 8 + 20 + 4
    if not absent:
        sent += 8 + 12 + 32  # Isendrecv, its replace form, and four partitions
    assert [list(column) for column in job.tables.traffic()] == [[0, 1], [1, 0], [sent, sent]]
    assert list(job.usage("sent_on_node_bytes")) == [sent, sent]
    in_files_s = sum(row.mean_s for row in job.tables.functions() if row.name.startswith("File_"))
    assert job.usage("io_us").mean() / 1e6 == pytest.approx(in_files_s, abs=1e-3)
    # Of 40 and of 12 bytes, on each rank.
    assert next(row.sizes for row in job.tables.functions() if row.name == "Allreduce") == [
        0,
        0,
        0,
        0,
        2,
        0,
        2,
    ]


@pytest.mark.parametrize("binding", ["-DHEADER", "-DMODULE", "-DF08"])
@pytest.mark.parametrize("mpi", WITH_FORTRAN, ids=str)
def test_fortran_calls_are_counted_once(mpi, binding):
    assert mpi.run(2, mpi.compile("mpi_bindings.F90", binding, "-fallow-argument-mismatch")) == "12\n"
    (job,) = finished_jobs()
    once = dict.fromkeys(("Init", "Wait", "Barrier", "Finalize"), (2, 0))
    assert counts(job) == once | {"Allreduce": (6, 240), "Irecv": (2, 32), "Send": (2, 32)}


@pytest.mark.parametrize("mpi", WITH_MPI4PY, ids=str)
def test_mpi4py_gets_the_same_answers_and_is_counted(mpi):
    program = (2, mpi.python, PROGRAMS / "mpi_from_python.py")
    answers = mpi.run(*program)
    assert answers.startswith("[[3, 3, 3, 3], [7, 7, 8, 8, 8], [0, 1], 'word', ")
    assert answers == mpi.run(*program, probed=False)
    (job,) = finished_jobs()
    counted = counts(job)
    assert [counted[name] for name in ("Allreduce", "Allgatherv", "Ialltoallv")] == [
        (2, 32),
        (2, 20),
        (6, 72),
    ]
    assert counted["Mprobe"] == (1, 0)
    assert counted["Mrecv"] == counted["Send"]
    assert job.members.program == "mpi_from_python.py"


def test_mpi4py_cannot_take_the_probe_for_its_mpi():
    exports = subprocess.run(
        ["nm", "-D", "--defined-only", probe_path("mpi")], capture_output=True, text=True
    )
    names = {line.split()[-1] for line in exports.stdout.splitlines()}
    assert "MPI_Init" in names
    assert "MPI_Get_version" not in names
    hooks = {name for name in names if not name.startswith(("MPI_", "PMPI_"))}
    assert hooks == {"__gmon_start__", "__asan_default_options", "nvtop_py_bind_mpi"}


@pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
def test_a_reused_handle_is_not_taken_for_its_last_communicator(mpi):
    mpi.run(2, mpi.compile("mpi_awkward.c"), "reuse")
    (job,) = finished_jobs()
    assert [list(column) for column in job.tables.traffic()] == [[0, 1], [1, 0], [24, 24]]


@pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
def test_a_reused_handle_is_not_taken_for_its_last_datatype(mpi):
    mpi.run(1, mpi.compile("mpi_awkward.c"), "reuse_types")
    assert counts(finished_jobs()[0])["Bcast"] == (4, 4 + 8 + 12 + 16)


@pytest.mark.parametrize("mpi", [MPICH_5, MPI_5_ABI, OPEN_MPI_5], ids=str)
def test_a_call_keeps_its_bytes_when_other_datatypes_are_freed_during_it(mpi):
    mpi.run(2, mpi.compile("mpi_awkward.c"), "free_other_types")
    (job,) = finished_jobs()
    assert counts(job)["Reduce"] == (2, 8)


@pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
def test_thousands_of_persistent_requests_keep_their_sizes(mpi):
    mpi.run(1, mpi.compile("mpi_awkward.c"), "many_requests")
    assert counts(finished_jobs()[0])["Start"] == (3500, sum(i % 7 for i in range(0, 7000, 2)))


def test_a_communicator_of_unknown_origin_keeps_the_ranks_collectives_in_step():
    MPICH_5.run(2, MPICH_5.compile("mpi_awkward.c"), "unseen_comm")
    (job,) = finished_jobs()
    assert (counts(job)["Allgather"], "Comm_dup" in counts(job)) == ((2, 8), False)
    assert list(job.tables.entered(0, job.members.ranks)) == [3, 3]  # Allgather, Allreduce and Finalize
    assert list(job.usage("sent_bytes")) == [4, 0]


def test_the_bytes_of_a_request_of_unknown_origin_are_unknown(tmp_path):
    command = MPICH_5.command(2, MPICH_5.compile("mpi_awkward.c"), "unseen_request")
    nvtop_py("run", "--no-ui", "--record", tmp_path / "run.zst", "--", *command)
    (job,) = report(tmp_path / "run.zst")["jobs"]
    moved = {row["name"]: (row["calls"], row["bytes"]) for row in job["functions"]}
    assert (moved["Start"], moved["Recv"]) == ((2, None), (2, 8))
    assert re.search(
        r"Start .* 2 +–$", nvtop_py("report", "--full", tmp_path / "run.zst").stdout, re.MULTILINE
    )


@pytest.mark.parametrize(
    ("case", "function", "peer"),
    [("Recv", "Recv", 1), ("any", "Recv", ANY_PEER), ("Wait", "Wait", 1), ("Test", "Test", 1)],
)
@pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
def test_a_stuck_rank_shows_its_call_and_its_peer_in_the_world(mpi, case, function, peer, tmp_path):
    with RankWatch() as watch, mpi.start(2, mpi.compile("mpi_awkward.c"), "stuck", case, cwd=tmp_path):
        try:
            job = watch.until(lambda job: len(job.members.ranks) == 2 and job.calls.age_s[0] > 0.5)
        finally:
            (tmp_path / "finish").touch()
    calls, shares = job.calls, job.shares(0.3)
    assert (job.function_names[calls.function[0]], calls.peer[0]) == (function, peer)
    assert calls.function[1] == NO_CALL
    assert next(row.mean_s for row in job.tables.functions() if row.name == function) > 0.4 / 2
    assert shares.wait[0] > 0.8
    assert shares.mpi[1] == 0


def test_a_rank_that_has_not_arrived_is_one_collective_behind(tmp_path):
    with (
        RankWatch() as watch,
        MPICH_5.start(2, MPICH_5.compile("mpi_awkward.c"), "stuck", "Barrier", cwd=tmp_path),
    ):
        try:
            job = watch.until(lambda job: len(job.members.ranks) == 2 and job.calls.sequence[0] == 2)
        finally:
            (tmp_path / "finish").touch()
    team = job.calls.group[0]
    assert job.groups[team].members() == [1, 0]
    assert list(job.tables.entered(team, job.members.ranks)) == [2, 1]


def test_a_killed_rank_keeps_its_counts_and_is_known_to_have_died():
    with MPICH_5.start(1, MPICH_5.compile("mpi_awkward.c"), "die") as launcher:
        launcher.communicate()
    (job,) = finished_jobs()
    assert (job.states, job.running, job.witnessed) == ("d", False, False)
    assert counts(job) == {"Init_thread": (1, 0), "Barrier": (1, 0)}
    assert job.totals().elapsed_s[0] >= job.totals().mpi_s[0] > 0


def test_a_job_between_two_ticks_still_has_its_memory_and_output():
    with RankWatch() as watch:
        watch.tick()
        MPICH_5.run(1, MPICH_5.compile("mpi_awkward.c"), "use", NVTOP_PY_RUN="mark")
        watch.tick()
    assert (watch.job.members.run, watch.job.witnessed) == ("mark", True)
    assert 64 * 2**20 < watch.job.usage("peak_resident_bytes")[0] < watch.job.usage("peak_virtual_bytes")[0]
    assert watch.job.usage("written_bytes")[0] == pytest.approx(64 * 2**20, rel=0.01)
    assert watch.job.usage("threads")[0] >= 1


def test_spawned_ranks_are_a_job_of_their_own():
    MPICH_5.run(1, MPICH_5.compile("mpi_awkward.c"), "spawn")
    parent, child = sorted(finished_jobs(), key=lambda job: job.members.id)
    assert counts(parent)["Comm_spawn"] == (1, 0)
    assert counts(child)["Sendrecv_replace"] == (1, 4)
    assert list(child.usage("sent_bytes")) == [0]  # its peer is no rank of its world
