"""`nvtop-py stacks` on real jobs, and the pause that completes a native stack."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from nvtop_py.collectors.options import Options
from nvtop_py.collectors.probes import probe_path
from nvtop_py.collectors.processes.proc_files import read_stat
from nvtop_py.collectors.source import Moment
from nvtop_py.collectors.stacks import paused_stack, refusals
from nvtop_py.collectors.stacks.helper import take_stacks
from nvtop_py.collectors.stacks.native_frames import NativeCode
from nvtop_py.collectors.stacks.source import StackSource
from nvtop_py.model.messages import Layout
from nvtop_py.model.requests import TakeStacks
from tests.support.commands import nvtop_py
from tests.support.paths import PROGRAMS
from tests.support.planted_causes import line_of, planted
from tests.support.processes import eventually
from tests.support.requirements import require_root

# Its frames need a register that /proc does not give, and the call through a pointer hides where that points.
SLEEPER = """
#include <unistd.h>
void nap(const char *password) { pause(); }
void outer(void) { void (*volatile call)(const char *) = nap; call("hunter2"); }
int main(void) { write(1, "!", 1); outer(); }
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("sleeper") / "sleeper"
    path.with_suffix(".c").write_text(SLEEPER)
    subprocess.run(["cc", "-g", path.with_suffix(".c"), "-o", path], check=True)
    return path


@contextmanager
def asleep(path):
    with subprocess.Popen([path], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.read(1)
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@pytest.fixture
def sleeper(built):
    with asleep(built) as process:
        yield process


def paused(pid):
    return paused_stack.paused_stack(pid, NativeCode(pid, {}))


def groups(*words, status=0):
    return json.loads(nvtop_py("stacks", "--json", "--window=0.3", *words, status=status).stdout)["groups"]


def answer(source, *requests):
    def read(*requests):
        return source.read(Moment(time.monotonic(), time.time(), False, Layout(), requests)).layout.processes

    return (read(*requests) or eventually(read))[0]


@pytest.mark.parametrize(
    ("language", "source", "opening", "exchange"),
    [
        ("c", "planted_causes.c", "open(path", "MPI_Allreduce("),
        ("python", "planted_causes.py", "open(path", "WORLD.Allreduce("),
    ],
)
def test_the_stuck_rank_comes_first_with_its_line_and_file(language, source, opening, exchange, tmp_path):
    with planted(language, "stuck", tmp_path, ranks=3) as pids:
        eventually(lambda: psutil.Process(pids[2]).status() == "sleeping" and (tmp_path / "pipe").exists())
        text = nvtop_py("stacks", "--no-pause", *pids).stdout
    odd, rest = text.split("  ranks 0-1 ")
    assert f"pid {pids[2]}): blocked on pipe" in odd and "  rank 2 " in odd
    assert f"write_checkpoint ({source}:{line_of(source, opening)})" in odd
    assert "waiting for other ranks\n      Allreduce\n" in rest
    assert f"({source}:{line_of(source, exchange)})" in rest


def test_only_a_pause_gives_the_whole_stack_of_this_sleeper(sleeper):
    (sampled,), (whole,) = groups(sleeper.pid), groups("--pause", sleeper.pid)
    assert [frame["function"] for frame in sampled["frames"]] == ["pause", "nap"]
    assert [(frame["function"], frame["line"]) for frame in whole["frames"][1:]] == [
        ("nap", 3),
        ("outer", 4),
        ("main", 5),
    ]


@pytest.mark.parametrize("flags", [["-fcf-protection=none"], ["-Wl,-z,ibtplt"], ["-fno-plt"]], ids=str)
def test_a_sleeper_in_a_library_with_frame_pointers_is_unwound_without_a_pause(flags, tmp_path):
    """`rest` has a large frame, which still holds the return addresses of `earlier`."""
    (tmp_path / "rest.c").write_text("#include <unistd.h>\nvoid rest(void) { char unused[2000]; pause(); }")
    (tmp_path / "app.c").write_text(
        "#include <unistd.h>\nvoid rest(void);\nvoid earlier(int n) { if (n) earlier(n - 1); }\n"
        'void step(void) { rest(); }\nint main(void) { write(1, "!", 1); earlier(40); step(); }'
    )
    subprocess.run(["cc", "-shared", "-fPIC", "rest.c", "-o", "librest.so"], cwd=tmp_path, check=True)
    subprocess.run(["cc", *flags, "-Wl,-z,now", "app.c", tmp_path / "librest.so"], cwd=tmp_path, check=True)
    with asleep(tmp_path / "a.out") as process:
        (sampled,) = take_stacks(TakeStacks(1, (process.pid,), 0.2))
    assert [frame.function for frame in sampled.native[0].frames] == ["pause", "rest", "step", "main"]


def test_a_program_that_expects_no_eintr_is_unharmed_unless_a_pause_is_asked_for(tmp_path):
    (tmp_path / "e.c").write_text(
        "#include <sys/epoll.h>\n#include <unistd.h>\nint main(void) { struct epoll_event event;"
        ' write(1, "!", 1); return epoll_wait(epoll_create1(0), &event, 1, -1) < 0; }'
    )
    subprocess.run(["cc", "-s", "e.c"], cwd=tmp_path, check=True)
    with asleep(tmp_path / "a.out") as process:
        assert groups(process.pid)[0]["activity"] == "input"
        assert process.status() == psutil.STATUS_SLEEPING
        groups("--pause", process.pid)
        assert process.wait(30) == 1


def test_nothing_stays_stopped_when_we_are_killed_during_a_pause(sleeper):
    holds = (
        "from nvtop_py.collectors.processes.ptrace import stopped\n"
        f"with stopped({sleeper.pid}): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", holds], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as we:
        we.stdout.readline()
        assert sleeper.status() == psutil.STATUS_TRACING_STOP
        assert paused(sleeper.pid) == ((), paused_stack.TRACED)
        we.kill()
    eventually(lambda: sleeper.status() == psutil.STATUS_SLEEPING)


def test_a_process_that_its_user_had_stopped_stays_stopped(sleeper):
    sleeper.send_signal(signal.SIGSTOP)
    eventually(lambda: sleeper.status() == psutil.STATUS_STOPPED)
    assert paused(sleeper.pid)[0]
    eventually(lambda: sleeper.status() == psutil.STATUS_STOPPED, timeout_s=5)


def test_a_thread_in_state_d_is_not_waited_for(tmp_path):
    """The parent of a vfork waits in that state."""
    (tmp_path / "d.c").write_text(
        "#include <unistd.h>\nint main(void) { char c; if (!vfork()) _exit(read(0, &c, 1)); }"
    )
    subprocess.run(["cc", "d.c"], cwd=tmp_path, check=True)
    with subprocess.Popen([tmp_path / "a.out"], stdin=subprocess.PIPE) as process:
        eventually(lambda: psutil.Process(process.pid).children())
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_DISK_SLEEP)
        assert paused(process.pid) == ((), paused_stack.IN_THE_KERNEL)


