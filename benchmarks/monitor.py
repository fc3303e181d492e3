"""The monitor of one node beside its peers: time to the first frame with data, CPU and memory.

    python -m benchmarks.monitor --nvitop CMD [--against CHECKOUT]
    python -m benchmarks.monitor --nvitop CMD --real --nvtop CMD

Each runs in a tmux of 160×50 at a 1 s refresh. The node has 8 stand-in GPUs of 18 links, whose traffic and
gauges change every second; with --real it has this machine's GPUs.
"""

import argparse
import contextlib
import os
import random
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.commands import NVTOP_PY
from tests.support.paths import ROOT
from tests.support.standin_driver import StandIn
from tests.support.terminal import Terminal

SIZE = (160, 50)
SETTLE_S = 12  # a monitor looks more closely at processes that have just started, such as its peers here
# Each of them draws a power reading.
DATA = re.compile(rb"\d ?W\b")
ESCAPES = re.compile(rb"\x1b[\[(][0-9;?]*[A-Za-z]")
OURS, BEFORE = "nvtop-py", "the other checkout"


class Cost(NamedTuple):
    cpu_pct: float
    rss_mib: float
    private_mib: float

    def __str__(self) -> str:
        return f"CPU {self.cpu_pct:.2f} %  RSS {self.rss_mib:5.1f} MiB, {self.private_mib:4.1f} private"


def cpu_s(process: psutil.Process) -> float:
    """The scheduler's nanoseconds: clock ticks are too coarse for a fraction of a per cent."""
    total_ns = 0
    for thread in process.threads():
        with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
            total_ns += int(file.read().split()[0])
    return total_ns / 1e9


def await_output(terminal: Terminal, wanted: re.Pattern[bytes]) -> None:
    seen, deadline_s = b"", time.monotonic() + 20
    while not wanted.search(ESCAPES.sub(b"", seen)):
        if time.monotonic() > deadline_s or terminal.process.poll() is not None:
            raise SystemExit(f"{terminal.process.args!r} never drew {wanted.pattern!r}: {seen[-300:]!r}")
        seen += terminal.read(0.1)


class Running(NamedTuple):
    terminal: Terminal
    process: psutil.Process
    first_frame_s: float


@contextlib.contextmanager
def in_tmux(command: str) -> Iterator[Running]:
    """The clock runs from the Enter that starts the command until tmux has passed its data on."""
    with tempfile.TemporaryDirectory() as folder:
        tmux = ["tmux", "-f", os.devnull, "-S", f"{folder}/socket"]
        shell = ["sh", "-c", f"echo ready; read line; {command}"]
        with Terminal([*tmux, "set", "-g", "status", "off", ";", "new-session", *shell], SIZE) as terminal:
            await_output(terminal, re.compile(b"ready"))
            process = psutil.Process(int(subprocess.check_output([*tmux, "display", "-p", "#{pane_pid}"])))
            try:
                began_s = time.monotonic()
                os.write(terminal.master, b"\r")
                await_output(terminal, DATA)
                yield Running(terminal, process, time.monotonic() - began_s)
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for each in (*process.children(recursive=True), process):
                        each.kill()  # tmux ends with its only pane


def first_frame_s(command: str) -> float:
    with in_tmux(command) as running:
        return running.first_frame_s


def costs(commands: dict[str, str], seconds: int, each_second: Callable[[], None]) -> dict[str, list[Cost]]:
    """For each command, the cost of its process and then of each child.

    They run side by side, so that all meet the same noise.
    """
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(in_tmux(command)) for name, command in commands.items()}

        def watch(seconds: int) -> None:
            for _ in range(seconds):
                each_second()
                time.sleep(1)
                for each in running.values():
                    while each.terminal.read(0):
                        pass

        watch(SETTLE_S if seconds else 3)
        before = {
            name: {process: cpu_s(process) for process in (each.process, *each.process.children(True))}
            for name, each in running.items()
        }
        began_s = time.monotonic()
        watch(seconds)
        span_s = time.monotonic() - began_s

        def cost(process: psutil.Process, before_s: float) -> Cost:
            memory = process.memory_full_info()
            return Cost(100 * (cpu_s(process) - before_s) / span_s, memory.rss / 2**20, memory.uss / 2**20)

        return {name: [cost(*each) for each in family.items()] for name, family in before.items()}


