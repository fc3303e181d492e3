"""`status --check`: a verdict for each node, and an exit status as monitoring plugins give it."""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from nvtop_py.core.errors import UserError, discard_output
from nvtop_py.core.wording import plural, printable

if TYPE_CHECKING:
    from nvtop_py.session.health import Health, Verdict
    from nvtop_py.session.session import Session

STATUSES: "dict[Verdict, int]" = {"ok": 0, "warning": 1, "critical": 2, "unknown": 3}
_WORST_FIRST: "tuple[Verdict, ...]" = ("critical", "warning", "unknown", "ok")


def check(look: "Callable[[], Session]", as_json: bool, fail_on: str | None) -> int:
    """No failure of our own may pass for a fault of the node: a prolog would drain it."""
    verdict: Verdict = "unknown"
    try:
        session = look()  # before the imports, so that the collectors start meanwhile
        from nvtop_py.session.health import node_health

        nodes = sorted(
            node_health(session.snapshot, session.findings), key=lambda node: _WORST_FIRST.index(node.verdict)
        )
        verdict = nodes[0].verdict
        _print(verdict, nodes, as_json)
    except BrokenPipeError:  # as under `| head -1`; the status still gives the verdict
        discard_output()
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        print(f"nvtop-py: could not tell: {printable(cause)}", file=sys.stderr)
    return 0 if fail_on == "critical" and verdict != "critical" else STATUSES[verdict]


def _print(verdict: "Verdict", nodes: "list[Health]", as_json: bool) -> None:
    from nvtop_py.reports.plain_text import finding_lines, paragraphs, print_json, print_sections

    if as_json:
        findings = list(dict.fromkeys(finding for node in nodes for finding in node.findings))
        print_json({"verdict": verdict, "nodes": nodes, "findings": findings})
        return
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    # A monitoring system shows only the first line.
    tally = {kind: sum(node.verdict == kind for node in nodes) for kind in _WORST_FIRST}
    counts = ", ".join(f"{count} {kind}" for kind, count in tally.items() if count)
    sections = [[f"{verdict.upper()} {plural(len(nodes), 'node')}: {counts}"]] if len(nodes) > 1 else []
    alike: dict[object, list[Health]] = defaultdict(list)
    for node in nodes:
        alike[node.host if node.findings or node.differences else (node.verdict, node.summary)].append(node)
    for first, *others in alike.values():
        hosts = [node.host for node in (first, *others)]
        try:
            named = str(NodeSet.fromlist(hosts, resolver=RESOLVER_NOGROUP)) if others else first.host
        except NodeSetException:
            named = ",".join(hosts)
        sections.append(
            [
                f"{first.verdict.upper()} {named}: {first.summary}",
                *paragraphs((f"differs: {difference}" for difference in first.differences), "  ", "    "),
                *finding_lines(first.findings, "  "),
            ]
        )
    print_sections(sections)
    sys.stdout.flush()
