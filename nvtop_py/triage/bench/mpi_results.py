"""What `bench mpi` found, and its text."""

from typing import Literal

from msgspec import Struct

from nvtop_py.core.wording import number, plural, rate
from nvtop_py.reports.plain_text import aligned
from nvtop_py.triage.explain.curves import curve
from nvtop_py.triage.explain.sweep import Sweep

BENCHMARKS = ("PingPong", "Bcast", "Allreduce", "Reduce_scatter")


class Pair(Struct, frozen=True):
    ranks: tuple[int, int]
    hosts: tuple[str, str]
    placement: Literal["same node", "different nodes"]


class MpiResults(Struct, frozen=True):
    library: str
    ranks: int
    nodes: int
    python_floor_us: float
    pairs: tuple[Pair, ...]
    sweeps: tuple[Sweep, ...]
    wrong: tuple[tuple[str, int], ...]  # the benchmarks and sizes at which the wrong data arrived
    notes: tuple[str, ...]


def mpi_lines(results: MpiResults) -> list[str]:
    lines = [f"{results.library}: {plural(results.ranks, 'rank')} on {plural(results.nodes, 'node')}"]
    for sweep in results.sweeps:
        lines += ["", sweep.title]
        for pair in results.pairs:
            if pair.placement == sweep.placement:
                lines.append(
                    f"rank {pair.ranks[0]} on {pair.hosts[0]} and rank {pair.ranks[1]} on {pair.hosts[1]}; "
                    "half a round trip"
                )
        lines.append(f"minimum, mean and maximum over {sweep.spread}")
        rows = [["bytes", "min µs", "mean µs", "max µs", "mean rate" if sweep.placement else ""]]
        for row in sweep.timings:
            times = (number(time_us, 2) for time_us in (row.min_us, row.mean_us, row.max_us))
            rows.append([str(row.size_bytes), *times, rate(row.bytes_per_s) if sweep.placement else ""])
        lines += aligned(rows, ">>>>>")
        if drawn := curve(sweep):
            lines += ["", f"{sweep.title}: {sweep.basis}", *drawn]
    return lines


def mpi_remarks(results: MpiResults) -> list[str]:
    floor = (
        f"Python's own cost: a send and a receive that do nothing take {results.python_floor_us:.2f} µs "
        "here. Small messages look at least that much slower than in C."
    )
    return [*([] if results.wrong else ["Every result was checked, and is correct."]), floor, *results.notes]
