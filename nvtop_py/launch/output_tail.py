"""`run --keep-output`: a process that passes the job's output on, as `tee` does, and remembers its end."""

import contextlib
import fcntl
import os
import socket
import sys
import termios
import time
import tty
from collections.abc import Callable
from typing import NoReturn

from nvtop_py.core.errors import UserError
from nvtop_py.core.polling import readable, ready
from nvtop_py.core.wording import visible_line
from nvtop_py.launch.children import fork
from nvtop_py.transport.forked import close_all_but, set_process_name

MAX_LINES = 1000
MAX_LINE_BYTES = 1000
_MAX_TAIL_BYTES = MAX_LINES * MAX_LINE_BYTES
_CHUNK_BYTES = 2**16
_ANSWER_TIMEOUT_S = 3.0


def exec_with_tee(exec_job: Callable[[], NoReturn], recorder: socket.socket) -> NoReturn:
    """Runs in the job's process. If the tee cannot start, the job runs without it."""
    if sys.stdout is None or sys.stderr is None:  # the caller has closed it
        exec_job()
    with contextlib.suppress(OSError, UserError, termios.error):
        same = os.path.samestat(os.fstat(1), os.fstat(2))
        channels = {target: _channel_like(target) for target in ([1] if same else [1, 2])}
        targets = {source: target for target, (source, _) in channels.items()}

        def start_tee() -> NoReturn:
            os.setsid()
            fork(lambda: _Tee(targets, recorder).run())  # forked twice, so that it is no child of the job
            os._exit(0)

        if os.waitpid(fork(start_tee), 0)[1] == 0:
            os.dup2(channels[1][1], 1)
            os.dup2(channels[1 if same else 2][1], 2)
    exec_job()


def last_lines(tee: socket.socket, count: int) -> list[str]:
    """For the recorder, once the job has ended. It also waits until the tee has passed all output on."""
    tail = b""
    deadline_s = time.monotonic() + _ANSWER_TIMEOUT_S
    with contextlib.suppress(OSError):
        tee.shutdown(socket.SHUT_WR)
        while readable([tee.fileno()], deadline_s - time.monotonic()):
            if not (data := tee.recv(_MAX_TAIL_BYTES)):
                break
            tail += data
    lines = tail.removesuffix(b"\n").split(b"\n") if tail else []
    return [visible_line(line[-MAX_LINE_BYTES:]) for line in lines[-count:]]


def _channel_like(target: int) -> tuple[int, int]:
    """Its reading and writing end. On a pipe a program buffers its output, so a terminal gets a terminal."""
    if not os.isatty(target):
        return os.pipe()
    master, slave = os.openpty()
    tty.setraw(slave)
    fcntl.ioctl(slave, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
    return master, slave


class _Tee:
    def __init__(self, targets: dict[int, int], recorder: socket.socket) -> None:
        self._targets = targets  # by the descriptor that is read
        self._recorder = recorder
        self._tail = bytearray()

    def run(self) -> NoReturn:
        set_process_name("nvtop-tee")
        close_all_but({*self._targets, *self._targets.values(), self._recorder.fileno()})
        while self._recorder.fileno() not in (sources := self._ready(self._recorder.fileno())):
            for source in sources:
                self._copy(source)
        # The job has ended. What it left in the background may never stop printing, hence the bound.
        for _ in range(64):
            for source in self._ready(timeout_s=0):
                self._copy(source)
        with self._recorder, contextlib.suppress(OSError):
            self._recorder.settimeout(_ANSWER_TIMEOUT_S)
            self._recorder.sendall(self._tail)
        while self._targets:
            for source in self._ready():
                self._copy(source)
        os._exit(0)

    def _ready(self, *others: int, timeout_s: float | None = None) -> list[int]:
        return readable([*self._targets, *others], timeout_s)

    def _copy(self, source: int) -> None:
        """When either side closes, so does the other: a job whose reader has gone gets its SIGPIPE."""
        target = self._targets[source]
        with contextlib.suppress(OSError):
            if data := os.read(source, _CHUNK_BYTES):
                self._tail += data
                del self._tail[:-_MAX_TAIL_BYTES]
                while data:
                    ready([], [target])  # somebody may have made it non-blocking
                    data = data[os.write(target, data) :]
                return
        os.close(source)
        os.close(self._targets.pop(source))
