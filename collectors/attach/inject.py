"""Has the CUDA driver's own thread call `dlopen`, in such a way that we may be killed at any moment.

The thread is stopped while it sleeps in `poll`, so it should hold no lock. Below its stack pointer we write
an x86-64 signal frame with all its registers. One `PTRACE_SETREGS` then sends it into `dlopen`, which returns
into `rt_sigreturn`: the kernel restores the thread from that frame, and it calls `poll` again.

Before that one call nothing that the thread uses has changed, and after it the thread no longer needs us.
"""

import ctypes
import os
import re
import struct
import time
from collections.abc import Iterator
from typing import BinaryIO

from nvtop_py.collectors.attach import RESTART, Refusal
from nvtop_py.collectors.attach.target import find_dlopen, find_sigreturn, read_threads
from nvtop_py.collectors.processes.proc_files import Mapping, read, read_mappings
from nvtop_py.collectors.processes.ptrace import GETREGSET, ptrace, stopped

DRIVER_THREAD = re.compile(r"cuda[0-9a-f]{11}")  # as in probes/cuda/cuda_probe.c
NO_THREAD = (
    "has no thread of the CUDA driver asleep in poll, and no other is safe to borrow; "
    f"try again, or {RESTART}"
)
FIND_THREAD_TIMEOUT_S = 1.0
MIN_FREE_STACK_BYTES = 128 * 1024

_GETREGS, _SETREGS, _GETSIGMASK = 12, 13, 0x420A
_POLL, _RESTART_SYSCALL = 7, 219
_ERESTART_RESTARTBLOCK = -516
_SYSCALL_CODE = b"\x0f\x05"
_RED_ZONE_BYTES = 128

# The orders of `struct user_regs_struct` and `struct sigcontext`.
_REGISTER_NAMES = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax "
    "rip cs eflags rsp ss fs_base gs_base ds es fs gs"
)
_CONTEXT_NAMES = "r8 r9 r10 r11 r12 r13 r14 r15 rdi rsi rbp rbx rdx rax rcx rsp rip eflags"
_REGISTERS = struct.Struct("=27q")
# `struct rt_sigframe`: return address; flags and alternate stack; registers, segments and the address of the
# vector registers; signal mask.
_FRAME = struct.Struct("=Q Q16xI12x 18qH4xH32xQ64x 8s128x")
_FRAME_FLAGS = 7  # UC_FP_XSTATE, UC_SIGCONTEXT_SS and UC_STRICT_RESTORE_SS
_INVALID_ALTERNATE_STACK = 3  # the kernel then leaves the thread's own as it is

_XSTATE_REGSET = 0x202
_XSTATE_NOTE_OFFSET, _XSTATE_IN_USE_OFFSET = 464, 512
_XSTATE_MAGIC, _XSTATE_END_MAGIC = 0x46505853, 0x46505845
_AMX_TILES, _AMX_TILES_BYTES = 1 << 18, 8192


def inject(pid: int, library: str) -> None:
    """Returns once the thread is on its way. Raises `Refusal`, or `OSError` as /proc and ptrace do."""
    mappings = read_mappings(pid)
    with open(f"/proc/{pid}/mem", "r+b", 0) as memory:
        sigreturn = find_sigreturn(memory, mappings)
        dlopen = find_dlopen(pid, mappings)
        for tid, position in sleeping_driver_threads(pid):
            with stopped(tid) as interrupted:  # or else a signal stopped it first
                if interrupted and _is_in_poll(registers := _registers(tid), position, memory):
                    frame, path = _write_frame(tid, memory, registers, mappings, sigreturn, library)
                    registers.update(rip=dlopen, rsp=frame, rdi=path, rsi=os.RTLD_NOW, rax=0, orig_rax=-1)
                    ptrace(_SETREGS, tid, data=_REGISTERS.pack(*registers.values()))
                    return
    raise Refusal(NO_THREAD)


