"""The live monitor's player: it follows a stream, and can pause and scroll back in it."""

import time
from collections.abc import Iterator, Sequence

from nvtop_py.recording.recorder import Recorder
from nvtop_py.session.alerts import Alerts
from nvtop_py.session.playback.player import Player
from nvtop_py.session.playback.scrollback import Scrollback
from nvtop_py.session.timeline import FindingInterval
from nvtop_py.session.watch import Watch, WatchSettings
from nvtop_py.transport.stream import ShownStream

# They look at 10 s or more, and running them at each tick would be a fifth of the screen's work.
SLOW_RULES_EVERY_S = 2.8


class LivePlayer(Player):
    """Its watch goes on, with alerts and requests, whatever moment the picture shows."""

    live = True

    def __init__(
        self,
        stream: ShownStream,
        stall_s: float | None = None,
        alerts: Alerts | None = None,
        stacks: bool = False,
        pause: bool = False,
    ) -> None:
        self._stream = stream
        self.watch = Watch(stream, WatchSettings(stall_s, stacks, pause), alerts)
        self.watch.session.slow_rules_every_s = SLOW_RULES_EVERY_S
        self._scrollback = Scrollback(stream.now_s())
        super().__init__(self.watch.session, self._scrollback, time.time() - stream.now_s(), stream.now_s)
        self._recorder = Recorder(self._scrollback)
        self.watch.on_arrivals = self._recorder.write
        self._still = False  # the picture is what was the present when it was paused
        self.following = True

    @property
    def end_s(self) -> float:
        return max(self._recorder.end_s, self._scrollback.start_s)

    def fileno(self) -> int | None:
        return self._stream.fileno()

    def judging(self) -> Iterator[None]:
        yield from self.watch.session.judging()
        yield from self.watch.acting()
        yield from super().judging()

    def poll(self) -> bool:
        arrivals = self.watch.take()
        return bool(arrivals) if self.following else super().poll() or self.following

    def toggle_pause(self) -> None:
        """After a plain pause the monitor returns to now. After scrolling back it plays on from there."""
        if self.following:
            self._leave_now()
            self.session = self.watch.session.still()
        elif self._still:
            self._reached_end()
        else:
            self._look_ahead()
            super().toggle_pause()

    def step(self, direction: int) -> None:
        if self.following:
            self._leave_now()
        if direction > 0:
            if self._still:
                self.seek(self._shown_s)
            self._look_ahead()
        super().step(direction)

    def seek(self, at_s: float) -> None:
        if at_s > self.end_s:
            self._reached_end()
            return
        if self.following:
            self._leave_now()
        if at_s >= self._shown_s and not self._still:
            self._look_ahead()
        self._still = False
        super().seek(at_s)

    def _marks(self) -> tuple[Sequence[FindingInterval], float]:
        return self.watch.session.log.intervals, self.end_s

    def _leave_now(self) -> None:
        """With no tick to play next, the first seek starts a session of its own."""
        self.following, self.paused, self._still = False, True, True
        self._at_s = self._shown_s = self.end_s

    def _look_ahead(self) -> None:
        """The scroll-back may have grown since its end was read."""
        shown_s = self._shown_s
        self._read(arrival for arrival in self._scrollback.read(shown_s) if arrival.viewer_s > shown_s)

    def _reached_end(self) -> None:
        self.session = self.watch.session
        self._read(())
        self.following, self.paused, self.speed = True, False, 1.0
