"""The one loop over a live stream: it takes messages, runs the rules, sends alerts and asks for stacks.

A command that has nothing else to do calls `until`. The screen and `serve` turn it from their event loops.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nvtop_py.core.errors import UserError
from nvtop_py.core.intervals import interval_for
from nvtop_py.core.node import NodeStatus
from nvtop_py.core.table import MIN_TICKS
from nvtop_py.model.messages import Event
from nvtop_py.recording.ticks import has_sample
from nvtop_py.session.alerts import Alerts
from nvtop_py.session.playback.backlog import without_backlog
from nvtop_py.session.session import Session, has_kind
from nvtop_py.session.stack_requester import StackRequester
from nvtop_py.session.troubles import deaths, may_last
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival, Stream

CONNECT_TIMEOUT_S = 12.0  # a little over ssh's own
DRIVER_TIMEOUT_S = 4.0  # beyond the 3 s that the collector waits before its first sample
LAST_SAMPLE_TIMEOUT_S = 2.0
# A look is timed by our clock, but rules go by the collector's.
MARGIN_S = 0.03
POLL_S = 0.5
# The rules run when a sample comes this long after their last run, and at twice that without one.
# On a large cluster it grows as the interval does.
RULES_EVERY_S = 0.9
# A longer gap between two turns means that we were stopped, or busy with something else.
LONGEST_TURN_S = 2.0


class WatchSettings(NamedTuple):
    stall_s: float | None = None
    stacks: bool = True  # whether to ask for stacks when a finding nears
    pause: bool = False  # whether a debugger may pause a stalled rank for them
    run: str | None = None  # if given, the stacks of other runs' jobs are left alone
    min_ticks: int = MIN_TICKS
    recording: bool = False  # a fault in the analysis then ends only the analysis, and is kept as `fault`


class Watch:
    """Feeds `session` from a stream.

    `on_arrivals` sees every message before the session does, and `on_tick` each tick once it is in.
    Without `on_tick`, a watch that has fallen behind passes over the samples that no total needs.
    """

    def __init__(
        self,
        stream: Stream,
        settings: WatchSettings = WatchSettings(),  # noqa: B008
        alerts: Alerts | None = None,
    ) -> None:
        self.stream, self.alerts, self._settings = stream, alerts, settings
        self.session = Session(stream.expected, stream.now_s(), settings.stall_s, settings.min_ticks)
        self.on_arrivals: Callable[[list[Arrival]], object] = lambda arrivals: None
        self.on_tick: Callable[[list[Arrival]], object] | None = None
        self.fault: Exception | None = None
        self._stacks = (
            StackRequester(stream.request, settings.pause, settings.run) if settings.stacks else None
        )
        self._polled_s, self._judged_s = stream.now_s(), -math.inf
        self._rules_every_s = RULES_EVERY_S * interval_for(len(stream.expected))
        self._mourned: set[int] = set()  # the numbers of the jobs in which a death has been told

    def until(self, done: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Runs the loop, and returns whether it was `done` before the time ran out."""
        deadline_s = self.stream.now_s() + timeout_s
        while not done():
            if (left_s := deadline_s - self.stream.now_s()) <= 0:
                return False
            self.turn(min(left_s, POLL_S))
        return True

    def run_to(self, at_s: float) -> None:
        self.until(lambda: False, at_s - self.stream.now_s())

    def await_nodes(self, samples: int = 1) -> bool:
        """Runs until each node has sent so many samples or has failed, unless that takes too long."""
        nodes = self.session.statuses.values()
        return self.await_answers(lambda: all(n.samples >= samples or _failed(n) for n in nodes))

    def await_answers(self, done: Callable[[], object]) -> bool:
        """Gives the nodes their time to connect. The time in which we are behind with them does not count."""
        due_s = self.session.listened_s + CONNECT_TIMEOUT_S
        while not self.until(done, due_s - self.session.listened_s):
            if self.session.listened_s >= due_s - MARGIN_S:
                return False
        return True

    def turn(self, timeout_s: float = 0.0) -> list[Arrival]:
        """Goes round the loop once, and returns what arrived."""
        self.analyse(arrivals := self._poll(timeout_s))
        return arrivals

    def analyse(self, arrivals: list[Arrival], last: bool = False) -> None:
        """Takes in messages, and acts on them if it is time."""
        self.on_arrivals(arrivals)
        if self.fault:
            return
        try:
            self._ingest(arrivals)
            due_s = self._judged_s + self._rules_every_s * (1 if has_sample(arrivals) else 2)
            if last or self.session.now_s >= due_s:
                for _ in self.acting():
                    pass
        except Exception as error:
            if not self._settings.recording:
                raise
            self.fault = error
            if self.alerts:
                self.alerts.say(f"no more findings will be told, but the recording goes on: {error!r}")

    def take(self) -> list[Arrival]:
        """Does the first half of a turn, for the screen, which times the second half itself."""
        self.on_arrivals(arrivals := self._poll(0))
        self._ingest(arrivals)
        return arrivals

    def acting(self) -> Iterator[None]:
        """Does the second half of a turn in small steps, so that keys can be answered in between."""
        session = self.session
        self._judged_s = session.now_s
        if self.alerts:
            yield from session.judging()
            snapshot, findings = session.snapshot, session.findings
            self.alerts.update(session.log, snapshot.wall_s, lambda gone: may_last(gone, snapshot, findings))
            for death in deaths(snapshot, self._mourned):
                self.alerts.tell_once(death)
        if self._stacks and self._stacks.is_due(session.now_s):
            self._stacks.update(session.snapshot)

    def finish(self, last: list[Arrival]) -> None:
        """Judges what a stream's `finish` has returned. Its nodes stay as they were at their last samples."""
        self._stacks, self.session.slow_rules_every_s = None, 0.0
        self.analyse([arrival for arrival in last if not has_kind(arrival, "lost", "ended")], last=True)

    def _poll(self, timeout_s: float) -> list[Arrival]:
        arrivals = self.stream.poll(timeout_s)
        gap_s, self._polled_s = self.stream.now_s() - self._polled_s, self.stream.now_s()
        if gap_s > LONGEST_TURN_S:
            self.session.resume_at(self._polled_s)
        return arrivals

    def _ingest(self, arrivals: list[Arrival]) -> None:
        if self.on_tick and arrivals:
            for tick in self.session.play(arrivals):
                self.on_tick(tick)
        else:
            self.session.ingest(without_backlog(arrivals), self.stream.now_s())


