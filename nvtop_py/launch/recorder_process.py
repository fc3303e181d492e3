"""Starts and ends the child of `run` that owns the collectors. Its failure costs the job nothing.

`run_recorder.py` is what that child does. This half runs before the job starts, so it imports nothing heavy.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from nvtop_py.collectors.options import Options
from nvtop_py.core.polling import readable
from nvtop_py.launch.children import last_words, say, signal_if_alive, unblock_signals
from nvtop_py.recording.file import RecordingFile
from nvtop_py.transport.channel import Route
from nvtop_py.transport.forked import close_all_but, set_process_name

# Link and energy counters need a reading from before the job, but the job must not wait long for it.
BASELINE_TIMEOUT_S = 1.5
SUMMARY_TIMEOUT_S = 20.0

# A scheduler sends these to every process of a job, and then the summary is wanted most.
_SURVIVED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class RunSettings(NamedTuple):
    command: Sequence[str]
    run_id: str  # the NVTOP_PY_RUN that marks the job's processes
    routes: Sequence[Route]
    options: Options
    stall_s: float | None
    file: RecordingFile | None
    kept_lines: int  # how many of the last lines of the job's output to record
    pause_for_stacks: bool = False
    on_finding: str | None = None


class RecorderSockets(NamedTuple):
    control: socket.socket
    screen: socket.socket
    tee: socket.socket
    alerts: socket.socket


class RecorderProcess:
    """The child is told of the job's start, of signals and of the job's exit, one line each.

    It sends an empty line once every node has sent a sample, and at the end the summary and a NUL.
    """

    def __init__(self, settings: RunSettings) -> None:
        self.pid = 0
        self._control, control = socket.socketpair()
        self.screen_socket, screen = socket.socketpair()  # for a `SharedStream`
        self.tee_socket, tee = socket.socketpair()  # for `exec_with_tee`
        self._alerts, alerts = socket.socketpair(type=socket.SOCK_SEQPACKET)  # a line to each packet
        self._alert_printer: threading.Thread | None = None
        with control, screen, tee, alerts, contextlib.suppress(OSError):
            self.pid = os.fork()
            if not self.pid:
                _be_recorder(settings, RecorderSockets(control, screen, tee, alerts))
        if settings.file and self.pid:
            settings.file.close()
        elif settings.file:
            settings.file.discard()
        readable([self._control.fileno()], BASELINE_TIMEOUT_S)

    def job_started(self) -> None:
        self.tee_socket.close()
        self._tell("start")

    def print_alerts(self) -> None:
        """Prints alerts from now on, on a thread, so that a blocked standard error holds up no signal.

        Call it after the last fork, and with signals blocked.
        """

        def print_all() -> None:
            with contextlib.suppress(OSError):
                while line := self._alerts.recv(2**16):
                    say(line.decode(errors="replace"))

        with contextlib.suppress(RuntimeError):  # no thread is to be had
            printer = threading.Thread(target=print_all, daemon=True)
            printer.start()
            self._alert_printer = printer

    def got_signal(self, number: int) -> None:
        self._tell("signal", number)

    def job_ended(self, status: int) -> None:
        self._tell("exit", status)
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        if self.pid:
            signal_if_alive(self.pid, signal.SIGCONT)  # in case somebody has stopped it

    def print_summary(self) -> None:
        """Waits until the recording is whole."""
        summary = last_words(self._control, SUMMARY_TIMEOUT_S).lstrip(b"\n")
        if self.pid:
            signal_if_alive(self.pid, signal.SIGKILL)  # it has ended, unless it hangs
        if summary.endswith(b"\0"):
            os.waitpid(self.pid, 0)
        else:
            summary = b"nvtop-py: no summary, since the process that records the job died or hangs\n"
        self._control.close()
        if self._alert_printer:
            self._alert_printer.join(1.0)
        with contextlib.suppress(OSError), open(2, "wb", closefd=False) as errors:
            errors.write(summary.rstrip(b"\0"))

    def _tell(self, kind: str, code: int = 0) -> None:
        line = f"{kind} {time.monotonic()} {code:d}\n"
        with contextlib.suppress(OSError):
            self._control.send(line.encode(), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


def _be_recorder(settings: RunSettings, sockets: RecorderSockets) -> NoReturn:
    try:
        os.setsid()
        set_process_name("nvtop-recorder")
        for number in _SURVIVED_SIGNALS:
            signal.signal(number, lambda *_: None)
        unblock_signals()
        # Whoever reads the job's output waits for every holder of the pipe.
        kept = {*(each.fileno() for each in sockets), settings.file.descriptor if settings.file else -1}
        close_all_but(kept)
        for standard in sorted({0, 1, 2} - kept):
            os.dup2(os.open(os.devnull, os.O_RDWR), standard)
        from nvtop_py.launch.run_recorder import record_run

        text = record_run(settings, sockets)
    except BaseException as error:
        text = f"nvtop-py: no summary: {ascii(str(error) or type(error).__name__)[1:-1]}\n"
    with contextlib.suppress(OSError):
        sockets.control.sendall(text.encode(errors="replace") + b"\0")
    os._exit(0)
