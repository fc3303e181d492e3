"""Takes a whole native stack by stopping its thread for a moment.

That makes a call such as epoll_wait fail with EINTR, so it is done only when the user asks.
"""

import ctypes
import os

from nvtop_py.collectors.processes import proc_files, ptrace
from nvtop_py.collectors.ranks.perf_events import MACHINE
from nvtop_py.collectors.stacks import refusals
from nvtop_py.collectors.stacks.libdw import ThreadState
from nvtop_py.collectors.stacks.native_frames import NativeCode
from nvtop_py.model.stacks import Frame

STACK_BYTES = 2**20
IN_THE_KERNEL = "it waits in the kernel (state D), where it cannot be paused"
TRACED = "a debugger holds it"

_GENERAL_REGISTERS = 1  # NT_PRSTATUS
# Where the kernel puts each register, in DWARF's order. The address of the next instruction comes last.
_POSITIONS = (10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16) if MACHINE == "x86_64" else range(33)
_STACK_POINTER = 7 if MACHINE == "x86_64" else 31


def paused_stack(pid: int, code: NativeCode) -> tuple[tuple[Frame, ...], str | None]:
    """Gives the main thread's frames, or the reason why there are none."""
    stat = proc_files.read_stat(pid)
    if stat and stat.state in "Dt":
        return (), IN_THE_KERNEL if stat.state == "D" else TRACED
    try:
        state = _thread_state(pid)
    except PermissionError:
        return (), refusals.debugging_refusal(pid)
    except OSError:
        return (), refusals.GONE
    return code.describe(code.unwind(state), asleep=True)[0], None


def _thread_state(pid: int) -> ThreadState:
    words = (ctypes.c_uint64 * 64)()
    span = (ctypes.c_size_t * 2)(ctypes.addressof(words), ctypes.sizeof(words))
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory, ptrace.stopped(pid):
        ptrace.ptrace(ptrace.GETREGSET, pid, _GENERAL_REGISTERS, span)
        *registers, address = (words[position] for position in _POSITIONS)
        stack = os.pread(memory.fileno(), STACK_BYTES, registers[_STACK_POINTER])
    return ThreadState(address, dict(enumerate(registers)), registers[_STACK_POINTER], stack)
