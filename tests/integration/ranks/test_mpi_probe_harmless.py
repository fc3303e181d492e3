"""The job comes first: whatever it does, and wherever it runs, the probe changes nothing."""

import os
import subprocess
from pathlib import Path

import pytest

from nvtop_py.collectors.probes import probe_path
from tests.support.mpi_installs import EVERY_MPI, MPICH_5, OPEN_MPI_5
from tests.support.paths import PROGRAMS, VENV
from tests.support.rank_watch import RankWatch, counts, finished_jobs
from tests.support.requirements import in_namespaces

TWO_FAMILIES = pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
WITHOUT_FILES = {"OMPI_MCA_btl": "self", "PMIX_MCA_gds": "hash"}  # Open MPI itself then needs no /dev/shm


def awkward(mpi, ranks, case, **how):
    return mpi.run(ranks, mpi.compile("mpi_awkward.c"), case, **how)


def build_stranger(path, *flags):
    subprocess.run(["cc", PROGRAMS / "mpi_stranger.c", "-o", path, *flags], check=True)
    return path


@TWO_FAMILIES
@pytest.mark.parametrize(("case", "calls"), [("threads", 4 * 20000), ("many_threads", 200 * 100)])
def test_threads_lose_no_count(mpi, case, calls):
    awkward(mpi, 1, case)
    (job,) = finished_jobs()
    assert counts(job)["Bcast"] == (calls, calls // 20 * (2**20 - 1))
    assert job.totals().mpi_s[0] <= job.totals().elapsed_s[0]


@TWO_FAMILIES
def test_threads_may_be_in_collectives_at_once(mpi):
    assert awkward(mpi, 2, "collective_threads") == "sum 4\n"
    (job,) = finished_jobs()
    assert counts(job)["Allreduce"] == (202, 808)


def test_a_thread_may_free_a_datatype_that_another_is_receiving_with(tmp_path):
    program = MPICH_5.compile("mpi_awkward.c")
    with RankWatch() as watch, MPICH_5.start(1, program, "free_type_threads", cwd=tmp_path) as launcher:
        try:
            watch.until(lambda job: "Send" in counts(job) and job.calls.age_s[0] > 0.2)
        finally:
            (tmp_path / "finish").touch()
        assert watch.through(launcher) == "sum 1\n"
    assert counts(watch.job)["Recv"] == (2, None)


@pytest.mark.parametrize("case", ["fork", "close"])
def test_a_rank_lives_on_when_its_child_exits_or_its_descriptors_close(case, tmp_path):
    with (
        RankWatch() as watch,
        MPICH_5.start(1, MPICH_5.compile("mpi_awkward.c"), case, cwd=tmp_path) as launcher,
    ):
        try:
            assert watch.until(lambda job: "Barrier" in counts(job)).states == "r"
        finally:
            (tmp_path / "finish").touch()
        assert watch.through(launcher) == "sum 1\n"
    assert watch.job.states == "e"


@pytest.mark.parametrize("mpi", EVERY_MPI, ids=str)
def test_messages_above_two_gibibytes_are_counted(mpi):
    awkward(mpi, 1, "huge")
    assert counts(finished_jobs()[0])["Bcast"] == (2, 6 * 2**30)


@pytest.mark.parametrize("mpi", EVERY_MPI, ids=str)
def test_mistakes_are_reported_once_and_for_the_programs_own_call(mpi):
    reported = awkward(mpi, 1, "mistakes")
    assert reported.count("class") == 5
    assert reported == awkward(mpi, 1, "mistakes", probed=False)
    assert counts(finished_jobs()[0])["Send"][0] == 4


@pytest.mark.parametrize("tool_first", [True, False])
def test_a_second_preloaded_tool_and_the_probe_both_see_each_call(tool_first, tmp_path):
    tool = build_stranger(tmp_path / "tool.so", "-DTOOL", "-shared", "-fPIC", f"-I{VENV}/include")
    preloads = [str(tool), str(probe_path("mpi"))][:: 1 if tool_first else -1]
    assert awkward(MPICH_5, 1, "plain", LD_PRELOAD=":".join(preloads)) == "the tool saw Allreduce\nsum 1\n"
    assert counts(finished_jobs()[0])["Allreduce"] == (1, 4)


def test_two_copies_of_the_probe_report_once(tmp_path):
    copy = tmp_path / "copy.so"
    copy.write_bytes(probe_path("mpi").read_bytes())
    assert awkward(MPICH_5, 1, "plain", LD_PRELOAD=f"{copy}:{probe_path('mpi')}") == "sum 1\n"
    (job,) = finished_jobs()
    assert counts(job)["Allreduce"] == (1, 4)


def test_an_unknown_mpi_runs_untouched(tmp_path):
    library = build_stranger(tmp_path / "libmpi.so", "-DLIBRARY", "-shared", "-fPIC")
    program = build_stranger(tmp_path / "program", library)
    assert subprocess.check_output([program], env=MPICH_5.environment(probed=True)) == b"42\n"
    assert finished_jobs() == []


def test_a_program_without_mpi_leaves_no_trace():
    script = "echo $(echo forked) | cat; exit 3"
    done = subprocess.run(["bash", "-c", script], env=MPICH_5.environment(probed=True), capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, b"forked\n", b"")
    assert os.listdir(os.environ["NVTOP_PY_PROBE_DIR"]) == []


def test_a_folder_that_cannot_be_made_costs_only_the_report(tmp_path):
    assert awkward(MPICH_5, 2, "plain", NVTOP_PY_PROBE_DIR=tmp_path / "no" / "such") == "sum 4\n"


@pytest.mark.parametrize("mount", ["-o size=8k none /dev/shm", "none /dev"], ids=["full", "missing"])
def test_a_job_runs_whatever_the_state_of_shared_memory(mount, tmp_path):
    null = tmp_path / "null"  # an empty /dev would not do for MPI itself
    null.touch()
    script = f"""
        mount --bind /dev/null {null} && mount -t tmpfs {mount} && touch /dev/null
        mount --bind {null} /dev/null && "$@" && find /dev -name 'mpi-*'
    """
    command = in_namespaces(script, OPEN_MPI_5.compile("mpi_awkward.c"), "plain")
    environment = OPEN_MPI_5.environment(probed=True, NVTOP_PY_PROBE_DIR="", **WITHOUT_FILES)
    assert subprocess.check_output(command, env=environment, text=True) == "sum 1\n"


def test_a_limit_on_file_size_does_not_kill_the_job():
    command = ["sh", "-c", 'ulimit -f 64 && exec "$@"', "sh", OPEN_MPI_5.compile("mpi_awkward.c"), "plain"]
    environment = OPEN_MPI_5.environment(probed=True, **WITHOUT_FILES)
    assert subprocess.check_output(command, env=environment, text=True) == "sum 1\n"
    assert not any(Path(os.environ["NVTOP_PY_PROBE_DIR"]).iterdir())
