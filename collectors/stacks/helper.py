"""Answers one `TakeStacks`, which is its first argument, on standard output.

It is a process of its own, so that a binary that crashes libdw, a file system that hangs, and the memory for
debug information all cost the collector nothing. With a uid and a gid as further arguments, it first
becomes that user.
"""

import os
import random
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.proc_files import Stat
from nvtop_py.collectors.stacks import libdw, python_sampler, refusals
from nvtop_py.collectors.stacks.last_exception import last_exception
from nvtop_py.collectors.stacks.native_frames import UNNAMED, NativeCode
from nvtop_py.collectors.stacks.other_ends import all_open_files, awaited_by
from nvtop_py.collectors.stacks.paused_stack import paused_stack
from nvtop_py.collectors.stacks.python_sampler import PythonSampler
from nvtop_py.collectors.stacks.threads import (
    MAX_STACKS_OF_OTHERS,
    ThreadSamplers,
    leading_thread,
    merged,
    other_threads,
)
from nvtop_py.collectors.stacks.turns import while_awaited
from nvtop_py.model.programs import program_name
from nvtop_py.model.requests import TakeStacks
from nvtop_py.model.secrets import without_secrets
from nvtop_py.model.stacks import (
    BUSY_THREAD_SHARE,
    MIN_PROFILE_S,
    Activity,
    Frame,
    ProcessStacks,
    Stack,
    WorkDone,
)

POLL_EVERY_S = 0.025
MAX_AT_ONCE = 16
# Many processes share the samples that a few would get, so that the cost stays about the same.
SAMPLES_PER_S, MIN_HZ, MAX_HZ, MAX_PYTHON_HZ = 198, 23, 99, 50
MAX_ASKED_FOR_GARBAGE = 4
# After this part of the sampling it is known which threads are busy.
FOLLOW_AFTER_PART = 0.1
MIN_FILE_BYTES_PER_S = 1e6
# A loop that wakes up now and then to look for a file still stands in one place.
MIN_STANDING_SHARE = 0.9
# A loop that polls for messages may copy a little as well.
MAX_TRANSFER_PART = 0.05


def _progress(pid: int, tasks: Mapping[int, Stat]) -> WorkDone:
    family, children_ms = {pid}, tasks[pid].reaped_cpu_ms if pid in tasks else 0
    while born := {child for child, task in tasks.items() if task.parent in family and child not in family}:
        family |= born
        children_ms += sum(tasks[child].cpu_ms + tasks[child].reaped_cpu_ms for child in born)
    io_bytes = sum(max(count, 0) for member in family for count in proc_files.read_io_bytes(member))
    return WorkDone(round(time.monotonic(), 3), proc_files.read_cpu_ms(pid) or 0, children_ms, io_bytes)


def _workers(pid: int, tasks: Mapping[int, Stat]) -> list[int]:
    """PyTorch names its DataLoader's workers from version 2.4. Before, they are only forks of something.

    From Python 3.14 on, that is by default a fork server below the process, and no longer the process itself.
    """
    children = [child for child, task in tasks.items() if task.parent == pid]
    servers = [child for child in children if "forkserver" in " ".join(proc_files.read_command(child))]
    served = [child for child, task in tasks.items() if task.parent in servers]
    named = [child for child in (*children, *served) if tasks[child].name == "pt_data_worker"]
    return (
        named or served or [c for c in children if proc_files.read_command(c) == proc_files.read_command(pid)]
    )


def _busy_families(before: Mapping[int, Stat], after: Mapping[int, Stat], seconds: float) -> dict[int, bool]:
    """Marks each process that used the CPU, and all above it, as the builder above a compiler."""
    busy: dict[int, bool] = {}
    for pid, task in after.items():
        earlier_ms = before[pid].cpu_ms + before[pid].reaped_cpu_ms if pid in before else 0
        if task.cpu_ms + task.reaped_cpu_ms - earlier_ms >= 1000 * BUSY_THREAD_SHARE * seconds:
            while pid in after and pid not in busy:
                busy[pid], pid = True, after[pid].parent
    return busy


