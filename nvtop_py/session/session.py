"""A session keeps the messages that it is given, and offers a snapshot of them with its findings."""

import math
from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any

from msgspec import structs

from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.node import NodeStatus
from nvtop_py.core.snapshot import Node, Snapshot, Views
from nvtop_py.core.store import STALE_AFTER_S, Store
from nvtop_py.core.table import MIN_TICKS
from nvtop_py.model.compact import compact
from nvtop_py.model.messages import Event, Sample
from nvtop_py.pace.tracks import JobPace, PaceTracks
from nvtop_py.recording.ticks import ticks_of
from nvtop_py.session.owners import probable_start, with_owners
from nvtop_py.session.prices import priced
from nvtop_py.session.rules import RULES, ranked
from nvtop_py.session.served import with_served
from nvtop_py.session.subjects import HISTORIES
from nvtop_py.session.timeline import JOINING_GAP_S, FindingLog
from nvtop_py.transport.stream import Arrival, Received

STALL_S = 30.0


class Session:
    def __init__(
        self,
        nodes: Iterable[str] = (),
        now_s: float = 0.0,
        stall_s: float | None = None,
        min_ticks: int = MIN_TICKS,
    ) -> None:
        """`nodes` are those that should speak. History holds `min_ticks`, however large the cluster."""
        self.stall_s = stall_s or STALL_S
        self._store = Store(HISTORIES, nodes, now_s, min_ticks)
        self.log = FindingLog()
        self._pace_tracks = PaceTracks()
        self._snapshot: Snapshot | None = None
        self._findings: list[Finding] = []
        self._judged = False  # whether those are the findings of the present snapshot
        self._ingests = 0  # a key may bring more messages between two steps of `judging`
        self._was_live: list[bool] = []  # by node, when the rules last ran
        # Rules that look back over many seconds may run only so often. Their findings stand meanwhile.
        self.slow_rules_every_s = 0.0
        self._slow_rules_s = -math.inf
        self._found: list[tuple[Rule, Finding]] = []
        self._has_news = False
        # In between, no rule runs at all while nothing is found and the nodes send nothing but samples.
        self.calm = False

    @property
    def now_s(self) -> float:
        return self._store.now_s

    @property
    def listened_s(self) -> float:
        """This clock stops while we stand still or fall behind."""
        return self._store.now_s - self._store.excused_s

    @property
    def statuses(self) -> dict[str, NodeStatus]:
        """Tells how far each node has come, for callers that need no snapshot. They must not change it."""
        return self._store.nodes

    @property
    def troubles(self) -> list[str]:
        """Says what has kept data from arriving."""
        return list(self._store.troubles)

    def ingest(self, arrivals: Iterable[Arrival], now_s: float | None = None) -> None:
        """Takes messages. The clock moves on to `now_s`, or else to the last of them."""
        self._snapshot, self._judged, self._ingests = None, False, self._ingests + 1
        for arrival in arrivals:
            if arrival.viewer_s > self.now_s and self._pace_tracks.is_overdue(self.now_s):
                _, self._snapshot = self.snapshot, None
            self._has_news |= not isinstance(arrival.message, Sample)
            self._store.ingest(*arrival, validated=isinstance(arrival, Received))
        if now_s is not None:
            self._store.now_s = now_s

    def resume_at(self, now_s: float) -> None:
        """Moves the clock on over a time in which we stood still. No node is blamed for that silence."""
        self._snapshot, self._judged = None, False
        self._store.resume_at(now_s)

    def play(self, arrivals: Iterable[Arrival]) -> Iterator[list[Arrival]]:
        """Takes messages a tick at a time, and gives each tick once it is in."""
        for tick in ticks_of(map(_compacted, arrivals)):
            if tick[0].viewer_s - self.now_s > STALE_AFTER_S and not has_kind(tick[0], "lost"):
                # All nodes were silent and are simply back, so it was the recorder that stood still.
                interval_s = max((node.interval_s for node in self.statuses.values()), default=0)
                self.resume_at(tick[0].viewer_s - interval_s)
            last_words = {arrival.node: arrival for arrival in tick}
            new = last_words.keys() - self.statuses
            for table in self._store.tables() if new else ():  # growing for one node after another is slow
                table.reserve(len(self.statuses) + len(new))
            if ends := {id(last): last for last in last_words.values() if has_kind(last, "ended")}:
                # The rules pass over a node that has ended, so its last sample is judged first.
                self.ingest(arrival for arrival in tick if id(arrival) not in ends)
                self.judge()
            self.ingest(ends.values() or tick, tick[-1].viewer_s)
            yield tick

    def still(self) -> "Session":
        """Returns a session that keeps this moment for good. It must not be given messages."""
        self.judge()
        for table in self._store.tables():
            table.unshare()  # so that the snapshot keeps all of its ticks, however many more arrive
        return copy(self)

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshot or self._take_snapshot(dict(self._store.freeze()))

    def _take_snapshot(self, frozen: dict[str, Any]) -> Snapshot:
        store, views, nodes = self._store, Views(**frozen), {}
        for name, status in store.nodes.items():
            nodes[name] = node = Node(*structs.astuple(status), views)  # type: ignore[call-arg]
            if (state := store.state_of(status)) != status.state:
                nodes[name] = structs.replace(node, state=state)
        paces: dict[str, JobPace] = {}
        self._snapshot = Snapshot(**frozen, nodes=nodes, now_s=store.now_s, stall_s=self.stall_s, paces=paces)
        paces.update(self._pace_tracks.update(self._snapshot))
        return self._snapshot

    @property
    def findings(self) -> list[Finding]:
        """These are the findings that hold in the snapshot, worst first."""
        self.judge()
        return self._findings

    def judge(self) -> None:
        """Runs the rules, unless they have run on this snapshot."""
        for _ in self.judging():
            pass

    def judging(self) -> Iterator[None]:
        """Does the same a history or a rule at a time, so that a caller can answer keys in between."""
        if self._judged:
            return
        ingests, frozen = self._ingests, {}
        for name, view in () if self._snapshot else self._store.freeze():
            frozen[name] = view
            yield
        fresh = frozen and not self._snapshot and ingests == self._ingests
        snapshot, found = self._take_snapshot(frozen) if fresh else self.snapshot, []
        slow_too = abs(snapshot.now_s - self._slow_rules_s) >= self.slow_rules_every_s
        calm = not (slow_too or self._found or self._has_news) and all(snapshot.live)
        for rule in () if calm else RULES:
            if slow_too or not rule.needs_s:
                yield
                found += [(rule, finding) for finding in rule.check(snapshot)]
            else:
                found += [earlier for earlier in self._found if earlier[0] is rule]
        if snapshot is self._snapshot and not self._judged:
            self._found, self._slow_rules_s = found, snapshot.now_s if slow_too else self._slow_rules_s
            findings = with_owners(snapshot, with_served(snapshot, ranked(found)), self._findings)
            findings = priced(snapshot, findings)
            was_live = self._was_live if snapshot.now_s - self.log.at_s <= JOINING_GAP_S else []
            self._findings = self.log.add(
                snapshot.now_s, findings, snapshot.wall_s, lambda new: probable_start(snapshot, new, was_live)
            )
            self._judged, self._was_live = True, snapshot.live.tolist()
            self._has_news, self.calm = False, calm


def _compacted(arrival: Arrival) -> Arrival:
    return arrival if isinstance(arrival, Received) else arrival._replace(message=compact(arrival.message))


def has_kind(arrival: Arrival, *kinds: str) -> bool:
    """Tells whether it is an event of one of these kinds."""
    return isinstance(arrival.message, Event) and arrival.message.kind in kinds
