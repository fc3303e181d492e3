"""What a finding and a rule are."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

from nvtop_py.core.wording import numbered
from nvtop_py.model.times import Seconds

if TYPE_CHECKING:
    from nvtop_py.core.snapshot import Snapshot

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")
Hardware = Literal["gpu", "link"]
Cause = Literal[
    "more-work",
    "blocked",
    "file-io",
    "cpu-contention",
    "garbage-collection",
    "data-loader",
    "slow-gpu",
    "launch-bound",
    "synchronizing",
    "exception",
    "suspended",
]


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
    ranks: tuple[int, ...] = ()  # those that it blames, or else those on its GPUs
    cause: Cause | None = None
    where: Where | None = None
    user: str | None = None  # who owns the job
    since_s: Seconds | None = None  # Unix time; a rule sets it only if it knows the real start
    hardware: Hardware | None = None  # what its rule looks at; the session fills it in
    # The share of the job's time that it costs; None for a fault, or if unknown. A warning that costs less
    # than `--warn-at` becomes info, so a rule gives the most that its finding can be.
    lost_pct: float | None = None


def severity_order(finding: Finding) -> int:
    """Returns a key that sorts the worst first."""
    return SEVERITIES.index(finding.severity)


def worst_first(finding: Finding) -> tuple[int, float]:
    """Returns a key that sorts by severity and then by price. Faults lead the warnings, and end the info."""
    unpriced = 0 if finding.severity == "info" else 100
    return severity_order(finding), -(unpriced if finding.lost_pct is None else finding.lost_pct)


def owner_text(finding: Finding) -> str:
    """Returns a text such as 'user ada, job slurm:4417.0, ranks 2-3', or none for a node's fault."""
    facts = (
        finding.user and f"user {finding.user}",
        finding.job and f"job {finding.job}",
        numbered("rank", finding.ranks) if finding.ranks else "",
    )
    return ", ".join(filter(None, facts))


class Rule(NamedTuple):
    id: str
    about: Literal["node", "job"]  # `status --check` judges only the node
    needs_s: float  # how long it must watch before it can fire; 0 for a fault that shows at once
    check: "Callable[[Snapshot], Iterable[Finding]]"
    title: str  # how a report's headline names a warning of this kind; empty if the totals say it
    help: str  # its line in the table of docs/reference.md
    explains: tuple[str, ...] = ()  # findings about the same job that are only its symptoms
    hardware: Hardware | None = None  # without any of it, the rule has nothing to judge
    costs: Literal["communication", "queued"] | None = None  # its price, which leaves its severity alone