def sleeping_driver_threads(pid: int) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yields each sighting of a driver's thread in `poll`: its id, stack pointer and program counter."""
    tids = [tid for tid, status in read_threads(pid).items() if DRIVER_THREAD.fullmatch(status["Name"])]
    deadline_s = time.monotonic() + FIND_THREAD_TIMEOUT_S
    while tids and time.monotonic() < deadline_s:
        for tid in tids:
            number, *words = (read(pid, f"task/{tid}/syscall") or b"gone").split()
            # A poll that was once interrupted, say by Ctrl-Z, goes on under another number.
            resumed = number == b"%d" % _RESTART_SYSCALL and b"poll" in (
                read(pid, f"task/{tid}/wchan") or b""
            )
            if number == b"%d" % _POLL or resumed:
                yield tid, (int(words[-2], 16), int(words[-1], 16))
        time.sleep(0.005)


def _registers(tid: int) -> dict[str, int]:
    registers = ctypes.create_string_buffer(_REGISTERS.size)
    ptrace(_GETREGS, tid, data=registers)
    return dict(zip(_REGISTER_NAMES.split(), _REGISTERS.unpack(registers), strict=True))


def _is_in_poll(registers: dict[str, int], position: tuple[int, int], memory: BinaryIO) -> bool:
    return (
        registers["orig_rax"] in (_POLL, _RESTART_SYSCALL)
        and registers["rax"] == _ERESTART_RESTARTBLOCK
        and (registers["rsp"], registers["rip"]) == position
        and os.pread(memory.fileno(), 2, registers["rip"] - 2) == _SYSCALL_CODE
    )


def _write_frame(
    tid: int,
    memory: BinaryIO,
    registers: dict[str, int],
    mappings: list[Mapping],
    sigreturn: int,
    library: str,
) -> tuple[int, int]:
    """Gives the addresses of the frame and of the library's path."""
    path, xstate = os.fsencode(library) + b"\0", _xstate_for_frame(tid)
    path_at = registers["rsp"] - _RED_ZONE_BYTES - len(path)
    xstate_at = (path_at - len(xstate)) // 64 * 64
    frame_at = (xstate_at - _FRAME.size) // 16 * 16 - 8  # aligned as after a `call`
    if not any(it.start <= frame_at - MIN_FREE_STACK_BYTES and registers["rsp"] < it.end for it in mappings):
        raise Refusal(f"gives its driver's thread too small a stack; {RESTART}")
    mask = ctypes.create_string_buffer(8)
    ptrace(_GETSIGMASK, tid, len(mask), mask)
    again = registers | {"rax": _POLL, "rip": registers["rip"] - len(_SYSCALL_CODE)}
    context = [again[name] for name in (*_CONTEXT_NAMES.split(), "cs", "ss")]
    frame = _FRAME.pack(sigreturn, _FRAME_FLAGS, _INVALID_ALTERNATE_STACK, *context, xstate_at, mask.raw)
    block = frame.ljust(xstate_at - frame_at, b"\0") + xstate.ljust(path_at - xstate_at, b"\0") + path
    if os.pwrite(memory.fileno(), block, frame_at) != len(block):
        raise ProcessLookupError
    return frame_at, path_at


def _xstate_for_frame(tid: int) -> bytes:
    """Returns the floating-point and vector registers, with the two marks that `rt_sigreturn` looks for."""
    buffer = ctypes.create_string_buffer(2**16)
    span = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer))
    ptrace(GETREGSET, tid, _XSTATE_REGSET, span)
    size = span[1]
    (features,) = struct.unpack_from("=Q", buffer, _XSTATE_NOTE_OFFSET)
    (in_use,) = struct.unpack_from("=Q", buffer, _XSTATE_IN_USE_OFFSET)
    # ptrace always leaves room for the tiles, but a frame may have it only if the thread uses them.
    if features & ~in_use & _AMX_TILES:
        features, size = features & ~_AMX_TILES, size - _AMX_TILES_BYTES
    struct.pack_into("=IIQI", buffer, _XSTATE_NOTE_OFFSET, _XSTATE_MAGIC, size + 4, features, size)
    return buffer.raw[:size] + struct.pack("=I", _XSTATE_END_MAGIC)
