"""Samples the instruction pointer of one thread, with the kernel's `perf_event_open`."""

import ctypes
import errno
import mmap
import os
import struct
from array import array
from typing import NamedTuple

from nvtop_py.collectors.processes import proc_files

# 99 Hz: a round rate could stay in phase with a job's own timers.
PERIOD_NS = 10_101_010
# A sample's words: header, ABI, return register, instruction pointer, and the top of the stack between its
# two sizes. The return register is x86's RCX, where a system call keeps its way back, or Arm's link register.
SAMPLE_WORDS, RETURN_WORD, ADDRESS_WORD, STACK_WORD = 16, 2, 3, 5
RING_BYTES = max(32 * 1024, mmap.PAGESIZE)
RING_SAMPLES = RING_BYTES // (8 * SAMPLE_WORDS)

MACHINE = os.uname().machine
_CALL_NUMBERS = {"x86_64": 298, "aarch64": 241}
_ATTRIBUTES = struct.Struct("IIQQQQQ32xQI4x")  # perf_event_attr, as far as `sample_stack_user`
_TYPE_SOFTWARE, _CPU_CLOCK = 1, 0
_SAMPLE_REGS_USER, _SAMPLE_STACK_USER = 1 << 12, 1 << 13
_EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR = 1 << 5, 1 << 6
_CLOSE_ON_EXEC = 8
_HEAD_AT, _TAIL_AT = 1024, 1032  # in perf_event_mmap_page
_WORD = struct.Struct("Q")


class SampleShape(NamedTuple):
    registers: int  # a mask of perf's register numbers
    stack_bytes: int
    ring_bytes: int

    @property
    def words(self) -> int:
        return 4 + self.registers.bit_count() + self.stack_bytes // 8


_SHALLOW = SampleShape(1 << 2 | 1 << 8 if MACHINE == "x86_64" else 1 << 30 | 1 << 32, 80, RING_BYTES)


def _open_event(thread: int, period_ns: int, shape: SampleShape, excluded: int) -> int:
    if MACHINE not in _CALL_NUMBERS:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    attributes = _ATTRIBUTES.pack(
        _TYPE_SOFTWARE, _ATTRIBUTES.size, _CPU_CLOCK, period_ns, _SAMPLE_REGS_USER | _SAMPLE_STACK_USER, 0,
        excluded | _EXCLUDE_HYPERVISOR, shape.registers, shape.stack_bytes,
    )  # fmt: skip
    any_cpu = no_group = ctypes.c_long(-1)
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(
        ctypes.c_long(_CALL_NUMBERS[MACHINE]), ctypes.create_string_buffer(attributes), ctypes.c_long(thread),
        any_cpu, no_group, ctypes.c_long(_CLOSE_ON_EXEC),
    )  # fmt: skip
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class ThreadSampler:
    """Interrupts a thread once per period of its CPU time, and records where it is in user code."""

    def __init__(self, thread: int, period_ns: int = PERIOD_NS, shape: SampleShape = _SHALLOW) -> None:
        self._shape = shape
        # Size, mode (kernel or user) and PERF_RECORD_SAMPLE.
        self._headers = {8 * shape.words << 48 | mode << 32 | 9 for mode in (1, 2)}
        try:
            descriptor, self.sees_kernel = _open_event(thread, period_ns, shape, 0), True
        except PermissionError:  # at perf_event_paranoid 2, only root gets samples during system calls
            descriptor, self.sees_kernel = _open_event(thread, period_ns, shape, _EXCLUDE_KERNEL), False
        try:
            self._ring = mmap.mmap(descriptor, mmap.PAGESIZE + shape.ring_bytes)
        except PermissionError:  # the ring counts as locked memory
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)) from None
        finally:
            os.close(descriptor)
        self._tail = 0

    def drain(self) -> "array[int]":
        """Returns the samples since the last call, each of its shape's `words`."""
        (head,) = _WORD.unpack_from(self._ring, _HEAD_AT)
        start = mmap.PAGESIZE + self._tail % self._shape.ring_bytes
        data = self._ring[start : start + head - self._tail]
        data += self._ring[mmap.PAGESIZE : mmap.PAGESIZE + head - self._tail - len(data)]
        self._tail = head
        _WORD.pack_into(self._ring, _TAIL_AT, head)
        words = array("Q", data)
        if self._headers.issuperset(words[:: self._shape.words]):
            return words
        # The kernel has put a notice of lost samples or of throttling among them.
        samples, index = array("Q"), 0
        while index < len(words):
            if words[index] in self._headers:
                samples += words[index : index + self._shape.words]
            index += max(words[index] >> 51, 1)
        return samples

    def close(self) -> None:
        self._ring.close()


def refusal(error: OSError, own_process: bool) -> str:
    """Tells why sampling did not start, and what would let it."""
    if error.errno == errno.ENOMEM:
        return "sampling needs more locked memory: raise ulimit -l or kernel.perf_event_mlock_kb"
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return "sampling ran out of file descriptors: raise ulimit -n"
    if not isinstance(error, PermissionError):
        return f"this kernel cannot sample (perf_event_open: {error.strerror})"
    if not own_process and os.geteuid() != 0:
        return "sampling another user's process is not permitted: watch as that user or as root"
    paranoid = int(proc_files.read(".", "sys/kernel/perf_event_paranoid") or 2)
    if paranoid > 2:
        return f"sampling is not permitted: kernel.perf_event_paranoid is {paranoid}, and must be 2 or lower"
    return "sampling is not permitted: a container or security policy blocks it (Docker: --cap-add PERFMON)"
