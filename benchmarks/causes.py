"""How often the right rank, cause and function are named in time, and how often a healthy job is accused.

Each job has two ranks, bound to a core each, and is joined after it has started. It needs an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support import mpi_applications as applications
from tests.support.mpi_installs import INTEL_MPI, INTEL_VENV
from tests.support.planted_causes import planted, ranks_below, watch
from tests.support.processes import eventually, terminate_tree

TARGET_PCT = 95
FUNCTIONS = {
    "more-work": "refine_mesh",
    "blocked": "wait_for_licence",
    "file-io": "write_checkpoint",
    "garbage-collection": "tidy_up",
    "cpu-contention": None,
}
CAUSES = {
    "c": ("more-work", "blocked", "file-io", "cpu-contention"),
    "fortran": ("more-work", "blocked"),
    "python": tuple(FUNCTIONS),
    "gloo": tuple(FUNCTIONS),
}
PLANTED = [
    f"{language}:{cause}{probe}"
    for language, causes in CAUSES.items()
    for cause in causes
    for probe in ([""] if language == "gloo" else ["", ":probed"])
]
HEALTHY = [
    "lammps",
    "gromacs",
    "hpl",
    "imb",
    "ddp",
    "benchmark",
    "long-checkpoint",
    "compiling",
    "idle-server",
]
# Short, so that a healthy job is held to the rule for stalls several times.
HEALTHY_STALL_S = 5.0


def bind(pids):
    for pid, core in zip(pids, sorted(os.sched_getaffinity(0)), strict=False):
        os.sched_setaffinity(pid, {core})


def planted_run(name, folder):
    """Whether the first answer was the right one, and what it was."""
    language, cause, *probed = name.split(":")
    with planted(language, cause, folder, probed=bool(probed)) as pids, ExitStack() as rivals:
        bind(pids)
        if cause == "cpu-contention":
            rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            rivals.callback(terminate_tree, rival)
            os.sched_setaffinity(rival.pid, os.sched_getaffinity(pids[-1]))
        for elapsed_s, session, findings in watch(pids, 30 if language == "gloo" else 15):
            latest = session.snapshot.ordered[0].stacks.latest
            for finding in findings:
                if finding.cause:
                    told = finding.ranks, finding.cause, finding.where and finding.where.function
                    return told == ((1,), cause, FUNCTIONS[cause]), f"{elapsed_s:4.1f} s  {finding.summary}"
    sampled = [(p.activities, p.queued, *p.notes) for p in latest.values()]
    return False, f"no cause, from {sampled}: {findings[0].summary if findings else 'no finding'}"


def start_application(name, folder):
    if name == "imb":
        program = INTEL_VENV / "bin/IMB-MPI1"
        words = (program, "-time", "2", "-iter", "1000000,100000", "PingPong", "Allreduce", "Alltoall")
        return INTEL_MPI.start(2, *words, probed=False, cwd=folder, LD_LIBRARY_PATH=INTEL_VENV / "lib")
    if name == "lammps":
        (folder / "in.lj").write_text(applications.LENNARD_JONES.format(cells=16, steps=10**6))
        words = ("lmp", "-in", "in.lj", "-screen", "none")
    elif name == "gromacs":
        applications.gromacs(folder, box_nm=4, steps=1, probed=False)
        words = ("gmx_mpi", "mdrun", "-ntomp", "1", "-nsteps", "1000000", "-nobackup")
    else:
        (folder / "hpccinf.txt").write_text(
            applications.HPCC_INPUT.format(order=4000).replace(",", "\n") + "\n"
        )
        words = ("hpcc",)
    return applications.DEBIAN.start(2, *words, probed=False, cwd=folder, OMP_NUM_THREADS=1)


def healthy_run(name, folder, seconds):
    """Whether it passed without a stall or a starved GPU, and every such finding or cause that it got."""
    with ExitStack() as job:
        if name in ("lammps", "gromacs", "hpl", "imb"):
            launcher = start_application(name, folder)
            job.callback(terminate_tree, launcher)
            pids = eventually(lambda: ranks_below(launcher.pid, 2))
        else:
            pids = job.enter_context(
                planted("c" if name in ("benchmark", "long-checkpoint") else "gloo", name, folder)
            )
        bind(pids)
        told = {
            (finding.id, finding.cause): finding.summary
            for _, _, findings in watch(pids, seconds, HEALTHY_STALL_S)
            for finding in findings
            if (finding.cause and finding.severity != "info") or finding.id in ("rank-stalled", "gpu-starved")
        }
    # In the last three, one rank does keep the other waiting, and saying why is right.
    alarms = [key for key in told if key[0] != "rank-imbalance" or name in HEALTHY[:6]]
    return not alarms, "; ".join(told.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"of: {' '.join(PLANTED + HEALTHY)}")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--healthy-seconds", type=float, default=30)
    args = parser.parse_args()
    passed = {"planted": [], "healthy": []}
    for name in (args.names or PLANTED + HEALTHY) * args.rounds:
        with tempfile.TemporaryDirectory() as folder:
            if name in HEALTHY:
                right, told = healthy_run(name, Path(folder), args.healthy_seconds)
            else:
                right, told = planted_run(name, Path(folder))
        passed["healthy" if name in HEALTHY else "planted"].append(right)
        print(f"{'ok' if right else 'WRONG':6}{name:34}{told}", flush=True)
    right, quiet = passed["planted"], passed["healthy"]
    print(f"Planted: {sum(right)} of {len(right)} right in time. Target: {TARGET_PCT} %.")
    print(f"Healthy: {sum(quiet)} of {len(quiet)} without a false alarm. Target: all.")
    return int(100 * sum(right) < TARGET_PCT * len(right) or not all(quiet))


if __name__ == "__main__":
    raise SystemExit(main())
