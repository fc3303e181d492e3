"""Samples the native stack of one thread without pausing it.

While it runs, the kernel copies the top of its stack into each sample. While it sleeps, the stack holds still
and can be read from its memory.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from nvtop_py.collectors.ranks import perf_events
from nvtop_py.collectors.stacks.libdw import ThreadState
from nvtop_py.collectors.stacks.native_frames import NativeCode
from nvtop_py.collectors.stacks.refusals import debugging_refusal
from nvtop_py.collectors.stacks.scheduling import is_own
from nvtop_py.collectors.stacks.system_calls import SleepingCall, activity_of, call_by_wchan, sleeping_call
from nvtop_py.model.stacks import Activity, Stack

STACK_BYTES = 16 * 1024
_X86 = perf_events.MACHINE == "x86_64"
# perf's number for each register that unwinding needs, and DWARF's. The address comes last.
_REGISTERS = {2: 2, 6: 6, 7: 7, 8: 16} if _X86 else {29: 29, 30: 30, 31: 31, 32: 32}
_STACK_POINTER, _RCX = 7 if _X86 else 31, 2
SHAPE = perf_events.SampleShape(sum(1 << number for number in _REGISTERS), STACK_BYTES, ring_bytes=2**18)
_FILE_CALL = re.compile(r"read(v|64)?$|write|open|close|sync|flush")
_WRAPPER_BYTES = 32  # how far the C library's code runs on after a system call


class _Sleep(NamedTuple):
    addresses: tuple[int, ...]
    activity: Activity
    call: str | None
    file: str | None


class NativeSampler:
    def __init__(self, pid: int, code: NativeCode, rate_hz: int) -> None:
        """`pid` may be any thread's id. At a rate of 0, it is seen only while it sleeps."""
        self.notes: set[str] = set()
        self._pid = pid
        self._code = code
        self._rate_hz = rate_hz
        self._running: Counter[tuple[int, ...]] = Counter()
        self._returning: Counter[tuple[int, ...]] = Counter()  # just back from a system call
        self._sleeping: Counter[_Sleep] = Counter()
        self._moments: list[tuple[float, tuple[int, ...]]] = []
        self._known: dict[SleepingCall, _Sleep] = {}
        self._sampler = None
        self._began_s = self._ended_s = self._polled_s = time.monotonic()
        try:
            self._sampler = perf_events.ThreadSampler(pid, 10**9 // rate_hz, SHAPE) if rate_hz else None
        except OSError as error:
            self.notes.add(perf_events.refusal(error, is_own(pid)))

    def poll(self) -> None:
        """Call it at a steady rate: each call is also one sample of the thread's sleep."""
        before_s, self._polled_s, states = self._polled_s, time.monotonic(), list(self._states())
        for number, state in enumerate(states):
            addresses = self._code.unwind(state)
            # Samples carry no time, but they came evenly since the last poll.
            at_s = before_s + (self._polled_s - before_s) * (number + 0.5) / len(states)
            self._moments.append((at_s, addresses))
            self._running[addresses] += 1
            if _X86 and 0 <= state.address - state.registers[_RCX] < _WRAPPER_BYTES:
                self._returning[addresses] += 1
        try:
            self._sample_sleep()
        except PermissionError:
            self.notes.add(debugging_refusal(self._pid))
            if call := call_by_wchan(self._pid):
                self._sleeping[_Sleep((), activity_of(call, self._pid), call.name, call.file)] += 1
        except OSError:
            pass  # it has ended

    def _states(self) -> Iterator[ThreadState]:
        if self._sampler is None:
            return
        words = self._sampler.drain()
        for first in range(0, len(words), SHAPE.words):
            # After a header and the ABI: the registers, the stack's size, the stack, and how much is filled.
            sample = words[first + 2 : first + SHAPE.words]
            *registers, address = sample[: len(_REGISTERS)]
            known = dict(zip(_REGISTERS.values(), registers, strict=False))
            stack = sample[len(_REGISTERS) + 1 : -1].tobytes()[: sample[-1]]
            yield ThreadState(address, known, known[_STACK_POINTER], stack)

    def _sample_sleep(self) -> None:
        if (call := sleeping_call(self._pid)) is None:
            return
        # Under an interpreter only the innermost frames count, and those follow from where it sleeps.
        if self._code.is_python and call in self._known:
            self._sleeping[self._known[call]] += 1
            return
        activity = activity_of(call, self._pid)
        with open(f"/proc/{self._pid}/mem", "rb", buffering=0) as memory, suppress(OverflowError):
            read = partial(os.pread, memory.fileno())
            stack = read(4 * STACK_BYTES, call.stack_pointer)
            if sleeping_call(self._pid) == call:  # or it woke up under our hands
                state = ThreadState(
                    call.address, {_STACK_POINTER: call.stack_pointer}, call.stack_pointer, stack
                )
                self._known[call] = _Sleep(
                    self._code.unwind_sleeping(state, read), activity, call.name, call.file
                )
                self._sleeping[self._known[call]] += 1

    def close(self) -> None:
        self._ended_s = time.monotonic()
        if self._sampler:
            self._sampler.close()

    def timeline(self) -> list[tuple[float, Stack]]:
        """Gives each sample in which the thread ran, with its time."""
        described = {addresses: self._code.describe(addresses, asleep=False) for addresses in self._running}
        stacks = {key: Stack(frames, 0, activity or "work") for key, (frames, activity) in described.items()}
        return [(at_s, stacks[addresses]) for at_s, addresses in self._moments]

    def running_stacks(self, share: float, moves_files: bool) -> Iterator[Stack]:
        """They divide `share` among them. `moves_files`: it read or wrote a lot meanwhile."""
        weights = dict(self._running)
        due = share * (self._ended_s - self._began_s) * self._rate_hz
        withheld = due - self._running.total() if self._sampler and not self._sampler.sees_kernel else 0
        if withheld > 0.1 * due:
            # Only root gets samples inside system calls. That time goes to those seen to make one.
            in_files = Counter(sleep.addresses for sleep in self._sleeping if sleep.activity == "file-io")
            callers = self._returning or (in_files if moves_files else None) or Counter([()])
            for addresses, count in callers.items():
                weights[addresses] = weights.get(addresses, 0) + round(withheld * count / callers.total())
        total = sum(weights.values())
        for addresses, weight in weights.items() if total else ():
            frames, activity = self._code.describe(addresses, asleep=False)
            in_io = any(_FILE_CALL.search(frame.function) for frame in frames if frame.library)
            default: Activity = "file-io" if moves_files and (in_io or not addresses) else "work"
            yield Stack(frames, share * weight / total, activity or default)

    def sleeping_stacks(self, share: float, other_threads_work: bool) -> Iterator[Stack]:
        for sleep, count in self._sleeping.items():
            frames, activity = self._code.describe(sleep.addresses, asleep=True)
            default = "work" if other_threads_work and sleep.call == "futex" else sleep.activity
            yield Stack(frames, share * count / self._sleeping.total(), activity or default, sleep.file)
