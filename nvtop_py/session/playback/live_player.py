"""The live monitor's player: it follows a stream, and can pause and scroll back in it."""

import time
from collections.abc import Iterator, Sequence

from nvtop_py.core.finding import Finding
from nvtop_py.recording.recorder import Recorder
from nvtop_py.session.alerts import Alerts
from nvtop_py.session.loop import Session
from nvtop_py.session.playback.backlog import without_backlog
from nvtop_py.session.playback.player import Player
from nvtop_py.session.playback.scrollback import Scrollback
from nvtop_py.session.stack_requester import StackRequester
from nvtop_py.session.timeline import FindingInterval, FindingLog
from nvtop_py.transport.stream import Arrival, Stream


class LivePlayer(Player):
    """Away from now, arrivals go only to the scroll-back, and the present catches up on return."""

    live = True

    def __init__(
        self,
        stream: Stream,
        stall_s: float | None = None,
        stacks: StackRequester | None = None,
        alerts: Alerts | None = None,
    ) -> None:
        self._alerts = alerts
        self._stream = stream
        self._scrollback = Scrollback(stream.now_s())
        session = Session(stream.expected, stream.now_s(), stall_s, stacks=stacks)
        super().__init__(session, self._scrollback, time.time() - stream.now_s(), stream.now_s)
        self._recorder = Recorder(self._scrollback)
        self._log = FindingLog()
        self._present = self.session
        self._present_s = 0.0  # how much of the scroll-back the present has seen
        self.following = True

    @property
    def end_s(self) -> float:
        return max(self._recorder.end_s, self._scrollback.start_s)

    def fileno(self) -> int | None:
        return self._stream.fileno()

    def close(self) -> None:
        self._stream.close()

    def add_findings(self, findings: Sequence[Finding]) -> None:
        if self.following:
            self._log.add(self.end_s, findings, self.session.snapshot.wall_s)
            if self._alerts:
                self._alerts.update(findings, self.session.now_s, self.session.snapshot.wall_s)

    def poll(self) -> bool:
        arrivals = self._stream.poll(0)
        self._recorder.write(arrivals)
        if not self.following:
            return super().poll() or self.following
        self.session.ingest(without_backlog(arrivals), self._stream.now_s())
        return bool(arrivals)

    def toggle_pause(self) -> None:
        """After a plain pause the monitor returns to now. After scrolling back it plays on from there."""
        if self.following:
            self._leave_now()
        elif self.paused and self.session is self._present:
            self._reached_end()
        else:
            self._look_ahead()
            super().toggle_pause()

    def step(self, direction: int) -> None:
        if self.following:
            self._leave_now()
        if direction > 0:
            self._look_ahead()
        super().step(direction)

    def seek(self, at_s: float) -> None:
        if at_s > self.end_s:
            self._reached_end()
            return
        if self.following:
            self._leave_now()
        if at_s >= self._shown_s:
            self._look_ahead()
        super().seek(at_s)

    def _marks(self) -> tuple[Sequence[FindingInterval], float]:
        return self._log.intervals, self.end_s

    def _leave_now(self) -> None:
        self.following, self.paused = False, True
        self._at_s = self._shown_s = self._present_s = self.end_s

    def _look_ahead(self) -> None:
        """The scroll-back may have grown since its end was read."""
        self._read(self._after(self._shown_s, self._shown_s))

    def _show(self, tick: list[Arrival]) -> None:
        super()._show(tick)
        if self.session is self._present:
            self._present_s = self._shown_s

    def _reached_end(self) -> None:
        if self.following:
            return
        self.session = self._present
        # Counters are cumulative, so the samples of a long pause can be passed over at no cost to totals.
        self.session.ingest(
            self._after(self._present_s, self.end_s - self._warm_up_s()), self._stream.now_s()
        )
        self._read(())
        self.following, self.paused, self.speed = True, False, 1.0

    def _after(self, at_s: float, samples_from_s: float) -> Iterator[Arrival]:
        return (arrival for arrival in self._scrollback.read(at_s, samples_from_s) if arrival.viewer_s > at_s)
