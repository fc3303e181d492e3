"""A child process whose output is a collector's stream: the collector itself, or ssh, srun and the like."""

import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Protocol

from nvtop_py.model.requests import Request, encode_request
from nvtop_py.transport.channel import READ_BYTES, Outcome, Watch

# How long a process may take to exit once its output has closed, and once its input has.
EXIT_TIMEOUT_S = 1.0


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    @property
    def stderr(self) -> IO[bytes] | None: ...

    def poll(self) -> int | None: ...


# Children that were closed but have not exited yet, each with the time at which it is killed.
# The Python API can run streams on several threads, which all share this.
_leaving: dict[Process, float] = {}


def _start(
    command: Sequence[str], stream: int, folder: str | None, environment: Mapping[str, str] | None
) -> Process:
    import subprocess  # the monitor of this node only forks

    # In a session of its own it gets no Ctrl-C or Ctrl-Z, and has no terminal to prompt on.
    return subprocess.Popen(
        command, stdin=stream, stdout=stream, stderr=subprocess.PIPE,
        cwd=folder, env=environment, start_new_session=True,
    )  # fmt: skip


class Child:
    """Its standard input closes when this process ends, however it ends, and that ends the collector."""

    def __init__(
        self,
        command: Sequence[str] | Callable[[int], Process],
        watch: Watch,
        folder: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """In place of a command, a function may start the process on the descriptor that it is given."""
        self.stderr_tail = b""  # the end of its standard error
        self.closed_s: float | None = None  # when its output closed
        self._watch = watch
        self._socket, theirs = socket.socketpair()
        try:
            end = theirs.fileno()
            self._process = command(end) if callable(command) else _start(command, end, folder, environment)
        except OSError:
            self._socket.close()
            raise
        finally:
            theirs.close()
        assert self._process.stderr
        self._errors = self._process.stderr
        for descriptor in (self._socket.fileno(), self._errors.fileno()):
            os.set_blocking(descriptor, False)
            watch(descriptor, select.EPOLLIN)

    def owns(self, descriptor: int) -> bool:
        return descriptor in (self._socket.fileno(), self._errors.fileno())

    def read(self, descriptor: int) -> bytes:
        """Returns what it wrote to its output. What it wrote to standard error goes to `stderr_tail`."""
        try:
            data = os.read(descriptor, READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        if not data:
            self._watch(descriptor, 0)
        if descriptor != self._socket.fileno():
            self.stderr_tail = (self.stderr_tail + data)[-(2**14) :]
            return b""
        if not data:
            self.closed_s = time.monotonic()
        return data

    def exit_report(self) -> tuple[int | None, str] | None:
        """Returns its exit status and the end of its standard error; None while it may still write more."""
        if self.closed_s is None:
            return None
        status = self._process.poll()
        if status is None and time.monotonic() - self.closed_s < EXIT_TIMEOUT_S:
            return None
        self.read(self._errors.fileno())
        return status, self.stderr_tail.decode(errors="replace")

    def write(self, data: bytes) -> bool:
        """To its standard input. False if it has gone, or has left too much unread."""
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL) == len(data)
        except OSError:
            return False

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, gently: bool = False) -> None:
        """`gently` only closes its input, and sends no SIGTERM."""
        for end in (self._socket, self._errors):
            self._watch(end.fileno(), 0)
            end.close()
        _leaving[self._process] = time.monotonic() + EXIT_TIMEOUT_S
        if not gently:
            _signal(self._process, signal.SIGTERM)


def _signal(process: Process, number: int) -> None:
    if process.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, number)


def reap() -> bool:
    """Collect the children that were closed, and kill those that linger. True while some have time left."""
    waiting = False
    for process, due_s in _leaving.copy().items():
        if process.poll() is not None:
            _leaving.pop(process, None)
        elif time.monotonic() > due_s:
            _signal(process, signal.SIGKILL)
        else:
            waiting = True
    return waiting


def how_it_ended(status: int | None, stderr: str) -> Outcome:
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    if status is not None and status < 0:
        return Outcome(f"its collector was killed ({signal.strsignal(-status)})")
    if status and lines:
        return Outcome(lines[-1].removeprefix("nvtop-py: ")[:300])
    return Outcome(f"its collector exited with status {status}" if status else "its collector stopped")


class ChildChannel:
    """A channel to one node, through a child process."""

    def __init__(
        self, node: str, child: Child, explain: Callable[[int | None, str], Outcome] = how_it_ended
    ) -> None:
        self._node = node
        self._child = child
        self._explain = explain

    @property
    def failing(self) -> bool:
        return self._child.closed_s is not None

    def receive(self, descriptor: int) -> list[tuple[str, bytes]]:
        return [(self._node, self._child.read(descriptor))]

    def outcomes(self) -> dict[str, Outcome]:
        report = self._child.exit_report()
        return {self._node: self._explain(*report)} if report else {}

    def request(self, node: str, request: Request) -> bool:
        return self._child.write(encode_request(request))

    def finish(self) -> None:
        self._child.finish()

    def close(self) -> None:
        self._child.close()
