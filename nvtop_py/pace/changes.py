"""What is different now from the times when a job went at its usual speed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from nvtop_py.core.arrays import memoized
from nvtop_py.core.averages import median
from nvtop_py.core.finding import Cause
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import duration, known, number, percent
from nvtop_py.model.processes import program_of
from nvtop_py.model.ranks import base_job
from nvtop_py.model.stacks import MIN_PROFILE_S, Frame, ProcessStacks
from nvtop_py.processes.jobs import Job, Member
from nvtop_py.ranks.rows import JobRow, job_rows
from nvtop_py.ranks.time_split import queued_text, thread_shares
from nvtop_py.stacks.causes import extra_time, in_data_loader, why_late
from nvtop_py.stacks.explanations import loader_text
from nvtop_py.stacks.rows import frame_text

MAX_WATCHED = 16  # processes of a job whose cores and GPUs are followed
# A change explains a slowdown if it accounts for this much of the lost time.
MIN_EXPLAINED = 0.4
_DOES: dict[Cause | None, str] = {
    "blocked": "asleep ",
    "file-io": "on files ",
    "garbage-collection": "collecting garbage ",
}

Profiles = Mapping[tuple[str, int], ProcessStacks]  # by host and pid


class Conditions(NamedTuple):
    """The circumstances of a job over a few seconds. Its dictionaries are by host and pid."""

    queued: Mapping[tuple[str, int], float]  # the share of the time that the main thread queues for a core
    clocks_mhz: Mapping[tuple[str, int], float]
    neighbours: frozenset[str]  # other programs on its GPUs
    communicating: float | None  # the share of the time inside MPI or NCCL, waiting included
    profiles: Profiles = {}  # noqa: RUF012 (it is never changed)


class WhatChanged(Struct, frozen=True):
    text: str  # a clause, such as "rank 5 now spends 40 ms of each step in augment (data.py:61)"
    cause: Cause | None = None
    where: Frame | None = None
    rank: int | None = None


@memoized
def _rows_by_job(snapshot: Snapshot) -> dict[str, JobRow]:
    """Of a job's MPI and NCCL sides, the one in which it spends more time is taken."""
    return {base_job(row.id): row for row in sorted(job_rows(snapshot), key=lambda row: row.mpi_pct or 0)}


def watched_members(snapshot: Snapshot, job: Job) -> list[Member]:
    """Lists the rank that the others wait for, if any, and then the first of the job's first node."""
    row, members = _rows_by_job(snapshot).get(job.id), job.by_host[job.first.host]
    if row and (late := row.blamed.typical) is not None:
        pid, peers = row.members.pids[late], job.by_host.get(row.hosts[late], [])
        members = [*(member for member in peers if member.process.pid == pid), *members]
    unique = {(member.host, member.process.pid): member for member in members if member.process.resolved}
    return list(unique.values())[:MAX_WATCHED]


def latest_profiles(snapshot: Snapshot, members: Sequence[Member]) -> Profiles:
    keys = ((member.host, member.process.pid) for member in members)
    found = ((key, snapshot.nodes[key[0]].stacks.latest.get(key[1])) for key in keys)
    return {key: profile for key, profile in found if profile and profile.seconds >= MIN_PROFILE_S}


def conditions_of(snapshot: Snapshot, job: Job) -> Conditions:
    queued, clocks_mhz, neighbours = {}, {}, set[str]()
    for member in watched_members(snapshot, job):
        node, key = snapshot.nodes[member.host], (member.host, member.process.pid)
        if thread := thread_shares(node, member.process.pid):
            queued[key] = thread.queued
        if clock_mhz := known(min(node.gpus.mean("sm_clock_mhz")[list(member.gpus)], default=None)):
            clocks_mhz[key] = clock_mhz
        own = {each.process.pid for each in job.by_host[member.host]}
        for user in (user for gpu in member.gpus for user in node.gpus.layout.gpus[gpu].users):
            if user.pid not in own and not user.graphics:
                process = node.processes.by_pid.get(user.pid)
                neighbours.add(f"{(process and program_of(process)) or 'a program'} (pid {user.pid})")
    row = _rows_by_job(snapshot).get(job.id)
    communicating = None if row is None or row.mpi_pct is None else row.mpi_pct / 100
    return Conditions(queued, clocks_mhz, frozenset(neighbours), communicating)


