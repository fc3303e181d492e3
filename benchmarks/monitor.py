"""The monitor beside nvtop and nvitop: time to the first frame with data, CPU and memory.

Each runs in a 160×50 pseudo-terminal at a 1 s refresh, on whatever GPUs the machine has.
"""

import argparse
import os
import re
import shlex
import statistics
import time
from typing import NamedTuple

import psutil

from tests.support.commands import NVTOP_PY
from tests.support.terminal import Terminal

SIZE = (160, 50)
SETTLE_S = 3
# Each of them draws a power reading.
DATA = re.compile(rb"\d ?W\b")
ESCAPES = re.compile(rb"\x1b[\[(][0-9;?]*[A-Za-z]")


class Cost(NamedTuple):
    cpu_pct: float
    memory_mib: float

    def __str__(self) -> str:
        return f"CPU {self.cpu_pct:.2f} %  RSS {self.memory_mib:.0f} MiB"


def cpu_s(process: psutil.Process) -> float:
    """The scheduler's nanoseconds: clock ticks are too coarse for a fraction of a per cent."""
    total_ns = 0
    for thread in process.threads():
        with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
            total_ns += int(file.read().split()[0])
    return total_ns / 1e9


def first_frame_s(command: list[str]) -> float:
    began_s = time.monotonic()
    with Terminal(command, SIZE) as terminal:
        seen = b""
        while not DATA.search(ESCAPES.sub(b"", seen)):
            if time.monotonic() - began_s > 20 or terminal.process.poll() is not None:
                raise SystemExit(f"{shlex.join(command)} drew no GPU: {seen[-300:]!r}")
            seen += terminal.read(0.1)
        return time.monotonic() - began_s


def costs(commands: dict[str, list[str]], seconds: float) -> dict[str, list[Cost]]:
    """For each command, the cost of its process and then of each child."""
    measured = {}
    for name, command in commands.items():
        with Terminal(command, SIZE) as terminal:
            terminal.pump(SETTLE_S)
            parent = psutil.Process(terminal.process.pid)
            family = [parent, *parent.children(recursive=True)]
            before = list(map(cpu_s, family))
            terminal.pump(seconds)
            measured[name] = [
                Cost(100 * (cpu_s(process) - spent_s) / seconds, process.memory_info().rss / 2**20)
                for process, spent_s in zip(family, before, strict=True)
            ]
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvtop", default="nvtop", help="its command")
    parser.add_argument("--nvitop", default="nvitop", help="its command")
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--starts", type=int, default=5)
    args = parser.parse_args()
    commands = {
        "nvtop": [*shlex.split(args.nvtop), "--delay", "10"],
        "nvitop": [*shlex.split(args.nvitop), "--interval", "1"],
        "nvtop-py": NVTOP_PY,
    }
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed program has its bytecode
    try:
        for command in commands.values():
            first_frame_s(command)
        starts = [
            {name: first_frame_s(command) for name, command in commands.items()} for _ in range(args.starts)
        ]
    except FileNotFoundError as error:
        raise SystemExit(f"{error.filename} is not installed; name it with --nvtop or --nvitop") from None
    first_s = {name: statistics.median(start[name] for start in starts) for name in commands}
    parts = costs(commands, args.seconds)
    whole = {name: Cost(*map(sum, zip(*own, strict=True))) for name, own in parts.items()}
    for name, cost in whole.items():
        print(f"{name:12} first frame {first_s[name]:.3f} s  {cost}")
    ours, (screen, collector) = whole["nvtop-py"], parts["nvtop-py"]
    for name, cost in (("screen", screen), ("collector", collector)):
        print(f"  {name:31} {cost}")
    for what, ratio, target in (
        ("collector's CPU / nvtop's", collector.cpu_pct / whole["nvtop"].cpu_pct, 0.4),
        ("all CPU / nvitop's", ours.cpu_pct / whole["nvitop"].cpu_pct, 1),
        ("all memory / nvitop's", ours.memory_mib / whole["nvitop"].memory_mib, 2.5),
        ("first frame / nvitop's", first_s["nvtop-py"] / first_s["nvitop"], 1.5),
    ):
        print(f"{what:26} {ratio:5.2f}  (at most {target}: {'met' if ratio <= target else 'MISSED'})")


if __name__ == "__main__":
    main()
