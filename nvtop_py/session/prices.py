"""Puts a price on the findings about jobs, and lets it decide their severity and their order."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec import structs

from nvtop_py.budget.losses import WITHIN_WORK
from nvtop_py.budget.times import job_times
from nvtop_py.core.finding import Finding, severity_order, worst_first
from nvtop_py.core.settings import finding_settings
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.model.ranks import base_job
from nvtop_py.session.rules import RULE_BY_ID

AnyFinding = TypeVar("AnyFinding", bound=Finding)


def priced(snapshot: Snapshot, findings: Sequence[Finding]) -> list[Finding]:
    return graded([_with_price(snapshot, finding) for finding in findings])


def _with_price(snapshot: Snapshot, finding: Finding) -> Finding:
    part, own_pct = RULE_BY_ID[finding.id].costs, finding.lost_pct
    on_gpus = own_pct and finding.gpus and finding.id in WITHIN_WORK
    if not ((part or on_gpus) and (job := job_times(snapshot, WINDOW_S).get(base_job(finding.job or "")))):
        return finding
    # What happens on some of its GPUs cannot cost a job more than the time for which they all work.
    lost_pct = job.price_if_known(part) if part else min(own_pct or 0, job.budget.work_pct or 100)
    return structs.replace(finding, lost_pct=lost_pct)


def graded(findings: Sequence[AnyFinding]) -> list[AnyFinding]:
    """Lowers the cheap warnings to info, drops what is muted or told twice, and sorts the worst first."""
    shown = [_lowered(finding) for finding in findings if finding.id not in finding_settings().muted]
    slowdowns = [finding for finding in shown if finding.id == "job-slowed"]
    once = (finding for finding in shown if not any(_tells(slowdown, finding) for slowdown in slowdowns))
    return sorted(once, key=worst_first)


def _lowered(finding: AnyFinding) -> AnyFinding:
    if finding.lost_pct is None:
        return finding
    cheap = finding.lost_pct < finding_settings().warn_at_pct and not RULE_BY_ID[finding.id].costs
    severity = "info" if cheap and finding.severity == "warning" else finding.severity
    return structs.replace(finding, severity=severity, lost_pct=round(float(finding.lost_pct), 2))


def _tells(slowdown: Finding, other: Finding) -> bool:
    """A slowdown that names the same rank or cause as another loss says more: it also says since when."""
    if other.id == slowdown.id or other.lost_pct is None or base_job(other.job or "") != slowdown.job:
        return False
    same = (other.ranks and other.ranks == slowdown.ranks) or (other.cause and other.cause == slowdown.cause)
    return bool(same) and severity_order(slowdown) <= severity_order(other)
