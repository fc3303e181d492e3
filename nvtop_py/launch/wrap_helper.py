"""The program that `wrap --record` starts on each node. It forks the recorder, and passes on its messages.

A launcher waits for a rank's standard error to close. This process holds that open until the recorder has
ended, so that the file is whole when the launcher returns. The recorder itself never holds it.
"""

import contextlib
import ctypes
import os
import signal
import struct
import sys
import time
from pathlib import Path
from typing import NoReturn

from nvtop_py.collectors.processes.proc_files import read_stat
from nvtop_py.core.errors import UserError
from nvtop_py.core.polling import readable
from nvtop_py.launch.children import fork, say, unblock_signals
from nvtop_py.transport.forked import close_all_but, set_process_name

HOLD_STDERR_S = 3
_RENEW_EVERY_S = 0.5
_SIGEVENT = struct.Struct("Pii48x")  # a value, the signal, and SIGEV_SIGNAL, which is 0
_ITIMERSPEC = struct.Struct("4l")  # an interval and a delay, each in seconds and nanoseconds


class _Watchdog:
    """Unless it is renewed, the kernel sends SIGKILL. No other signal ends a process that is stopped."""

    def __init__(self) -> None:
        self._librt = ctypes.CDLL("librt.so.1")
        self._timer = ctypes.c_void_p()
        self._librt.timer_create(
            time.CLOCK_MONOTONIC, _SIGEVENT.pack(0, signal.SIGKILL, 0), ctypes.byref(self._timer)
        )
        self.renew()

    def renew(self) -> None:
        self._librt.timer_settime(self._timer, 0, _ITIMERSPEC.pack(0, 0, HOLD_STDERR_S, 0), None)


def _be_recorder(folder: Path, first_rank: int, run: str, stacks: bool, errors: int) -> NoReturn:
    os.dup2(errors, 2)
    close_all_but({0, 1, 2})
    set_process_name("nvtop-recorder")
    unblock_signals()
    from nvtop_py.launch.wrap_recorder import record_node

    try:
        record_node(folder, first_rank, run, stacks)
    except UserError as error:
        say(f"not recording: {error}")
    os._exit(0)


def main(folder: Path, first_rank: int, run: str, stacks: bool) -> None:
    """Standard input is the socket that the ranks connect to."""
    watchdog = _Watchdog()
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's warning to the job
        signal.signal(number, signal.SIG_IGN)
    messages, errors = os.pipe()
    fork(lambda: _be_recorder(folder, first_rank, run, stacks, errors))
    set_process_name("nvtop-stderr")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the recorder gets it too, and closes its file first
    os.close(errors)
    os.close(0)
    while True:
        if read_stat(first_rank):
            watchdog.renew()
        if readable([messages], _RENEW_EVERY_S):
            if not (data := os.read(messages, 4096)):
                return
            with contextlib.suppress(OSError):
                os.write(2, data)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], stacks=sys.argv[4] == "stacks")
