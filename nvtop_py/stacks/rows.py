"""Where a process is, in words, and the stacks of many processes merged."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple, TypeVar

from msgspec import Struct

from nvtop_py.core.grouping import grouped
from nvtop_py.core.wording import numbered, percent, plural
from nvtop_py.model.stacks import Activity, Awaited, Frame, OtherThread, ProcessStacks, Stack

MAX_HOSTS_NAMED = MAX_PIDS_NAMED = 4

Item = TypeVar("Item")

_DOING: dict[Activity, str] = {
    "work": "working",
    "communication": "waiting for other ranks",
    "transfer": "moving data between ranks",
    "gpu": "waiting for its GPU",
    "garbage-collection": "collecting garbage",
    "file-io": "in file I/O",
    "input": "waiting for input",
    "blocked": "blocked",
    "running": "running",
    "asleep": "asleep",
}


class ProcessRef(NamedTuple):
    """A process whose stacks are wanted."""

    host: str
    pid: int
    rank: int | None = None
    job: str | None = None


class Location(NamedTuple):
    """Where a process was found most often."""

    frames: tuple[Frame, ...]
    share: float
    activity: Activity | None
    file: str | None
    awaited: Awaited | None = None


class Group(Struct, frozen=True):
    """Processes of one job with the same stack. The location is that of the first."""

    members: tuple[ProcessRef, ...]
    program: str
    location: Location
    notes: tuple[str, ...]
    first: ProcessStacks


def frame_text(frame: Frame) -> str:
    """'step (train.py:88)'. A library's function goes by its name alone, and MPI's as in the Ranks pane."""
    if frame.library and frame.function != "?":
        return frame.function.removeprefix("MPI_")
    file = os.path.basename(frame.file) + (f":{frame.line}" if frame.line else "")
    if frame.offset is not None:
        return f"{file}+{frame.offset:#x}"
    return f"{'unnamed code' if frame.function == '?' else frame.function} ({file})"


def shown_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Returns the program's own frames, under the library call that the process is in."""
    own = [frame for frame in frames if not frame.library]
    return [frames[0], *own] if own and frames[0].library else own or list(frames)


def stack_text(frames: Sequence[Frame], max_depth: int = 3) -> str:
    """'Allreduce < step (train.py:88) < main (train.py:120)'."""
    return " < ".join(map(frame_text, shown_frames(frames)[:max_depth])) or "unknown"


def doing_text(location: Location) -> str:
    """'blocked on /data/x', or nothing if that is unknown."""
    doing, file = _DOING[location.activity] if location.activity else "", location.file
    if location.awaited and location.awaited.kind == "lock":
        doing, file = "waiting for a lock", location.awaited.file
    return f"{doing} on {'a pipe' if file.startswith('pipe:') else file}" if file else doing


def holder_text(location: Location, pid: int) -> str:
    """'sleep (pid 812) has the other end', or nothing if process `pid` waits on no pipe or lock."""
    awaited = location.awaited
    if awaited is None or not (awaited.file or awaited.holders):
        return ""
    holders = [f"{holder.program} (pid {holder.pid})" for holder in awaited.holders if holder.pid != pid]
    several = len(holders) > 1
    who = ", ".join(holders) or (
        "only that process itself" if awaited.holders else "no process that we can see"
    )
    if awaited.kind == "lock":
        return f"{who} {'hold' if several else 'holds'} the lock"
    return f"{who} {'have' if several else 'has'} the other end"


def members_text(members: Sequence[ProcessRef]) -> str:
    if ranks := [member.rank for member in members if member.rank is not None]:
        return numbered("rank", ranks)
    if len(members) <= MAX_PIDS_NAMED:
        return numbered("pid", [member.pid for member in members])
    return plural(len(members), "process", "processes")


def _key(frames: Sequence[Frame], exact: bool) -> Hashable:
    """A process that runs moves from line to line of its innermost function."""
    shown = shown_frames(frames)
    return tuple(
        (f.function, f.line if depth or exact else None, f.offset if depth else None)
        for depth, f in enumerate(shown)
    )


def _most_often(stacks: Sequence[Stack]) -> tuple[Stack, float]:
    shares: dict[Hashable, float] = {}
    for stack in stacks:
        shares[_key(stack.frames, False)] = shares.get(_key(stack.frames, False), 0) + stack.share
    top = max(stacks, key=lambda stack: shares[_key(stack.frames, False)])
    # The kernel counts a wait for a core only when it ends, so the shares need not add up to 1.
    return top, shares[_key(top.frames, False)] / (sum(shares.values()) or 1)


