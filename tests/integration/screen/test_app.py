"""The app in a real terminal."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.commands import NVTOP_PY
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import machine, with_traffic
from tests.support.terminal import Terminal

PANES = ("1 NVLink", "2 GPUs", "3 Kernels", "4 Ranks")


def demo(*arguments, **options):
    return Terminal([*NVTOP_PY, "demo", *arguments], **options)


def clock(text):
    return re.search(r"watched (\d\d:\d\d:\d\d)", text)[1]


def gone(processes):
    return not any(process.is_running() and process.status() != "zombie" for process in processes)


def test_the_monitor_shows_the_drivers_rates_and_takes_its_keys(tmp_path):
    driver = StandIn(tmp_path, with_traffic(machine("a100x4")))
    with Terminal(NVTOP_PY, (200, 50), driver.variables) as terminal:
        text = terminal.wait_for(" 1.0/0.5 ")
        assert all(pane in text for pane in PANES)
        assert "simulated" not in text.lower()
        terminal.press("1")
        assert "2 GPUs" not in terminal.wait_for("GPU 0 link 0 · to GPU 1")
        terminal.press("?")
        terminal.wait_for("asleep: up, but saving power")
        terminal.press("escape", "escape")
        terminal.wait_for("2 GPUs")
        collectors = psutil.Process(terminal.process.pid).children()
        terminal.press("q")
        assert terminal.wait_exit() == 0
        assert terminal.restored
        assert len(collectors) == 1
        assert gone(collectors)


def test_pause_holds_the_picture_and_the_past_can_be_seen():
    with demo("healthy") as terminal:
        terminal.wait_until_watched(3)
        terminal.press("space")
        held = clock(terminal.wait_for("paused"))
        terminal.pump(2.5)
        assert clock(terminal.text) == held
        terminal.press(",", ",")
        terminal.wait_for(lambda text: clock(text) < held)
        terminal.press("9")
        assert clock(terminal.wait_for("● live")) > held


def test_the_tour_has_real_ranks_with_a_slow_one_beside_simulated_gpus():
    with demo(size=(140, 45)) as terminal:
        text = terminal.wait_for("waiting for rank 3")
        assert "SIMULATED GPUs, real ranks" in text
        assert "1 NVLink · simulated" in text
        assert "4 Ranks · sim" not in text
        family = psutil.Process(terminal.process.pid).children(recursive=True)
        assert sum("nvtop_py.demo.job" in process.cmdline() for process in family) >= 4
        terminal.press("f")
        text = terminal.wait_for("save_checkpoint (job.py:")
        assert "UCX_TLS=sm,self,cuda_copy" in text and "launches 8 blocks for 132 SMs" in text
        pid = re.search(r"Rank 3 \(pid (\d+)", text)[1]
        terminal.press("p")
        assert re.search(rf" {pid} .* 3 .*nvtop_py.demo.job", terminal.wait_for("the 4 ranks are real"))
        terminal.press("q")
        assert terminal.wait_exit() == 0
        terminal.wait_for(lambda _: gone(family))


def test_without_mpi_the_tours_ranks_are_simulated_and_say_so():
    hiding = (
        "import sys; sys.modules['mpi4py'] = None;"
        " from nvtop_py.cli.main import main; sys.exit(main(['demo']))"
    )
    with Terminal([sys.executable, "-c", hiding]) as terminal:
        assert "real ranks" not in terminal.wait_for("4 Ranks · sim")
        assert b"the ranks are simulated too" in terminal.output


def test_the_hpl_story_names_its_cause_in_eighty_columns():
    with demo("hpl", size=(80, 24)) as terminal:
        terminal.wait_for("UCX_TLS=sm,self,cuda_copy")
        terminal.press("f")
        terminal.wait_for("Let UCX_TLS include cuda")


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1]
)
def test_the_terminal_is_restored_after_a_signal(number):
    with demo("healthy") as terminal:
        terminal.wait_for("● live")
        assert not terminal.restored
        terminal.process.send_signal(number)
        terminal.wait_exit()
        assert terminal.restored


SIGNAL_IN_A_FINALIZER = """
import signal, sys
from nvtop_py.cli.main import main

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def on_call(frame, event, argument):
    if frame.f_code.co_filename.endswith("textual/app.py") and frame.f_code.co_name == sys.argv[1]:
        sys.setprofile(None)
        Garbage()

