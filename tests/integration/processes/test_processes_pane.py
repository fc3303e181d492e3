"""The process table, and the signals that it sends."""

import os
import signal
import subprocess
from unittest.mock import Mock

import pytest
from rich.cells import cell_len

from nvtop_py.collectors.processes.proc_files import read_stat
from nvtop_py.errors import UserError
from nvtop_py.model.messages import Layout
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.session import Session
from nvtop_py.transport.stream import Arrival
from nvtop_py.tui.signals import send_signal
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.panes.processes.pane import ProcessesPane
from tests.support.commands import NVTOP_PY
from tests.support.simulation import drawn, simulate
from tests.support.standin_driver import StandIn
from tests.support.terminal import Terminal

HOSTILE = ("[/data]", "[bold]", "\x1b[2J", "訓練", "\\xff")


def cluster_of(*processes):
    session = Session()
    session.ingest([Arrival("a", Layout(processes=ProcessLayout(processes)), 0)])
    return session


@pytest.fixture
def pane():
    return ProcessesPane(Mock(spec=Shell))


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "300"]) as child:
        yield child
        child.kill()


def test_a_row_has_user_gpu_memory_time_rank_slurm_job_container_and_command():
    row = drawn(ProcessesPane, simulate("hpl", 10), 198, 12).splitlines()[5].split()
    assert row[:3] == ["41003", "demo", "3"]
    assert row[-7:] == ["6.2", "GiB", "00:42:20", "3", "4417", row[-2], "xhpl"]
    assert row[-2].startswith("docker:3f9c")


def test_htops_key_sorts_by_memory_and_a_filter_keeps_what_matches(pane):
    session = simulate("healthy", 6)
    assert drawn(pane, session, 120, 12, keys="M").splitlines()[2].split()[0] == "41007"
    drawn(pane, session, 120, 12, keys="/")
    pane.shell.ask.call_args.args[2]("41002")
    table, _, details = drawn(pane, session, 120, 12).partition("─")
    assert [line.split()[0] for line in table.splitlines()[2:]] == ["41002"]
    assert "rank 2 of 8" in details


def test_each_jobs_tree_starts_at_the_nearest_ancestor_that_its_processes_share():
    above = ((5, "mpirun"), (2, "bash"), (1, "init"))
    session = cluster_of(
        ProcessInfo(11, command=("app",), ancestors=((10, "sh"), *above)),
        ProcessInfo(12, command=("helper",), ancestors=((11, "app"), (10, "sh"), *above)),
        ProcessInfo(13, command=("app",), ancestors=above),
        ProcessInfo(20, command=("other",), job="other", ancestors=((19, "tmux"), (1, "init"))),
    )
    header, *lines = drawn(ProcessesPane, session, 100, 12, keys="t").splitlines()[1:]
    shown = [line[header.index("command") :] for line in lines]
    assert shown == ["mpirun", "├ sh", "│ └ app", "│   └ helper", "└ app", "tmux", "└ other"]


@pytest.mark.parametrize("width", [0, 1, 38, 78, 198])
@pytest.mark.parametrize("keys", ["", "t"])
def test_hostile_commands_and_looping_parents_draw_as_text_at_any_size(width, keys):
    session = cluster_of(
        ProcessInfo(3, command=("x", *HOSTILE), user="\x1b]0;", ancestors=((2, "\x07"),)),
        ProcessInfo(8, ancestors=((9, "a"), (8, "b"))),
    )
    text = drawn(ProcessesPane, session, width, 5, keys=keys)
    assert all(line.isprintable() and cell_len(line) <= width for line in text.splitlines())
    assert width < 198 or "[/data] [bold] \\x1b[2J 訓練 \\xff" in text


def test_details_tell_no_tuning_from_tuning_that_could_not_be_read(pane):
    drawn(pane, cluster_of(ProcessInfo(3, tuning={})), 80, 5, keys=["enter"])
    assert pane.shell.show.call_args.args[1].endswith("none")
    drawn(pane, cluster_of(ProcessInfo(3)), 80, 5, keys=["enter"])
    assert "cannot be read" in pane.shell.show.call_args.args[1]


@pytest.mark.parametrize(
    ("typed", "number"), [("", 15), ("kill", 9), ("-9", 9), (" SIGUSR1", 10), ("0", None), ("x", None)]
)
def test_a_signal_is_chosen_by_name_or_number_for_the_process_that_was_selected(pane, typed, number):
    drawn(pane, cluster_of(ProcessInfo(3, 77)), 80, 5, keys="k")
    drawn(pane, cluster_of(ProcessInfo(4, 78)), 80, 5)
    pane.shell.ask.call_args.args[2](typed)
    assert [call.args for call in pane.shell.signal.call_args_list] == (
        [("a", 3, 77, number)] if number else []
    )


def test_an_unresolved_pid_or_a_mere_parent_gets_no_signal(pane):
    drawn(pane, cluster_of(ProcessInfo(3, resolved=False)), 80, 5, keys="k")
    drawn(pane, cluster_of(ProcessInfo(3, 1, ancestors=((2, "sh"),))), 80, 5, keys=["t", "home", "k"])
    assert (pane.shell.notify.call_count, pane.shell.ask.call_count) == (2, 0)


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
