"""Where a process is, in words, and the stacks of many processes merged."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple, TypeVar

from nvtop_py.core.wording import numbered, percent, plural
from nvtop_py.model.stacks import Activity, Frame, ProcessStacks, Stack

MAX_HOSTS_NAMED = 4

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


class Group(NamedTuple):
    """Processes of one job with the same stack. The location is that of the first."""

    members: tuple[ProcessRef, ...]
    program: str
    location: Location
    notes: tuple[str, ...]


def frame_text(frame: Frame) -> str:
    """'step (train.py:88)'. A library's function goes by its name alone, and MPI's as in the Ranks pane."""
    if frame.library and frame.function != "?":
        return frame.function.removeprefix("MPI_")
    file = os.path.basename(frame.file) + (f":{frame.line}" if frame.line else "")
    return f"{'unnamed code' if frame.function == '?' else frame.function} ({file})"


def shown_frames(frames: Sequence[Frame]) -> list[Frame]:
    """The program's own frames, under the library call that the process is in."""
    own = [frame for frame in frames if not frame.library]
    return [frames[0], *own] if own and frames[0].library else own or list(frames)


def stack_text(frames: Sequence[Frame], max_depth: int = 3) -> str:
    """'Allreduce < step (train.py:88) < main (train.py:120)'."""
    return " < ".join(map(frame_text, shown_frames(frames)[:max_depth])) or "unknown"


def doing_text(location: Location) -> str:
    """'blocked on /data/x', or nothing if that is unknown."""
    doing = _DOING[location.activity] if location.activity else ""
    return f"{doing} on {location.file}" if location.file else doing


def members_text(members: Sequence[ProcessRef]) -> str:
    if ranks := [member.rank for member in members if member.rank is not None]:
        return numbered("rank", ranks)
    return f"pid {members[0].pid}" if len(members) == 1 else plural(len(members), "process", "processes")


def _key(frames: Sequence[Frame], exact: bool) -> Hashable:
    """A process that runs moves from line to line of its innermost function."""
    shown = shown_frames(frames)
    return tuple((f.function, f.line if depth or exact else None) for depth, f in enumerate(shown))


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
        return Location(process.paused or top.frames, share, top.activity, top.file)
    # Python's samples and the native ones are separate, so they describe one state only if that is steady.
    if not (process.standing and process.native):
        return Location(top.frames, share, None, None)
    native, _ = _most_often(process.native)
    calls = tuple(frame for frame in native.frames if frame.function.startswith("MPI_"))
    return Location(calls[-1:] + top.frames, share, native.activity, native.file)


def merge(processes: Mapping[ProcessRef, ProcessStacks]) -> list[Group]:
    """Job by job, and in each the smallest group first: the odd ones are what is looked for."""
    groups: dict[Hashable, list[tuple[ProcessRef, Location]]] = {}
    for member, process in processes.items():
        location = location_of(process)
        key = member.job, _key(location.frames, process.standing), () if location.frames else process.notes
        groups.setdefault(key, []).append((member, location))
    merged = []
    for found in groups.values():
        members = tuple(member for member, _ in found)
        notes = dict.fromkeys(note for member in members for note in processes[member].notes)
        location = found[0][1]
        if len({other.file for _, other in found}) > 1:
            location = location._replace(file=None)
        merged.append(Group(members, processes[members[0]].program, location, tuple(notes)))
    return sorted(merged, key=lambda g: (g.members[0].job or "", len(g.members), g.members[0].rank or 0))


def group_text(group: Group, max_depth: int = 2) -> str:
    """'ranks 0-62: Allreduce < step (train.py:88)'."""
    return f"{members_text(group.members)}: {stack_text(group.location.frames, max_depth)}"


def group_state(group: Group) -> str:
    """What it does there, and for how much of the time if that is not all of it."""
    share = group.location.share
    return ", ".join(
        filter(
            None, (doing_text(group.location), f"{percent(100 * share)} of the time" if share < 0.9 else "")
        )
    )


def group_heading(group: Group) -> str:
    """'rank 63 (node08, pid 812): blocked on /data/x'."""
    hosts = list(dict.fromkeys(member.host for member in group.members))
    where = ", ".join(hosts) if len(hosts) <= MAX_HOSTS_NAMED else plural(len(hosts), "node")
    if len(group.members) == 1 and group.members[0].rank is not None:
        where += f", pid {group.members[0].pid}"
    return f"{members_text(group.members)} ({where}): {group_state(group)}".removesuffix(": ")


def a_few_of_each(kinds: Iterable[tuple[Item, Hashable]], most: int) -> list[Item]:
    """At most so many items, taken in turn from each kind. The rarest kinds come first."""
    by_kind: dict[Hashable, list[Item]] = {}
    for item, kind in kinds:
        by_kind.setdefault(kind, []).append(item)
    turns = zip_longest(*sorted(by_kind.values(), key=len))
    return list(islice((item for turn in turns for item in turn if item is not None), most))
