"""What happened when: jobs, marks, findings, deaths and Xids in the order of the clock."""

import signal
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from nvtop_py.core.finding import Severity
from nvtop_py.core.wording import plural
from nvtop_py.gpus.xids import xid_meaning
from nvtop_py.jobs.rows import JobFigures
from nvtop_py.model.ranks import base_job
from nvtop_py.ranks.deaths import Death
from nvtop_py.reports.summary.findings import TimedFinding
from nvtop_py.reports.summary.log import RunLog

_SIGNAL_NAMES = {int(number): number.name for number in signal.Signals}


class TimelineEntry(Struct, frozen=True, kw_only=True):
    kind: Literal["job", "mark", "finding", "death", "xid"]
    start_s: float  # from the start of the recording
    end_s: float | None = None  # None for what takes no time
    wall_s: float  # the Unix time of `start_s`
    text: str
    severity: Severity | None = None
    host: str | None = None
    job: str | None = None
    user: str | None = None


def timeline(
    log: RunLog,
    jobs: Sequence[JobFigures],
    findings: Sequence[TimedFinding],
    ids: Collection[str] | None,
    ended_by: str | None,
) -> list[TimelineEntry]:
    """`ids` keeps only the marks of these jobs."""
    origin_s = log.first_wall_s or 0.0
    # A job with both MPI and NCCL is listed twice.
    distinct = list({base_job(job.id): job for job in reversed(jobs)}.values())
    entries = [
        *(entry for job in distinct for entry in _of_job(job, log, origin_s, ended_by)),
        *(entry for finding in findings for entry in _of_finding(finding, origin_s)),
        *_of_events(log, ids, origin_s),
    ]
    return sorted(entries, key=lambda entry: (entry.start_s, entry.kind == "finding", entry.kind != "job"))


def _of_job(job: JobFigures, log: RunLog, origin_s: float, ended_by: str | None) -> Iterator[TimelineEntry]:
    facts = [job.program, plural(len(job.ranks), "rank") if job.ranks else ""]
    if log.job_spans.of(job.id).start_s < -1:
        facts.append("began earlier")
    if job.running and not log.exit:
        facts.append("still running")
    if ended_by and not job.running and any(rank.died for rank in job.ranks):
        facts.append(f"ended by {ended_by}")
    yield TimelineEntry(
        kind="job",
        start_s=job.start_s,
        end_s=job.end_s,
        wall_s=round(origin_s + job.start_s, 3),
        text=", ".join(filter(None, facts)),
        job=job.id,
        user=job.user,
    )
    if not ended_by and (dead := sum(rank.died for rank in job.ranks)):
        first = job.first_death
        at_s = log.offset_of(first.host, first.wall_s) if first and first.wall_s else job.end_s
        yield TimelineEntry(
            kind="death",
            start_s=at_s,
            wall_s=round(origin_s + at_s, 3),
            text=f"rank {first.rank} died first{_how(first)}" if first else f"{plural(dead, 'rank')} died",
            severity="critical",
            host=first.host if first else None,
            job=job.id,
            user=job.user,
        )


def _how(death: Death) -> str:
    if death.abort_code is not None:
        return f", in MPI_Abort with code {death.abort_code}"
    if death.signal is not None:
        return f", of {_SIGNAL_NAMES.get(death.signal, f'signal {death.signal}')}"
    return "" if death.exit_code is None else f", with status {death.exit_code}"


def _of_finding(finding: TimedFinding, origin_s: float) -> Iterator[TimelineEntry]:
    # The words of an overall finding are about the whole run, so they are told once.
    for start_s, end_s in [(finding.start_s, finding.end_s)] if finding.overall else finding.spans_s:
        yield TimelineEntry(
            kind="finding",
            start_s=start_s,
            end_s=end_s,
            wall_s=round(origin_s + start_s, 3),
            text=f"{finding.id}: {finding.summary}",
            severity=finding.severity,
            host=finding.host,
            job=finding.job,
            user=finding.user,
        )


def _of_events(log: RunLog, ids: Collection[str] | None, origin_s: float) -> Iterator[TimelineEntry]:
    for event in log.events.xids:
        severity, meaning = xid_meaning(event.code)
        yield TimelineEntry(
            kind="xid",
            start_s=event.at_s,
            wall_s=round(origin_s + event.at_s, 3),
            text=f"Xid {event.code} on {event.text}: {meaning}",
            severity=severity,
            host=event.host,
        )
    for event in log.events.marks:
        if ids is None or event.job in ids or event.run in log.runs:
            yield TimelineEntry(
                kind="mark",
                start_s=event.at_s,
                wall_s=round(origin_s + event.at_s, 3),
                text=event.text,
                host=event.host,
                job=event.job,
                user=log.job_spans.of(event.job).user,
            )
