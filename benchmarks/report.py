"""The CPU time of `report` on a long recording of one node, beside another checkout's.

    python -m benchmarks.report --against PATH [--hours 24]

The node is the simulated one with 8 busy GPUs of 18 links and 8 ranks, one of them slow. `record` writes the
file and leaves its report in it. A second copy lacks that, as an old or a killed recorder's file does.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.scaling import compare, run_in
from tests.support.hurried_record import hurried_record
from tests.support.paths import ROOT
from tests.support.recordings import without_report
from tests.support.simulation import arrivals

TARGETS = {"with its report": 0.1, "without": 0.33}


def report_in(checkout: Path, recording: Path) -> tuple[float, dict]:
    """Returns the CPU milliseconds, and the figures that every version has."""
    output, usage = run_in(checkout, "-m", "nvtop_py", "report", "--json", recording)
    report = json.loads(output)
    totals = {
        "jobs": [(job["id"], job["elapsed_s"], job["mpi_s"], job["imbalance_s"]) for job in report["jobs"]],
        "gpus": [(round(gpu["busy_pct"], 6), gpu["energy_j"]) for gpu in report["gpus"]],
        "links": [(link["tx_bytes"], link["rx_bytes"]) for link in report["links"]],
        "kernels": [(kernel["name"], kernel["calls"]) for kernel in report["kernels"]],
        "findings": sorted({finding["id"] for finding in report["findings"]}),
    }
    return 1000 * (usage.ru_utime + usage.ru_stime), totals


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--against", type=Path, metavar="PATH", help="a checkout of the last release")
    parser.add_argument("--hours", type=float, default=24)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        node = next(arrivals("underfilled", 0)).node
        new = hurried_record(Path(folder, "new"), arrivals("underfilled", int(args.hours * 3600)), [node])
        old = without_report(new, Path(folder, "old"))
        theirs_ms, expected = report_in(args.against.resolve(), old) if args.against else (None, None)
        met = []
        for (what, target), recording in zip(TARGETS.items(), (new, old), strict=True):
            ours_ms, totals = report_in(ROOT, recording)
            expected = expected or totals
            met += [compare(what, "ms", target, ours_ms, theirs_ms), totals == expected]
            for name in (name for name in totals if totals[name] != expected[name]):
                print(f"  the {name} differ: {totals[name]}, against {expected[name]}")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
