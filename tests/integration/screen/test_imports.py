"""What the monitor leaves unloaded. Each of these costs start-up time or memory."""

import sys

import pytest

from tests.support.requirements import in_namespaces
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import machine, with_traffic
from tests.support.terminal import Terminal

LOGGING_IMPORTS = """
import os, sys
log, screen = sys.argv[1], os.getpid()

def note(event, arguments):
    if event == "import":
        with open(log, "a") as file:
            print("screen" if os.getpid() == screen else "collector", arguments[0], file=file)

sys.addaudithook(note)
from nvtop_py.cli.main import main
sys.exit(main([]))
"""
ONLY_ON_DEMAND = {
    "_ssl", "_hashlib", "psutil", "jinja2", "elftools", "pandas", "numpy.ma", "ClusterShell", "statistics",
    "nvtop_py.api", "nvtop_py.launch", "nvtop_py.reports.summary", "nvtop_py.collectors.attach.procedure",
}  # fmt: skip


@pytest.fixture(scope="module")
def imports(tmp_path_factory):
    """The names that each process asked for, in order."""
    folder = tmp_path_factory.mktemp("imports")
    driver, log = StandIn(folder, with_traffic(machine("a100x4"))), folder / "log"
    # With a /proc of its own, other jobs on this machine bring no ranks to show.
    command = in_namespaces('"$@"', sys.executable, "-c", LOGGING_IMPORTS, log)
    variables = driver.variables | {"NVTOP_PY_PROBE_DIR": str(folder / "probes")}
    with Terminal(command, (200, 50), variables) as terminal:
        terminal.wait_for(" 1.0/0.5 ")
        terminal.press("q")
        assert terminal.wait_exit() == 0
    lines = [line.split() for line in log.read_text().splitlines()]
    return {process: [name for who, name in lines if who == process] for process in ("screen", "collector")}


def test_the_first_frame_does_not_wait_for_textual(imports):
    before = imports["screen"][: imports["screen"].index("asyncio")]
    assert {"numpy", "nvtop_py.tui.first_frame"} <= {*before}
    assert not {*before} & {
        "textual",
        "rich.console",
        "logging",
        "subprocess",
        "nvtop_py.session.stack_query",
    }


def test_the_screen_loads_neither_the_driver_nor_what_only_other_commands_need(imports):
    assert "textual" in imports["screen"]
    assert not {*imports["screen"]} & (ONLY_ON_DEMAND | {"pynvml", "nvtop_py.collectors.sources"})


def test_the_collector_loads_nothing_that_analyses_or_draws(imports):
    forked_at = imports["screen"].index("nvtop_py.transport.forked")
    loaded = {*imports["screen"][:forked_at], *imports["collector"]}
    assert "pynvml" in loaded
    assert not loaded & (ONLY_ON_DEMAND | {"numpy", "rich", "textual", "asyncio", "zstandard"})
