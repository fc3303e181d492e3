"""The rules for a job that has slowed, and for one whose memory keeps growing."""

from collections.abc import Iterator

from nvtop_py.core.finding import Cause, Finding, Rule
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import capitalised, duration, memory, percent, time_of_day
from nvtop_py.pace import changes
from nvtop_py.pace import memory as leaks
from nvtop_py.pace.profiles import began_after
from nvtop_py.pace.tracks import LASTING_S, JobPace, Slowdown
from nvtop_py.processes.jobs import Job, running_jobs
from nvtop_py.stacks.explanations import ADVICE, where_of

# Before a job has begun to step, it may just be loading its data.
CERTAIN_WITHOUT_STEPS_S = 1800.0
CERTAIN_LEAK_S, SOON_FULL_S = 60.0, 300.0

_MEASURED_BY = {
    "marks": "its marks",
    "calls": "its calls of MPI or NCCL",
    "kernels": "its kernels",
    "gpu": "its GPUs' counters",
    "links": "the bytes on its links",
}
_ADVICE: dict[Cause | None, str] = {
    **{cause: advice for cause, advice in ADVICE.items() if cause},
    "more-work": "See what has grown there since then: a list, a log, a history, or the data itself.",
    None: "Look at what began on its nodes, its network or its file system at that time.",
}


def _slowed(snapshot: Snapshot, job: Job, pace: JobPace, slowdown: Slowdown) -> Finding | None:
    sampled = changes.latest_profiles(snapshot, changes.watched_members(snapshot, job))
    since = {key: each for key, each in sampled.items() if began_after(slowdown, each.wall_s, each.seconds)}
    now, figures = changes.conditions_of(snapshot, job)._replace(profiles=since), pace.recently
    found = list(
        changes.AgainstGoodTimes(snapshot, job, slowdown.pace, figures.step_s).changes(slowdown.good, now)
    )
    first = found[0] if found else None
    # MPI programs take no requests, and others that wait for theirs have only become less busy.
    may_serve = "mpi" not in (job.first.process.libraries or ()) or not job.size > 1
    if may_serve and changes.awaits_requests(slowdown.good, now, slowdown.pace):
        return None
    lost_pct = 100 * (1 - slowdown.pace)
    step = f", with a step of {duration(figures.step_s)}" if figures.step_s else ""
    evidence = [
        f"By {_MEASURED_BY.get(figures.pace_source or '', 'its counters')}, it has gone at "
        f"{percent(100 * slowdown.pace)} of its usual speed since then{step}.",
        *(f"{capitalised(change.text)}." for change in found[1:]),
    ]
    if may_serve and not first:
        evidence.append("Nothing shows why. If it is a server, it may just be getting fewer requests.")
    return Finding(
        "job-slowed",
        "info" if may_serve and not first else "warning",
        f"{job.program} has been {percent(lost_pct)} slower since "
        f"{time_of_day(slowdown.since_wall_s, snapshot.wall_s)}{f': {first.text}' if first else ''}.",
        "\n".join(evidence),
        _ADVICE.get(first.cause if first else None, _ADVICE[None]),
        job=job.id,
        ranks=(first.rank,) if first and first.rank is not None else (),
        cause=first.cause if first else None,
        where=where_of(first.where) if first else None,
        since_s=round(slowdown.since_wall_s, 3),
        lost_pct=lost_pct,
    )


def _troubled(snapshot: Snapshot) -> Iterator[tuple[Job, JobPace]]:
    """Gives the running jobs that have slowed or that leak. Most snapshots have none, and cost nothing."""
    ids = {job_id for job_id, pace in snapshot.paces.items() if pace.slowdown or pace.leak}
    for job in running_jobs(snapshot) if ids else ():
        if job.id in ids and snapshot.nodes[job.first.host].state == "live":
            yield job, snapshot.paces[job.id]


def _slowed_jobs(snapshot: Snapshot) -> Iterator[Finding]:
    for job, pace in _troubled(snapshot):
        if (
            pace.slowdown
            and pace.slowdown.lasting
            and (finding := _slowed(snapshot, job, pace, pace.slowdown))
        ):
            yield finding


def _leaking_jobs(snapshot: Snapshot) -> Iterator[Finding]:
    for job, pace in _troubled(snapshot):
        if not (leak := pace.leak):
            continue
        certain_s = CERTAIN_LEAK_S if pace.stepping else CERTAIN_WITHOUT_STEPS_S
        certain = leak.seconds >= certain_s or (pace.stepping and leak.full_in_s <= SOON_FULL_S)
        place = leak.place
        what = {"gpu": f"GPU {place.gpu}", "cgroup": "its cgroup", "node": "the node"}[place.kind]
        fate = "its next allocation there fails" if place.kind == "gpu" else "the kernel kills a process"
        yield Finding(
            "memory-growing",
            "warning" if certain else "info",
            f"{job.program} takes {memory(60 * leak.bytes_per_s)} more memory each minute: "
            f"{what} will be full in about {duration(leak.full_in_s)}.",
            f"It has grown steadily for at least {duration(leak.seconds)}, on {place.host}.\n"
            f"{memory(leak.free_bytes)} is left. When that is gone, {fate}.",
            "Look for what is kept from each step, such as tensors in a list. Save a checkpoint in time.",
            job=job.id,
        )


RULES = (
    Rule(
        "job-slowed",
        about="job",
        needs_s=LASTING_S + 10,
        check=_slowed_jobs,
        title="it slowed down",
        help="A job has done its usual work at least 10 % slower for about 15 s; it says what changed",
    ),
    Rule(
        "memory-growing",
        about="job",
        needs_s=leaks.WINDOWS_S[0],
        check=_leaking_jobs,
        title="its memory kept growing",
        help="A job's memory grows steadily; it says when the GPU, the cgroup or the node will be full",
    ),
)
