"""Plays stored arrivals into a `Session`, with pause, step, speed and seek."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from nvtop_py.core.errors import UserError
from nvtop_py.core.table import HISTORY_TICKS
from nvtop_py.recording.ticks import ticks_of
from nvtop_py.recording.time_text import offset_of, span_text
from nvtop_py.session.session import Session
from nvtop_py.session.timeline import FindingInterval, Position
from nvtop_py.transport.stream import Arrival

SPEEDS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0, 256.0)

# A seek replays the history before its target: all that the graphs hold, or as much as many nodes allow.
WARM_UP_SAMPLES = 1000
SHORTEST_WARM_UP_TICKS = 12
# Counters are cumulative, so a few single ticks from further back restore the totals since the start.
KEYFRAMES = 8

_BUSY_S = 0.04  # the longest that one poll plays, so that keys are answered at any speed
_FRAME_S = 0.1


class Reader(Protocol):
    @property
    def start_s(self) -> float: ...

    def read(self, from_s: float) -> Iterator[Arrival]: ...


class Player:
    """This is what replay and the live monitor's scroll-back share. `session` may be replaced by any call."""

    live = False

    def __init__(
        self, session: Session, reader: Reader, wall_offset_s: float, clock: Callable[[], float]
    ) -> None:
        self.session = session
        self.following = False
        self.paused = False
        self.speed = 1.0
        self.problem: str | None = None
        self._reader = reader
        self._wall_offset_s = wall_offset_s
        self._clock = clock
        self._polled_s = clock()
        self._at_s = self._shown_s = reader.start_s  # the playhead, and the last tick before it
        self._ticks: Iterator[list[Arrival]] = iter(())
        self._next: list[Arrival] | None = None

    @property
    def end_s(self) -> float:
        raise NotImplementedError

    def _marks(self) -> tuple[Sequence[FindingInterval], float]:
        """Returns the findings so far, and up to when they are known."""
        raise NotImplementedError

    def _reached_end(self) -> None:
        raise NotImplementedError

    def fileno(self) -> int | None:
        return None

    def judging(self) -> Iterator[None]:
        """Runs the rules in small steps, so that keys can be answered in between."""
        yield from self.session.judging()

    @property
    def position(self) -> Position:
        start_s, end_s = self._reader.start_s, self.end_s
        at_s = end_s if self.following else min(self._at_s, end_s)
        return Position(
            start_s, at_s, end_s, at_s + self._wall_offset_s, self.live, self.following,
            self.paused, self.speed, *self._marks(), self.problem,
        )  # fmt: skip

    def wake_in_s(self) -> float:
        if self.paused or self._next is None:
            return 1.0
        return min(max((self._next[-1].viewer_s - self._at_s) / self.speed, _FRAME_S), 1.0)

    def poll(self) -> bool:
        """Plays on by the time that has passed, and tells whether there is something new to show."""
        elapsed_s, self._polled_s = self._clock() - self._polled_s, self._clock()
        if self.paused:
            return False
        shown_s = self._shown_s
        self._play_to(self._at_s + elapsed_s * self.speed, time.monotonic() + _BUSY_S)
        if self._next is None:
            self._reached_end()
        return self._shown_s != shown_s

    def toggle_pause(self) -> None:
        self.paused = not self.paused
        self._polled_s = self._clock()

    def change_speed(self, direction: int) -> None:
        self.speed = SPEEDS[min(max(SPEEDS.index(self.speed) + direction, 0), len(SPEEDS) - 1)]

    def step(self, direction: int) -> None:
        """Goes one tick on or back, and pauses there."""
        self.paused = True
        if direction < 0:
            self.seek(self._shown_s - 1e-6)
            self._at_s = self._shown_s
        elif self._next:
            self._play_to(self._next[-1].viewer_s)

    def skip(self, seconds: float) -> None:
        self.seek(self.position.at_s + seconds)

    def leap(self, direction: int) -> None:
        """Goes to the start of the next or the last finding, but a tenth of the whole at most."""
        here = self.position
        # Going back while playing must get past the finding that the last leap found.
        margin_s = 0.0 if self.paused or direction > 0 else 2 * self.speed
        gaps_s = [(interval.start_s - here.at_s) * direction for interval in here.intervals]
        tenth_s = max((here.end_s - here.start_s) / 10, 30.0)
        self.skip(direction * min([tenth_s, *(gap_s for gap_s in gaps_s if gap_s > margin_s + 0.01)]) + 0.002)

    def go_to(self, text: str) -> None:
        """Goes to a time as the user typed it, or without one to the next finding, however far that is."""
        here = self.position
        if text.strip():
            start_wall_s, length_s = here.wall_s - (here.at_s - here.start_s), here.end_s - here.start_s
            offset_s = offset_of(text, start_wall_s, length_s)
            if not -60 < offset_s <= length_s + 1:
                raise UserError(f"That is outside what is known, {span_text(start_wall_s, length_s)}.")
            self.seek(here.start_s + offset_s)
        elif later_s := [each.start_s for each in here.intervals if each.start_s > here.at_s + 0.01]:
            self.seek(min(later_s) + 0.002)
        else:
            so_far = "" if here.surveyed_s >= here.end_s else " in the part that has been searched so far"
            raise UserError(f"There is no later finding{so_far}.")

    def seek(self, at_s: float) -> None:
        at_s = min(max(at_s, self._reader.start_s), self.end_s)
        self.problem = None
        if not (self._next and self._shown_s <= at_s <= self._shown_s + self._warm_up_s()):
            self._start_afresh(at_s - self._warm_up_s())
        self._play_to(at_s)
        if self.problem:  # the damage may lie only in the history
            self.problem = None
            self._read(self._reader.read(at_s - self._warm_up_s() / SHORTEST_WARM_UP_TICKS))
            self._play_to(at_s)
        while self._next and not any(node.samples for node in self.session.statuses.values()):
            self._play_to(self._next[-1].viewer_s)
        self._polled_s = self._clock()

    def _warm_up_s(self) -> float:
        nodes = self.session.statuses.values()
        ticks = min(max(WARM_UP_SAMPLES // max(len(nodes), 1), SHORTEST_WARM_UP_TICKS), HISTORY_TICKS)
        return ticks * max((node.interval_s for node in nodes), default=1.0)

    def _start_afresh(self, from_s: float) -> None:
        start_s = self._reader.start_s
        keyframes = min(WARM_UP_SAMPLES // 8 // max(len(self.session.statuses), 1) + 1, KEYFRAMES)
        self.session = Session(stall_s=self.session.stall_s)
        self._shown_s = start_s
        for keyframe in range(keyframes if from_s > start_s else 0):
            self._read(self._reader.read(start_s + (from_s - start_s) * keyframe / keyframes))
            if self._next and self._next[-1].viewer_s < from_s:
                self._show(self._next)
        self.problem = None  # damage further back does not spoil what follows
        self._read(self._reader.read(from_s))

    def _read(self, arrivals: Iterable[Arrival]) -> None:
        self._ticks = ticks_of(arrivals)
        self._fetch()

    def _fetch(self) -> None:
        try:
            self._next = next(self._ticks, None)
        except UserError as error:
            self._next, self.problem, self.paused = None, str(error), True

    def _play_to(self, at_s: float, deadline_s: float = float("inf")) -> None:
        while self._next and self._next[-1].viewer_s <= at_s:
            self._show(self._next)
            self._fetch()
            if time.monotonic() > deadline_s:
                at_s = self._shown_s
        self._at_s = at_s
        self.session.ingest((), min(at_s, self.end_s))

    def _show(self, tick: list[Arrival]) -> None:
        self.session.ingest(tick)
        self._shown_s = tick[-1].viewer_s
