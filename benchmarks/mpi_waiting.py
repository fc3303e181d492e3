"""Measured imbalance beside the truth from each planted job's own timers. Needs two idle cores."""

import argparse
import os
import tempfile
from pathlib import Path

from tests.support.mpi_installs import MPICH_5, OPEN_MPI_5
from tests.support.planted_waiting import STEPS, run_planted

CASES = STEPS | {"large_ring": 300, "large_halo": 300}
SETUPS = {"mpich": (MPICH_5, False), "openmpi": (OPEN_MPI_5, False), "two-nodes": (MPICH_5, True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SETUPS)
    only = parser.parse_args().only
    print("The truth is the time until the last rank arrives; a rank that is kept off its core spoils it.")
    print("Imbalance in per cent of the run. Target: within 5 % of the truth, or 1 point.")
    print(f"{'MPI':10} {'case':11} {'nodes':>5} {'in MPI':>7} {'truth':>7} {'measured':>8}")
    for mpi, apart in [SETUPS[only]] if only else SETUPS.values():
        for case, steps in CASES.items():
            with tempfile.TemporaryDirectory() as folder:
                os.environ["NVTOP_PY_PROBE_DIR"] = folder
                outcome = run_planted(mpi, case, Path(folder), steps=steps, apart=apart, interval_s=1)
            in_mpi, truth, measured = (
                100 * seconds.mean() / outcome.window_s
                for seconds in (
                    (outcome.left_s - outcome.arrived_s).sum(1),
                    outcome.until_last_arrival_s(),
                    outcome.wait_s,
                )
            )
            verdict = "met" if abs(measured - truth) <= max(0.05 * truth, 1) else "missed"
            print(
                f"{mpi.name:10} {case:11} {1 + apart:5} {in_mpi:7.1f} {truth:7.1f} {measured:8.1f}  {verdict}"
            )


if __name__ == "__main__":
    main()
