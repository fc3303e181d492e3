"""`run --keep-output`: a process that remembers the end of the job's output.

The job writes to a file itself, so it meets a full disk just as it would without us, and we read along.
Any other output is passed on, as `tee` does.
"""

import contextlib
import fcntl
import os
import socket
import stat
import sys
import termios
import tty
from collections.abc import Callable
from typing import NoReturn

from nvtop_py.core.errors import UserError
from nvtop_py.core.polling import readable, ready
from nvtop_py.core.wording import visible_line
from nvtop_py.launch.children import fork, last_words
from nvtop_py.launch.standby import start_standby
from nvtop_py.model.secrets import without_secrets
from nvtop_py.transport.forked import close_all_but, set_process_name

MAX_LINES = 1000
MAX_LINE_BYTES = 1000
_MAX_TAIL_BYTES = MAX_LINES * MAX_LINE_BYTES
_CHUNK_BYTES = 2**16
_ANSWER_TIMEOUT_S = 3.0
_FOLLOW_EVERY_S = 0.5


def exec_with_tee(exec_job: Callable[[], NoReturn], recorder: socket.socket) -> NoReturn:
    """Runs in the job's process. If the tee cannot start, the job runs without it."""
    if sys.stdout is None or sys.stderr is None:  # the caller has closed it
        exec_job()
    with contextlib.suppress(OSError, UserError, termios.error):
        same = os.path.samestat(os.fstat(1), os.fstat(2))
        streams = [1] if same else [1, 2]
        files = [stream for stream in streams if stat.S_ISREG(os.fstat(stream).st_mode)]
        followed = [reader for reader in map(_reader_of_file, files) if reader is not None]
        channels = {target: _channel_like(target) for target in streams if target not in files}
        targets = {source: target for target, (source, _) in channels.items()}

        def start_tee() -> NoReturn:
            os.setsid()
            lifelines = {source: start_standby(source, target)[1] for source, target in targets.items()}
            # It is forked twice, so that it is no child of the job.
            fork(lambda: _Tee(targets, lifelines, followed, recorder).run())
            os._exit(0)

        if os.waitpid(fork(start_tee), 0)[1] == 0:
            for standard in (1, 2):
                if channel := channels.get(1 if same else standard):
                    os.dup2(channel[1], standard)
    exec_job()


def last_lines(tee: socket.socket, count: int) -> list[str]:
    """For the recorder, once the job has ended. It also waits until the tee has passed all output on."""
    with contextlib.suppress(OSError):
        tee.shutdown(socket.SHUT_WR)
    tail = last_words(tee, _ANSWER_TIMEOUT_S)
    lines = tail.removesuffix(b"\n").split(b"\n") if tail else []
    lines = [line for line in lines if not line.startswith(b"nvtop-py: ")]  # ours go to the same file
    # A script under `set -x` prints its command lines.
    return [without_secrets([visible_line(line)])[0][-MAX_LINE_BYTES:] for line in lines[-count:]]


def _reader_of_file(stream: int) -> int | None:
    """Opens the file behind a descriptor at the place where the job's output will begin."""
    with contextlib.suppress(OSError):
        reader = os.open(f"/proc/self/fd/{stream}", os.O_RDONLY)
        os.lseek(reader, 0, os.SEEK_END)
        return reader
    return None


def _channel_like(target: int) -> tuple[int, int]:
    """Its reading and writing end. On a pipe a program buffers its output, so a terminal gets a terminal."""
    if not os.isatty(target):
        return os.pipe()
    master, slave = os.openpty()
    tty.setraw(slave)
    fcntl.ioctl(slave, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
    return master, slave


class _Tee:
    def __init__(
        self, targets: dict[int, int], lifelines: dict[int, int], files: list[int], recorder: socket.socket
    ) -> None:
        self._targets = targets  # by the descriptor that is read
        self._lifelines = lifelines  # likewise; closing one lets that channel's standby take over
        self._files = files
        self._recorder = recorder
        self._tail = bytearray()

    def run(self) -> NoReturn:
        set_process_name("nvtop-tee")
        recorder = self._recorder.fileno()
        close_all_but(
            {*self._targets, *self._targets.values(), *self._lifelines.values(), *self._files, recorder}
        )
        while recorder not in (sources := self._ready(recorder, timeout_s=_FOLLOW_EVERY_S)):
            for source in sources:
                self._copy(source)
            if not sources:
                self._follow_files()
        self._follow_files()
        # The job has ended. What it left in the background may never stop printing, hence the bound.
        for _ in range(64):
            for source in self._ready(timeout_s=0):
                self._copy(source)
        with self._recorder, contextlib.suppress(OSError):
            self._recorder.settimeout(_ANSWER_TIMEOUT_S)
            self._recorder.sendall(self._tail)
        os._exit(0)

    def _ready(self, *others: int, timeout_s: float | None = None) -> list[int]:
        return readable([*self._targets, *others], timeout_s)

    def _remember(self, data: bytes) -> None:
        self._tail += data
        del self._tail[:-_MAX_TAIL_BYTES]

    def _follow_files(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):
                end = os.fstat(file).st_size
                start = max(min(os.lseek(file, 0, os.SEEK_CUR), end), end - _MAX_TAIL_BYTES)
                self._remember(os.pread(file, end - start, start))
                os.lseek(file, end, os.SEEK_SET)

    def _copy(self, source: int) -> None:
        """When either side closes, so does the other: a job whose reader has gone gets its SIGPIPE."""
        target = self._targets[source]
        with contextlib.suppress(OSError):
            if data := os.read(source, _CHUNK_BYTES):
                self._remember(data)
                _write_all(target, data)
                return
        for descriptor in (source, self._targets.pop(source), self._lifelines.pop(source)):
            os.close(descriptor)


def _write_all(target: int, data: bytes) -> None:
    """Only a reader that has gone raises an error, since no other failed write would end the job."""
    try:
        while data:
            ready([], [target])  # somebody may have made it non-blocking
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(target, data) :]
    except OSError as error:
        if isinstance(error, ConnectionError):
            raise
