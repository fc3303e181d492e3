"""Holds the price of `cores-oversubscribed` against how much longer a program's own steps really take.

Each case runs on idle cores, and then beside a program on each core. Recordings in the folder are used again.
"""

import argparse
import json
import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import nvtop_py
from benchmarks.real_jobs.cases import BY_NAME
from benchmarks.real_jobs.record import record, start_neighbour

NAMES = ("openfoam", "openfoam-uneven", "liggghts", "gerris", "freefem", "meep", "petsc", "lammps-tiny")
# What each neighbour does, again and again.
NEIGHBOURS = {
    "idle": "time.sleep(60)",
    "steady": "pass",
    "bursts": "time.sleep(random.uniform(0, 0.4)); sum(range(5_000_000))",
}


def measure(case, folder, neighbour):
    """Returns the time and the number of each step that the program printed, and the findings."""
    path, truth = folder / f"{case.name}.jsonl.zst", folder / f"{case.name}.json"
    if not truth.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for core in os.sched_getaffinity(0):
                start_neighbour(stack, core, does=neighbour, own_session=True)
            record(case, path)
    steps = json.loads(truth.read_text())["steps"]
    return np.array(steps).reshape(-1, 2), nvtop_py.report(path).findings


def lost_pct(idle, crowded):
    """Compares the times of the same steps, since a solver's later ones may be easier."""
    last = min(idle[-1, 1], crowded[-1, 1])
    idle_s, crowded_s = (np.interp(last, own[:, 1], own[:, 0]) - own[0, 0] for own in (idle, crowded))
    return 100 * (1 - idle_s / crowded_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="CASE", default=NAMES)
    args = parser.parse_args()
    for name in args.names:
        runs = {
            kind: measure(BY_NAME[name], args.folder.resolve() / kind, neighbour)
            for kind, neighbour in NEIGHBOURS.items()
        }
        for kind, (steps, findings) in runs.items():
            truth = f"{lost_pct(runs['idle'][0], steps):3.0f} %" if len(steps) > 2 else "too few steps"
            told = ", ".join(f"{each.id} {each.lost_pct or 0:.0f} %" for each in findings)
            print(f"{name:16} {kind:7} lost {truth}; told: {told or 'nothing'}", flush=True)


if __name__ == "__main__":
    main()
