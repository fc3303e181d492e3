"""What the MPI probe costs, beside mpiP, in single calls and in LAMMPS and hpcc. Needs two idle cores."""

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from nvtop_py.collectors.probes import probe_path
from tests.support.mpi_applications import DEBIAN, hpcc, lammps
from tests.support.rank_watch import finished_jobs

MPIP = "-k 0"  # no stack traces: mpiP at its cheapest


def per_call(preloads: dict[str, str], folder: Path, pairs: int) -> None:
    program = DEBIAN.compile(Path(__file__).with_name("mpi_calls.c").resolve(), "-O2")
    best_ns: dict[str, dict[str, float]] = {}
    for _ in range(pairs):
        for tool, preload in preloads.items():
            output = DEBIAN.run(1, program, probed=False, cwd=folder, LD_PRELOAD=preload, MPIP=MPIP)
            for call, ns in re.findall(r"^([A-Z].*): ([\d.]+)$", output, re.MULTILINE):
                times = best_ns.setdefault(call, {})
                times[tool] = min(float(ns), times.get(tool, float("inf")))
    print("Added to each call. Target: at most 20 ns, and a quarter of mpiP's.")
    for call, ns in best_ns.items():
        ours = ns["probe"] - ns["none"]
        theirs = ns["mpiP"] - ns["none"] if "mpiP" in ns else None
        beside = f"; mpiP {theirs:5.1f} ns, ratio {ours / theirs:.2f}" if theirs else ""
        print(f"  {call:18} bare {ns['none']:6.1f} ns, probe {ours:5.1f} ns{beside}")


def slowdown(name: str, target_pct: int, run, pairs: int) -> None:
    """Runs alternate, so that drift hits both alike."""
    times_s: dict[bool, list[float]] = {False: [], True: []}
    for pair in range(pairs):
        for probed in (False, True)[:: 1 if pair % 2 else -1]:
            started_s = time.monotonic()
            times_s[probed].append(run(probed).seconds or time.monotonic() - started_s)
    bare_s, probed_s = statistics.median(times_s[False]), statistics.median(times_s[True])
    noise_pct = 100 * statistics.stdev(times_s[False]) / bare_s
    print(
        f"{name}: {bare_s:.2f} s bare, {100 * (probed_s / bare_s - 1):+.1f} % with the probe "
        f"(medians of {pairs}; bare runs deviate by {noise_pct:.1f} %). Target: at most {target_pct} %."
    )


def agreement(mpip: str, folder: Path) -> None:
    """Both tools watch one run. mpiP, loaded second, leaves out start-up, and its own report in Finalize."""
    os.environ["NVTOP_PY_PROBE_DIR"] = str(folder / "agreement")
    lammps(folder, cells=16, steps=300, LD_PRELOAD=f"{probe_path('mpi')}:{mpip}", MPIP=MPIP)
    (job,) = finished_jobs()
    ours_s = 2 * sum(row.mean_s for row in job.tables.functions() if row.name not in ("Init", "Finalize"))
    theirs_s = float(
        re.search(r"^ +\* +\S+ +(\S+)", next(folder.glob("lmp*.mpiP")).read_text(), re.MULTILINE)[1]
    )
    print(f"LAMMPS's MPI time: {ours_s:.4f} s; mpiP says {theirs_s:.4f} s. Target: within 5 %.")


def main() -> None:
    parts = ("calls", "lammps", "hpcc")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mpip", type=os.path.abspath, help="libmpiP.so, built against Debian's Open MPI")
    parser.add_argument("--pairs", type=int, default=7, help="runs with and without the probe")
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    chosen = [args.only] if args.only else parts
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["NVTOP_PY_PROBE_DIR"] = name
        if "calls" in chosen:
            peer = {"mpiP": args.mpip} if args.mpip else {}
            per_call({"none": "", "probe": str(probe_path("mpi"))} | peer, folder, args.pairs)
        if "hpcc" in chosen:
            slowdown("hpcc", 3, lambda probed: hpcc(folder, order=1000, probed=probed), args.pairs)
        if "lammps" in chosen:
            slowdown(
                "LAMMPS", 1, lambda probed: lammps(folder, cells=16, steps=300, probed=probed), args.pairs
            )
            if args.mpip:
                agreement(args.mpip, folder)


if __name__ == "__main__":
    main()
