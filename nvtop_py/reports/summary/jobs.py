"""Which jobs a run's summary is about, and when each of them ran."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import structs

from nvtop_py.budget.times import JobProcess, JobTime
from nvtop_py.core.grouping import grouped
from nvtop_py.core.window import Since
from nvtop_py.core.wording import duration
from nvtop_py.jobs.rows import JobFigures, Seen, job_figures, process_figures, seen_for_s
from nvtop_py.model.ranks import base_job
from nvtop_py.pace.tracks import pace_of
from nvtop_py.processes.jobs import job_id_of
from nvtop_py.ranks.history.job import JobView
from nvtop_py.ranks.history.tables import starts_or_ends_mpi
from nvtop_py.ranks.rows import JobRow, run_row
from nvtop_py.reports.summary.log import RunLog


class SummarizedJob(NamedTuple):
    """A job, and what ties it to GPUs, kernels and findings."""

    total: JobFigures
    row: JobRow | None  # for a job with ranks
    processes: list[Seen]
    time: JobTime | None = None  # over the same window, for all sides of the job together


def every_job(log: RunLog, runs: Collection[str], since: Since) -> list[SummarizedJob]:
    """Lists the jobs of these runs, or else all that were seen, with the longest first."""
    snapshot = log.session.snapshot
    seen = [
        Seen(node.name, usage)
        for node in snapshot.nodes.values()
        for usage in node.processes.everyone()
        if not runs or usage.process.run in runs
    ]
    by_job = grouped((job_id_of(one.host, one.usage.process), one) for one in seen)
    histories = [job for job in snapshot.ranks.jobs if (job.members.run in runs if runs else job.witnessed)]
    found = [
        _of_ranks(log, history, by_job.get(base_job(history.members.id), []), since) for history in histories
    ]
    ranked = {history.members.id for history in histories}
    others = [
        SummarizedJob(process_figures(snapshot, job, own, since), None, own)
        for job, own in by_job.items()
        if job not in ranked
    ]
    # The rest are launchers and scripts, which count only if they are all there is.
    found += [job for job in others if any(one.usage.process.gpus_held for one in job.processes)]
    sides = grouped((base_job(row.id), row) for row in filter(None, (job.row for job in found)))
    timed = [_with_time(job, sides.get(base_job(job.total.id), []), log) for job in found or others]
    dated = [job._replace(total=_dated(job.total, log)) for job in timed]
    lengths: dict[str, float] = {}
    for job in dated:
        job_id, length = base_job(job.total.id), job.total.processes * (job.total.elapsed_s or 0)
        lengths[job_id] = max(lengths.get(job_id, 0), length)
    return sorted(dated, key=lambda job: (-lengths[base_job(job.total.id)], -_communication_s(job.total)))


def _with_time(job: SummarizedJob, rows: list[JobRow], log: RunLog) -> SummarizedJob:
    snapshot, past = log.session.snapshot, log.budgets.of(base_job(job.total.id))
    processes = [JobProcess(snapshot.nodes[host], usage.process.pid) for host, usage in job.processes]
    time = JobTime(job.total.id, job.total.program, rows, processes, None, past.profiles)
    pace = structs.asdict(pace_of(snapshot, job.total.id).whole_run)
    total = structs.replace(job.total, budget=past.budget or time.budget, hot=past.hot, **pace)
    return job._replace(total=total, time=time)


def _communication_s(job: JobFigures) -> float:
    """It decides which side comes first in a job with both MPI and NCCL."""
    return (job.mpi_s or 0) - sum(one.mean_s for one in job.functions if starts_or_ends_mpi(one.name))


def _dated(job: JobFigures, log: RunLog) -> JobFigures:
    start_s, end_s = (round(at_s, 3) for at_s in log.job_spans.within(job.id, log.length_s))
    user = log.job_spans.of(job.id).user or job.user
    return structs.replace(job, user=user, start_s=start_s, end_s=end_s)


def _of_ranks(log: RunLog, history: JobView, processes: list[Seen], since: Since) -> SummarizedJob:
    row = run_row(log.session.snapshot, log.suspended.taken_from(history), since)
    job, open_calls = job_figures(row, detailed=True), log.open_calls.get(history.number, {})
    # A rank that is killed in a call can no longer say which it was.
    ranks = [
        rank if rank.call or rank.state == "exited" else structs.replace(rank, call=open_calls.get(number))
        for number, rank in zip(row.ranks.tolist(), job.ranks, strict=True)
    ]
    job = structs.replace(job, ranks=ranks, elapsed_s=job.elapsed_s or seen_for_s(processes))
    if (stood_s := log.suspended.of(history)[:, 0].max() / 1e6) > 0:
        note = (
            f"ranks were suspended for up to {duration(stood_s)}, which does not count as {job.library} time"
        )
        job = structs.replace(job, notes=[*job.notes, note])
    return SummarizedJob(job, row, processes)
