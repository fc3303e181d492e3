"""Whether each node is fit to take a job, whatever its present jobs are doing."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from nvtop_py.core.finding import Finding
from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.wording import numbered, plural
from nvtop_py.gpus.xids import RESET_LATER
from nvtop_py.model.gpus import LINK_ASLEEP, LINK_UP
from nvtop_py.nodes.peers import differences
from nvtop_py.session.rules import RULES

Verdict = Literal["ok", "warning", "critical", "unknown"]

# A node that we cannot reach may be fine, so here that is "unknown" and no finding.
_ABOUT_NODES = {rule.id for rule in RULES if rule.about == "node"} - {"node-unreachable"}


class Health(Struct, frozen=True):
    host: str
    state: str
    simulated: bool
    verdict: Verdict
    summary: str
    findings: tuple[Finding, ...]
    differences: tuple[str, ...]  # from the nodes that have the same model of GPU


def node_health(snapshot: Snapshot, found: Sequence[Finding]) -> list[Health]:
    findings = grouped((finding.host, finding) for finding in found if finding.id in _ABOUT_NODES)
    unlike = grouped((difference.host, difference.text) for difference in differences(snapshot))
    return [_health(node, findings[name], unlike[name]) for name, node in snapshot.nodes.items()]


def _health(node: Node, findings: list[Finding], unlike: list[str]) -> Health:
    worst = findings[0] if findings else None
    verdict: Verdict
    if worst and worst.severity != "info":
        verdict, summary = worst.severity, worst.summary
    elif unlike:
        verdict, summary = "warning", f"It differs from its peers: {unlike[0]}."
    elif damage := _memory_damage(node):
        verdict, summary = "warning", damage
    elif doubt := _doubt(node):
        verdict, summary = "unknown", doubt
    else:
        verdict, summary = "ok", _inventory(node)
    label = " (simulated)" if node.simulated else ""
    return Health(
        node.name, node.state, bool(label), verdict, summary + label, tuple(findings), tuple(unlike)
    )


def _memory_damage(node: Node) -> str | None:
    """Errors from before the watch are no news on the monitor, but such a GPU should get no new job."""
    counts = zip(node.gpus.layout.gpus, node.gpus.counter("ecc_uncorrected").tolist(), strict=True)
    damaged = [gpu.index for gpu, count in counts if count > 0]
    if node.state != "live" or not damaged:
        return None
    return f"{numbered('GPU', damaged)} had uncorrectable memory errors since the last reset. {RESET_LATER}"


def _doubt(node: Node) -> str | None:
    """Tells why finding no fault does not show that there is none."""
    layout = node.gpus.layout
    if node.state != "live":
        return node.cause
    for event in node.events:
        if event.kind == "fault" and event.part == "gpus":
            return event.text
    if not layout.gpus and (layout.starting or layout.hidden or layout.gauges or not layout.note):
        return layout.note or "Its GPUs have not been read."
    return None


def _inventory(node: Node) -> str:
    layout, states = node.gpus.layout, node.links.states
    if not layout.gpus:
        return "no NVIDIA GPU"
    models = ", ".join(dict.fromkeys(gpu.name for gpu in layout.gpus))
    up = states.count(LINK_UP) + states.count(LINK_ASLEEP)
    parts = [
        f"{plural(len(layout.gpus), 'GPU')} ({models})",
        f"{plural(up, 'NVLink')} up" if up else "",
        f"driver {layout.driver}" if layout.driver else "",
        f"{layout.hidden} more not visible from here, and not judged" if layout.hidden else "",
    ]
    return ", ".join(filter(None, parts))
