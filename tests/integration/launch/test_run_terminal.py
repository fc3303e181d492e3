"""`run` on a real terminal: whatever happens to the screen, the job keeps its output, input and status."""

import contextlib
import os
import re
import resource
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.commands import NVTOP_PY
from tests.support.paths import PROGRAMS
from tests.support.processes import eventually
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import machine
from tests.support.terminal import Terminal

JOB = [sys.executable, str(PROGRAMS / "obliging_job.py")]
RUN = [*NVTOP_PY, "run", "--"]
LEFT_SCREEN = b"\x1b[?1049l"


def after_screen(terminal):
    return terminal.output.rpartition(LEFT_SCREEN)[2].decode(errors="replace")


def await_printed(terminal, text):
    """On the terminal itself, not in a pane."""
    terminal.wait_for(lambda _: LEFT_SCREEN in terminal.output and text in after_screen(terminal))


def await_screen(terminal):
    """The pid of the obliging job, once the screen shows it."""
    shown = terminal.wait_for(lambda text: "╭" in text and re.search(r"│ ready as \d+\.", text))
    return int(re.search(r"ready as (\d+)\.", shown)[1])


def processes_of(terminal, name):
    below = psutil.Process(terminal.process.pid).children(recursive=True)
    return [p for p in below if p.status() != psutil.STATUS_ZOMBIE and p.name() == name]


def screen_of(terminal):
    (screen,) = processes_of(terminal, "nvtop-screen")
    return screen


def collectors_of(terminal):
    below = psutil.Process(terminal.process.pid).children(recursive=True)
    found = []
    for process in below:
        with contextlib.suppress(psutil.Error):
            if "collect" in process.cmdline() or process.name() == "nvtop-collector":
                found.append(process)
    return found


def stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def test_the_keys_are_the_screens_until_it_closes_and_then_the_jobs():
    with Terminal([*RUN, *JOB]) as terminal:
        await_screen(terminal)
        terminal.press("2", "enter", "escape", "ctrl+c")
        terminal.wait_for("│ got SIGINT")
        for number in (signal.SIGUSR1, signal.SIGTERM):
            terminal.process.send_signal(number)
            terminal.wait_for(f"│ got {number.name}")
        terminal.press("q")
        await_printed(terminal, "got SIGINT\r\ngot SIGUSR1\r\ngot SIGTERM\r\n")
        terminal.press("hellp\x7fo", "enter")
        await_printed(terminal, "read <hello>")
        terminal.resize(91, 33)
        await_printed(terminal, "got SIGWINCH")
        terminal.press("size", "enter")
        await_printed(terminal, "size (91, 33)")
        terminal.press("ctrl+c")
        await_printed(terminal, "^Cgot SIGINT")
        terminal.press("exit 9", "enter")
        assert (terminal.wait_exit(), terminal.restored) == (9, True)
        assert [after_screen(terminal).count(text) for text in ("ready as", "read <", "got SIGINT")] == [
            1,
            1,
            2,
        ]
        assert "obliging_job.py" in after_screen(terminal).partition("exit 9")[2]  # the summary


def test_a_killed_screen_leaves_a_working_terminal_and_the_job_running():
    with Terminal([*RUN, *JOB]) as terminal:
        await_screen(terminal)
        screen_of(terminal).kill()
        await_printed(terminal, "ready as")
        assert "the job carries on" in after_screen(terminal)
        terminal.press("\x04")
        assert (terminal.wait_exit(), terminal.restored) == (0, True)
        assert "exit status 0" in after_screen(terminal)


def test_the_screen_shows_every_node_from_the_recorders_collectors_and_starts_none(tmp_path):
    way = tmp_path / "way"
    way.write_text('#!/bin/sh\n[ $1 = down ] && { echo no route there >&2; exit 1; }\nshift; exec "$@"\n')
    way.chmod(0o755)
    flags = ["-H", "a,b,down", "--via", f"{way} {{host}}"]
    with Terminal([*RUN[:-1], *flags, "--", "sleep", "300"], size=(160, 50)) as terminal:
        terminal.wait_for(lambda text: "no route there" in text and "a (of 3 nodes)" in text)
        (recorder,) = processes_of(terminal, "nvtop-recorder")
        assert [collector.ppid() for collector in collectors_of(terminal)] == [recorder.pid] * 2
        recorder.kill()
        terminal.wait_for("the process that records the job has ended")


@pytest.mark.alone  # in a pid namespace, the driver's pids are not believed
def test_the_screen_can_turn_dcgm_on_and_signal_a_process(tmp_path):
    with subprocess.Popen(["sleep", "987"]) as victim, contextlib.ExitStack() as stack:
        stack.callback(victim.kill)
        node = machine("a100x4")
        node.gpus[0].work(victim.pid)
        terminal = stack.enter_context(Terminal([*RUN, *JOB], env=StandIn(tmp_path, node).variables))
        terminal.wait_for("sleep 987")
        terminal.press("2", "d")
        terminal.wait_for("Turn it on?")
        terminal.press("y")
        terminal.wait_for(lambda _: ["--dcgm" in p.cmdline() for p in collectors_of(terminal)] == [True])
        terminal.press("p", "/", *"sleep 987", "enter", "k", "enter")
        terminal.wait_for(f"Send SIGTERM to process {victim.pid}")
        terminal.press("y")
        terminal.wait_for(lambda _: victim.poll() == -signal.SIGTERM)
        terminal.press("q")
        await_printed(terminal, "ready as")
        terminal.press("exit 3", "enter")
        assert terminal.wait_exit() == 3
        assert "exit status 3" in after_screen(terminal)