def _failed(node: NodeStatus) -> bool:
    return node.state not in ("connecting", "live")


def look(stream: LiveStream, window_s: float, settings: WatchSettings) -> Session:
    """Watches each node for at least the window, unless it fails. The stream is closed afterwards."""
    ticks = max(int(window_s / stream.options.interval_s) + 3, MIN_TICKS)
    try:
        watch = Watch(stream, settings._replace(min_ticks=ticks))
        awaited, slow, due_s = dict(watch.session.statuses), set(), stream.now_s()

        def all_answered() -> bool:
            nonlocal due_s
            for name, node in list(awaited.items()):
                if _failed(node):
                    del awaited[name]
                elif node.layout.gpus and node.layout.gpus.starting and node.watched_s < DRIVER_TIMEOUT_S:
                    slow.add(name)
                elif node.samples:
                    del awaited[name]
                    # Samples that waited for our imports count, but not those from before the driver was up.
                    watched_s = 0 if name in slow else node.watched_s
                    due_s = max(due_s, node.last_seen_s - watched_s + window_s + MARGIN_S)
            return not awaited

        watch.await_answers(all_answered)
        watch.run_to(due_s)
        all_answered()
        watch.finish(stream.finish(0.5 if awaited else LAST_SAMPLE_TIMEOUT_S))
        silence, now_s = Event("lost", 0, f"no answer in {CONNECT_TIMEOUT_S:g} s"), stream.now_s()
        watch.session.ingest((Arrival(name, silence, now_s) for name in awaited), now_s)
        return watch.session
    finally:
        stream.close()


def follow(stream: LiveStream, settings: WatchSettings) -> Iterator[Session]:
    """Gives the session once each interval, until every node has ended. A slow caller skips ticks."""
    watch, now_s, interval_s = Watch(stream, settings), stream.now_s, stream.options.interval_s
    watch.await_nodes(samples=2)  # rates need two
    require_an_answer(watch.session)
    require_chosen_gpus(watch.session, stream)
    due_s = now_s() + interval_s / 4  # a little after the samples, so that each tick has new ones
    while True:
        watch.run_to(due_s)
        # After a slow caller, more samples are waiting than one turn takes.
        while watch.turn() and now_s() < due_s + interval_s:
            pass
        yield watch.session
        if all(node.state == "ended" for node in watch.session.statuses.values()):
            return
        due_s = max(due_s + interval_s, now_s())


def require_an_answer(session: Session) -> None:
    """Raises `UserError`, with the first node's reason, if no node has sent a sample."""
    nodes = session.snapshot.ordered
    if not any(node.samples for node in nodes):
        raise UserError(f"{nodes[0].name}: {nodes[0].cause}" if nodes else "no node was named")


def require_chosen_gpus(session: Session, stream: LiveStream) -> None:
    """Raises `UserError` if GPUs were chosen, and no node that has answered has any of them."""
    layouts = [(node.name, node.gpus.layout) for node in session.snapshot.ordered if node.samples]
    if stream.options.gpus and layouts and not any(each.gpus or each.starting for _, each in layouts):
        raise UserError(f"{layouts[0][0]}: {layouts[0][1].note}")
