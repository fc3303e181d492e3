"""One struct per node, worst first, with the figures that stand out among the nodes of its job."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from nvtop_py.analysis.cluster import Cluster, Node
from nvtop_py.analysis.nodes.peers import Difference, differences
from nvtop_py.analysis.ranks.rows import JobRow, job_rows
from nvtop_py.analysis.ring import Floats, Ints
from nvtop_py.findings.rule import SEVERITIES, Finding, mildness

FEWEST_PEERS = 3
# An outlier lies this many median deviations from the median, and at least its figure's `least_gap`.
DEVIATIONS = 5


class Figure(NamedTuple):
    least_gap: float
    least_share: float = 0.0  # of the median


FIGURES = {
    "busy_pct": Figure(15),
    "sm_active_pct": Figure(15),
    "link_bytes_per_s": Figure(1e9, 0.3),
    "temperature_c": Figure(12),
    "mpi_pct": Figure(10),
    "wait_pct": Figure(10),
}
_STATES = ("unreachable", "stale", "live", "connecting", "ended")


class NodeRow(Struct, frozen=True):
    node: Node
    age_s: float  # since its last sample
    ranks: int
    figures: dict[str, float]  # by the names in FIGURES; NaN if unknown, as all are unless it is live
    outliers: dict[str, float]  # the figures that stand out, each with the median of its peers
    differences: Sequence[Difference]
    findings: Sequence[Finding]  # worst first
    slow: bool  # the ranks of the other nodes wait for all of its own


def node_rows(cluster: Cluster, findings: Sequence[Finding]) -> list[NodeRow]:
    nodes = list(cluster.nodes.values())
    if not nodes:
        return []
    jobs = job_rows(cluster)
    slow = {job.slow_node for job in jobs}
    ranks, teams, rank_figures = _rank_figures(cluster, jobs)
    figures = _gpu_figures(nodes) | rank_figures
    table = np.stack([figures[name] for name in FIGURES], axis=1)
    table[[node.state != "live" for node in nodes]] = np.nan
    outliers = _outliers(table, teams)
    differing: dict[str | None, list[Difference]] = defaultdict(list)
    for difference in differences(nodes):
        differing[difference.host].append(difference)
    found: dict[str | None, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.severity != "info" and finding.id != "node-unreachable":
            found[finding.host].append(finding)
    rows = [
        NodeRow(
            node, cluster.now_s - node.heard_s, count, dict(zip(FIGURES, values, strict=True)),
            outliers.get(place, {}), differing.get(node.name, ()), found.get(node.name, ()),
            node.name in slow,
        )
        for place, (node, count, values) in enumerate(zip(nodes, ranks.tolist(), table.tolist(), strict=True))
    ]  # fmt: skip
    return sorted(rows, key=_badness)


def _badness(row: NodeRow) -> tuple[int, int, bool, bool, bool]:
    """Nodes that are as bad keep the order in which they were named, so that rows do not jump about."""
    severity = mildness(row.findings[0]) if row.findings else len(SEVERITIES)
    return _STATES.index(row.node.state), severity, not row.slow, not row.differences, not row.outliers


def _by_node(values: Floats, node_of: Ints, nodes: int, mean: bool = True) -> Floats:
    """The mean or the sum of each node's known values; NaN where it has none."""
    known = ~np.isnan(values)
    counts = np.bincount(node_of[known], minlength=nodes)
    sums = np.bincount(node_of[known], values[known], nodes)
    return np.where(counts, sums / np.maximum(counts, 1) if mean else sums, np.nan)


def _gpu_figures(nodes: list[Node]) -> dict[str, Floats]:
    node_of = np.repeat(np.arange(len(nodes)), [len(node.gpus.layout.gpus) for node in nodes])
    lost = np.array([bool(gpu.error) for node in nodes for gpu in node.gpus.layout.gpus], np.bool_)
    means = [node.gpus.means() for node in nodes]
    busy, active, heat = (
        np.where(lost, np.nan, np.concatenate([of[gauge] for of in means]))
        for gauge in ("busy_pct", "sm_active_pct", "temperature_c")
    )
    sent = np.concatenate([node.links.gpu_mean()[:, 0] for node in nodes])
    hottest = np.full(len(nodes), np.nan)
    np.fmax.at(hottest, node_of, heat)
    return {
        "busy_pct": _by_node(busy, node_of, len(nodes)),
        "sm_active_pct": _by_node(active, node_of, len(nodes)),
        "link_bytes_per_s": _by_node(sent, node_of, len(nodes), mean=False),
        "temperature_c": hottest,
    }


def _rank_figures(cluster: Cluster, jobs: Sequence[JobRow]) -> tuple[Ints, Ints, dict[str, Floats]]:
    """Per node: its count of ranks, the largest job that it shares with others (or -1), and its figures."""
    places = {name: place for place, name in enumerate(cluster.nodes)}
    teams = np.full(len(places), -1)
    hosts: list[Ints] = [np.zeros(0, np.int64)]
    mpi: list[Floats] = [np.zeros(0)]
    wait: list[Floats] = [np.zeros(0)]
    for number, job in enumerate(sorted(jobs, key=lambda job: len(job.ranks))):
        node_of = np.array([places[host] for host in job.roster.node_names], np.int64)[job.roster.nodes]
        if node_of.min() != node_of.max():
            teams[node_of] = number
        hosts.append(node_of)
        mpi.append(job.shares.mpi)
        wait.append(job.shares.wait)
    node_of = np.concatenate(hosts)
    figures = {
        name: _by_node(100 * np.concatenate(shares), node_of, len(places))
        for name, shares in (("mpi_pct", mpi), ("wait_pct", wait))
    }
    return np.bincount(node_of, minlength=len(places)), teams, figures


def _outliers(table: Floats, teams: Ints) -> dict[int, dict[str, float]]:
    outliers: dict[int, dict[str, float]] = defaultdict(dict)
    numbers, sizes = np.unique(teams, return_counts=True)
    for team in numbers[sizes >= FEWEST_PEERS]:
        for values, (name, figure) in zip(table.T, FIGURES.items(), strict=True):
            peers = np.flatnonzero((teams == team) & ~np.isnan(values))
            if len(peers) < FEWEST_PEERS:
                continue
            median = float(np.median(values[peers]))
            gaps = np.abs(values[peers] - median)
            limit = max(figure.least_gap, figure.least_share * median, DEVIATIONS * float(np.median(gaps)))
            for place in peers[gaps > limit].tolist():
                outliers[place][name] = median
    return outliers
