"""Records a live stream as it passes."""

import time
from collections.abc import Sequence

from nvtop_py.recording.file import RecordingFile
from nvtop_py.recording.recorder import Recorder
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival

_CLOSING_PATIENCE_S = 1.0


class RecordedStream:
    def __init__(self, stream: LiveStream, file: RecordingFile) -> None:
        self._stream = stream
        self._file = file
        self._recorder = Recorder(file, time.time() - stream.now_s())
        self._finished = False

    @property
    def problem(self) -> str | None:
        return self._file.problem

    @property
    def expected(self) -> Sequence[str]:
        return self._stream.expected

    def now_s(self) -> float:
        return self._stream.now_s()

    def fileno(self) -> int:
        return self._stream.fileno()

    def poll(self, timeout_s: float) -> list[Arrival]:
        return self.keep(self._stream.poll(timeout_s))

    def keep(self, arrivals: list[Arrival]) -> list[Arrival]:
        if not self.problem:
            self._recorder.write(arrivals)
        return arrivals

    def finish(self, timeout_s: float = 5.0) -> list[Arrival]:
        self._finished = True
        return self.keep(self._stream.finish(timeout_s))

    def close(self) -> None:
        """Takes the collectors' last samples first, which makes the totals exact."""
        if not self._finished:
            self.finish(_CLOSING_PATIENCE_S)
        self._recorder.close()
        self._file.close()
        self._stream.close()
