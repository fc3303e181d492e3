"""A job on a terminal of its own, under a small session leader that does what a shell would.

The terminal must be the job's controlling one, or Open MPI passes no input on to rank 0. And the job must
not lead the session itself: Ctrl-Z could not stop it, and its exit would hang up on its children.
"""

import contextlib
import fcntl
import os
import signal
import struct
import termios
from collections.abc import Callable
from typing import NoReturn

from nvtop_py.collectors.processes.proc_files import read_stat
from nvtop_py.launch.children import fork, signal_if_alive
from nvtop_py.launch.program import shell_status
from nvtop_py.launch.terminal import Terminal
from nvtop_py.transport.forked import close_all_but

# The leader reports the job's pid, and then each status that `wait` gives it.
_REPORT = struct.Struct("i")


class PtyJob:
    def __init__(self, terminal: Terminal) -> None:
        """Takes what the job will need, or raises OSError."""
        self.master, self._slave = os.openpty()
        self.reports, self._report = os.pipe()
        self.status: int | None = None
        self._streams = terminal.streams
        self._leader = self._pid = 0
        termios.tcsetattr(self._slave, termios.TCSANOW, terminal.modes)
        terminal.copy_size(self._slave)
        os.set_blocking(self.master, False)

    def start(self, exec_job: Callable[[], NoReturn]) -> None:
        self._leader = fork(lambda: self._lead(exec_job))
        os.close(self._slave)
        os.close(self._report)
        self._pid = self._next_report() or self._leader

    @property
    def stopped(self) -> bool:
        return bool((stat := read_stat(self._pid)) and stat.stopped)

    def take_report(self) -> None:
        """Call it when `reports` is readable: the job has stopped or ended."""
        status = self._next_report()
        if status is None or not os.WIFSTOPPED(status):
            leaders = os.waitpid(self._leader, 0)[1]
            self.status = shell_status(leaders if status is None else status)

    def signal(self, number: int) -> None:
        if self.status is None:
            signal_if_alive(self._pid, number)

    def signal_group(self, number: int) -> None:
        """As its terminal would."""
        if self.status is None:
            with contextlib.suppress(OSError):
                group = os.tcgetpgrp(self.master)
                signal_if_alive(-(group if group > 0 else self._pid), number)

    def _next_report(self) -> int | None:
        data = os.read(self.reports, _REPORT.size)
        return int(_REPORT.unpack(data)[0]) if data else None

    def _lead(self, exec_job: Callable[[], NoReturn]) -> NoReturn:
        os.setsid()
        fcntl.ioctl(self._slave, termios.TIOCSCTTY, 0)
        for standard in self._streams:
            os.dup2(self._slave, standard)
        job = fork(lambda: self._be_job(exec_job))
        # Keep nothing else: whoever is at the other end of the job's pipes must see them close.
        close_all_but({self._slave, self._report})
        # When the job's terminal hangs up, this leader dies, and the kernel tells the job.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        self._tell(job)
        while os.WIFSTOPPED(status := os.waitpid(job, os.WUNTRACED)[1]):
            self._tell(status)
        with contextlib.suppress(OSError):
            self._take_foreground()
        self._tell(status)
        os._exit(0)

    def _tell(self, number: int) -> None:
        with contextlib.suppress(BrokenPipeError):  # `run` was killed, and the job runs on
            os.write(self._report, _REPORT.pack(number))

    def _be_job(self, exec_job: Callable[[], NoReturn]) -> NoReturn:
        os.setpgid(0, 0)
        self._take_foreground()
        exec_job()

    def _take_foreground(self) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        os.tcsetpgrp(self._slave, os.getpgrp())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