def vary(driver: StandIn) -> None:
    """With steady figures there would be next to nothing to draw again."""
    with driver.changing() as machine:
        for gpu in machine.gpus:
            gpu.work(sm_active_pct=random.uniform(70, 95))
            gpu.busy_pct, gpu.power_w = random.randint(90, 100), random.uniform(500, 650)
            for link in gpu.links:
                link.tx_bytes_per_s, link.rx_bytes_per_s = (random.uniform(8e9, 20e9) for _ in range(2))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nvitop", default="nvitop", metavar="CMD")
    parser.add_argument("--nvtop", metavar="CMD", help="needs --real")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another checkout of nvtop-py")
    parser.add_argument("--real", action="store_true", help="watch this machine's GPUs")
    parser.add_argument("--seconds", type=int, default=30, help="how long CPU is measured")
    parser.add_argument("--starts", type=int, default=15, help="how often the first frame is timed")
    args = parser.parse_args()
    if args.nvtop and not args.real:
        parser.error("--nvtop needs --real")
    for command in filter(None, ("tmux", args.nvitop, args.nvtop)):
        if not shutil.which(shlex.split(command)[0]):
            parser.error(f"{command} is not installed")
    return args


def commands_of(args: argparse.Namespace) -> dict[str, str]:
    def ours(checkout: Path) -> str:
        return f"cd {shlex.quote(str(checkout))} && exec {shlex.join(NVTOP_PY)}"

    commands = {OURS: ours(ROOT), "nvitop": f"exec {args.nvitop} --interval 1"}
    if args.nvtop:
        commands["nvtop"] = f"exec {args.nvtop} --delay 10"
    if args.against:
        commands[BEFORE] = ours(args.against.resolve())
    return commands


def report(first_s: dict[str, float], parts: dict[str, list[Cost]]) -> bool:
    """Whether every target is met."""
    whole = {name: Cost(*map(sum, zip(*own, strict=True))) for name, own in parts.items()}
    for name, cost in whole.items():
        print(f"{name:18} first frame {first_s[name]:.3f} s  {cost}")
        if name in (OURS, BEFORE):
            for part, own in zip(("screen", "collector"), parts[name], strict=True):
                print(f"  {part:37} {own}")
    cpu = {name: cost.cpu_pct for name, cost in whole.items()}
    memory = {name: cost.rss_mib for name, cost in whole.items()}
    met = []
    for what, figures, targets in (
        ("CPU", cpu, {"nvitop": 0.8, "nvtop": 0.9, BEFORE: 1}),
        ("first frame", first_s, {BEFORE: 1}),
        ("memory", memory, {BEFORE: 1}),
    ):
        for peer, target in targets.items():
            if peer in figures:
                ratio = figures[OURS] / figures[peer]
                met.append(ratio <= target)
                verdict = "met" if met[-1] else "MISSED"
                print(f"{what:12} {ratio:.2f} times that of {peer} (at most {target}: {verdict})")
    return all(met)


def main() -> None:
    args = arguments()
    commands = commands_of(args)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed program has its bytecode
    with tempfile.TemporaryDirectory() as folder:
        driver = None if args.real else StandIn(folder, "dgx-h100")
        if driver:
            os.environ.update(driver.variables)
            vary(driver)
        costs(commands, 0, lambda: None)  # compiling would count towards time and memory
        parts = costs(commands, args.seconds, lambda: vary(driver) if driver else None)
        starts = [{name: first_frame_s(each) for name, each in commands.items()} for _ in range(args.starts)]
    first_s = {name: statistics.median(start[name] for start in starts) for name in commands}
    sys.exit(0 if report(first_s, parts) else 1)


if __name__ == "__main__":
    main()
