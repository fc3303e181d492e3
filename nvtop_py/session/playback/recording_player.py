"""The player of `replay`."""

import time
from collections.abc import Callable, Sequence

from nvtop_py.recording.recording import Recording
from nvtop_py.session.playback.player import Player
from nvtop_py.session.playback.survey import Survey
from nvtop_py.session.session import Session
from nvtop_py.session.timeline import FindingInterval


class RecordingPlayer(Player):
    def __init__(
        self, recording: Recording, stall_s: float | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(Session(stall_s=stall_s), recording, recording.wall_s, clock)
        self._recording = recording
        self._survey = Survey(recording, self.session.stall_s)
        self.seek(0.0)

    @property
    def end_s(self) -> float:
        return self._recording.end_s

    def poll(self) -> bool:
        self._survey.poll()
        return super().poll()

    def toggle_pause(self) -> None:
        if self.paused and self._at_s >= self.end_s:
            self.seek(0.0)
        super().toggle_pause()

    def close(self) -> None:
        self._survey.close()

    def _marks(self) -> tuple[Sequence[FindingInterval], float]:
        return self._survey.intervals, self._survey.reached_s

    def _reached_end(self) -> None:
        self.paused = True
        self._at_s = min(self._at_s, self.end_s) if self.problem else self.end_s
