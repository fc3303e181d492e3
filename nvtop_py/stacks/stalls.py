"""Whether a job has stopped moving, from its ranks' stacks alone. An unchanged stack is not enough."""

import re
from collections.abc import Container, Mapping
from operator import sub
from typing import Literal, NamedTuple

from msgspec.structs import astuple

from nvtop_py.model.stacks import BUSY_THREAD_SHARE, ProcessStacks
from nvtop_py.processes.scheduling import IDLE_SHARE
from nvtop_py.ranks.hangs import FILE_COLLECTIVE
from nvtop_py.stacks.causes import in_data_loader
from nvtop_py.stacks.rows import location_of

# Event loops write a few bytes to wake themselves up.
MIN_IO_BYTES_PER_S = 100.0
# A framework that runs the program in a thread, as Ray does, talks to its other parts all the time.
MIN_FRAMEWORK_IO_BYTES_PER_S = 50_000.0

_SERVES = re.compile(r"/(queue|selectors|socket|socketserver)\.py$|/(asyncio|zmq|multiprocessing)/")
_COLLECTIVE = re.compile(r"barrier|bcast|broadcast|all_?(reduce|gather|to_?all)|reduce|gather|scatter")

State = Literal["waiting", "waiting-for-gpu", "moving", "stuck", "computing", "unclear"]


class StackStall(NamedTuple):
    certain: bool  # otherwise it is only suspected
    seconds: float
    waiting: list[int]  # indices in the job
    odd: list[int]  # those that do not wait with the others
    mismatched: bool  # all wait, in calls that cannot complete each other


def standing_s(process: ProcessStacks) -> float:
    return (
        process.until.mono_s - process.since.mono_s
        if process.standing and process.since and process.until
        else 0
    )


def awaits_input(process: ProcessStacks) -> bool:
    """As a server does between requests."""
    top = process.python[0] if process.python else None
    if top and in_data_loader(top):
        return False
    return process.activity == "input" or bool(top and top.frames and _SERVES.search(top.frames[0].file))


def _call(process: ProcessStacks) -> str:
    """Returns the MPI or torch.distributed function that it is in, if any."""
    frames = location_of(process).frames
    if frames and (frames[0].function.startswith("MPI_") or "torch/distributed/" in frames[0].file):
        return frames[0].function.removeprefix("MPI_").lower()
    return ""


def has_left(process: ProcessStacks) -> bool:
    """Tells whether it has left its program for MPI_Finalize."""
    return _call(process) == "finalize"


def does_io_or_has_busy_children(process: ProcessStacks) -> bool:
    """As one does that writes a checkpoint, or waits for a compiler."""
    if not (process.since and process.until):
        return False
    seconds, _, children_cpu_ms, io_bytes = map(sub, astuple(process.until), astuple(process.since))
    min_bytes_per_s = (
        MIN_FRAMEWORK_IO_BYTES_PER_S if process.thread and process.python else MIN_IO_BYTES_PER_S
    )
    return bool(children_cpu_ms >= 1000 * IDLE_SHARE * seconds or io_bytes >= min_bytes_per_s * seconds)


def another_thread_works(process: ProcessStacks) -> bool:
    """It counts only in the program's own code: MPI's progress thread and OpenMP's idle ones spin too."""
    return any(
        stack.activity != "communication" and not all(frame.library for frame in stack.frames)
        for thread in process.threads
        if thread.on_core >= BUSY_THREAD_SHARE
        for stack in thread.stacks[:1]
    )


def state_of(process: ProcessStacks) -> State:
    since, until = process.since, process.until
    if not (since and until and process.stacks and until.mono_s > since.mono_s):
        return "moving" if does_io_or_has_busy_children(process) else "unclear"
    if not process.standing or another_thread_works(process):
        return "moving"
    if process.activity == "communication" or _call(process):
        # gloo's own threads move the data while the caller sleeps in one place.
        moved_bytes_per_s = (until.io_bytes - since.io_bytes) / (until.mono_s - since.mono_s)
        return "moving" if moved_bytes_per_s >= MIN_FRAMEWORK_IO_BYTES_PER_S else "waiting"
    if process.activity == "gpu":
        return "waiting-for-gpu"
    seconds = until.mono_s - since.mono_s
    if does_io_or_has_busy_children(process) or awaits_input(process):
        return "moving"
    computes = (until.cpu_ms - since.cpu_ms) / 1000 / seconds >= BUSY_THREAD_SHARE
    # One long flush, as at the end of a checkpoint, looks like a dead file system.
    flushes = any(
        frame.function.endswith("sync") for stack in process.native[:1] for frame in stack.frames[:1]
    )
    return "unclear" if flushes else "computing" if computes else "stuck"


def _cannot_match(calls: set[str]) -> bool:
    """For a job all of whose ranks are in these calls."""
    if calls <= {"recv", "probe", "mprobe"} or calls <= {"send", "ssend"}:
        return True
    return len(calls) > 1 and all(_COLLECTIVE.match(call) or FILE_COLLECTIVE.match(call) for call in calls)


def _waits_for_outside(process: ProcessStacks) -> bool:
    """It stands on a lock or a named file. A server's idle workers sleep, or read a pipe or a socket."""
    if process.awaited and process.awaited.kind == "lock":
        return True
    return (process.activity == "file-io" or process.awaited is not None) and not (
        location_of(process).file or "pipe:"
    ).startswith("pipe:")


def stall_of(
    processes: Mapping[int, ProcessStacks], size: int, stall_s: float, suspended: Container[int] = ()
) -> StackStall | None:
    """`processes` are some or all of the `size` ranks of one job, by their indices."""
    states = {
        member: "stuck" if member in suspended else state_of(process) for member, process in processes.items()
    }
    waiting = [member for member, state in states.items() if state in ("waiting", "waiting-for-gpu")]
    odd = [member for member, state in states.items() if state in ("stuck", "computing", "unclear")]
    seconds = min((standing_s(process) for process in processes.values() if process.stacks), default=0)
    if "moving" in states.values() or seconds < stall_s:
        return None
    if not waiting:
        if set(states.values()) != {"stuck"} or not all(map(_waits_for_outside, processes.values())):
            return None
        # Another job that holds the lock while it builds will let go of it.
        holders = (h for process in processes.values() if process.awaited for h in process.awaited.holders)
        return StackStall(not any(holder.busy for holder in holders), seconds, [], odd, mismatched=False)
    complete = len(processes) == size
    if not odd and 0 < len(left := [m for m in waiting if has_left(processes[m])]) < len(waiting):
        return StackStall(True, seconds, [m for m in waiting if m not in left], left, mismatched=False)
    if odd:
        # A few ranks may wait by design.
        certain = all(states[member] != "unclear" for member in odd) and (
            len(waiting) >= len(odd) or not complete
        )
        return StackStall(certain, seconds, waiting, odd, mismatched=False)
    if "waiting-for-gpu" in states.values():
        return None  # one long kernel looks the same
    mismatched = complete and _cannot_match(set(map(_call, processes.values())))
    if not mismatched and any("transfer" in process.activities for process in processes.values()):
        return None  # a benchmark of one call
    return StackStall(True, seconds, waiting, [], mismatched)
