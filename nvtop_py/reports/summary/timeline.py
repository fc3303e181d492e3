"""What happened when: jobs, marks, findings, deaths and Xids in the order of the clock."""

from collections.abc import Collection, Iterator, Sequence

from msgspec import structs

from nvtop_py.core.wording import plural
from nvtop_py.jobs.rows import JobFigures
from nvtop_py.model.ranks import base_job
from nvtop_py.ranks.deaths import Death
from nvtop_py.reports.summary.events import TimelineEntry
from nvtop_py.reports.summary.findings import TimedFinding
from nvtop_py.reports.summary.log import SIGNAL_NAMES, RunLog


def timeline(
    log: RunLog,
    jobs: Sequence[JobFigures],
    findings: Sequence[TimedFinding],
    ids: Collection[str] | None,
    ended_by: str | None,
) -> list[TimelineEntry]:
    """`ids` keeps only the marks of these jobs."""
    # A job with both MPI and NCCL is listed twice.
    distinct = {base_job(job.id): job for job in reversed(jobs)}.values()
    entries = [entry for job in distinct for entry in _of_job(job, log, ended_by)]
    entries += [entry for finding in findings for entry in _of_finding(finding)]
    entries += [xid for xid, _ in log.events.xids]
    entries += [
        structs.replace(mark, user=log.job_spans.of(mark.job).user)
        for mark, run in log.events.marks
        if ids is None or mark.job in ids or run in log.runs
    ]
    entries.sort(key=lambda entry: (entry.start_s, entry.kind == "finding", entry.kind != "job"))
    return [structs.replace(each, wall_s=log.unix_time(each.start_s) or each.start_s) for each in entries]


def _of_job(job: JobFigures, log: RunLog, ended_by: str | None) -> Iterator[TimelineEntry]:
    facts = [job.program, plural(len(job.ranks), "rank") if job.ranks else ""]
    dead = sum(rank.died for rank in job.ranks)
    if log.job_spans.of(job.id).start_s < -1:
        facts.append("began earlier")
    if job.running and not log.exit:
        facts.append("still running")
    if ended_by and dead and not job.running:
        facts.append(f"ended by {ended_by}")
    text = ", ".join(filter(None, facts))
    yield TimelineEntry("job", text, job.start_s, job.end_s, job=job.id, user=job.user)
    if dead and not ended_by:
        first, host, text = job.first_death, None, f"{plural(dead, 'rank')} died"
        if first:
            host, text = first.host, f"rank {first.rank} died first: {cause_of_death(first, job)}"
        at_s = log.offset_of(first.host, first.wall_s) if first and first.wall_s else job.end_s
        yield TimelineEntry("death", text, at_s, None, "critical", host, job.id, job.user)


def _of_finding(finding: TimedFinding) -> Iterator[TimelineEntry]:
    text, whose = f"{finding.id}: {finding.summary}", (finding.host, finding.job, finding.user)
    # The words of an overall finding are about the whole run, so they are told once.
    for start_s, end_s in [(finding.start_s, finding.end_s)] if finding.overall else finding.spans_s:
        yield TimelineEntry("finding", text, start_s, end_s, finding.severity, *whose)


def cause_of_death(death: Death, job: JobFigures) -> str:
    if death.abort_code is not None:
        return f"it called MPI_Abort with code {death.abort_code}"
    if death.signal is not None:
        return f"killed by {SIGNAL_NAMES.get(death.signal, f'signal {death.signal}')}"
    if death.exit_code is not None:
        return f"it exited with status {death.exit_code} without MPI_Finalize"
    return f"it {job.library.abrupt_end}"
