"""CPU and memory of the viewer, and of `report`, on many simulated nodes, beside another checkout's.

    python -m benchmarks.scaling --against PATH [--nodes 1280] [--ticks 250]

PATH is a checkout of the last release. Both get the same bytes to decode, validate, keep, judge and draw.
One job spans all nodes, timed by the MPI probe or by its NCCL kernels, and each tick one node in a
hundred sends new layouts. `benchmarks.cluster` measures the real app, with sockets and keys.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec import structs

from benchmarks.scaling_viewer import BATCHES
from benchmarks.simulated_nodes import DISTINCT_NODES, STAGGER, messages_of
from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.messages import Layout, Message
from nvtop_py.transport.stream import Arrival
from tests.support.paths import ROOT
from tests.support.recordings import write_recording
from tests.support.simulation import START_S, without_mpi

JOBS: dict[str, Callable[[Message], Message]] = {"MPI": lambda message: message, "NCCL": without_mpi}
CHANGING_ONE_IN = 100
REPORT_TICKS = 40
TARGETS = {"tick": 1.0, "memory": 1.0, "report's CPU": 1.0, "report's memory": 1.0}


def changed(layout: Layout, tick: int) -> Layout:
    """As when a rank is bound to another core and gets a note, and a GPU's power limit is set."""

    def first_replaced(part: Any, field: str, **changes: object) -> Any:
        first, *rest = getattr(part, field)
        return structs.replace(part, **{field: (structs.replace(first, **changes), *rest)})

    return Layout(
        gpus=first_replaced(layout.gpus, "gpus", slowdown_temperature_c=80 + tick % 9),
        processes=first_replaced(layout.processes, "processes", cores=(1000 + tick,)),
        ranks=first_replaced(layout.ranks, "ranks", joined_s=tick),
    )


class Cluster:
    def __init__(self, nodes: int, ticks: int, rewrite: Callable[[Message], Message]) -> None:
        self.names = [f"node{node}" for node in range(nodes)]
        self._openings = [
            [*map(rewrite, messages_of(node, nodes, 1, samples=False))] for node in range(nodes)
        ]
        self._length = ticks + STAGGER
        self.samples = [
            encode(rewrite(sample))
            for node in range(DISTINCT_NODES)
            for sample in messages_of(node, nodes, self._length, samples=True)
        ]

    def sent(self, node: int, tick: int) -> tuple[list[Message], int]:
        """What comes before a node's sample, and which sample it is."""
        opening = self._openings[node]
        before = [changed(opening[1], tick)] if (node + tick) % CHANGING_ONE_IN == 0 else []
        return before if tick else opening, node % DISTINCT_NODES * self._length + tick + node % STAGGER

    def prepare(self, path: Path, ticks: int) -> None:
        with path.open("wb") as file:
            pickle.dump((self.names, ticks, self.samples), file)
            for tick in range(ticks):
                for batch in range(BATCHES):
                    sent = {node: self.sent(node, tick) for node in range(batch, len(self.names), BATCHES)}
                    lines = [
                        (node, b"".join(map(encode, own)), sample) for node, (own, sample) in sent.items()
                    ]
                    pickle.dump(lines, file)

    def arrivals(self, ticks: int) -> Iterator[Arrival]:
        samples = list(map(decode, self.samples))
        for tick in range(ticks):
            for node, name in enumerate(self.names):
                before, sample = self.sent(node, tick)
                for message in (*before, samples[sample]):
                    yield Arrival(name, message, START_S + tick + node / len(self.names))


def run_in(checkout: Path, *words: str | Path) -> tuple[bytes, Any]:
    """Its output, and its use of resources."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.Popen(
        [sys.executable, *words], cwd=checkout, env=environment, stdout=subprocess.PIPE
    )
    output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(map(str, words))} failed in {checkout}")
    return output, usage


def compare(what: str, unit: str, target: float, ours: float, theirs: float | None = None) -> bool:
    met = not theirs or ours / theirs <= target
    against = f", against {theirs:,.0f}: {ours / theirs:.2f} (at most {target})" if theirs else ""
    print(f"  {what:24} {ours:7,.0f} {unit}{against}{'' if met else ' MISSED'}", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--against", type=Path, metavar="PATH")
    parser.add_argument("--nodes", type=int, default=1280)
    parser.add_argument("--ticks", type=int, default=250, help="history is full after 240; at least 32")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    checkouts, met = [ROOT, *filter(None, [args.against and args.against.resolve()])], []
    with tempfile.TemporaryDirectory() as folder:
        stream, recording = Path(folder, "stream"), Path(folder, "recording")
        for job in args.jobs:
            print(f"{args.nodes:,} nodes, one {job} job")
            cluster = Cluster(args.nodes, max(args.ticks, REPORT_TICKS), JOBS[job])
            cluster.prepare(stream, args.ticks)
            viewer = "benchmarks/scaling_viewer.py"
            runs = [json.loads(run_in(checkout, viewer, stream)[0]) for checkout in checkouts]
            for pane in runs[0]["tick_s"]:
                ticks_ms = [1000 * run["tick_s"][pane] for run in runs]
                met.append(compare(f"a tick, with {pane}", "ms", TARGETS["tick"], *ticks_ms))
            met.append(compare("memory", "MiB", TARGETS["memory"], *(run["memory_mib"] for run in runs)))
            recording.unlink(missing_ok=True)
            write_recording(recording, cluster.arrivals(REPORT_TICKS))
            usages = [run_in(checkout, "-m", "nvtop_py", "report", recording)[1] for checkout in checkouts]
            cpu_ms = [1000 * (usage.ru_utime + usage.ru_stime) for usage in usages]
            peaks_mib = [usage.ru_maxrss / 1024 for usage in usages]
            for what, unit, values in (("report's CPU", "ms", cpu_ms), ("report's memory", "MiB", peaks_mib)):
                met.append(compare(what, unit, TARGETS[what], *values))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
