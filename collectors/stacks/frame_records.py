"""Unwinds a sleeping aarch64 thread whose return address is in a register, which /proc does not give.

That is so in a function that calls no other, as the one in which glibc has made its system calls since 2.41.
Every other function stores a record of its caller's frame pointer and its return address, and those form a
chain. The direct caller of the innermost function stays unknown.
"""

from array import array
from collections.abc import Callable

from nvtop_py.collectors.stacks.libdw import SIGNATURE_BITS, ThreadState

# The first record is near the stack pointer, since compilers put it below a function's variables.
MAX_SEARCHED_WORDS = 64
MAX_DEPTH = 64


def unwind_by_records(state: ThreadState, is_code: Callable[[int], bool]) -> tuple[int, ...]:
    """Gives the thread's address, then one inside each call that led there."""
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
