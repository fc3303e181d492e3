"""Signals one local process, and never a later owner of its pid."""

import contextlib
import os
import signal

from nvtop_py.collectors.processes.proc_files import read_stat
from nvtop_py.core.errors import UserError


def send_signal(pid: int, start_ticks: int, number: int) -> None:
    """`start_ticks` is that of the process as it was shown. A refusal is a `UserError` with the reason."""
    if pid <= 0 or start_ticks <= 0:
        raise UserError(f"pid {pid} was never matched to a process here, so it gets no signal")
    with contextlib.ExitStack() as held:
        # A pidfd names one process for good, so nothing can change between the check and the signal.
        # Kernels before 5.3 have none, which leaves a gap of microseconds.
        pidfd = None
        with contextlib.suppress(OSError, AttributeError):
            pidfd = os.pidfd_open(pid)
            held.callback(os.close, pidfd)
        stat = read_stat(pid)
        if stat and stat.start_ticks != start_ticks:
            raise UserError(f"pid {pid} now belongs to another process, so it gets no signal")
        try:
            if stat is None:
                raise ProcessLookupError
            if pidfd is None:
                os.kill(pid, number)
            else:
                signal.pidfd_send_signal(pidfd, number)
        except ProcessLookupError:
            raise UserError(f"process {pid} has already ended") from None
        except PermissionError:
            raise UserError(f"process {pid} is another user's; only they or root can signal it") from None
