"""Answers one `TakeStacks`, which is its argument, on standard output.

It is a process of its own, so that a binary that crashes libdw, a file system that hangs, and the memory for
debug information all cost the collector nothing.
"""

import random
import sys
import time
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.proc_files import Stat
from nvtop_py.collectors.stacks import libdw, python_sampler, refusals
from nvtop_py.collectors.stacks.native_frames import UNNAMED, NativeCode
from nvtop_py.collectors.stacks.native_sampler import NativeSampler
from nvtop_py.collectors.stacks.paused_stack import paused_stack
from nvtop_py.collectors.stacks.python_sampler import PythonSampler
from nvtop_py.collectors.stacks.scheduling import scheduled_us
from nvtop_py.model.programs import program_name
from nvtop_py.model.requests import TakeStacks
from nvtop_py.model.stacks import MIN_PROFILE_S, Activity, Frame, ProcessStacks, Stack, WorkDone

POLL_EVERY_S = 0.025
MAX_AT_ONCE = 16
# Many processes share the samples that a few would get, so that the cost stays about the same.
SAMPLES_PER_S, MIN_HZ, MAX_HZ, MAX_PYTHON_HZ = 198, 23, 99, 50
MAX_ASKED_FOR_GARBAGE = 4
MAX_STACKS = 48
MAX_DEPTH = 24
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
    """PyTorch names its DataLoader's workers from version 2.4. Before, they are forks of their parent."""
    children = [child for child, task in tasks.items() if task.parent == pid]
    named = [child for child in children if tasks[child].name == "pt_data_worker"]
    return named or [c for c in children if proc_files.read_command(c) == proc_files.read_command(pid)]


def _merged(stacks: Iterable[Stack]) -> tuple[Stack, ...]:
    shares: dict[Stack, float] = {}
    for stack in stacks:
        key = replace(stack, frames=stack.frames[:MAX_DEPTH], share=0)
        shares[key] = shares.get(key, 0) + stack.share
    largest = sorted(shares, key=lambda key: -shares[key])[:MAX_STACKS]
    return tuple(replace(key, share=round(shares[key], 4)) for key in largest)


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
        self._program = program_name(proc_files.read_command(pid))
        self._notes = set() if libdw.load() else {libdw.MISSING}
        self._workers = _workers(pid, tasks) if code.is_python else []
        self._python: list[PythonSampler] = []  # its own, and one worker's
        if code.is_python and (py_spy := python_sampler.find_py_spy()):
            self._python = [
                PythonSampler(py_spy, member, seconds, min(2 * rate_hz // 3, MAX_PYTHON_HZ))
                for member in (pid, *self._workers[:1])
            ]
        elif code.is_python:
            self._notes.add(python_sampler.MISSING)
        # Under Python, native samples need only tell what kind of work it is.
        self.native = NativeSampler(pid, code, rate_hz // 2 if self._python else rate_hz)
        self._since, self._scheduled_us = _progress(pid, tasks), scheduled_us(pid) or (0, 0)

    def stop(self, tasks: Mapping[int, Stat]) -> None:
        self._until, self._scheduled_after_us = _progress(self.pid, tasks), scheduled_us(self.pid)
        self.native.close()

    def result(self) -> ProcessStacks:
        python, worker = [*(sampler.stacks() for sampler in self._python), [], []][:2]
        if self._stat is None or self._scheduled_after_us is None:
            return ProcessStacks(self.pid, notes=(refusals.GONE,))
        since, until = self._since, self._until
        seconds = until.mono_s - since.mono_s
        on_core, queued = (
            min((after - before) / 1e6 / seconds, 1)
            for before, after in zip(self._scheduled_us, self._scheduled_after_us, strict=True)
        )
        other_threads = (until.cpu_ms - since.cpu_ms) / 1000 / seconds - on_core
        asleep = max(1 - on_core - queued, 0)
        moves_files = until.io_bytes - since.io_bytes >= MIN_FILE_BYTES_PER_S * seconds
        running = list(self.native.running_stacks(on_core, on_core * seconds, moves_files))
        sleeping = list(self.native.sleeping_stacks(asleep, other_threads_work=other_threads >= asleep / 2))
        activities: dict[Activity, float] = {}
        unseen = (
            Stack((), 0 if running else on_core, "running"),
            Stack((), 0 if sleeping else asleep, "asleep"),
        )
        for stack in (*running, *sleeping, *(stack for stack in unseen if stack.share >= 0.01)):
            activities[stack.activity] = round(activities.get(stack.activity, 0) + stack.share, 4)
        # Python's stacks count the time queued for a core, so these do too.
        native = [
            *(replace(s, share=s.share * (1 + queued / on_core)) for s in running if on_core),
            *sleeping,
        ]
        own = [frame for stack in native for frame in stack.frames if not frame.library]
        if own and libdw.load() and all(frame.function == UNNAMED for frame in own):
            self._notes.add(refusals.STRIPPED)
        self._notes.update(self.native.notes, (sampler.note for sampler in self._python[:1] if sampler.note))
        return ProcessStacks(
            self.pid,
            self._stat.start_ticks,
            program=self._program,
            wall_s=round(time.time(), 3),
            seconds=round(seconds, 3),
            on_core=round(on_core, 4),
            queued=round(queued, 4),
            activities=activities,
            native=_merged(native),
            python=_merged(python),
            workers=len(self._workers),
            worker_stacks=_merged(worker),
            since=since,
            until=until,
            standing=stands_still(python or native, activities),
            notes=tuple(sorted(self._notes)),
        )


def _sample(pids: Sequence[int], seconds: float) -> list[ProcessStacks]:
    readers: dict[tuple[bytes, int], tuple[libdw.AddressSpace, int]] = {}
    tasks = proc_files.read_all_stats()
    codes = {pid: NativeCode(pid, readers) for pid in pids}
    rate_hz = min(max(SAMPLES_PER_S // len(pids), MIN_HZ), MAX_HZ)
    samplings = [_Sampling(pid, seconds, rate_hz, tasks, code) for pid, code in codes.items()]
    deadline_s = time.monotonic() + seconds
    while time.monotonic() < deadline_s:
        time.sleep(POLL_EVERY_S * random.uniform(0.5, 1.5))  # out of step with the job's own rhythm
        for sampling in samplings:
            sampling.native.poll()
    tasks = proc_files.read_all_stats()
    for sampling in samplings:
        sampling.stop(tasks)
    results = [sampling.result() for sampling in samplings]
    if seconds < MIN_PROFILE_S or len(pids) > MAX_ASKED_FOR_GARBAGE:
        return results
    return [
        _with_garbage(process) if codes[process.pid].hides_garbage_collection else process
        for process in results
    ]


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


if __name__ == "__main__":
    answer = take_stacks(msgspec.json.decode(sys.argv[1], type=TakeStacks))
    sys.stdout.buffer.write(msgspec.json.encode(answer))
