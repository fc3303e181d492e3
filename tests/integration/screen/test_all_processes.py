"""The key that lists every process of the machine."""

import re
import signal
import subprocess
import sys

import pytest
import zstandard

from nvtop_py.tui.machine_processes import MachineProcesses
from tests.support.commands import NVTOP_PY
from tests.support.terminal import Terminal


@pytest.fixture
def bystander():
    """It spins, holds no GPU and is no rank."""
    process = subprocess.Popen([sys.executable, "-c", "while 1: 0", "bystander", "--token", "hunter2"])
    yield process
    process.kill()
    process.wait()


def test_a_bystander_shows_at_the_key_without_its_secret_and_stays_out_of_the_recording(bystander, tmp_path):
    path = tmp_path / "watch.jsonl.zst"
    with Terminal([*NVTOP_PY, "--record", str(path)], (200, 40)) as terminal:
        terminal.wait_for("● live")
        terminal.press("p")
        assert "bystander" not in terminal.wait_for("A all")
        terminal.press("A", "/", *"0 bystander", "enter")
        terminal.wait_for(
            lambda text: re.search(rf"{bystander.pid} .* [1-9]\d*% .*bystander --token \*\*\*", text)
        )
        terminal.press("enter")
        terminal.wait_for("is not looked into")
        terminal.press("space")
        assert "bystander --token" in terminal.wait_for("paused")
        terminal.press(",")
        assert "bystander --token" not in terminal.wait_for("The past has only the jobs' processes")
        terminal.press("9")
        terminal.wait_for("bystander --token")
        terminal.press("k", "enter")
        terminal.wait_for(f"Send SIGTERM to process {bystander.pid} of ")
        terminal.press("y")
        assert bystander.wait(20) == -signal.SIGTERM
        terminal.press("q")
        assert terminal.wait_exit() == 0
    assert b"hunter2" not in terminal.output
    with zstandard.open(path) as file:
        recorded = file.read()
    assert recorded.count(b'"sample"') > 1 and b"bystander" not in recorded


def test_only_the_chosen_users_processes_are_listed(bystander):
    def pids(*users):
        return [row.process.pid for row in MachineProcesses(users)._read(None)]

    assert bystander.pid in pids()
    assert pids("no-such-user") == []


def test_a_simulated_node_never_shows_this_machines_processes():
    with Terminal([*NVTOP_PY, "demo", "healthy"]) as terminal:
        terminal.wait_for("● live")
        terminal.press("A")
        terminal.wait_for("A simulated node has only the jobs' processes.")