def test_root_looks_into_another_users_process_only_when_the_user_asks():
    require_root()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user="nobody") as process:
        unasked = answer(StackSource(Options()), TakeStacks(1, (process.pid,), 0.2))
        asked = answer(StackSource(Options()), TakeStacks(1, (process.pid,), 0.2, by_user=True))
    assert (unasked.notes, unasked.native) == ((refusals.NOT_ASKED,), ())
    assert asked.native[0].file.startswith("pipe:")


def test_a_stripped_program_costs_only_its_names(built, tmp_path):
    subprocess.run(["strip", shutil.copy(built, tmp_path)], check=True)
    with asleep(tmp_path / "sleeper") as process:
        (group,) = groups("--no-pause", process.pid)
    assert (group["activity"], group["frames"][0]["function"], group["notes"]) == (
        "blocked",
        "pause",
        [refusals.STRIPPED],
    )


def test_refusals_are_errors_that_name_their_cause(sleeper):
    assert "--no-stacks" in nvtop_py("stacks", "--no-stacks", sleeper.pid, status=1).stderr
    assert "not a process id" in nvtop_py("stacks", "12x", status=2).stderr
    assert groups(2**22, status=1)[0]["notes"] == [refusals.GONE]


def test_under_yama_the_cure_is_named(tmp_path, monkeypatch):
    (tmp_path / "proc/sys/kernel/yama").mkdir(parents=True)
    (tmp_path / "proc/sys/kernel/yama/ptrace_scope").write_text("1\n")
    monkeypatch.setenv("NVTOP_PY_SYSTEM_ROOT", str(tmp_path))
    monkeypatch.setattr(refusals, "is_own", lambda pid: True)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "start the job with 'nvtop-py run'" in refusals.debugging_refusal(1)


def test_the_probe_names_its_tracer_before_main_so_that_mpis_choice_wins(tmp_path):
    source = PROGRAMS / "log_ptracer.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", "log.so"], cwd=tmp_path, check=True)
    subprocess.run(["cc", "-DPROGRAM", source], cwd=tmp_path, check=True)

    def tracers(start_ticks):
        variables = {
            "LD_PRELOAD": f"{tmp_path}/log.so:{probe_path('mpi')}",
            "NVTOP_PY_TRACER": f"{os.getpid()}:{start_ticks}",
        }
        return list(map(int, subprocess.check_output([tmp_path / "a.out"], env=variables).split()))

    start_ticks = read_stat(os.getpid()).start_ticks
    assert tracers(start_ticks) == [os.getpid(), -1]
    assert tracers(start_ticks + 1) == [-1]  # on another node, that pid is somebody else
