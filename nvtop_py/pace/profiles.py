"""When a job's stacks are wanted although nothing is wrong: to know where its time goes in the good times."""

from collections.abc import Iterator
from typing import Literal

from nvtop_py.core.snapshot import Snapshot
from nvtop_py.pace.changes import latest_profiles, watched_members
from nvtop_py.pace.tracks import Slowdown, pace_of
from nvtop_py.processes.jobs import Job, running_jobs
from nvtop_py.stacks.rows import ProcessRef

MAX_PROCESSES = 3
MIN_WATCHED_S = 4.0
# The next profile is due once the last is three times as old as the job was then, within these bounds.
GAP_PER_AGE, MIN_PROFILE_GAP_S, MAX_GAP_S = 3, 10.0, 1000.0
LACKING_GAP_S = 10.0  # by then a profile has been put with its phase
MIN_SLOW_SPANS = 2

Occasion = Literal["slowed", "routine"]


def began_after(slowdown: Slowdown, wall_s: float, seconds: float) -> bool:
    return wall_s - seconds >= slowdown.since_wall_s


def wanted_profiles(snapshot: Snapshot, run: str | None) -> Iterator[tuple[str, Occasion, list[ProcessRef]]]:
    """Gives the jobs that are due, with the processes to sample. With `run`, only its jobs count."""
    for job in running_jobs(snapshot):
        node = snapshot.nodes[job.first.host]
        if node.watched_s >= MIN_WATCHED_S and not node.simulated and run in (None, job.first.process.run):
            members = watched_members(snapshot, job)[:MAX_PROCESSES]
            if members and (occasion := _occasion(snapshot, job)):
                yield job.id, occasion, [ProcessRef(member.host, member.process.pid) for member in members]


def _occasion(snapshot: Snapshot, job: Job) -> Occasion | None:
    pace, now_s = pace_of(snapshot, job.id), snapshot.nodes[job.first.host].wall_s or 0
    profiles = latest_profiles(snapshot, watched_members(snapshot, job)[:1]).values()
    newest = next(iter(profiles), None)
    slowdown = pace.slowdown if pace.slowdown and pace.slowdown.spans >= MIN_SLOW_SPANS else None
    if slowdown and not (newest and began_after(slowdown, newest.wall_s, newest.seconds)):
        return "slowed"
    started_s = job.first.process.started_wall_s or 0
    if newest is None:
        return "routine" if now_s - started_s >= MIN_WATCHED_S else None
    gap_s = min(max(GAP_PER_AGE * (newest.wall_s - started_s), MIN_PROFILE_GAP_S), MAX_GAP_S)
    return "routine" if now_s - newest.wall_s >= (LACKING_GAP_S if pace.lacks_profile else gap_s) else None
