"""Says what could not be judged, since having no finding says nothing about that."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import numbered, plural
from nvtop_py.processes.jobs import Job, running_jobs
from nvtop_py.ranks.rows import job_rows
from nvtop_py.stacks.job_stacks import latest_stacks, waiting_share

BUSY_PCT = 30.0
MAX_REASONS = 3


def unjudged_text(snapshot: Snapshot) -> str:
    """Gives one sentence, or nothing if all was judged."""
    reasons = list(dict.fromkeys([*_unmeasured(snapshot), *_ungrouped(snapshot)]))
    more = [f"and {len(reasons) - MAX_REASONS:,} more"] if len(reasons) > MAX_REASONS else []
    return f"Not judged: {'; '.join([*reasons[:MAX_REASONS], *more])}." if reasons else ""


def _unmeasured(snapshot: Snapshot) -> Iterator[str]:
    """Tells of the jobs whose waiting no probe, no sampling and no stack shows."""
    jobs = [
        job
        for job in job_rows(snapshot)
        if not job.timing.measures
        and job.size > 1
        and not any(map(waiting_share, latest_stacks(job, max_age_s=np.inf).values()))
    ]
    if jobs:
        cure = "" if all(job.run for job in jobs) else "; start it with `nvtop-py run`"
        yield f"the waiting of {', '.join(dict.fromkeys(job.program for job in jobs))} is not measured{cure}"


def _ungrouped(snapshot: Snapshot) -> Iterator[str]:
    """Tells of the processes on busy GPUs that may be ranks, though no job of ranks holds them."""
    doubts = {job: why for job in running_jobs(snapshot) if (why := _why_not(job))}
    judged = {job.id for job in job_rows(snapshot)} if doubts else ()
    for job, why in doubts.items():
        for host, members in job.by_host.items() if job.id not in judged else ():
            node, busy_pct = snapshot.nodes[host], snapshot.gpus.mean("busy_pct")
            gpus = {gpu for member in members for gpu in member.gpus if busy_pct[node.index, gpu] >= BUSY_PCT}
            if gpus and not node.simulated:
                where = f" of {host}" if len(snapshot.nodes) > 1 else ""
                named = numbered("GPU", (node.gpus.layout.gpus[gpu].index for gpu in gpus))
                yield f"on {named}{where}, {why}"


def _why_not(job: Job) -> str | None:
    """A process that is open to us and works alone has nobody to wait for."""
    process = job.first.process
    if not process.resolved:
        return None if process.exited else f"pid {process.pid} cannot be seen from here"
    if process.libraries is None:
        return f"{job.program} is closed to us, so its ranks are unknown (watch as {process.user} or root)"
    if job.size > 1:
        return (
            f"{plural(job.size, 'process', 'processes')} of {job.program} share no rendezvous that we can see"
        )
    return None
