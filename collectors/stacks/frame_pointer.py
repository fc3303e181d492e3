"""Recovers the frame pointer of a sleeping x86-64 thread, which /proc does not give.

Code that is built with frame pointers, as all of Ubuntu 24.04 and Fedora is, cannot be unwound without it. It
points just below the function's return address. The stack also holds addresses that earlier calls left
there, so only one whose call instruction leads to that very function is taken.
"""

import re
import struct
from array import array
from collections.abc import Callable

from nvtop_py.collectors.stacks.libdw import ThreadState

MAX_FRAME_BYTES = 8192
# An entry of the table through which a binary calls into another: endbr64, bnd, then `jmp *offset(%rip)`.
_PLT_ENTRY = re.compile(rb"(\xf3\x0f\x1e\xfa)?\xf2?\xff\x25(....)", re.DOTALL)

Read = Callable[[int, int], bytes]  # as `os.pread`: so many bytes at an address


def _offset(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _called(returns_to: int, read: Read) -> int | None:
    """The function that the instruction before this address calls; None if that takes a register to tell."""
    code = read(6, returns_to - 6)
    target = returns_to + _offset(code[2:])
    if code[:2] == b"\xff\x15":  # call *offset(%rip)
        slot = target
    elif code[1:2] != b"\xe8":  # call offset
        return None
    elif entry := _PLT_ENTRY.match(read(11, target)):
        slot = target + entry.end() + _offset(entry[2])
    else:
        return target
    return int(struct.unpack("Q", read(8, slot))[0])


def find_frame_pointer(
    state: ThreadState, read: Read, is_code: Callable[[int], bool], is_its_function: Callable[[int], bool]
) -> int | None:
    """For the function at which unwinding has stopped. `is_its_function` is asked about a call's target."""
    words = array("Q", state.stack[: min(len(state.stack), MAX_FRAME_BYTES) & ~7])
    for index, word in enumerate(words):
        try:
            if index and is_code(word) and (target := _called(word, read)) and is_its_function(target):
                return state.stack_pointer + 8 * (index - 1)
        except (OSError, OverflowError, struct.error):
            continue  # it was data that only looked like a call
    return None
