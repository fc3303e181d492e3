"""The MPI probe's cost per call with its tables at a usual size, and at ten times that."""

import os
import sys
import tempfile
from pathlib import Path

from tests.support.mpi_installs import OPEN_MPI_4

USUAL_COUNTS = {"requests": 14_000, "communicators": 200, "datatypes": 1_000, "threads": 16}
# A linear search would give ten. A table that outgrows the processor's cache gives somewhat over one.
MAX_RATIO = 3


def added_ns(kind: str, count: int) -> float:
    program = OPEN_MPI_4.compile(Path(__file__).with_suffix(".c").resolve(), "-O2")
    bare, probed = (float(OPEN_MPI_4.run(1, program, kind, count, probed=probed)) for probed in (False, True))
    return probed - bare


def main() -> None:
    print(f"Added to each call. Target: at most {MAX_RATIO} times as much at ten times the size.")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NVTOP_PY_PROBE_DIR"] = folder
        for kind, count in USUAL_COUNTS.items():
            usual, large = added_ns(kind, count), added_ns(kind, 10 * count)
            ratios.append(large / usual)
            print(f"  {count:6} {kind:14} {usual:5.0f} ns, then {large:5.0f} ns, ratio {ratios[-1]:.1f}")
    sys.exit(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    main()
