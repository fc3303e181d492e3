"""The step of a real MPI job, and its end at a real cgroup's memory limit."""

import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from nvtop_py.pace.counters import NO_COUNTERS
from nvtop_py.pace.tracks import pace_of
from nvtop_py.recording.recording import Recording
from nvtop_py.reports.summary.log import RunLog
from tests.support.commands import NVTOP_PY, report
from tests.support.mpi_installs import MPICH_5
from tests.support.paths import PROGRAMS
from tests.support.processes import eventually
from tests.support.rank_watch import RankWatch
from tests.support.requirements import require_root

CGROUPS = Path("/sys/fs/cgroup")
LIMIT_BYTES = 300 * 2**20


def recorded(tmp_path, story, steps, before=(), flags=()):
    path, job = (
        tmp_path / "run.jsonl.zst",
        MPICH_5.command(2, MPICH_5.python, PROGRAMS / "wears_out.py", story, steps),
    )
    run = [*NVTOP_PY, "run", "--no-ui", "--record", path, *flags, "--", *before, *job]
    subprocess.run(run, env=MPICH_5.environment(), capture_output=True, timeout=100)
    return path


@pytest.fixture
def limited():
    """Gives the words that start a command in a new cgroup with a memory limit and no swap."""
    require_root()
    top = CGROUPS / "memory" if (CGROUPS / "memory").is_dir() else CGROUPS
    own = [line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line]
    folder = top.joinpath(*(path.lstrip("/") for path in own), f"nvtop-py-test-{uuid.uuid4().hex}")
    folder.mkdir()
    settings = {"limit_in_bytes": LIMIT_BYTES, "max": LIMIT_BYTES, "swappiness": 0, "swap.max": 0}
    for name, value in settings.items():
        if (file := folder / f"memory.{name}").exists():
            file.write_text(str(value))
    yield "sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "-"
    eventually(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


@pytest.mark.parametrize(("story", "source", "step_s"), [("steady", "calls", 0.05), ("marks", "marks", 0.1)])
def test_the_step_comes_from_marks_or_else_from_calls(tmp_path, story, source, step_s):
    log = RunLog()
    for _ in log.play(Recording(str(recorded(tmp_path, story, 240))).read()):
        pass
    (job,) = log.session.snapshot.ranks.jobs
    figures = pace_of(log.session.snapshot, job.members.id).whole_run
    assert (figures.pace_source, figures.step_s) == (source, pytest.approx(step_s, rel=0.03))


@pytest.mark.parametrize(
    ("story", "iteration_s"),
    [("chores", None), ("neighbours", None), ("twins", None), ("solver", 0.02 / 8.5)],
)
def test_the_probe_tells_the_main_loop_from_those_that_share_its_calls(story, iteration_s):
    def counted():
        counters = watch.session.snapshot.counters.get(0, NO_COUNTERS)
        return [each for each in counters.loops.values() if each.steps.steps >= 280]

    with RankWatch() as watch, MPICH_5.start(1, MPICH_5.compile("nested_loops.c"), story) as job:
        try:
            watch.until(lambda _: counted())
        finally:
            job.terminate()
    (loops,) = counted()
    assert loops.steps.mean_s == pytest.approx(0.02, rel=0.03)
    assert loops.iterations.mean_s == (iteration_s and pytest.approx(iteration_s, rel=0.05))


def test_reading_a_stack_leaves_no_library_loaded_and_errno_as_it_was():
    program = MPICH_5.compile("nested_loops.c")
    assert MPICH_5.run(1, program, "traces") == MPICH_5.run(1, program, "traces", probed=False) == "0 77\n"


@pytest.mark.alone  # a job of another test that fails before it is listed would take this kill for its own
def test_a_report_says_that_the_kernel_killed_a_rank_for_memory(tmp_path, limited):
    summary = report(recorded(tmp_path, "leaks", 400, limited))
    assert summary["out_of_memory"]
    assert "Rank 1 died first" in summary["verdict"] and "killed it for lack of memory" in summary["verdict"]


@pytest.mark.alone  # for the same reason
def test_without_the_probe_it_still_tells_of_the_kill(tmp_path, limited):
    summary = report(recorded(tmp_path, "leaks", 400, limited, ["--no-mpi-probe"]))
    assert "the kernel killed a process for lack of memory" in summary["verdict"]


@pytest.fixture
def starving_neighbour(limited):
    """The kernel kills a process of another cgroup for memory about once a second."""
    loop = f"while :; do {sys.executable} -c 'b\"x\" * {2 * LIMIT_BYTES}'; echo $?; sleep 1; done"
    words = [*limited, "sh", "-c", loop]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as shell:
        try:
            assert shell.stdout.readline() == b"137\n"
            yield
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.alone  # for the same reason
@pytest.mark.parametrize(("flags", "said"), [([], "killed by SIGKILL"), (["--no-mpi-probe"], "The job ")])
def test_another_sigkill_is_not_put_down_to_a_neighbours_lack_of_memory(
    tmp_path, starving_neighbour, flags, said
):
    summary = report(recorded(tmp_path, "is-killed", 400, flags=flags))
    assert summary["exit_status"] and said in summary["verdict"]
    assert not summary["out_of_memory"] and "memory" not in summary["verdict"]