def location_of(process: ProcessStacks) -> Location:
    if not process.stacks:
        return Location(process.paused, 1.0, process.activity, None)
    top, share = _most_often(process.stacks)
    if not process.python:
        return Location(process.paused or top.frames, share, top.activity, top.file, process.awaited)
    # Python's samples and the native ones are separate, so they describe one state only if that is steady.
    if not (process.standing and process.native):
        return Location(top.frames, share, None, None, process.awaited)
    native, _ = _most_often(process.native)
    calls = tuple(frame for frame in native.frames if frame.function.startswith("MPI_"))
    return Location(calls[-1:] + top.frames, share, native.activity, native.file, process.awaited)


def _threads_key(process: ProcessStacks) -> Hashable:
    """Ranks that stand at one line may still differ in what their other threads do."""
    stacks = map(thread_frames, process.threads if process.standing else ())
    return frozenset(next((f.function for f in frames if not f.library), "") for frames in stacks) - {""}


def merge(processes: Mapping[ProcessRef, ProcessStacks]) -> list[Group]:
    """Job by job, and in each the smallest group first: the odd ones are what is looked for."""
    locations = {member: location_of(process) for member, process in processes.items()}

    def key(member: ProcessRef) -> Hashable:
        process, frames = processes[member], locations[member].frames
        why_unknown = () if frames else process.notes
        return member.job, _key(frames, process.standing), _threads_key(process), why_unknown

    merged = []
    for members in grouped((key(member), member) for member in processes).values():
        first, location = processes[members[0]], locations[members[0]]
        notes = dict.fromkeys(note for member in members for note in processes[member].notes)
        if len({(locations[member].file, locations[member].awaited) for member in members}) > 1:
            location = location._replace(file=None, awaited=None)
        merged.append(Group(tuple(members), first.program, location, tuple(notes), first))
    return sorted(merged, key=lambda g: (g.members[0].job or "", len(g.members), g.members[0].rank or 0))


def group_text(group: Group, max_depth: int = 2) -> str:
    """'ranks 0-62: Allreduce < step (train.py:88)'."""
    return f"{members_text(group.members)}: {stack_text(group.location.frames, max_depth)}"


def group_state(group: Group) -> str:
    """Returns what it does there, and for how much of the time if that is not all of it."""
    share = group.location.share
    doing = doing_text(group.location), f"{percent(100 * share)} of the time" if share < 0.9 else ""
    return "; ".join(
        filter(None, (", ".join(filter(None, doing)), holder_text(group.location, group.first.pid)))
    )


def thread_heading(thread: OtherThread) -> str:
    """'3 threads such as "loader": blocked on /data/x'."""
    top, _ = _most_often(thread.stacks)
    who = "thread" if thread.count == 1 else f"{thread.count:,} threads such as"
    return f'{who} "{thread.name}": {doing_text(Location(top.frames, top.share, top.activity, top.file))}'


def thread_frames(thread: OtherThread) -> tuple[Frame, ...]:
    return _most_often(thread.stacks)[0].frames


def group_lines(group: Group) -> Iterator[tuple[int, str, bool]]:
    """Gives the lines under a group's heading: the depth of each, its text, and whether it is minor."""
    process = group.first
    if process.thread:
        yield 1, f'thread "{process.thread}"', False
    yield from ((2, frame_text(frame), frame.library) for frame in shown_frames(group.location.frames))
    for thread in process.threads:
        yield 1, thread_heading(thread), False
        yield from ((2, frame_text(frame), frame.library) for frame in shown_frames(thread_frames(thread)))
    if process.idle_threads and (process.thread or process.threads):
        yield 1, f"and {plural(process.idle_threads, 'idle thread')}", True


def group_heading(group: Group) -> str:
    """'rank 63 (node08, pid 812): blocked on /data/x'."""
    hosts = list(dict.fromkeys(member.host for member in group.members))
    where = ", ".join(hosts) if len(hosts) <= MAX_HOSTS_NAMED else plural(len(hosts), "node")
    if len(group.members) == 1 and group.members[0].rank is not None:
        where += f", pid {group.members[0].pid}"
    return f"{members_text(group.members)} ({where}): {group_state(group)}".removesuffix(": ")


def a_few_of_each(kinds: Iterable[tuple[Item, Hashable]], most: int) -> list[Item]:
    """At most so many items, taken in turn from each kind. The rarest kinds come first."""
    by_kind = grouped((kind, item) for item, kind in kinds)
    turns = zip_longest(*sorted(by_kind.values(), key=len))
    return list(islice((item for turn in turns for item in turn if item is not None), most))
