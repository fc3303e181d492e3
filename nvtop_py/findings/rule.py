"""What a finding and a rule are."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

from nvtop_py.metrics.causes import Cause

if TYPE_CHECKING:
    from nvtop_py.snapshot import Snapshot

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")


class Where(Struct, frozen=True):
    function: str
    file: str | None  # the source file or, without debug information, the binary
    line: int | None


class Finding(Struct, frozen=True):
    id: str
    severity: Severity
    summary: str  # one sentence that stands alone on the main screen
    evidence: str  # what was seen, one fact to a line
    advice: str
    host: str | None = None
    job: str | None = None
    gpus: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()  # those that it blames
    cause: Cause | None = None
    where: Where | None = None


def severity_order(finding: Finding) -> int:
    """A key that sorts the worst first."""
    return SEVERITIES.index(finding.severity)


class Rule(NamedTuple):
    id: str
    about: Literal["node", "job"]  # `status --check` judges only the node
    needs_s: float  # how long it must watch before it can fire; 0 for a fault that shows at once
    check: "Callable[[Snapshot], Iterable[Finding]]"
    title: str  # how a report's headline names a warning of this kind; empty if the totals say it
    help: str  # its line in the table of docs/reference.md
    explains: tuple[str, ...] = ()  # findings about the same job that are only its symptoms
