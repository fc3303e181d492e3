"""What tui/driver.py gains from Textual's private API, so that a new Textual cannot undo it unnoticed."""

import os
import re
from pathlib import Path

import pytest

from tests.support.commands import NVTOP_PY
from tests.support.processes import eventually
from tests.support.terminal import Terminal

ENTER_ALTERNATE_SCREEN = b"\x1b[?1049h"


def paused(terminal):
    terminal.wait_until_watched(2)
    terminal.press("space")
    terminal.wait_for("paused")
    terminal.pump(0.5)


def cells(terminal):
    screen = terminal.screen
    return [[screen.buffer[y][x] for x in range(screen.columns)] for y in range(screen.lines)]


def test_the_input_thread_sleeps_until_a_key_comes():
    def wakings():
        """Of every thread but the first. Textual's own input thread wakes ten times a second."""
        pid = terminal.process.pid
        statuses = (task / "status" for task in Path(f"/proc/{pid}/task").iterdir() if task.name != str(pid))
        return [re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", path.read_text())[1] for path in statuses]

    def sleeps():
        before = wakings()
        terminal.pump(0.6)
        return before and wakings() == before

    with Terminal([*NVTOP_PY, "demo", "healthy"]) as terminal:
        paused(terminal)
        eventually(sleeps, timeout_s=15)
        assert terminal.output.count(ENTER_ALTERNATE_SCREEN) == 1, "a second time wipes the first frame"
        terminal.press("p", "/")
        terminal.wait_for("filter:")
        for byte in "µ".encode():
            os.write(terminal.master, bytes([byte]))
            terminal.pump(0.1)
        terminal.wait_for("filter: µ")
        terminal.press("escape")  # alone, it is known only by a time-out
        terminal.wait_for(lambda text: "filter:" not in text)


@pytest.mark.parametrize("flags", [[], ["--colors", "16"]])
def test_rows_written_past_textual_look_as_if_it_had_painted_them(flags):
    with Terminal([*NVTOP_PY, "demo", "healthy", *flags], (120, 40)) as terminal:
        paused(terminal)
        terminal.press("?")
        terminal.wait_for(lambda text: "NVLink ·" not in text)
        terminal.press("escape", "2")
        terminal.wait_for("── GPU 0")
        terminal.pump(0.5)
        written = cells(terminal)[1:-4]  # the header and the timeline go on while the screen is paused
        terminal.press("ctrl+p")
        terminal.wait_for("Search for commands")
        terminal.screen.erase_in_display(2)
        terminal.press("escape")
        terminal.wait_for(lambda _: cells(terminal)[1:-4] == written)
