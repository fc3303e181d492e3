"""Follows the threads of one process, and picks out those that matter."""

import os
import re
import time
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.stacks.native_frames import NativeCode
from nvtop_py.collectors.stacks.native_sampler import NativeSampler
from nvtop_py.collectors.stacks.scheduling import scheduled_us
from nvtop_py.collectors.stacks.system_calls import sleeping_call
from nvtop_py.model.stacks import BUSY_THREAD_SHARE, Activity, OtherThread, Stack

MAX_FOLLOWED = 3  # busy threads beside the main one; they share its rate of samples
MAX_KINDS_ASLEEP = 32
COMPARED_BYTES = 512
MAX_SHOWN = 8
MIN_CROWDED_SHARE = 0.6
MAX_STACKS, MAX_STACKS_OF_OTHERS = 48, 12
MAX_DEPTH = 24
_JOINS = re.compile(
    r"(\w+\.)?(_wait_for_tstate_lock|_shutdown|join|result)|\w*pthread_\w*join\w*|std::thread::join"
)


def _is_busy(on_core: float, queued: float) -> bool:
    """On a crowded node a busy thread mostly queues. One that only wakes often queues too, but far less."""
    return on_core >= BUSY_THREAD_SHARE or on_core + queued >= MIN_CROWDED_SHARE


class SampledThread(NamedTuple):
    tid: int
    name: str
    on_core: float  # shares of the time
    queued: float
    activities: dict[Activity, float]
    native: list[Stack]
    python: Sequence[Stack] = ()

    @property
    def stacks(self) -> Sequence[Stack]:
        return self.python or self.native

    @property
    def busy(self) -> bool:
        return _is_busy(self.on_core, self.queued)

    @property
    def runs_the_program(self) -> bool:
        return any(not frame.library for stack in self.stacks for frame in stack.frames)

    @property
    def communicates(self) -> bool:
        top = max(self.stacks, key=lambda stack: stack.share, default=None)
        in_torch = top and top.frames and "torch/distributed/distributed_c10d" in top.frames[0].file
        return bool(in_torch or (top and top.activity == "communication" and self.runs_the_program))


