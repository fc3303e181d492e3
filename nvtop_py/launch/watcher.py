"""How `run` gets its recording and its summary: from a child, whose failure costs the job nothing.

This half lives in the supervisor, so it imports nothing heavy. `watching.py` is the child's half.
"""

import contextlib
import os
import select
import signal
import time
from collections.abc import Sequence

from nvtop_py.collectors.options import Options
from nvtop_py.recording.file import RecordingFile
from nvtop_py.transport.nodes import NodeChoice

# Link and energy counters need a reading from before the job, but the job must not wait long for it.
BASELINE_PATIENCE_S = 1.5
SUMMARY_PATIENCE_S = 20.0

# A scheduler sends these to every process of a job, and then the summary is wanted most.
_OUTLIVED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Watcher:
    """Only an unusable --record raises, and it does so before the job starts."""

    def __init__(
        self,
        choice: NodeChoice,
        options: Options,
        stall_s: float | None,
        command: Sequence[str],
        file: RecordingFile | None,
    ) -> None:
        self._settings = choice, options, stall_s
        self.environment = {"NVTOP_PY_RUN": os.urandom(6).hex()}
        self._pid = 0
        self._news = self._answers = -1
        with contextlib.suppress(OSError):
            news, self._news = os.pipe()
            self._answers, answers = os.pipe()
            self._pid = os.fork()
            if not self._pid:
                self._be_child(command, file, news, answers)
            os.close(news)
            os.close(answers)
            select.select([self._answers], [], [], BASELINE_PATIENCE_S)
        if file:
            file.close()

    def started(self) -> None:
        self._tell(f"start {time.monotonic()} 0\n")

    def ended(self, status: int) -> None:
        self._tell(f"exit {time.monotonic()} {status}\n")

    def finish(self) -> None:
        """Print the summary, once the recording is whole."""
        with contextlib.suppress(OSError):
            os.close(self._news)
        # The child says one empty line when it has its baseline, and ends its summary with a NUL.
        answer = self._answer().lstrip(b"\n") if self._pid else b""
        if not answer.endswith(b"\0"):
            answer = b"nvtop-py: no summary, since the process that watched the job died or hangs\n"
        with contextlib.suppress(OSError), open(2, "wb", closefd=False) as errors:
            errors.write(answer.rstrip(b"\0"))

    def _answer(self) -> bytes:
        answer = b""
        deadline_s = time.monotonic() + SUMMARY_PATIENCE_S
        with contextlib.suppress(OSError):
            while select.select([self._answers], [], [], max(deadline_s - time.monotonic(), 0))[0]:
                if not (data := os.read(self._answers, 2**16)):
                    os.waitpid(self._pid, 0)
                    return answer
                answer += data
            os.kill(self._pid, signal.SIGKILL)
        return answer

    def _tell(self, line: str) -> None:
        # The supervisor may have restored SIGPIPE for the job's sake, and a dead child must not kill it.
        handler = signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        with contextlib.suppress(OSError):
            os.write(self._news, line.encode())
        signal.signal(signal.SIGPIPE, handler)

    def _be_child(
        self,
        command: Sequence[str],
        file: RecordingFile | None,
        news: int,
        answers: int,
    ) -> None:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            for number in _OUTLIVED:
                signal.signal(number, lambda *_: None)
            os.close(self._news)
            os.close(self._answers)
            # Whoever reads the job's output waits for every holder of the pipe.
            for standard in {0, 1, 2} - {news, answers, file.descriptor if file else -1}:
                os.dup2(os.open(os.devnull, os.O_RDWR), standard)
            from nvtop_py.launch.watching import watch

            text = watch(*self._settings, command, self.environment["NVTOP_PY_RUN"], file, news, answers)
        except BaseException as error:
            text = f"nvtop-py: no summary: {ascii(str(error) or type(error).__name__)[1:-1]}\n"
        with contextlib.suppress(OSError), open(answers, "wb") as answer:
            answer.write(text.encode(errors="replace") + b"\0")
        os._exit(0)
