"""The monitor as a child of `run`, where it may crash or be killed at no cost to the job."""

import ctypes
import os
import signal
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from nvtop_py.collectors.processes.proc_files import read_stat
from nvtop_py.launch.children import fork, signal_if_alive, unblock_signals, within
from nvtop_py.launch.program import shell_status
from nvtop_py.launch.spool import Spool
from nvtop_py.launch.terminal import Terminal
from nvtop_py.transport.forked import close_all_but, set_process_name

_PR_SET_PDEATHSIG = 1
_TIMEOUT_S = 3.0


class Screen(NamedTuple):
    show: Callable[[Callable[[], bytes]], int]  # is given a reader of the job's new output; returns a status
    descriptor: int  # the one that it needs kept open


class ScreenChild:
    def __init__(self, screen: Screen, terminal: Terminal, spool: Spool) -> None:
        def be_screen() -> NoReturn:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
            set_process_name("nvtop-screen")
            for standard in range(3):
                os.dup2(terminal.descriptor, standard)
            close_all_but({0, 1, 2, screen.descriptor, spool.descriptor})
            # Until the screen has taken over the keys, a Ctrl-C for the job comes here as well.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            unblock_signals()
            os._exit(screen.show(spool.read_new))

        self._pid = fork(be_screen)
        self._status: int | None = None

    def status(self) -> int | None:
        """Returns its exit status, or None while it runs."""
        if self._status is None:
            ended, status = os.waitpid(self._pid, os.WNOHANG)
            self._status = shell_status(status) if ended else None
        return self._status

    def await_stop(self) -> None:
        """On Ctrl-Z it restores the terminal and stops itself; otherwise it needs the signal."""
        if not within(_TIMEOUT_S, lambda: (stat := read_stat(self._pid)) is None or stat.stopped):
            self._signal(signal.SIGTSTP)
            within(_TIMEOUT_S, lambda: (stat := read_stat(self._pid)) is None or stat.stopped)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def close(self, gently: bool = True) -> None:
        if gently:
            self._signal(signal.SIGTERM)
            self.resume()
        if not gently or not within(_TIMEOUT_S, lambda: self.status() is not None):
            self._signal(signal.SIGKILL)
            within(_TIMEOUT_S, lambda: self.status() is not None)

    def _signal(self, number: int) -> None:
        if self.status() is None:
            signal_if_alive(self._pid, number)
