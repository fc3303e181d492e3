"""Adds to each finding what its rule leaves out: whose job it is about, and since when it has held."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from nvtop_py.core.arrays import Flags, memoized
from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.jobs.members import Job, running_jobs
from nvtop_py.model.ranks import base_job
from nvtop_py.session.rules import RULE_BY_ID
from nvtop_py.session.timeline import JOINING_GAP_S, subject


class _Seen(NamedTuple):
    finding: Finding
    at_s: float  # the viewer's clock when it last held


class FindingTracker:
    def __init__(self) -> None:
        self._seen: dict[tuple[object, ...], _Seen] = {}
        self._evaluated_s = -np.inf
        self._was_live: Flags = np.zeros(0, np.bool_)

    def complete(self, snapshot: Snapshot, findings: Sequence[Finding]) -> list[Finding]:
        """Call it with the findings of each snapshot in turn."""
        before = {(f.id, f.host, f.gpus): f for f, at_s in self._seen.values() if at_s == self._evaluated_s}
        findings = [
            self._dated(snapshot, _with_owner(snapshot, f, before.get((f.id, f.host, f.gpus))))
            for f in findings
        ]
        findings = [finding for finding in findings if not _is_another_users(snapshot, finding)]
        now_s = snapshot.now_s
        self._seen = {key: seen for key, seen in self._seen.items() if now_s - seen.at_s <= JOINING_GAP_S}
        self._seen.update((subject(finding), _Seen(finding, now_s)) for finding in findings)
        self._evaluated_s, self._was_live = now_s, snapshot.live
        return findings

    def _dated(self, snapshot: Snapshot, finding: Finding) -> Finding:
        seen = self._seen.get(subject(finding))
        if seen and seen.at_s < self._evaluated_s and finding.since_s:
            # It was gone for a moment, and its rule can tell whether this is a new one.
            seen = seen if finding.since_s <= (snapshot.unix_time(seen.at_s) or 0) else None
        if seen:
            return structs.replace(finding, since_s=seen.finding.since_s)
        return (
            finding if finding.since_s else structs.replace(finding, since_s=self._start(snapshot, finding))
        )

    def _start(self, snapshot: Snapshot, finding: Finding) -> float | None:
        """Of the seconds that the rule looked at. Unknown for a fault that was there at the first look."""
        if needs_s := RULE_BY_ID[finding.id].needs_s:
            job = _jobs_by_id(snapshot).get(base_job(finding.job or ""))
            if job and (started_s := job.first.process.started_wall_s):
                needs_s = min(needs_s, max((snapshot.nodes[job.first.host].wall_s or 0) - started_s, 0))
            return snapshot.unix_time(snapshot.now_s - needs_s)
        index = snapshot.nodes[finding.host].index if finding.host else 0
        watched = self._was_live[index : index + 1].any()
        if watched and snapshot.now_s - self._evaluated_s <= JOINING_GAP_S:
            return snapshot.wall_s
        return None


@memoized
def _jobs_by_id(snapshot: Snapshot) -> dict[str, Job]:
    return {job.id: job for job in running_jobs(snapshot)}


@memoized
def _jobs_by_host(snapshot: Snapshot) -> dict[str, list[Job]]:
    jobs: dict[str, list[Job]] = {}
    for job in running_jobs(snapshot):
        for host in job.by_host:
            jobs.setdefault(host, []).append(job)
    return jobs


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
    """Of the job's processes that hold one of the finding's GPUs; None for one that is no rank."""
    if not (finding.host and finding.gpus):
        return set()
    gpus = snapshot.nodes[finding.host].gpus.layout.gpus
    return {
        member.process.rank
        for member in job.by_host.get(finding.host, ())
        if any(gpus[index].index in finding.gpus for index in member.gpus)
    }