def stands_still(stacks: Sequence[Stack], activities: Mapping[Activity, float]) -> bool:
    """Whether the samples show it in one place. One that communicates must never be seen anywhere else."""
    # A stack that could not be unwound as far as the program says nothing either way.
    placed = [stack for stack in stacks if not all(frame.library for frame in stack.frames)] or stacks
    shares: dict[tuple[Frame, ...], float] = {}
    for stack in placed:
        shares[stack.place] = shares.get(stack.place, 0) + stack.share
    total = sum(activities.values())
    if activities.get("communication", 0) > total / 2:
        return len(shares) == 1 and activities.get("transfer", 0) < MAX_TRANSFER_PART * total
    return bool(shares) and max(shares.values()) >= MIN_STANDING_SHARE * sum(shares.values())


class _Sampling:
    """One process, from the start of its sampling to the result."""

    def __init__(
        self, pid: int, seconds: float, rate_hz: int, tasks: Mapping[int, Stat], code: NativeCode
    ) -> None:
        self.pid = pid
        self._stat = proc_files.read_stat(pid)
        self._program = program_name(without_secrets(proc_files.read_command(pid)))
        self._notes = set() if libdw.load() else {libdw.MISSING}
        self._workers = _workers(pid, tasks) if code.is_python else []
        self._python: list[PythonSampler] = []  # its own, and one worker's
        if code.is_python and (py_spy := python_sampler.open_py_spy()):
            self._python = [
                PythonSampler(py_spy, member, seconds, min(2 * rate_hz // 3, MAX_PYTHON_HZ))
                for member in (pid, *self._workers[:1])
            ]
        elif code.is_python:
            self._notes.add(python_sampler.MISSING)
        # Under Python, native samples need only tell what kind of work it is.
        self.threads = ThreadSamplers(pid, code, rate_hz // 2 if self._python else rate_hz)
        self._since = _progress(pid, tasks)

    def stop(self, tasks: Mapping[int, Stat]) -> None:
        self._until = _progress(self.pid, tasks)
        self.threads.stop()

    def result(self, busy: Mapping[int, bool]) -> ProcessStacks:
        python, of_worker = [*(sampler.threads() for sampler in self._python), {}, {}][:2]
        since, until = self._since, self._until
        seconds = until.mono_s - since.mono_s
        threads = self.threads.threads(
            python, until.io_bytes - since.io_bytes >= MIN_FILE_BYTES_PER_S * seconds
        )
        if self._stat is None or not threads or not proc_files.read_stat(self.pid):
            return ProcessStacks(self.pid, notes=(refusals.GONE,))
        leader = leading_thread(threads)
        others = other_threads(threads, leader)
        frames = [frame for stack in leader.native for frame in stack.frames]
        own = [frame for frame in frames if not frame.library]
        if own and libdw.load() and all(frame.function == UNNAMED for frame in own):
            self._notes.add(refusals.STRIPPED)
        # mpi4py finalizes after the interpreter has shut down, so py-spy rightly finds none.
        has_left = self._python and not python and any(frame.function == "MPI_Finalize" for frame in frames)
        self._notes.update(self.threads.notes, (s.note for s in self._python if s.note and not has_left))
        standing, python_stacks = stands_still(leader.stacks, leader.activities), merged(leader.python)
        return ProcessStacks(
            self.pid,
            self._stat.start_ticks,
            program=self._program,
            wall_s=round(time.time(), 3),
            seconds=round(seconds, 3),
            on_core=round(leader.on_core, 4),
            queued=round(leader.queued, 4),
            activities=leader.activities,
            native=merged(leader.native),
            python=python_stacks,
            workers=len(self._workers),
            worker_stacks=merged(of_worker[self._workers[0]][1] if of_worker else ()),
            since=since,
            until=until,
            standing=standing,
            notes=tuple(sorted(self._notes)),
            thread=None if leader is threads[0] else leader.name[:60] or str(leader.tid),
            threads=others,
            idle_threads=len(threads) - 1 - sum(other.count for other in others),
            awaited=awaited_by(self.pid, leader.tid, python_stacks, busy) if standing else None,
            raised=last_exception(self.pid, self._program) if has_left else None,
        )


def _sample(pids: Sequence[int], seconds: float) -> list[ProcessStacks]:
    readers: dict[tuple[bytes, int], tuple[libdw.AddressSpace, int]] = {}
    tasks = proc_files.read_all_stats()
    codes = {pid: NativeCode(pid, readers) for pid in pids}
    rate_hz = min(max(SAMPLES_PER_S // len(pids), MIN_HZ), MAX_HZ)
    samplings = [_Sampling(pid, seconds, rate_hz, tasks, code) for pid, code in codes.items()]
    began_s = time.monotonic()
    _poll(samplings, began_s + max(FOLLOW_AFTER_PART * seconds, 0.1))
    for sampling in samplings:
        sampling.threads.follow_busy_threads()
    _poll(samplings, max(began_s + seconds, time.monotonic() + seconds / 2))
    before, tasks = tasks, proc_files.read_all_stats()
    for sampling in samplings:
        sampling.stop(tasks)
    all_open_files.cache_clear()
    busy = _busy_families(before, tasks, seconds)
    results = [sampling.result(busy) for sampling in samplings]
    if seconds < MIN_PROFILE_S or len(pids) > MAX_ASKED_FOR_GARBAGE:
        return results
    timelines = [sampling.threads.timeline() for sampling in samplings] if pids[1:] else []
    for index, own in enumerate(timelines):
        stacks = merged(while_awaited(own, timelines[:index] + timelines[index + 1 :]))
        results[index] = replace(results[index], while_awaited=stacks[:MAX_STACKS_OF_OTHERS])
    return [
        _with_garbage(process) if codes[process.pid].hides_garbage_collection else process
        for process in results
    ]


def _poll(samplings: Sequence[_Sampling], until_s: float) -> None:
    while time.monotonic() < until_s:
        time.sleep(POLL_EVERY_S * random.uniform(0.5, 1.5))  # out of step with the job's own rhythm
        for sampling in samplings:
            sampling.threads.poll()


def _with_garbage(process: ProcessStacks) -> ProcessStacks:
    work = process.activities.get("work", 0)
    share = python_sampler.share_collecting_garbage(process.pid) if process.python and work else 0
    garbage = round(min(share * (1 - process.queued), work), 4)
    return replace(
        process, activities={**process.activities, "work": work - garbage, "garbage-collection": garbage}
    )


def _with_paused_stack(process: ProcessStacks) -> ProcessStacks:
    """Nobody is paused for a stack that sampling has already given."""
    frames = process.native[0].frames if process.native else ()
    if process.python or not process.seconds or any(frame.function == "main" for frame in frames):
        return process
    paused, note = paused_stack(process.pid, NativeCode(process.pid, {}))
    return replace(process, paused=paused, notes=tuple(dict.fromkeys(filter(None, (*process.notes, note)))))


def take_stacks(request: TakeStacks) -> list[ProcessStacks]:
    processes = [
        process
        for first in range(0, len(request.pids), MAX_AT_ONCE)
        for process in _sample(request.pids[first : first + MAX_AT_ONCE], request.seconds)
    ]
    return list(map(_with_paused_stack, processes)) if request.pause else processes


def _become(uid: int, gid: int) -> None:
    """Everything is loaded first, since our installation may be closed to that user."""
    libdw.load(), python_sampler.open_py_spy()
    with suppress(ImportError):
        import pystack.engine  # noqa: F401
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)


if __name__ == "__main__":
    if sys.argv[2:]:
        _become(*map(int, sys.argv[2:]))
    answer = take_stacks(msgspec.json.decode(sys.argv[1], type=TakeStacks))
    sys.stdout.buffer.write(msgspec.json.encode(answer))