def test_a_frozen_screen_holds_up_neither_the_job_nor_its_output():
    with Terminal([*RUN, *JOB]) as terminal:
        job = await_screen(terminal)
        screen_of(terminal).suspend()
        os.kill(job, signal.SIGKILL)
        assert (terminal.wait_exit(), terminal.restored) == (137, True)
        assert "obliging_job.py" in after_screen(terminal).partition("ready as")[2]  # the summary


def test_the_job_goes_on_printing_while_run_is_stopped_behind_its_screen(tmp_path):
    script = "echo ready as 1.; until [ -e go ]; do sleep 0.1; done; seq 100000; touch done"
    with Terminal([*RUN, "sh", "-c", script], cwd=tmp_path) as terminal:
        await_screen(terminal)
        terminal._stream.feed = lambda data: None  # pyte would take minutes
        os.killpg(terminal.process.pid, signal.SIGSTOP)
        try:
            (tmp_path / "go").touch()
            eventually((tmp_path / "done").exists)
        finally:
            os.killpg(terminal.process.pid, signal.SIGCONT)
        assert (terminal.wait_exit(), terminal.restored) == (0, True)
    assert "".join(f"{number}\r\n" for number in range(1, 100_001)) in after_screen(terminal)


def test_a_killed_spooler_closes_the_screen_and_loses_no_output():
    with Terminal([*RUN, *JOB]) as terminal:
        await_screen(terminal)
        processes_of(terminal, "nvtop-spooler")[0].kill()
        await_printed(terminal, "ready as")
        terminal.press("exit 2", "enter")
        assert (terminal.wait_exit(), terminal.restored) == (2, True)
        assert "the job carries on" in after_screen(terminal)


def test_a_bad_settings_file_costs_a_warning_but_neither_job_nor_screen(tmp_path):
    (tmp_path / "nvtop-py").mkdir()
    (tmp_path / "nvtop-py/settings.conf").write_text("colours = none\n")
    with Terminal([*RUN, *JOB], env={"XDG_CONFIG_HOME": str(tmp_path)}) as terminal:
        os.kill(await_screen(terminal), signal.SIGKILL)
        assert terminal.wait_exit() == 137
    assert f"ignoring the saved settings: {tmp_path}/nvtop-py/settings.conf:1".encode() in terminal.output


def test_behind_the_screen_the_job_has_the_signal_settings_that_it_would_have_had():
    def shown(*words):
        script = f"trap '' PIPE USR1; {shlex.join(words)} grep ^Sig[BI] /proc/self/status; exit"
        with Terminal(["bash", "-c", script]) as terminal:
            terminal.wait_exit()
        return re.findall(r"Sig\w+:\t\w+", after_screen(terminal))

    assert shown(*RUN) == shown() != []


def test_a_job_that_ends_before_the_screen_is_up_loses_nothing():
    with Terminal([*RUN, "sh", "-c", "echo out; printf err >&2; exit 3"]) as terminal:
        assert (terminal.wait_exit(), terminal.restored) == (3, True)
        assert terminal.output.count(b"out\r\nerr") == 1


@pytest.mark.parametrize("spool_bytes", [resource.RLIM_INFINITY, 100_000])
def test_every_line_of_a_flood_arrives_once_and_in_order_even_if_the_spool_is_full(spool_bytes, tmp_path):
    script = f"echo ready as 1.; until [ -e {tmp_path}/go ]; do sleep 0.1; done; seq 300000"
    with Terminal([*RUN, "sh", "-c", script], env={"TMPDIR": str(tmp_path)}) as terminal:
        await_screen(terminal)
        (spooler,) = processes_of(terminal, "nvtop-spooler")
        resource.prlimit(spooler.pid, resource.RLIMIT_FSIZE, (spool_bytes, spool_bytes))
        terminal._stream.feed = lambda data: None  # pyte would take minutes
        (tmp_path / "go").touch()
        assert (terminal.wait_exit(), terminal.restored) == (0, True)
    assert "".join(f"{number}\r\n" for number in range(1, 300_001)) in after_screen(terminal)
    assert ("cannot be kept" in after_screen(terminal)) == (spool_bytes == 100_000)
    assert os.listdir(tmp_path) == ["go"]


