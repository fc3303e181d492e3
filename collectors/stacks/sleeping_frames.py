"""Makes up for the registers that /proc does not give of a sleeping thread, and that unwinding needs."""

import re
import struct
from array import array
from collections.abc import Callable

from nvtop_py.collectors.stacks.libdw import SIGNATURE_BITS, ThreadState

MAX_FRAME_BYTES = 8192
# The first record is near the stack pointer, since compilers put it below a function's variables.
MAX_SEARCHED_WORDS = 64
MAX_DEPTH = 64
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
    """Recovers it on x86-64, where unwinding has stopped. `is_its_function` is asked about a call's target.

    Code that is built with frame pointers, as all of Ubuntu 24.04 and Fedora is, cannot be unwound without
    it. It points just below the function's return address. The stack also holds addresses that earlier calls
    left there, so only one whose call instruction leads to that very function is taken.
    """
    words = array("Q", state.stack[: min(len(state.stack), MAX_FRAME_BYTES) & ~7])
    for index, word in enumerate(words):
        try:
            if index and is_code(word) and (target := _called(word, read)) and is_its_function(target):
                return state.stack_pointer + 8 * (index - 1)
        except (OSError, OverflowError, struct.error):
            continue  # it was data that only looked like a call
    return None


def unwind_by_records(state: ThreadState, is_code: Callable[[int], bool]) -> tuple[int, ...]:
    """Gives an aarch64 thread's address, then one inside each call that led there.

    The return address is in a register in a function that calls no other, as the one in which glibc has made
    its system calls since 2.41. Every other function stores a record of its caller's frame pointer and its
    return address, and those form a chain. The direct caller of the innermost function stays unknown.
    """
    words = array("Q", state.stack[: len(state.stack) & ~7])
    for first in range(min(MAX_SEARCHED_WORDS, len(words))):
        calls: list[int] = []
        index = first
        while index + 1 < len(words) and len(calls) < MAX_DEPTH:
            returns_to, above = words[index + 1] & ~SIGNATURE_BITS, (words[index] - state.stack_pointer) // 8
            if not is_code(returns_to):
                break
            calls.append(returns_to - 1)
            if above <= index:
                break
            index = above
        if len(calls) > 1:  # a single one may be a pointer to a function
            return (state.address, *calls)
    return (state.address,)
