"""One struct per node, worst first, with the figures that stand out among the nodes of its job."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Floats, Ints, known_sum
from nvtop_py.core.finding import SEVERITIES, Finding, severity_order
from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.nodes.peers import Difference, differences
from nvtop_py.ranks.rows import JobRow, job_rows

MIN_PEERS = 3
# An outlier lies this many median deviations from the median, and at least its figure's `min_gap`.
DEVIATIONS = 5


class Figure(NamedTuple):
    min_gap: float
    min_share: float = 0.0  # of the median


FIGURES = {
    "busy_pct": Figure(15),
    "sm_active_pct": Figure(15),
    "link_bytes_per_s": Figure(1e9, 0.3),
    "temperature_c": Figure(12),
    "mpi_pct": Figure(10),
    "wait_pct": Figure(10),
}
_STATES = ("unreachable", "stale", "live", "connecting", "ended")


class RankedNode(Struct, frozen=True):
    node: Node
    age_s: float  # since its last sample
    ranks: int
    figures: dict[str, float]  # by the names in FIGURES; NaN if unknown, as all are unless it is live
    outliers: dict[str, float]  # the figures that stand out, each with the median of its peers
    differences: Sequence[Difference]
    findings: Sequence[Finding]  # worst first
    slow: bool  # the ranks of the other nodes wait for all of its own


def node_rows(snapshot: Snapshot, findings: Sequence[Finding]) -> list[RankedNode]:
    nodes = list(snapshot.nodes.values())
    if not nodes:
        return []
    jobs = job_rows(snapshot)
    slow = {job.slow_node for job in jobs}
    ranks, job_of, rank_figures = _rank_figures(snapshot, jobs)
    figures = _gpu_figures(snapshot) | rank_figures
    table = np.stack([figures[name] for name in FIGURES], axis=1)
    table[~snapshot.live] = np.nan
    outliers = _outliers(table, job_of)
    differing = grouped((difference.host, difference) for difference in differences(snapshot))
    found = grouped((f.host, f) for f in findings if f.severity != "info" and f.id != "node-unreachable")
    rows = [
        RankedNode(
            node, snapshot.now_s - node.last_seen_s, count, dict(zip(FIGURES, values, strict=True)),
            outliers.get(index, {}), differing.get(node.name, ()), found.get(node.name, ()),
            node.name in slow,
        )
        for index, (node, count, values) in enumerate(zip(nodes, ranks.tolist(), table.tolist(), strict=True))
    ]  # fmt: skip
    return sorted(rows, key=_badness)


def _badness(row: RankedNode) -> tuple[int, int, bool, bool, bool]:
    """Nodes that are as bad keep the order in which they were named, so that rows do not jump about."""
    severity = severity_order(row.findings[0]) if row.findings else len(SEVERITIES)
    return _STATES.index(row.node.state), severity, not row.slow, not row.differences, not row.outliers


def _mean_by_node(values: Floats, node_of: Ints, nodes: int) -> Floats:
    """Averages each node's known values, and gives NaN where it has none."""
    known = ~np.isnan(values)
    counts = np.bincount(node_of[known], minlength=nodes)
    return np.bincount(node_of[known], values[known], nodes) / np.where(counts, counts, np.nan)


def _gpu_figures(snapshot: Snapshot) -> dict[str, Floats]:
    busy, active, heat = (
        np.where(snapshot.gpus.lost, np.nan, snapshot.gpus.mean(gauge))
        for gauge in ("busy_pct", "sm_active_pct", "temperature_c")
    )
    node_of = np.indices(busy.shape)[0]
    return {
        "busy_pct": _mean_by_node(busy, node_of, len(busy)),
        "sm_active_pct": _mean_by_node(active, node_of, len(busy)),
        "link_bytes_per_s": known_sum(snapshot.links.gpu_mean()[..., 0].astype(np.float64), 1),
        "temperature_c": np.fmax.reduce(heat, 1, initial=np.nan),
    }


def _rank_figures(snapshot: Snapshot, jobs: Sequence[JobRow]) -> tuple[Ints, Ints, dict[str, Floats]]:
    """Returns each node's count of ranks, its largest job that spans nodes (or -1), and its figures."""
    nodes = len(snapshot.nodes)
    job_of = np.full(nodes, -1)
    for number, job in enumerate(sorted(jobs, key=lambda job: len(job.ranks))):
        if len(job.nodes) > 1:
            job_of[job.node_indices] = number
    node_of = np.concatenate([np.zeros(0, np.int64), *(job.node_indices for job in jobs)])
    mpi, wait = 100 * np.hstack([np.zeros((2, 0)), *(job.shares for job in jobs)])
    figures = {"mpi_pct": _mean_by_node(mpi, node_of, nodes), "wait_pct": _mean_by_node(wait, node_of, nodes)}
    return np.bincount(node_of, minlength=nodes), job_of, figures


def _outliers(table: Floats, job_of: Ints) -> dict[int, dict[str, float]]:
    outliers: dict[int, dict[str, float]] = defaultdict(dict)
    numbers, sizes = np.unique(job_of, return_counts=True)
    for job in numbers[sizes >= MIN_PEERS]:
        for values, (name, figure) in zip(table.T, FIGURES.items(), strict=True):
            peers = np.flatnonzero((job_of == job) & ~np.isnan(values))
            if len(peers) < MIN_PEERS:
                continue
            median = float(np.median(values[peers]))
            gaps = np.abs(values[peers] - median)
            limit = max(figure.min_gap, figure.min_share * median, DEVIATIONS * float(np.median(gaps)))
            for index in peers[gaps > limit].tolist():
                outliers[index][name] = median
    return outliers
