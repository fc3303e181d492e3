"""The real viewer, in a 160x50 terminal, watching simulated nodes of 8 GPUs, 144 links and 32 ranks.

    python -m benchmarks.cluster [--nodes 128 1024 4096] [--seconds 15] [--interval S] [--soak MINUTES]

The peer is decoding the same messages and doing nothing with them. `benchmarks.scaling` compares the same
work with another checkout's.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import resource
import select
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.simulated_nodes import RANKS_PER_NODE, SimulatedNodes
from nvtop_py.core.intervals import interval_for
from nvtop_py.model.encoding import decode
from tests.support.commands import NVTOP_PY
from tests.support.terminal import Terminal

# Keys that each bring up another view, which is the most that a key can ask for, and a word of its title.
VIEWS = {"4": b"Ranks", "1": b"NVLink", "n": b"Nodes"}
KEY_PRESSES = 60
SETTLE_S = 30  # every rule is judging by then, and the start's backlog is gone
START_TIMEOUT_S = 120


class Figures(NamedTuple):
    cpu_pct: dict[str, float]  # by view
    decoding_pct: float
    key_ms: list[float]
    resident_mib: list[float]  # after each minute of the soak, or once
    states: str  # the title of the nodes view at the end, which tells whether the viewer kept up
    alerts: str  # the nodes are healthy, so there should be none


def _drain(terminal: Terminal, seconds: float, until: bytes | None = None) -> None:
    """Reads without the terminal emulator, whose time would count as the viewer's."""
    deadline_s, seen = time.monotonic() + seconds, b""
    while (left_s := deadline_s - time.monotonic()) > 0:
        if select.select([terminal.master], [], [], left_s)[0]:
            seen = seen[-16:] + os.read(terminal.master, 2**16)
            if until and until in seen:
                return
    if until:
        raise SystemExit(f"the viewer never showed {until.decode()}")


def _cpu_pct(terminal: Terminal, seconds: float) -> float:
    viewer = psutil.Process(terminal.process.pid)
    viewer.cpu_percent()
    _drain(terminal, seconds)
    return viewer.cpu_percent()


def _key_ms(terminal: Terminal) -> list[float]:
    pauses = random.Random(0)
    times_ms = []
    for key, title in list(VIEWS.items()) * (KEY_PRESSES // len(VIEWS)):
        _drain(terminal, pauses.uniform(0.2, 0.4))
        began_s = time.monotonic()
        os.write(terminal.master, key.encode())
        _drain(terminal, 60, until=title)
        times_ms.append(1000 * (time.monotonic() - began_s))
    return times_ms


def _decoding_pct(lines: list[bytes], nodes: int) -> float:
    began_s = time.process_time()
    for line in filter(None, lines):
        decode(line)
    return 100 * nodes * (time.process_time() - began_s) / len(lines)


def measure(nodes: int, seconds: float, soak_minutes: int, interval_s: int | None) -> Figures:
    ticks = int(START_TIMEOUT_S + SETTLE_S + 3 * seconds + KEY_PRESSES + 60 * soak_minutes)
    with contextlib.ExitStack() as stack:
        simulated = SimulatedNodes(
            nodes, ticks, int(interval_s or interval_for(nodes)) if interval_for(nodes) > 1 else 1
        )
        feeder = multiprocessing.get_context("fork").Process(target=simulated.feed)
        feeder.start()
        stack.callback(feeder.kill)
        simulated.close()  # the feeder has its own copies, and select() takes only low descriptors
        told = Path(stack.enter_context(tempfile.TemporaryDirectory()), "told")
        told.touch()
        flags = ["--connect", ",".join(simulated.addresses), "--on-finding", f"cat >> {told}"]
        flags += ["--interval", str(interval_s)] if interval_s else []
        terminal = stack.enter_context(Terminal([*NVTOP_PY, *flags], (160, 50)))
        terminal.wait_for(f"{nodes:,} simulated", START_TIMEOUT_S)
        _drain(terminal, SETTLE_S)
        cpu_pct = {}
        for view, key in (("nodes", "4"), ("ranks", "4"), ("overview", "n")):
            cpu_pct[view] = _cpu_pct(terminal, seconds)
            os.write(terminal.master, key.encode())
        key_ms = _key_ms(terminal)
        resident_mib = []
        for minute in range(soak_minutes + 1):
            _drain(terminal, 60 if minute else 0)
            resident_mib.append(psutil.Process(terminal.process.pid).memory_info().rss / 2**20)
        os.write(terminal.master, b"1")
        _drain(terminal, 60, until=VIEWS["1"])
        terminal.screen.reset()  # it still holds the start-up's title
        terminal.press("n")
        states = next(line for line in terminal.wait_for(" Nodes ").splitlines() if " Nodes " in line)
        decoding_pct = _decoding_pct(simulated.series[0], nodes)
        return Figures(cpu_pct, decoding_pct, key_ms, resident_mib, states.strip("╭─╮ "), told.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, nargs="+", default=[128, 1024, 4096])
    parser.add_argument("--seconds", type=float, default=15, help="for the CPU time of each view")
    parser.add_argument(
        "--soak", type=int, default=0, metavar="MINUTES", help="then follow memory for so long"
    )
    parser.add_argument("--interval", type=int, metavar="S", help="for the viewer; 1 overloads it at 4,096")
    args = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    print("targets: half a core, no alert, and a key in 100 ms at the 95th percentile (50 ms at 128 nodes)")
    for nodes in args.nodes:
        figures = measure(nodes, args.seconds, args.soak, args.interval)
        worst_pct = max(figures.cpu_pct.values())
        views = ", ".join(f"{view} {pct:.1f} %" for view, pct in figures.cpu_pct.items())
        median_ms, high_ms = statistics.median(figures.key_ms), statistics.quantiles(figures.key_ms, n=20)[-1]
        most_ms = max(figures.key_ms)
        print(f"{nodes:,} nodes, {8 * nodes:,} GPUs, {RANKS_PER_NODE * nodes:,} ranks")
        print(f"  CPU     {views}")
        print(f"          at worst {10 * worst_pct / nodes:.2f} ms per node and second, "
              f"{worst_pct / figures.decoding_pct:.0f} times decoding alone")  # fmt: skip
        print(f"  key     median {median_ms:.0f} ms, 95th percentile {high_ms:.0f}, longest {most_ms:.0f}")
        print(f"  alerts  {figures.alerts[:300] or 'none'}")
        print(f"  at last {figures.states}")
        print(f"  memory  {', '.join(f'{mib:.0f}' for mib in figures.resident_mib)} MiB", flush=True)


if __name__ == "__main__":
    main()