class AgainstGoodTimes:
    """Sets a slowed job against its good times. Shares of the time are scaled to the step that it has now."""

    def __init__(self, snapshot: Snapshot, job: Job, pace: float, step_s: float | None) -> None:
        self._snapshot, self._job, self._pace, self._step_s = snapshot, job, pace, step_s
        self._members = {(each.host, each.process.pid): each for each in watched_members(snapshot, job)}
        self._least = MIN_EXPLAINED * (1 - pace)

    def changes(self, good: Conditions, now: Conditions) -> Iterator[WhatChanged]:
        """The likeliest comes first. A neighbour or a clock stretches every function, so those lead."""
        if arrived := sorted(now.neighbours - good.neighbours):
            yield WhatChanged(f"{', '.join(arrived)} now runs on its GPUs too")
        yield from self._queueing(good, now)
        yield from self._clock(good, now)
        yield from self._function(good.profiles, now.profiles)
        if good.communicating is not None and now.communicating is not None:
            row = _rows_by_job(self._snapshot)[self._job.id]
            if now.communicating - self._pace * good.communicating >= self._least:
                before, after = percent(100 * good.communicating), percent(100 * now.communicating)
                late = "" if row.straggler is None else f", as the others wait for rank {row.straggler}"
                text = f"{row.library} now takes {after} of the time, up from {before}{late}"
                yield WhatChanged(text, rank=row.straggler)

    def _queueing(self, good: Conditions, now: Conditions) -> Iterator[WhatChanged]:
        usual = median(good.queued.values() or [0])
        rises = {key: share - good.queued.get(key, usual) for key, share in now.queued.items()}
        if large := {key: rise for key, rise in rises.items() if rise >= self._least}:
            key = max(large, key=lambda key: large[key])
            thread = thread_shares(self._snapshot.nodes[key[0]], key[1])
            text = f"queues for a core {percent(100 * now.queued[key])} of the time"
            behind = queued_text(thread) if thread else ""
            yield self._of(key, len(large), f"{text}, {behind}".rstrip(", "), "cpu-contention")

    def _clock(self, good: Conditions, now: Conditions) -> Iterator[WhatChanged]:
        usual_mhz = median(good.clocks_mhz.values() or [0])
        before = {key: good.clocks_mhz.get(key, usual_mhz) for key in now.clocks_mhz}
        if fallen := [key for key in before if now.clocks_mhz[key] <= (1 - self._least) * before[key]]:
            key = min(fallen, key=lambda key: now.clocks_mhz[key])
            text = f"has a GPU clock of {number(now.clocks_mhz[key])} MHz, down from {number(before[key])}"
            yield self._of(key, len(fallen), text, "slow-gpu")

    def _function(self, good: Profiles, now: Profiles) -> Iterator[WhatChanged]:
        found = {}
        for key, profile in now.items() if good else ():
            before = good.get(key) or next(iter(good.values()))
            # A rank that waits for a slower one has more time in the call that waits, and is not to blame.
            extra = _outside_communication(profile) - self._pace * _outside_communication(before)
            where, share = extra_time(profile.stacks, [before.stacks])
            if where and extra >= self._least:
                found[key] = share, where, why_late(profile, [before])
        if not found:
            return
        key = max(found, key=lambda key: found[key][0])
        share, where, why = found[key]
        alike = sum(other[1].function == where.function for other in found.values())
        amount = f"{percent(100 * share)} more of its time"
        if self._step_s:
            amount = f"about {duration(share * self._step_s)} more of each step"
        if why.cause == "data-loader":
            yield self._of(
                key, alike, f"waits {amount} for {loader_text(now[key], why)}", why.cause, why.where
            )
        else:
            text = f"spends {amount} {_DOES.get(why.cause, '')}in {frame_text(where)}"
            yield self._of(
                key, alike, text, why.cause if why.cause and why.cause in _DOES else "more-work", where
            )

    def _of(
        self, key: tuple[str, int], alike: int, text: str, cause: Cause, where: Frame | None = None
    ) -> WhatChanged:
        """Names the rank only if no other has changed in the same way."""
        rank = self._members[key].process.rank if alike == 1 and self._job.size > 1 else None
        return WhatChanged(f"{'it' if rank is None else f'rank {rank}'} now {text}", cause, where, rank)


def _outside_communication(profile: ProcessStacks) -> float:
    return 1 - profile.activities.get("communication", 0)


def awaits_requests(good: Conditions, now: Conditions, pace: float) -> bool:
    """Tells whether the lost time is spent asleep on a socket or a queue, as when a server's demand falls."""

    def idle(profiles: Profiles) -> float:
        shares = (
            sum(profile.activities.get(activity, 0) for activity in ("input", "blocked", "asleep"))
            - sum(stack.share for stack in profile.python if in_data_loader(stack))
            for profile in profiles.values()
        )
        return max(shares, default=0.0)

    return idle(now.profiles) - pace * idle(good.profiles) >= MIN_EXPLAINED * (1 - pace)
