"""The monitor and `serve` take one more sample when they are told to end, and judge it."""

import json
import shlex
import time

import pytest

from tests.support.commands import NVTOP_PY
from tests.support.processes import eventually
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import GPU_IS_LOST
from tests.support.terminal import Terminal


@pytest.mark.parametrize(
    ("words", "ready", "key"),
    [
        ([], "A100", "q"),
        (["--record", "file.zst"], "A100", "q"),
        (["serve", "--listen", "socket/of-serve"], "listening", "\x03"),
    ],
    ids=["monitor", "recording", "serve"],
)
def test_a_gpu_that_is_lost_just_before_quitting_is_told(tmp_path, words, ready, key):
    driver, told = StandIn(tmp_path, "a100x4"), tmp_path / "told"
    (tmp_path / "socket").mkdir()
    with driver.changing() as machine:
        machine.gpus[0].status = GPU_IS_LOST
    # With this interval, only the last sample can show the second loss.
    flags = ["--interval", "60", "--on-finding", f"cat >> {shlex.quote(str(told))}"]
    with Terminal([*NVTOP_PY, *words, *flags], env=driver.variables, cwd=tmp_path) as terminal:
        terminal.wait_for(ready)
        eventually(lambda: terminal.pump(0.1) or lost(told) == [[0]])
        time.sleep(1)  # past the early second sample
        with driver.changing() as machine:
            machine.gpus[2].status = GPU_IS_LOST
        terminal.press(key)
        assert terminal.wait_exit() == 0
    eventually(lambda: lost(told) == [[0], [2]])


def lost(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [told["gpus"] for told in map(json.loads, lines) if told["id"] == "gpu-lost"]
