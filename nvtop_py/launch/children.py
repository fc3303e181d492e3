"""Forks the job and the other children of `run`, so that no signal is lost or misdelivered."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from nvtop_py.core.errors import UserError
from nvtop_py.core.polling import readable
from nvtop_py.core.wording import printable
from nvtop_py.launch.program import exec_program, ignored_by_caller

# What a terminal sends to its whole foreground group, and what people and schedulers send to one pid.
TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
PROCESS_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
PASSED_ON = (*TERMINAL_SIGNALS, *PROCESS_SIGNALS)


class CallerSignals:
    """The signals that `run` found blocked or ignored, which the job must find the same.

    Create it before `run` changes any.
    """

    def __init__(self) -> None:
        self._blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._ignored = ignored_by_caller()
        if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
            self._ignored.append(signal.SIGCHLD)

    def exec_job(self, command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)
        exec_program(command, environment, self._ignored)


def say(text: str) -> None:
    """One line of our own on standard error, which may be closed or gone."""
    with contextlib.suppress(OSError):
        if sys.stderr:
            os.write(2, f"nvtop-py: {printable(text)}\n".encode())


def fork(child: Callable[[], NoReturn]) -> int:
    """The child starts with the passed-on signals blocked and without our handlers; see `unblock_signals`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        pid = os.fork()
    except OSError as error:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise UserError(f"cannot start a process: {error.strerror}; check 'ulimit -u'") from None
    if pid:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        child()
    except (UserError, OSError) as error:
        say(str(error))
        status = error.status if isinstance(error, UserError) else 1
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def signal_if_alive(pid: int, number: int) -> None:
    """A negative pid is a process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def within(seconds: float, condition: Callable[[], object]) -> bool:
    """Waits for the condition, and tells whether it came in time."""
    deadline_s = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline_s:
        time.sleep(0.005)
    return bool(holds)


def last_words(child: socket.socket, timeout_s: float) -> bytes:
    """Returns what a child sends until it closes the socket, or until the time is up."""
    words, deadline_s = b"", time.monotonic() + timeout_s
    with contextlib.suppress(OSError):
        while readable([child.fileno()], deadline_s - time.monotonic()) and (data := child.recv(2**20)):
            words += data
    return words


def read_some(descriptor: int, max_bytes: int) -> bytes | None:
    """Returns None if nothing has come yet. A terminal ends with an error, which gives no bytes here."""
    try:
        return os.read(descriptor, max_bytes)
    except BlockingIOError:
        return None
    except OSError:
        return b""
