"""Findings about whole nodes."""

from collections import defaultdict
from collections.abc import Iterable

from nvtop_py.analysis.cluster import Cluster, Node
from nvtop_py.findings.rule import Finding, Rule
from nvtop_py.wording import duration, plural

_NAMED = 12


def node_unreachable(cluster: Cluster) -> Iterable[Finding]:
    """One finding for each cause, since a whole rack often fails for one."""
    by_cause: dict[str, list[Node]] = defaultdict(list)
    for node in cluster.nodes.values():
        if node.state == "unreachable":
            by_cause[node.cause.replace(node.name, "")].append(node)
    for nodes in by_cause.values():
        first = nodes[0]
        who = (
            f"{first.name} is"
            if len(nodes) == 1
            else f"{first.name} and {plural(len(nodes) - 1, 'other node')} are"
        )
        evidence = [f"{node.name}: {_last_heard(cluster, node)}" for node in nodes[:_NAMED]]
        evidence += [f"and {len(nodes) - _NAMED:,} more, listed in the nodes view"] * (len(nodes) > _NAMED)
        yield Finding(
            "node-unreachable",
            "critical",
            f"{who} unreachable: {first.cause.rstrip('.')}.",
            "\n".join(evidence),
            "Check that the node is up and that you can log in to it. A running monitor keeps trying, and "
            "until it gets through, that node's GPUs and ranks count as unknown.",
            host=first.name if len(nodes) == 1 else None,
        )


def _last_heard(cluster: Cluster, node: Node) -> str:
    return f"last heard {duration(cluster.now_s - node.heard_s)} ago" if node.samples else "never heard from"


RULES: tuple[Rule, ...] = (Rule("node-unreachable", "node", 0, node_unreachable),)
