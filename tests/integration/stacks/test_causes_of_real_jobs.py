"""Real jobs that nobody prepared, watched as a user would."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from nvtop_py.collectors.stacks.helper import take_stacks
from nvtop_py.collectors.stacks.python_sampler import share_collecting_garbage
from nvtop_py.collectors.stacks.scheduling import SchedulingReader
from nvtop_py.model.requests import TakeStacks
from nvtop_py.processes.scheduling import shares_between
from nvtop_py.stacks.causes import why_gpu_idles, why_late
from nvtop_py.stacks.stalls import state_of
from tests.support.commands import NVTOP_PY, nvtop_py, report, status_json
from tests.support.mpi_installs import MPICH_4
from tests.support.planted_causes import line_of, planted, slow_loader, watch
from tests.support.processes import eventually, terminate_tree
from tests.support.requirements import program
from tests.support.serving import serving
from tests.support.terminal import Terminal


def on_one_core(pids):
    """So that whatever else the machine does slows all of them alike."""
    for pid in pids:
        os.sched_setaffinity(pid, {min(os.sched_getaffinity(0))})


@pytest.mark.parametrize(
    ("language", "cause", "function", "source", "line"),
    [
        ("c", "more-work", "refine_mesh", "planted_causes.c", "SPIN(3 * STEP / 2)"),
        ("fortran", "more-work", "refine_mesh", "planted_causes.f90", "0.25d0"),
        ("python", "garbage-collection", "tidy_up", "planted_causes.py", "gc.collect()"),
    ],
)
def test_the_cause_and_the_line_of_the_extra_time_are_found(
    language, cause, function, source, line, tmp_path
):
    with planted(language, cause, tmp_path) as pids:
        on_one_core(pids)
        peer, late = take_stacks(TakeStacks(1, tuple(pids), 3))
    why = why_late(late, [peer])
    assert (why.cause, why.where.function, why.where.line) == (cause, function, line_of(source, line))


def test_garbage_collection_is_found_in_a_python_without_symbols():
    """As Debian's and Ubuntu's are."""
    script = "import gc\nheap = [[n] for n in range(300_000)]\nprint(flush=True)\nwhile True: gc.collect()"
    python = subprocess.Popen([program("/usr/bin/python3"), "-c", script], stdout=subprocess.PIPE)
    try:
        python.stdout.readline()
        (process,) = take_stacks(TakeStacks(1, (python.pid,), 3))
    finally:
        terminate_tree(python)
    assert process.activity == "garbage-collection"


def test_a_crash_while_asking_for_garbage_collection_costs_only_that_reading(monkeypatch):
    """pystack now and then crashes on a running Python 3.12."""
    monkeypatch.setattr(
        "pystack.engine.get_process_threads", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    )
    assert share_collecting_garbage(os.getpid()) == 0


def test_a_rank_that_keeps_writing_is_moving(tmp_path):
    with planted("c", "long-checkpoint", tmp_path) as pids:
        eventually((tmp_path / "checkpoint").exists)
        assert state_of(take_stacks(TakeStacks(1, (pids[1],), 1))[0]) == "moving"


def test_a_data_loaders_worker_is_followed_to_its_function():
    with slow_loader("cpu") as pid:
        (process,) = take_stacks(TakeStacks(1, (pid,), 1))
    why = why_gpu_idles(process)
    assert (why.cause, process.workers, why.where.function) == ("data-loader", 1, "decode_image")


def test_a_hung_ddp_job_on_gloo_is_stalled_by_the_rank_that_differs(tmp_path):
    with planted("gloo", "stuck", tmp_path) as pids:
        finding = next(f for _, _, findings in watch(pids, 90, stall_s=3) for f in findings if f.where)
    assert (finding.id, finding.severity, finding.ranks, finding.cause) == (
        "rank-stalled",
        "warning",
        (1,),
        "blocked",
    )
    assert finding.where.line == line_of("planted_causes.py", "open(path")


def test_the_screen_shows_stacks_and_next_mornings_report_still_has_the_line(tmp_path):
    line = f"write_checkpoint (planted_causes.c:{line_of('planted_causes.c', 'open(path')})"
    job = MPICH_4.command(2, MPICH_4.compile("planted_causes.c", "-g", "-O2"), "stuck")
    command = [*NVTOP_PY, "run", "--stall=2", "--record=night.zst", "--", *job]
    with Terminal(command, cwd=tmp_path, size=(120, 40)) as terminal:
        terminal.wait_for("it is blocked on pipe")
        terminal.press("s")
        terminal.wait_for(line)
        terminal.press("4", "enter")
        terminal.wait_for("1 process ·")
        terminal.press("ctrl+c")
        terminal.wait_exit()
    (stall,) = (f for f in report(tmp_path / "night.zst")["findings"] if f["id"] == "rank-stalled")
    assert (stall["ranks"], stall["cause"], stall["where"]["function"]) == (
        [1],
        "blocked",
        "write_checkpoint",
    )
    text = " ".join(nvtop_py("report", "--full", tmp_path / "night.zst").stdout.split())
    assert line in text and "gdb" not in text


@pytest.mark.parametrize(("flags", "where"), [([], "write_checkpoint"), (["--no-stacks"], None)])
def test_a_job_that_records_itself_keeps_the_place_of_its_hang(flags, where, tmp_path):
    wrap = [*NVTOP_PY, "wrap", "--record", tmp_path / "nodes", *flags, "--"]
    job = MPICH_4.command(2, *wrap, MPICH_4.compile("planted_causes.c", "-g", "-O2"), "stuck")

    def stalls():
        findings = report(tmp_path / "nodes", "--stall=18")["findings"]
        return [f for f in findings if f["id"] == "rank-stalled" and (f["where"] or not where)]

    launcher = subprocess.Popen(job, cwd=tmp_path)
    try:
        time.sleep(18)  # stacks are taken after 10 s
        stall = eventually(stalls, pause_s=2)[0]
    finally:
        terminate_tree(launcher)
    assert (stall["ranks"], stall["where"] and stall["where"]["function"]) == ([1], where)


@pytest.mark.parametrize(("listen", "where"), [("{}/socket", "write_checkpoint"), ("127.0.0.1:0", None)])
def test_a_server_takes_stacks_only_if_other_users_cannot_read_them(listen, where, tmp_path):
    job = MPICH_4.command(
        2, *NVTOP_PY, "wrap", "--", MPICH_4.compile("planted_causes.c", "-g", "-O2"), "stuck"
    )
    with serving("--listen", listen.format(tmp_path), "--stall=12", scenario=None) as (_, address):

        def stalls():
            findings = status_json("--connect", address, "--stall=12")["findings"]
            return [f for f in findings if f["id"] == "rank-stalled" and (f["where"] or not where)]

        launcher = subprocess.Popen(job, cwd=tmp_path)
        try:
            time.sleep(12)  # stacks are taken after 4 s
            stall = eventually(stalls)[0]
        finally:
            terminate_tree(launcher)
    assert (stall["ranks"], stall["where"] and stall["where"]["function"]) == ([1], where)


def test_a_queued_process_is_told_behind_whom_and_whether_its_cgroup_throttles_it(tmp_path, monkeypatch):
    monkeypatch.setenv("NVTOP_PY_SYSTEM_ROOT", str(tmp_path))
    (tmp_path / "sys/fs/cgroup/cpu").mkdir(parents=True)
    spinners = [psutil.Popen(["yes"], stdout=subprocess.DEVNULL) for _ in range(2)]
    reader, pids = SchedulingReader(name_files=True), [spinner.pid for spinner in spinners]

    def read(times_throttled):
        for folder in ("sys/fs/cgroup", "sys/fs/cgroup/cpu"):  # versions 2 and 1
            (tmp_path / folder / "cpu.stat").write_text(f"nr_periods 9\nnr_throttled {times_throttled}\n")
        return reader.read(pids, time.monotonic())[0]

    try:
        on_one_core(pids)
        row = eventually(lambda: (row := read(0)).behind and row, pause_s=0.3)
        time.sleep(0.3)
        assert (row.throttled, read(5).throttled) == (False, True)
        assert f"yes (pid {pids[1]})" in row.behind
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def test_time_queued_behind_the_monitor_itself_does_not_count():
    spinner, helper = (psutil.Popen(["yes"], stdout=subprocess.DEVNULL) for _ in range(2))
    reader = SchedulingReader(name_files=False)
    try:
        on_one_core([spinner.pid, helper.pid])
        (before,) = reader.read([spinner.pid], time.monotonic(), [helper.pid])
        helper_s = sum(helper.cpu_times()[:2])
        eventually(lambda: sum(helper.cpu_times()[:2]) > helper_s + 0.5)
        (after,) = reader.read([spinner.pid], time.monotonic(), [helper.pid])
    finally:
        for process in (spinner, helper):
            process.kill()
            process.wait()
    # Other tests may hold it up too, and that time does count.
    queued_s = (after.queued_us - before.queued_us) / 1e6
    assert 100 * shares_between(before, after, 100).queued <= queued_s - 0.4
    assert f"yes (pid {helper.pid})" not in after.behind
