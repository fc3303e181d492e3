"""Signals that are sent from the Processes pane to real processes."""

import os
import signal
import subprocess

import pytest

from nvtop_py.collectors.processes.proc_files import read_stat
from nvtop_py.core.errors import UserError
from nvtop_py.tui.signals import send_signal
from tests.support.commands import NVTOP_PY
from tests.support.standin_driver import StandIn
from tests.support.terminal import Terminal


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "300"]) as child:
        yield child
        child.kill()


@pytest.mark.parametrize("pidfd", [True, False])
def test_a_signal_reaches_its_process_but_no_other_owner_of_the_pid(sleeper, monkeypatch, pidfd):
    if not pidfd:
        monkeypatch.delattr(os, "pidfd_open", raising=False)
    start_ticks = read_stat(sleeper.pid).start_ticks
    for wrong, reason in ((start_ticks - 1, "another process"), (0, "never matched")):
        with pytest.raises(UserError, match=reason):
            send_signal(sleeper.pid, wrong, signal.SIGKILL)
    send_signal(sleeper.pid, start_ticks, signal.SIGUSR1)
    assert sleeper.wait(30) == -signal.SIGUSR1
    with pytest.raises(UserError, match="already ended"):
        send_signal(sleeper.pid, start_ticks, signal.SIGUSR1)


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.alone  # in a pid namespace, the driver's pids are not believed
def test_on_the_real_screen_a_signal_needs_a_confirmation_and_no_readonly(tmp_path, readonly):
    driver = StandIn(tmp_path, "h100x1")
    words = [b"sh", b"-c", b"read x", b"[/data]", b"\x1b[2J", "訓練".encode(), b"\xff"]
    variables = {"LD_PRELOAD": str(tmp_path / "libcuda.so.1")}  # inside a container, that is what resolves it
    subprocess.run(
        ["cc", "-shared", "-x", "c", "-o", variables["LD_PRELOAD"], "-"], input=b"int f;", check=True
    )
    with subprocess.Popen(words, stdin=subprocess.PIPE, env=variables, executable="/bin/sh") as job:
        with driver.changing() as machine:
            machine.gpus[0].work(job.pid)
        with Terminal([*NVTOP_PY, *["--readonly"] * readonly], (160, 30), driver.environment) as terminal:
            terminal.wait_for("H100")
            terminal.press("p")
            terminal.wait_for("[/data] \\x1b[2J 訓練 \\xff")
            terminal.press("k", "enter")
            terminal.wait_for("--readonly" if readonly else f"SIGTERM to process {job.pid}")
            assert job.poll() is None
            terminal.press("y")
            if not readonly:
                job.wait(30)
    assert (job.returncode == -signal.SIGTERM) == (not readonly)