class ThreadSamplers:
    """Samples the main thread from the start, and the busiest others once they are known."""

    def __init__(self, pid: int, code: NativeCode, rate_hz: int) -> None:
        self._pid, self._code, self._rate_hz = pid, code, rate_hz
        self._samplers = {pid: NativeSampler(pid, code, rate_hz)}
        self._began_s, self._before = time.monotonic(), self._scheduled()
        self._shares: dict[int, tuple[float, float]] = {}
        self.notes, self.timeline = self._samplers[pid].notes, self._samplers[pid].timeline

    def _scheduled(self) -> dict[int, tuple[int, int]]:
        return {tid: scheduled_us(tid) or (0, 0) for tid in proc_files.list_threads(self._pid)}

    def _measure(self) -> None:
        span_us = (time.monotonic() - self._began_s) * 1e6
        self._shares = {}
        for tid, (on_core_us, queued_us) in self._scheduled().items():
            on_core_before, queued_before = self._before.get(tid, (0, 0))
            on_core = min((on_core_us - on_core_before) / span_us, 1)
            self._shares[tid] = on_core, min((queued_us - queued_before) / span_us, 1)

    def follow_busy_threads(self) -> None:
        self._measure()
        busy = [t for t, shares in self._shares.items() if _is_busy(*shares) and t != self._pid]
        busy = sorted(busy, key=lambda tid: -self._shares[tid][0])[:MAX_FOLLOWED]
        self._samplers |= {tid: NativeSampler(tid, self._code, self._rate_hz // len(busy)) for tid in busy}

    def poll(self) -> None:
        for sampler in self._samplers.values():
            sampler.poll()

    def stop(self) -> None:
        self._measure()
        for sampler in self._samplers.values():
            sampler.close()

    def threads(
        self, python: Mapping[int, tuple[str, list[Stack]]], moves_files: bool
    ) -> list[SampledThread]:
        """Gives every thread, the main one first. `python` has the names and stacks that py-spy found."""
        stats = proc_files.read_thread_stats(self._pid)
        alike: dict[Hashable, SampledThread] = {}
        found = []
        for tid in sorted({*self._shares, *python}, key=lambda tid: (tid != self._pid, tid)):
            name, stacks = python.get(tid, (stats[tid].name if tid in stats else "", []))
            name = "main" if tid == self._pid else name
            thread = SampledThread(tid, name, *self._shares.get(tid, (0, 0)), {}, [], stacks)
            # Under Python, native frames only tell what kind of wait a Python thread is in.
            if tid in self._samplers:
                thread = self._with_native(thread, self._samplers[tid], moves_files)
            elif (thread.runs_the_program or thread.communicates or not python) and (
                kind := _sleep_kind(tid, self._code)
            ):
                if kind not in alike and len(alike) < MAX_KINDS_ASLEEP:
                    (sampler := NativeSampler(tid, self._code, rate_hz=0)).poll()
                    alike[kind] = self._with_native(thread, sampler, moves_files)
                if kind in alike:
                    thread = thread._replace(activities=alike[kind].activities, native=alike[kind].native)
            found.append(thread)
        return found

    def _with_native(self, thread: SampledThread, sampler: NativeSampler, moves_files: bool) -> SampledThread:
        on_core, queued = thread.on_core, thread.queued
        others = sum(share for share, _ in self._shares.values()) - on_core
        asleep = max(1 - on_core - queued, 0)
        running = list(sampler.running_stacks(on_core, moves_files))
        sleeping = list(sampler.sleeping_stacks(asleep, other_threads_work=others >= asleep / 2))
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
        return thread._replace(activities=activities, native=native)


def _sleep_kind(tid: int, code: NativeCode) -> Hashable:
    """Threads of an idle pool have the same return addresses on their stacks, so one is unwound for all."""
    with suppress(OSError, OverflowError), open(f"/proc/{tid}/mem", "rb", buffering=0) as memory:
        if call := sleeping_call(tid):
            words = array("Q", os.pread(memory.fileno(), COMPARED_BYTES, call.stack_pointer))
            return call.name, call.file, call.address, *filter(code.is_code, words)
    return None


def leading_thread(threads: Sequence[SampledThread]) -> SampledThread:
    """That is the main thread, unless it only waits for others or, as under Ray, runs none of the program."""
    main, *others = threads
    top = max(main.stacks, key=lambda stack: stack.share, default=None)
    joins = top and any(frame.library and _JOINS.fullmatch(frame.function) for frame in top.frames)
    if main.busy or main.communicates or not top or (main.runs_the_program and not joins):
        return main
    candidates = [thread for thread in others if thread.runs_the_program or thread.communicates]
    return max(candidates, key=lambda t: (t.busy and not t.communicates, t.communicates), default=main)


def other_threads(threads: Sequence[SampledThread], leader: SampledThread) -> tuple[OtherThread, ...]:
    """Gives those that work or run the program, and the main thread. Threads in one place are merged."""
    groups: dict[Hashable, list[SampledThread]] = {}
    for thread in threads:
        matters = thread is threads[0] or thread.busy or thread.runs_the_program
        if thread is not leader and thread.stacks and matters:
            frames = max(thread.stacks, key=lambda stack: stack.share).frames
            groups.setdefault((thread.busy, tuple(frame.function for frame in frames)), []).append(thread)
    shown = sorted(
        groups.values(), key=lambda group: (group[0] is not threads[0], not group[0].busy, len(group))
    )
    return tuple(map(_merged_threads, shown[:MAX_SHOWN]))


def _merged_threads(group: Sequence[SampledThread]) -> OtherThread:
    first = group[0]
    stacks = [replace(stack, share=stack.share / len(group)) for thread in group for stack in thread.stacks]
    if first.python and first.native:
        native = max(first.native, key=lambda stack: stack.share)
        stacks = [replace(stack, activity=native.activity, file=native.file) for stack in stacks]
    on_core = round(sum(thread.on_core + thread.queued * thread.busy for thread in group) / len(group), 4)
    return OtherThread(first.name[:60], len(group), merged(stacks)[:MAX_STACKS_OF_OTHERS], on_core)


def merged(stacks: Iterable[Stack]) -> tuple[Stack, ...]:
    """Adds up equal stacks, and keeps the largest."""
    shares: dict[Stack, float] = {}
    for stack in stacks:
        key = replace(stack, frames=stack.frames[:MAX_DEPTH], share=0)
        shares[key] = shares.get(key, 0) + stack.share
    largest = sorted(shares, key=lambda key: -shares[key])[:MAX_STACKS]
    return tuple(replace(key, share=round(shares[key], 4)) for key in largest)
