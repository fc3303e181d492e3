"""The monitor of one node beside another checkout's: CPU, memory and time to the first frame with data.

    python -m benchmarks.one_node --against PATH

Without a GPU, start it with `python -m tests.support.standin_driver MACHINE`.
"""

import argparse
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.monitor import costs, first_frame_s
from tests.support.paths import ROOT


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--against", type=Path, default=ROOT, metavar="PATH", help="default: this one, for the noise"
    )
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--starts", type=int, default=15)
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed program has its bytecode
    commands = [
        ["env", "-C", str(checkout), sys.executable, "-m", "nvtop_py"]
        for checkout in (ROOT, args.against.resolve())
    ]
    _, *starts = ([1000 * first_frame_s(command) for command in commands] for _ in range(args.starts + 1))
    with ThreadPoolExecutor() as pool:  # side by side, so that both meet the same noise
        parts = list(pool.map(lambda command: costs({"": command}, args.seconds)[""], commands))
    for what, (ours, theirs) in {
        "first frame, ms": map(statistics.median, zip(*starts, strict=True)),
        "CPU, %": (sum(part.cpu_pct for part in own) for own in parts),
        "memory, MiB": (sum(part.memory_mib for part in own) for own in parts),
    }.items():
        print(f"{what:16} {ours:7.2f}, against {theirs:7.2f}: {ours / theirs:.2f} (at most 1)")


if __name__ == "__main__":
    main()
