"""A connection to each of a thousand nodes takes the descriptors past 1,023, where select() ends."""

import sys

import pytest

from tests.support.commands import NVTOP_PY
from tests.support.terminal import Terminal

TAKE_LOW_DESCRIPTORS = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
null = os.open(os.devnull, os.O_RDONLY)
for descriptor in range(null, 1100):
    os.set_inheritable(os.dup2(null, descriptor), True)
os.execv(sys.argv[1], sys.argv[1:])
"""
CROWDED = [sys.executable, "-c", TAKE_LOW_DESCRIPTORS, *NVTOP_PY]


def test_the_screen_draws_and_takes_keys():
    with Terminal(CROWDED) as terminal:
        terminal.wait_until_watched(1)
        terminal.press("q")
        assert terminal.wait_exit() == 0


def test_run_shows_its_screen_and_hands_the_terminal_back():
    with Terminal([*CROWDED, "run", "--", "sh", "-c", "echo started; read line; exit 7"]) as terminal:
        terminal.wait_until_watched(1)
        terminal.press("q")
        terminal.wait_for(lambda _: b"started" in terminal.output.partition(b"\x1b[?1049l")[2])
        terminal.press("enter")
        assert terminal.wait_exit() == 7
        assert b"Traceback" not in terminal.output


@pytest.mark.parametrize("flags", [[], ["--record", "job.zst", "--keep-output", "5"]])
def test_run_without_a_screen_gives_its_summary(flags, tmp_path):
    command = [*CROWDED, "run", "--no-ui", *flags, "--", "sh", "-c", "echo last words; exit 7"]
    with Terminal(command, cwd=tmp_path) as terminal:
        assert terminal.wait_exit() == 7
        assert "status 7" in terminal.text
