"""The findings of a run's summary: those seen as it went, and those that its totals show."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec import structs

from nvtop_py.core.finding import Finding, severity_order
from nvtop_py.jobs.budget_rules import budget_findings
from nvtop_py.jobs.rules import HOLDS_FOR_S
from nvtop_py.jobs.stalls import STALL_SYMPTOMS
from nvtop_py.reports.summary.jobs import SummarizedJob
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.session.prices import graded
from nvtop_py.session.timeline import FindingInterval, subject

_OF_BALANCE = ("rank-imbalance", "mpi-bound", "communication-bound", "cores-oversubscribed")


class TimedFinding(Finding, frozen=True, kw_only=True):
    """Times count from the start of the recording."""

    start_s: float
    end_s: float
    spans_s: Sequence[tuple[float, float]]  # when the live rule held
    overall: bool  # the totals of the whole run show it, and its words are about those


def timed_findings(
    log: RunLog, jobs: Sequence[SummarizedJob], ids: Collection[str] | None
) -> list[TimedFinding]:
    """The worst comes first. `ids` keeps only those about these jobs, or about the nodes themselves."""
    intervals = [e for e in log.findings.intervals if ids is None or e.finding.job in (None, *ids)]
    stalls = log.stalls
    overall = {(f.id, f.job): f for job in jobs for f in _overall(job, stalls.get(job.total.id, []))}
    intervals = [
        interval
        for interval in intervals
        if not _is_symptom(interval, stalls.get(interval.finding.job, []))
        and ((interval.finding.id, interval.finding.job) in overall or not _is_flicker(interval))
    ]
    alike: dict[tuple[object, ...], list[FindingInterval]] = {key: [] for key in overall}
    for interval in intervals:
        key = (interval.finding.id, interval.finding.job)
        alike.setdefault(key if key in overall else _told_as_one(interval.finding), []).append(interval)
    findings = []
    for about, own in alike.items():
        whole = next((finding for key, finding in overall.items() if key == about), None)
        finding = whole or min(own, key=lambda e: (severity_order(e.finding), e.start_s - e.end_s)).finding
        finding = _with_cause(finding, own) if whole else finding
        first_s, last_s = log.job_spans.within(finding.job, log.length_s)
        spans_s = [
            (round(max(e.began_s, first_s), 3), round(max(min(e.end_s, last_s), e.start_s), 3)) for e in own
        ]
        start_s, end_s = (spans_s[0][0], spans_s[-1][1]) if own else (round(first_s, 3), round(last_s, 3))
        words: dict[str, Any] = structs.asdict(finding) | {
            "since_s": own[0].finding.since_s if own else log.unix_time(start_s),
            "user": finding.user or log.job_spans.of(finding.job).user,
        }
        findings.append(
            TimedFinding(**words, start_s=start_s, end_s=end_s, spans_s=spans_s, overall=bool(whole))
        )
    return graded(sorted(findings, key=lambda finding: finding.start_s))


def _told_as_one(finding: Finding) -> tuple[object, ...]:
    """A job's stalls are different events, unless the same ranks hold it up in the same place."""
    event = (finding.ranks, finding.cause, finding.where) if finding.id == "rank-stalled" else ()
    return *subject(finding), *event


def _with_cause(overall: Finding, intervals: Sequence[FindingInterval]) -> Finding:
    """Stacks are taken while a finding holds, so the cause is from its longest stretch for these ranks."""
    explained = [
        e for e in intervals if e.finding.ranks == overall.ranks and (e.finding.cause or e.finding.where)
    ]
    if not explained or overall.cause:
        return overall
    live = max(explained, key=lambda interval: interval.end_s - interval.start_s).finding
    return structs.replace(
        overall,
        severity=overall.severity if overall.ranks else "warning",
        summary=live.summary,
        advice=live.advice,
        cause=live.cause,
        where=live.where,
    )


def _is_flicker(interval: FindingInterval) -> bool:
    """A share near its limit crosses it now and then, as when one rank writes the results."""
    return interval.finding.id in _OF_BALANCE and interval.end_s - interval.start_s < HOLDS_FOR_S


def _is_symptom(interval: FindingInterval, spans: list[tuple[float, float]]) -> bool:
    """Other rules fire sooner than the one for a stall, so live they cannot know that it caused them."""
    return interval.finding.id in STALL_SYMPTOMS and any(
        start_s <= interval.start_s and interval.end_s <= end_s + HOLDS_FOR_S for start_s, end_s in spans
    )


def _overall(job: SummarizedJob, stalls: list[tuple[float, float]]) -> list[Finding]:
    """Judges a job's totals, unless start-up or a hang made up most of its time in MPI."""
    stalled_s = sum(end_s - start_s for start_s, end_s in stalls)
    if not (job.row and job.time) or job.total.mostly_start_up or stalled_s > (job.total.mpi_s or 0) / 2:
        return []
    return [finding for finding in budget_findings(job.time, job.total.budget) if finding.job == job.total.id]
