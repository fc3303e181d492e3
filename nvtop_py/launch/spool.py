"""The job's output that has not reached the terminal yet."""

import contextlib
import os
import shutil
import signal
import socket
import tempfile
import time
from typing import NoReturn

from nvtop_py.core.polling import readable
from nvtop_py.launch.children import fork, read_some, signal_if_alive
from nvtop_py.transport.forked import close_all_but, set_process_name

# Past this the screen closes: the temporary folder may be in memory, and all of it is printed in the end.
MAX_BYTES = 256 * 2**20
_CHUNK_BYTES = 16384
_MAX_SHOWN_BYTES = 128 * 1024
# What is printed before the screen has given the terminal back vanishes with the screen.
_SCREEN_CLOSES_S = 2.0


class Spool:
    """A file without a name, so nothing is left behind however `run` ends. The screen follows its end.

    A process of its own fills it, so that the job can go on printing while `run` is stopped.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="nvtop-py-", buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self.problem: str | None = None  # why it can take no more
        self._written = self._delivered = self._shown = 0
        self._overflow = b""  # what comes after the file
        self._filler: tuple[int, socket.socket] | None = None  # its pid, and a socket whose end stops it

    def __len__(self) -> int:
        return self._written - self._delivered + len(self._overflow)

    def start_filling(self, source: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._filler = fork(lambda: self._fill(source, theirs)), ours

    def filler_has_ended(self) -> bool:
        """It ends by itself only if the spool can take no more, or if it is killed."""
        return self._filler is not None and bool(readable([self._filler[1].fileno()], 0))

    def stop_filling(self) -> None:
        """From now on the caller reads the source."""
        if self._filler is None:
            return
        (pid, connection), self._filler = self._filler, None
        with connection, connection.makefile("rb") as answer:
            connection.shutdown(socket.SHUT_WR)
            signal_if_alive(pid, signal.SIGCONT)
            problem, answered, self._overflow = answer.read().partition(b"\0")
        os.waitpid(pid, 0)
        if not answered:
            self.problem = "the process that keeps the job's output died"
        elif problem:
            self.problem = os.fsdecode(problem)
        self._written = os.fstat(self.descriptor).st_size

    def _fill(self, source: int, connection: socket.socket) -> NoReturn:
        """At the end it sends why the spool can take no more, a NUL, and the output that did not fit."""
        os.setsid()
        set_process_name("nvtop-spooler")
        close_all_but({source, self.descriptor, connection.fileno()})
        watched = [connection.fileno(), source]
        while not self.problem and connection.fileno() not in readable(watched):
            if data := read_some(source, _CHUNK_BYTES):
                self._keep(data)
            elif data is not None:  # the last holder of the job's terminal has closed it
                watched.remove(source)
        with contextlib.suppress(OSError):
            connection.sendall(os.fsencode(self.problem or "") + b"\0" + self._overflow)
        os._exit(0)

    def _keep(self, data: bytes) -> None:
        try:
            while data:
                count = os.pwrite(self.descriptor, data, self._written)
                self._written, data = self._written + count, data[count:]
        except OSError as error:
            self.problem = f"the job's output cannot be kept in {tempfile.gettempdir()} ({error.strerror})"
        if self._written > MAX_BYTES:
            self.problem = f"the job has printed over {MAX_BYTES >> 20} MiB"
        self.hold(data)

    def hold(self, data: bytes) -> None:
        """In memory only, for output that is on its way."""
        self._overflow += data

    def read_new(self) -> bytes:
        """For the screen's process: what was added since the last call, or only the end of a flood."""
        start = max(self._shown, os.fstat(self.descriptor).st_size - _MAX_SHOWN_BYTES)
        data = os.pread(self.descriptor, _MAX_SHOWN_BYTES, start)
        self._shown = start + len(data)
        return data

    def peek(self, max_bytes: int) -> bytes:
        if self._delivered < self._written:
            return os.pread(self.descriptor, min(max_bytes, self._written - self._delivered), self._delivered)
        return self._overflow[:max_bytes]

    def deliver_rest(self, terminal: int) -> None:
        """Prints what a killed `run` had not delivered. Another process, which shares the file, calls it."""
        if os.fstat(self.descriptor).st_size > os.lseek(self.descriptor, 0, os.SEEK_CUR):
            time.sleep(_SCREEN_CLOSES_S)
        with open(terminal, "wb", closefd=False) as output:
            shutil.copyfileobj(self._file, output)

    def drop(self, count: int) -> None:
        from_file = min(count, self._written - self._delivered)
        self._delivered += from_file
        os.lseek(self.descriptor, self._delivered, os.SEEK_SET)  # where `deliver_rest` would begin
        self._overflow = self._overflow[count - from_file :]
        if from_file and self._delivered == self._written:
            self._file.truncate(0)
