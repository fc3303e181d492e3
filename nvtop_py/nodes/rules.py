"""Findings about whole nodes."""

from collections.abc import Iterable

from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.wording import duration, plural

_NAMED = 12


def node_unreachable(snapshot: Snapshot) -> Iterable[Finding]:
    """Gives one finding for each cause, since a whole rack often fails for one."""
    silent = (node for node in snapshot.ordered if node.state == "unreachable")
    by_cause = grouped((node.cause.replace(node.name, ""), node) for node in silent)
    for nodes in by_cause.values():
        first = nodes[0]
        others = f"and {plural(len(nodes) - 1, 'other node')} are" if nodes[1:] else "is"
        evidence = [f"{node.name}: {_last_seen(snapshot, node)}" for node in nodes[:_NAMED]]
        if len(nodes) > _NAMED:
            evidence.append(f"and {len(nodes) - _NAMED:,} more, listed in the Nodes pane")
        yield Finding(
            "node-unreachable",
            "critical",
            f"{first.name} {others} unreachable: {first.cause.rstrip('.')}.",
            "\n".join(evidence),
            "Check that the node is up and that you can log in to it. A running monitor keeps trying, and "
            "until it gets through, that node's GPUs and ranks count as unknown.",
            host=first.name if len(nodes) == 1 else None,
            since_s=snapshot.unix_time(first.last_seen_s) if first.samples else None,
        )


def _last_seen(snapshot: Snapshot, node: Node) -> str:
    silence = duration(snapshot.now_s - node.last_seen_s)
    return f"last heard {silence} ago" if node.samples else "never heard from"


RULES = (
    Rule(
        "node-unreachable",
        about="node",
        needs_s=0,
        check=node_unreachable,
        title="a node fell silent",
        help="A node has been silent for 15 s, or never answered",
    ),
)
