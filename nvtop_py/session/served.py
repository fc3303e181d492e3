"""The findings that a `serve` passes on, which a viewer that has just joined cannot yet see for itself."""

from collections.abc import Sequence

import msgspec
from msgspec import structs

from nvtop_py.core.finding import Finding, severity_order
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.model.messages import Event
from nvtop_py.session.rules import RULE_BY_ID
from nvtop_py.session.timeline import subject

RESEND_S = 5.0
MAX_SERVED = 32


class FindingSender:
    def __init__(self) -> None:
        self._sent: list[tuple[object, ...]] = []
        self._sent_s = -1.0

    def events(self, findings: Sequence[Finding], snapshot: Snapshot) -> list[Event]:
        """Returns an event if viewers need to be told, but at most one between two samples."""
        node = next(iter(snapshot.ordered), None)
        if node is None or not node.samples or node.watched_s == self._sent_s:
            return []
        kinds = [(*subject(finding), finding.severity) for finding in findings[:MAX_SERVED]]
        if kinds == self._sent and not (kinds and node.watched_s - self._sent_s >= RESEND_S):
            return []
        self._sent, self._sent_s = kinds, node.watched_s
        return [Event("findings", node.wall_s or 0, msgspec.json.encode(findings[:MAX_SERVED]).decode())]


def with_served(snapshot: Snapshot, own: list[Finding]) -> list[Finding]:
    """Adds the servers' findings to ours. One that both have keeps our words and gets their start."""
    served = {_key(f): f for node in snapshot.ordered if node.served for f in _served_by(snapshot, node)}
    if not served:
        return own
    merged = []
    for finding in own:
        theirs = served.pop(_key(finding), None)
        if theirs and theirs.since_s:
            finding = structs.replace(finding, since_s=min(theirs.since_s, finding.since_s or theirs.since_s))
        merged.append(finding)
    return sorted([*merged, *served.values()], key=severity_order)


def _key(finding: Finding) -> tuple[object, ...]:
    """Several servers may each report the same job."""
    return (finding.id, finding.job) if finding.job and not finding.gpus else subject(finding)


def _served_by(snapshot: Snapshot, node: Node) -> list[Finding]:
    event = node.served
    if (
        not event
        or node.state != "live"
        or (node.wall_s or 0) - event.wall_s > 2 * (RESEND_S + node.interval_s)
    ):
        return []
    try:
        findings = msgspec.json.decode(event.text, type=list[Finding])[:MAX_SERVED]
    except (msgspec.MsgspecError, RecursionError):  # a newer server's, with values that we do not know
        return []
    return [
        structs.replace(finding, host=finding.host and node.name)
        for finding in findings
        if finding.id in RULE_BY_ID and _is_needed(finding, snapshot, node)
    ]


def _is_needed(finding: Finding, snapshot: Snapshot, node: Node) -> bool:
    """A server sees one node of a job. So about jobs we trust it only until we can judge for ourselves."""
    rule = RULE_BY_ID[finding.id]
    needs_s = snapshot.stall_s if finding.id == "rank-stalled" else rule.needs_s
    return rule.about == "node" or node.watched_s <= needs_s + WINDOW_S
