"""PingPong of `bench mpi` beside Intel's IMB-MPI1, on the same library and cores.

    python -m benchmarks.ping_pong FOLDER

FOLDER is a virtual environment with the `impi-rt` wheel. Target: within 15 % from 64 KiB up.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from nvtop_py.triage.explain.benchmark_tables import benchmark_sweeps
from nvtop_py.triage.explain.pasted import Paste, clean_lines

FROM_BYTES = 2**16
TOLERANCE = 0.15


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--rounds", type=int, default=15, help="the two take turns; the median of their ratios counts"
    )
    args = parser.parse_args()
    folder = args.folder.resolve()
    environment = os.environ | {
        "I_MPI_ROOT": str(folder),
        "I_MPI_FABRICS": "shm",
        "MPI4PY_LIBMPI": str(folder / "lib/libmpi.so.12"),
        "LD_LIBRARY_PATH": str(folder / "lib"),
        "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
    }

    def launch(*command: str) -> str:
        words = ["mpiexec", "-n", "2", *command]
        return subprocess.run(words, env=environment, capture_output=True, text=True, check=True).stdout

    ours_us, theirs_us, floors_us = defaultdict(list), defaultdict(list), []
    for _ in range(args.rounds):
        table, *_ = benchmark_sweeps(Paste("IMB-MPI1", clean_lines(launch("IMB-MPI1", "PingPong"))))
        for size, time_us in table.timed:
            theirs_us[size].append(time_us)
        report = json.loads(launch(sys.executable, "-m", "nvtop_py", "bench", "mpi", "PingPong", "--json"))
        floors_us.append(report["python_floor_us"])
        for row in report["sweeps"][0]["timings"]:
            ours_us[row["size_bytes"]].append(row["mean_us"])

    print(f"{report['library']}; Python's floor {statistics.median(floors_us):.2f} µs")
    print(f"{'bytes':>8} {'ours µs':>9} {'IMB µs':>9} {'ratio':>6}  IMB's quartiles over its median")
    worst = 0.0
    for size, times_us in theirs_us.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(ours_us[size], times_us, strict=True))
        low, theirs, high = statistics.quantiles(times_us)
        noise = f"{low / theirs:.2f}-{high / theirs:.2f}"
        print(f"{size:>8} {statistics.median(ours_us[size]):>9.2f} {theirs:>9.2f} {ratio:>6.2f}  {noise}")
        worst = max(worst, abs(ratio - 1)) if size >= FROM_BYTES else worst
    print(f"From 64 KiB up they differ by at most {worst:.0%}; the target is {TOLERANCE:.0%}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