sys.setprofile(on_call)
sys.exit(main(["demo", "healthy"]))
"""


@pytest.mark.parametrize("moment", ["<module>", "run_async"])
def test_a_signal_while_textual_starts_is_not_lost_where_python_ignores_exceptions(moment):
    with Terminal([sys.executable, "-c", SIGNAL_IN_A_FINALIZER, moment]) as terminal:
        terminal.wait_exit(timeout_s=30)
        assert terminal.restored and b"Traceback" not in terminal.output


def test_the_terminal_is_restored_after_a_crash():
    crashing = (
        "import sys; from nvtop_py.widgets.panes.help import HelpPage; HelpPage.lines = None;"
        "from nvtop_py.cli.main import main; sys.exit(main(['demo', 'healthy']))"
    )
    with Terminal([sys.executable, "-c", crashing]) as terminal:
        terminal.wait_for("● live")
        terminal.press("?")
        assert terminal.wait_exit() == 1
        assert terminal.restored


def test_the_collector_ends_when_the_screen_is_killed():
    with demo("healthy") as terminal:
        terminal.wait_for("● live")
        (collector,) = psutil.Process(terminal.process.pid).children()
        terminal.process.kill()
        terminal.wait_for(lambda _: gone([collector]))


def test_the_monitor_ends_when_its_terminal_goes_away():
    with demo("healthy") as terminal:
        terminal.wait_for("● live")
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, terminal.master)
        os.close(null)
        assert terminal.process.wait(30) is not None


def test_ctrl_z_gives_the_terminal_back_and_the_screen_returns():
    with demo("healthy") as terminal:
        terminal.wait_for("● live")
        terminal.press("ctrl+z")
        terminal.wait_for(lambda _: psutil.Process(terminal.process.pid).status() == "stopped")
        terminal.pump(0.2)
        assert terminal.restored
        terminal.screen.reset()
        terminal.process.send_signal(signal.SIGCONT)
        terminal.wait_for(lambda text: all(pane in text for pane in PANES))


def test_the_screen_follows_resizes():
    with demo("healthy") as terminal:
        terminal.wait_for("● live")
        for size in ((20, 5), (1, 1), (200, 60), (80, 24)):
            terminal.resize(*size)
            terminal.pump(0.3)
        terminal.wait_for(lambda text: all(pane in text for pane in PANES) and "quit" in text.split("\n")[23])


def test_ascii_and_no_color_send_nothing_else():
    with demo("failed-link", "--ascii", env={"NO_COLOR": "1"}) as terminal:
        terminal.wait_for("X NVLink is down")
        terminal.press(*"1234pnf?")
        terminal.wait_for("Help")
    assert terminal.output.isascii()
    assert not re.search(rb"\x1b\[([0-9]+;)*[34][0-8](;[0-9]+)*m", terminal.output)


def test_the_command_palette_keeps_to_ascii_too():
    with demo("healthy", "--ascii") as terminal:
        terminal.wait_for("* live")
        terminal.press("ctrl+p")
        terminal.wait_for("Back to the overview")
    assert terminal.output.isascii()


def test_sixteen_colors_are_the_terminals_own():
    with demo("healthy", "--colors", "16") as terminal:
        terminal.wait_for("● live")
    assert not re.search(rb"[34]8;[25];", terminal.output)
    assert b"\x1b[32m" in terminal.output


def test_a_setting_from_the_command_palette_is_there_next_time():
    with demo("healthy") as terminal:
        terminal.wait_for("● live")
        dark = terminal.screen.buffer[0][0].bg
        terminal.press("ctrl+p")
        terminal.wait_for("Search for commands")
        terminal.press(*"theme: light")
        terminal.wait_for(lambda text: "Set theme: light" in text and "Zoom" not in text)
        terminal.press("enter")
        terminal.wait_for(lambda text: "Set theme" not in text and terminal.screen.buffer[0][0].bg > "f")
    assert Path(os.environ["XDG_CONFIG_HOME"], "nvtop-py/settings.conf").read_text() == "theme = light\n"
    with demo("healthy") as terminal:
        terminal.wait_for("● live")
        assert dark < "2" < "f" < terminal.screen.buffer[0][0].bg


@pytest.mark.parametrize(
    ("flags", "answer", "ends"), [((), "y", True), ((), "n", False), (["--readonly"], "y", False)]
)
@pytest.mark.alone  # in a pid namespace, the driver's pids are not believed
def test_a_signal_needs_a_yes_and_no_readonly(tmp_path, flags, answer, ends):
    victim = subprocess.Popen(["sleep", "987"])
    try:
        node = machine("h100x1")
        node.gpus[0].work(victim.pid)
        with Terminal([*NVTOP_PY, *flags], env=StandIn(tmp_path, node).variables) as terminal:
            terminal.wait_for("sleep 987")
            terminal.press("p", "/", *"sleep 987", "enter", "k", "enter")
            terminal.wait_for("--readonly" if flags else f"Send SIGTERM to process {victim.pid}")
            terminal.press(answer)
            time.sleep(0.5)
            if ends:
                victim.wait(20)
            assert victim.poll() == (-signal.SIGTERM if ends else None)
    finally:
        victim.kill()
        victim.wait()


def test_keys_that_are_typed_ahead_reach_the_prompts_in_order():
    with demo("healthy") as terminal:
        terminal.wait_until_watched(2)
        terminal.press("p")
        terminal.wait_for("/ filter")
        terminal.press("/41x\x7f005\rk")  # in one write, with a backspace
        assert "filter: 41005" in terminal.wait_for("signal for 41005")
