"""Stops one thread of another process, in such a way that our own death always lets it go.

A debugger's PTRACE_ATTACH sends SIGSTOP, which outlives a debugger that is killed. PTRACE_SEIZE sends none.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator

GETREGSET = 0x4204
_DETACH, _SEIZE, _INTERRUPT = 17, 0x4206, 0x4207
_INTERRUPTED = 128 << 8 | signal.SIGTRAP  # PTRACE_EVENT_STOP, and no signal
_WAIT_FOR_THREADS = 0x40000000  # __WALL

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


def ptrace(request: int, tid: int, address: int = 0, data: object = None) -> None:
    if _libc.ptrace(request, tid, address, data) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def stopped(tid: int) -> Iterator[bool]:
    """Holds the thread still. Gives False if a signal stopped it before we did."""
    ptrace(_SEIZE, tid)
    ptrace(_INTERRUPT, tid)
    # Without WNOWAIT the kernel would forget a signal that the thread is about to take, if we died now.
    stop = os.waitid(os.P_PID, tid, os.WSTOPPED | os.WEXITED | os.WNOWAIT | _WAIT_FOR_THREADS)
    if stop is None or stop.si_code != os.CLD_TRAPPED:
        os.waitpid(tid, _WAIT_FOR_THREADS)  # or the process's parent would never learn of its end
        raise ProcessLookupError
    try:
        yield stop.si_status == _INTERRUPTED
    finally:
        try:
            ptrace(_DETACH, tid, data=stop.si_status if stop.si_status < signal.NSIG else 0)
        except ProcessLookupError:  # it was killed meanwhile
            os.waitpid(tid, _WAIT_FOR_THREADS)
            raise
