"""Records cases under `nvtop-py run`, each with what its own output says of its steps and its time.

It needs two idle cores, Debian's cp2k, quantum-espresso, nwchem, gpaw, openfoam, lammps, gromacs, abinit,
elk-lapw, hpcc, python3-meep-openmpi, python3-petsc4py-real, liggghts, mrbayes-mpi, freefem++, gerris,
libgfs-dev and python3-dolfin, and `pip install transformers timm lightning jax`.
The cases named gpu-* need a GPU.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.real_jobs.cases import BY_NAME, CASES, SET_ASIDE
from tests.support.mpi_installs import OPEN_MPI_SETTINGS

SETTINGS = OPEN_MPI_SETTINGS | {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GFORTRAN_UNBUFFERED_PRECONNECTED": "y",
    "PYTHONUNBUFFERED": "1",
}
NEIGHBOUR = """
import os, random, time
time.sleep({from_s})
os.sched_setaffinity(0, [{core}])
while os.getppid() == {parent}: {does}
"""


def start_neighbour(stack, core, from_s=0, does="pass", own_session=False):
    """It runs that line again and again on the core, until the stack closes."""
    code = NEIGHBOUR.format(from_s=from_s, core=core, parent=os.getpid(), does=does)
    process = subprocess.Popen([sys.executable, "-c", code], start_new_session=own_session)
    stack.callback(stack.enter_context(process).kill)


def record(case, path):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        program = case.program(Path(folder), case.seconds)
        run = ("-m", "nvtop_py", "run", "--no-ui", "--overwrite", "--record", path, "--")
        began_s = time.time()
        if case.neighbour_from_s is not None:
            start_neighbour(stack, max(os.sched_getaffinity(0)), case.neighbour_from_s)
        job = subprocess.Popen(
            [sys.executable, *run, *program.command],
            cwd=folder,
            env=os.environ | SETTINGS | dict(program.settings),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        limit = threading.Timer(case.seconds, job.terminate)
        limit.start()
        stack.callback(limit.cancel)
        lines, steps, outer = [], [], []
        for line in stack.enter_context(job).stdout:
            lines.append(line)
            if not limit.is_alive():
                continue  # a launcher that is told to end holds the output back
            if found := re.search(program.step_line, line):
                steps.append((round(time.time(), 4), int(found[1]) if found.groups() else len(steps)))
            if program.outer_line and re.search(program.outer_line, line):
                outer.append(round(time.time(), 4))
    truth = {"steps": steps, "outer": outer, "work_pct": program.work_pct("".join(lines))}
    truth["onset_s"] = case.neighbour_from_s and began_s + case.neighbour_from_s
    path.with_name(f"{case.name}.json").write_text(json.dumps(truth))
    path.with_name(f"{case.name}.log").write_text("".join(lines))
    print(f"{case.name}: {len(steps)} lines of steps, exit status {job.returncode}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets the folders tuning/ and aside/")
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"of: {' '.join(BY_NAME)}")
    parser.add_argument("--gpu", action="store_true", help="all cases that need a GPU, not all others")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in BY_NAME]:
        parser.error(f"no case '{unknown[0]}'")
    for case in [BY_NAME[name] for name in args.names] or [case for case in CASES if case.gpu == args.gpu]:
        folder = args.folder.resolve() / ("aside" if case in SET_ASIDE else "tuning")
        folder.mkdir(parents=True, exist_ok=True)
        record(case, folder / f"{case.name}.jsonl.zst")


if __name__ == "__main__":
    main()