def test_redirected_streams_are_the_jobs_own_while_the_screen_shows_the_rest(tmp_path):
    (tmp_path / "in").write_bytes(b"a\nb\0")
    script = "cat; readlink /proc/$$/fd/0 /proc/$$/fd/1; [ -t 2 ] && echo ready as 1. >&2; sleep 300"
    with (
        open(tmp_path / "in") as given,
        open(tmp_path / "out", "w") as kept,
        Terminal([*RUN, "sh", "-c", script], stdin=given, stdout=kept) as terminal,
    ):
        await_screen(terminal)
        terminal.press("ctrl+c")
        assert (terminal.wait_exit(), terminal.restored) == (130, True)
    assert (tmp_path / "out").read_text() == f"a\nb\0{tmp_path}/in\n{tmp_path}/out\n"


@pytest.mark.parametrize("line", ["{run} --no-ui -- {job}", "{run} -- {job} | cat"])
def test_with_no_ui_or_a_pipe_the_job_has_the_terminal_itself_and_ctrl_c_comes_once(line):
    line = line.format(run=shlex.join(RUN[:-1]), job=shlex.join(JOB)).replace("cat", "(trap '' INT; cat)")
    with Terminal(["sh", "-c", f"trap : INT; {line}"]) as terminal:
        job = int(re.search(r"ready as (\d+)", terminal.wait_for("ready as"))[1])
        assert os.readlink(f"/proc/{job}/fd/0") == os.ttyname(terminal.slave)
        terminal.press("ctrl+c")
        terminal.wait_for("got SIGINT")
        terminal.pump(0.5)
        terminal.press("exit 0", "enter")
        terminal.wait_exit()
    assert (terminal.output.count(b"got SIGINT"), b"\x1b[?1049h" in terminal.output) == (1, False)


def test_ctrl_z_stops_the_job_and_fg_and_bg_work_with_the_screen_and_without():
    with Terminal(["bash", "--norc", "+o", "history", "-i"], env={"PS1": "prompt> "}) as terminal:
        terminal.wait_for("prompt>")
        terminal.press(shlex.join([*RUN, *JOB]), "enter")
        job = await_screen(terminal)

        def suspend():
            stops = terminal.output.count(b"Stopped")
            terminal.press("ctrl+z")
            terminal.wait_for(lambda _: terminal.output.count(b"Stopped") > stops and stopped(job))

        def resume(word):
            terminal.press(word, "enter")
            terminal.wait_for(lambda _: not stopped(job))

        suspend()
        resume("fg")
        os.kill(job, signal.SIGUSR1)
        terminal.wait_for("│ got SIGUSR1")
        suspend()
        resume("bg")
        await_printed(terminal, "got SIGUSR1")
        terminal.press("echo shell $((6*7))", "enter")
        await_printed(terminal, "shell 42")
        terminal.press("fg", "enter", "one", "enter")
        await_printed(terminal, "read <one>")
        suspend()
        resume("fg")
        terminal.press("exit 4", "enter")
        terminal.wait_for(lambda _: after_screen(terminal).rpartition("exit 4")[2].count("prompt>"))
        terminal.press("echo status $?; exit", "enter")
        await_printed(terminal, "status 4")


def test_a_closed_terminal_hangs_up_on_the_job_and_nothing_of_ours_stays():
    with Terminal([*RUN, "sh", "-c", "echo ready as $$.; exec sleep 300"]) as terminal:
        await_screen(terminal)
        below = psutil.Process(terminal.process.pid).children(recursive=True)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), terminal.master)
        assert terminal.process.wait(60) == 128 + signal.SIGHUP
        eventually(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in below))


@pytest.mark.parametrize("screen_closed", [False, True])
def test_the_job_and_its_output_outlive_a_killed_run(tmp_path, screen_closed):
    script = f"echo ready as $$.; until [ -e {tmp_path}/go ]; do sleep 0.1; done; seq 3000; echo all $((6*7))"
    with Terminal(["sh", "-c", f"{shlex.join([*RUN, 'sh', '-c', script])}; echo over; read x"]) as terminal:
        await_screen(terminal)
        if screen_closed:
            terminal.press("q")
            await_printed(terminal, "ready as")
        (run,) = psutil.Process(terminal.process.pid).children()
        run.kill()
        await_printed(terminal, "ready as")
        (tmp_path / "go").touch()
        await_printed(terminal, "all 42")
        assert after_screen(terminal).count("ready as") == 1


def test_what_the_job_leaves_in_the_background_can_still_print(tmp_path):
    script = f"(until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo late $((6*7))) &"
    with Terminal(["sh", "-c", f"{shlex.join([*RUN, 'sh', '-c', script])}; echo over; read x"]) as terminal:
        terminal.wait_for(lambda _: b"over\r\n" in terminal.output)
        (tmp_path / "go").touch()
        terminal.wait_for("late 42")


def test_rank_0_reads_the_keyboard_once_the_screen_has_closed():
    code = "from mpi4py import MPI; print('ready as 1.', flush=True); print(input()[::-1])"
    mpiexec = os.path.join(os.path.dirname(sys.executable), "mpiexec")
    with Terminal([*RUN, mpiexec, "-n", "1", sys.executable, "-c", code]) as terminal:
        await_screen(terminal)
        terminal.press("q")
        await_printed(terminal, "ready as")
        terminal.press("stressed", "enter")
        assert terminal.wait_exit() == 0
        assert "desserts" in after_screen(terminal)
