"""The Python API, with real collectors on the stand-in driver."""

import json
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import nvtop_py
from tests.support import commands
from tests.support.paths import ROOT
from tests.support.recordings import simulated_recording
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import INACTIVE, planted_rates, with_traffic

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Four idle A100s. Afterwards, no process or thread may be left."""
    driver = StandIn(tmp_path, "a100x4")
    for name, value in driver.variables.items():
        monkeypatch.setenv(name, value)
    children, threads = set(psutil.Process().children()), set(threading.enumerate())
    yield driver
    assert set(psutil.Process().children()) <= children and set(threading.enumerate()) <= threads


@pytest.fixture
def night(tmp_path):
    return simulated_recording(tmp_path / "night.zst", "straggler", 14)


def as_json(value):
    return json.loads(json.dumps(nvtop_py.to_builtins(value)))


def send(driver, sent_bytes):
    with driver.changing() as changed:
        changed.gpus[1].links[2].bytes[0] += sent_bytes


def test_importing_the_package_loads_nothing_else():
    code = "import sys; before = set(sys.modules); import nvtop_py; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["nvtop_py"]


def test_every_public_name_exists_and_is_documented():
    names = set(nvtop_py.__all__) - {"__version__"}
    assert all(getattr(nvtop_py, name).__doc__ for name in names) and not hasattr(nvtop_py, "Session")


def test_status_gives_the_planted_rates_in_frozen_structs(driver):
    with driver.changing() as changed:
        with_traffic(changed)
    (node,) = nvtop_py.status(gpus=[1, 3]).nodes
    assert [gpu.index for gpu in node.gpus] == [1, 3]
    assert node.gpus[0].links[2].tx_bytes_per_s == pytest.approx(planted_rates(1, 2)[0], rel=0.05)
    with pytest.raises(AttributeError):
        node.host = "other"


@pytest.mark.parametrize("slow_start_s", [0, 4])
def test_measure_counts_exactly_the_bytes_of_a_block_shorter_than_a_tick(driver, slow_start_s):
    with driver.changing() as changed:
        changed.init_s = slow_start_s
    send(driver, 7 * 2**20)
    with nvtop_py.measure() as block:
        send(driver, 5 * 2**20)
        with pytest.raises(nvtop_py.UserError, match="after the block"):
            _ = block.report
    send(driver, 3 * 2**20)
    sent = {(link.gpu, link.link): link.tx_bytes for link in block.report.links}
    assert (sent.pop((1, 2)), set(sent.values()), len(sent)) == (5 * 2**20, {0}, 47)
    assert (block.report.verdict, block.report.jobs, block.report.warnings) == (
        "1 NVLink of 48 sent 5.2 MB.",
        [],
        [],
    )


def test_measure_reports_the_energy_of_a_block_that_raises(driver):
    with driver.changing() as changed:
        changed.gpus[0].power_w = 400
    began_s = time.monotonic()
    with pytest.raises(KeyError), nvtop_py.measure(gpus=[0], interval_s=0.2) as block:
        time.sleep(1)
        raise KeyError
    (gpu,) = block.report.gpus
    assert block.report.verdict == "The NVLinks were idle."
    assert 399 <= gpu.energy_j <= 400 * (time.monotonic() - began_s)


def test_measure_says_if_its_collector_was_lost(driver):
    before = set(psutil.Process().children())
    with nvtop_py.measure() as block:
        (collector,) = set(psutil.Process().children()) - before
        collector.kill()
    assert "totals stop earlier" in block.report.warnings[0]


def test_watch_shows_a_link_that_fails_and_ends_its_collector_at_a_break(driver):
    for tick in nvtop_py.watch(interval_s=0.2):
        if tick.findings:
            break
        assert tick.at_s < 30
        with driver.changing() as changed:
            changed.gpus[1].links[2].state = INACTIVE
    assert tick.findings[0].id == "nvlink-down" and 1 in tick.findings[0].gpus


def test_a_slow_loop_gets_the_newest_tick_and_not_a_backlog(driver):
    ticks = nvtop_py.watch(interval_s=0.2)
    first = next(ticks)
    time.sleep(2)
    second = next(ticks)
    ticks.close()
    assert second.nodes[0].wall_s - first.nodes[0].wall_s > 1


def test_a_recording_gives_what_the_commands_print(night):
    assert as_json(nvtop_py.report(night)) == commands.report(night)
    lines = commands.nvtop_py("replay", night, "--json").stdout.splitlines()
    assert len(lines) >= 14 and as_json(list(nvtop_py.replay(night))) == list(map(json.loads, lines))


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: nvtop_py.report("missing.zst"), "missing.zst"),
        (lambda: nvtop_py.replay(__file__), "test_api.py"),
        (lambda: nvtop_py.status(window_s=0), "window_s must be from 0.2"),
        (lambda: nvtop_py.status(hosts=[]), "hosts is empty"),
        (lambda: nvtop_py.status(hosts="n1", via="false {host}"), "n1: "),
        (lambda: next(nvtop_py.watch(hosts="n1", via="false {host}")), "n1: "),
        (lambda: nvtop_py.measure(gpus="first").__enter__(), "'first' is no GPU"),
    ],
)
def test_what_the_caller_can_mend_is_one_kind_of_error(driver, call, said):
    with pytest.raises(nvtop_py.UserError, match=said):
        call()


def test_the_command_prints_a_line_each_tick_until_its_reader_goes(driver):
    command = [*commands.NVTOP_PY, "status", "--json", "--watch", "--interval", "0.2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first, second = (json.loads(process.stdout.readline()) for _ in range(2))
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (128 + signal.SIGPIPE, b"")
    assert first["at_s"] < second["at_s"] and len(second["nodes"][0]["gpus"]) == 4
    assert "needs --json" in commands.nvtop_py("status", "--watch", status=2).stderr


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_the_examples_of_the_docs_run(driver, night, monkeypatch, capsys, number):
    monkeypatch.chdir(night.parent)
    exec(EXAMPLES[number], {"train_one_epoch": lambda: send(driver, 2**20)})
    expected = ("GPU 1 link 2 sent 1048576 bytes", "0.0\n", "loses most to waiting for rank", "live")
    assert expected[number] in capsys.readouterr().out


@pytest.mark.parametrize(
    "block", ["with nvtop_py.measure() as block:", "for block in islice(nvtop_py.watch(interval_s=0.2), 8):"]
)
def test_a_forked_child_that_exits_leaves_its_parents_collector_alone(driver, block):
    code = f"""
