"""A child made by fork alone: starting another Python would take a third of the first frame's time."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable, Container


def can_fork() -> bool:
    """Not once there is another thread, which could hold a lock, or numpy, which would be carried along."""
    return "numpy" not in sys.modules and len(os.listdir("/proc/self/task")) == 1


class Forked:
    """As much of `subprocess.Popen` as `Child` uses. `stream` becomes its standard input and output."""

    def __init__(self, name: str, work: Callable[[], object], stream: int) -> None:
        errors, their_errors = os.pipe()
        self._status: int | None = None
        self.pid = os.fork()
        if not self.pid:
            _become(name, work, (stream, stream, their_errors))
        os.close(their_errors)
        self.stderr = os.fdopen(errors, "rb")

    def poll(self) -> int | None:
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status


def _become(name: str, work: Callable[[], object], streams: tuple[int, int, int]) -> None:
    status = 1
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        close_all_but({0, 1, 2})
        set_process_name(name)
        work()
        status = 0
    except Exception as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(status)


def close_all_but(kept: Container[int]) -> None:
    """For a forked child, which gets no help from close-on-exec."""
    gc.freeze()  # collecting the parent's objects would close descriptors that are ours by then
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in kept:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def set_process_name(name: str) -> None:
    """The name in `top`. A forked child shares its parent's command line."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)
