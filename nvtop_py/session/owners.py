"""Adds to a finding what its rule leaves out: whose job it is about, and when it probably began."""

from collections.abc import Sequence

from msgspec import structs

from nvtop_py.core.arrays import memoized
from nvtop_py.core.finding import Finding
from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.model.ranks import base_job
from nvtop_py.processes.jobs import Job, running_jobs
from nvtop_py.session.rules import RULE_BY_ID


def with_owners(snapshot: Snapshot, findings: Sequence[Finding], earlier: Sequence[Finding]) -> list[Finding]:
    """`earlier` are the findings of the snapshot before. Those about jobs that `--user` hides are dropped."""
    before = {(f.id, f.host, f.gpus): f for f in earlier}
    owned = (_with_owner(snapshot, f, before.get((f.id, f.host, f.gpus))) for f in findings)
    return [finding for finding in owned if not _is_another_users(snapshot, finding)]


def probable_start(snapshot: Snapshot, finding: Finding, was_live: Sequence[bool]) -> float | None:
    """A new finding began with the seconds that its rule looked at.

    The start of a fault is unknown unless its node `was_live` a moment ago, and without it.
    """
    if needs_s := RULE_BY_ID[finding.id].needs_s:
        job = _jobs_by_id(snapshot).get(base_job(finding.job or ""))
        if job and (started_s := job.first.process.started_wall_s):
            needs_s = min(needs_s, max((snapshot.nodes[job.first.host].wall_s or 0) - started_s, 0))
        return snapshot.unix_time(snapshot.now_s - needs_s)
    index = snapshot.nodes[finding.host].index if finding.host else 0
    return snapshot.wall_s if any(was_live[index : index + 1]) else None


@memoized
def _jobs_by_id(snapshot: Snapshot) -> dict[str, Job]:
    return {job.id: job for job in running_jobs(snapshot)}


@memoized
def _jobs_by_host(snapshot: Snapshot) -> dict[str, list[Job]]:
    return grouped((host, job) for job in running_jobs(snapshot) for host in job.by_host)


def _with_owner(snapshot: Snapshot, finding: Finding, before: Finding | None) -> Finding:
    """A fault of the node stays without a job, since it outlasts the job."""
    if RULE_BY_ID[finding.id].about != "job":
        return finding
    if finding.job:
        job = _jobs_by_id(snapshot).get(base_job(finding.job))
    else:
        there = _jobs_by_host(snapshot).get(finding.host or "", [])
        holders = [job for job in there if _ranks_on_gpus(snapshot, job, finding)]
        job = holders[0] if len(holders) == 1 else None
    if job is None:
        # Rules look some seconds back, so a finding outlasts its job by that much.
        if before and finding.job in (None, before.job):
            return structs.replace(
                finding, job=before.job, user=before.user, ranks=finding.ranks or before.ranks
            )
        return finding
    ranks = finding.ranks or sorted(
        rank for rank in _ranks_on_gpus(snapshot, job, finding) if rank is not None
    )
    return structs.replace(
        finding, job=finding.job or job.id, user=job.first.process.user or None, ranks=tuple(ranks)
    )


def _is_another_users(snapshot: Snapshot, finding: Finding) -> bool:
    """With `--user`, the GPUs of the jobs that are left out are still measured."""
    if finding.job or not finding.host or RULE_BY_ID[finding.id].about != "job":
        return False
    hello = snapshot.nodes[finding.host].hello
    return bool(hello and hello.users)


def _ranks_on_gpus(snapshot: Snapshot, job: Job, finding: Finding) -> set[int | None]:
    """Returns the job's ranks that hold one of the finding's GPUs, and None for a process that is no rank."""
    if not (finding.host and finding.gpus):
        return set()
    gpus = snapshot.nodes[finding.host].gpus.layout.gpus
    return {
        member.process.rank
        for member in job.by_host.get(finding.host, ())
        if any(gpus[index].index in finding.gpus for index in member.gpus)
    }