import os, sys, nvtop_py
from itertools import islice
ticks = []
{block}
    if not ticks and not os.fork():
        sys.exit()
    ticks.append(block if ticks else os.wait()[1])
print(ticks[0], block.report.warnings if hasattr(block, "report") else block.nodes[0].reason)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert (done.stdout, done.stderr) == ("0 []\n" if "measure" in block else "0 None\n", "")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gpus": [9]}, "matches no GPU; this node has GPUs 0-3"),
        ({"gpus": [-1]}, "'-1' is no GPU index"),
        ({"gpus": 1.5}, "'1.5' is no GPU index"),
        ({"interval_s": "1"}, "interval_s must be from"),
        ({"interval_s": float("nan")}, "interval_s must be from"),
    ],
)
def test_each_live_call_refuses_a_bad_choice(driver, keywords, message):
    for call in (
        lambda: nvtop_py.status(window_s=0.2, **keywords),
        lambda: next(nvtop_py.watch(**keywords)),
        lambda: nvtop_py.measure(**keywords).__enter__(),
    ):
        with pytest.raises(nvtop_py.UserError, match=message):
            call()


@pytest.mark.parametrize("stall_s", [-1, 0, float("nan"), float("inf"), "30"])
def test_each_call_refuses_a_bad_stall(night, stall_s):
    for call in (
        lambda: nvtop_py.status(stall_s=stall_s),
        lambda: next(nvtop_py.watch(stall_s=stall_s)),
        lambda: nvtop_py.replay(night, stall_s=stall_s),
        lambda: nvtop_py.report(night, stall_s=stall_s),
    ):
        with pytest.raises(nvtop_py.UserError, match="stall_s must be at least 1 s"):
            call()
