"""The one loop: it takes messages, advances the clock, and runs the rules on a snapshot."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from nvtop_py.core.errors import UserError
from nvtop_py.core.finding import Finding
from nvtop_py.core.node import NodeStatus
from nvtop_py.core.snapshot import Node, Snapshot, Views
from nvtop_py.core.store import Store
from nvtop_py.core.table import MIN_TICKS
from nvtop_py.model.compact import compact
from nvtop_py.model.messages import Event
from nvtop_py.recording.ticks import ticks_of
from nvtop_py.session.rules import RULES, ranked
from nvtop_py.session.served import with_served
from nvtop_py.session.stack_requester import StackRequester
from nvtop_py.session.tracker import FindingTracker
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival, Received

STALL_S = 30.0
CONNECT_TIMEOUT_S = 12.0  # a little over ssh's own
DRIVER_TIMEOUT_S = 4.0  # beyond the 3 s that the collector waits before its first sample
LAST_SAMPLE_TIMEOUT_S = 2.0
# A look is timed by our clock, but rules go by the collector's.
MARGIN_S = 0.03


class Session:
    def __init__(
        self,
        nodes: Iterable[str] = (),
        now_s: float = 0.0,
        stall_s: float | None = None,
        min_ticks: int = MIN_TICKS,
        stacks: StackRequester | None = None,
    ) -> None:
        """`nodes` are those that should speak. History holds `min_ticks`, however large the cluster.

        `stacks` is for the one session that owns the collectors of a live stream.
        """
        self._stack_requester = stacks
        self.stall_s = stall_s or STALL_S
        self._store = Store(nodes, now_s, min_ticks)
        self._tracker = FindingTracker()
        self._snapshot: Snapshot | None = None
        self._findings: list[Finding] | None = None

    @property
    def now_s(self) -> float:
        return self._store.now_s

    @property
    def statuses(self) -> dict[str, NodeStatus]:
        """How far each node has come, for callers that need no snapshot. They must not change it."""
        return self._store.nodes

    @property
    def troubles(self) -> list[str]:
        """What has kept data from arriving."""
        return list(self._store.troubles)

    def ingest(self, arrivals: Iterable[Arrival], now_s: float | None = None) -> None:
        """Takes messages. The clock moves on to `now_s`, or else to the last of them."""
        self._snapshot = self._findings = None
        for arrival in arrivals:
            self._store.ingest(*arrival, validated=isinstance(arrival, Received))
        if now_s is not None:
            self._store.now_s = now_s

    def play(self, arrivals: Iterable[Arrival]) -> Iterator[list[Arrival]]:
        """Takes recorded messages a tick at a time, and gives each tick once it is in."""
        for tick in ticks_of(Arrival(node, compact(message), at_s) for node, message, at_s in arrivals):
            self.ingest(tick)
            yield tick

    @property
    def snapshot(self) -> Snapshot:
        if self._snapshot is None:
            store, frozen = self._store, self._store.freeze()
            views, nodes = Views(**frozen), {}
            for name, status in store.nodes.items():
                nodes[name] = node = Node(*structs.astuple(status), views)  # type: ignore[call-arg]
                if (state := store.state_of(status)) != status.state:
                    nodes[name] = structs.replace(node, state=state)
            self._snapshot = Snapshot(**frozen, nodes=nodes, now_s=store.now_s, stall_s=self.stall_s)
        return self._snapshot

    @property
    def findings(self) -> list[Finding]:
        """What holds in the snapshot, worst first."""
        for _ in self.evaluate_rules():
            pass
        return self._findings or []

    def evaluate_rules(self) -> Iterator[None]:
        """Works out `findings` a rule at a time, so that a caller can answer keys in between."""
        if self._findings is None:
            snapshot, found = self.snapshot, []
            for rule in RULES:
                yield
                found += [(rule, finding) for finding in rule.check(snapshot)]
            if snapshot is self._snapshot:
                self._findings = self._tracker.complete(snapshot, with_served(snapshot, ranked(found)))
                self.ask_for_stacks()

    def ask_for_stacks(self) -> None:
        """Running the rules does this too. Call it as often as you like."""
        if self._stack_requester and self._stack_requester.is_due(self.now_s):
            self._stack_requester.update(self.snapshot)


def look(
    stream: LiveStream, window_s: float, stall_s: float | None = None, pause_for_stacks: bool = False
) -> Session:
    """Watches each node for at least the window, unless it fails. The stream is closed afterwards."""
    try:
        began_s = due_s = stream.now_s()
        ticks = max(int(window_s / stream.options.interval_s) + 3, MIN_TICKS)
        session = Session(
            stream.expected, began_s, stall_s, ticks, StackRequester(stream.request, pause_for_stacks)
        )
        awaited, slow = set(stream.expected), set()
        while (left_s := max(due_s, began_s + CONNECT_TIMEOUT_S if awaited else 0) - stream.now_s()) > 0:
            session.ingest(arrivals := stream.poll(min(left_s, 0.5)))
            session.ask_for_stacks()
            for arrival in arrivals:
                node = session.statuses[arrival.node]
                if _ends(arrival):
                    awaited.discard(node.name)
                elif node.layout.gpus and node.layout.gpus.starting and node.watched_s < DRIVER_TIMEOUT_S:
                    slow.add(node.name)
                elif node.name in awaited and node.samples:
                    awaited.remove(node.name)
                    # Samples that waited for our imports count, but not those from before the driver was up.
                    watched_s = 0 if node.name in slow else node.watched_s
                    due_s = max(due_s, arrival.viewer_s - watched_s + window_s + MARGIN_S)
        last = stream.finish(0.5 if awaited else LAST_SAMPLE_TIMEOUT_S)
        silence, now_s = Event("lost", 0, f"no answer in {CONNECT_TIMEOUT_S:g} s"), stream.now_s()
        session.ingest(arrival for arrival in last if not _ends(arrival))
        session.ingest((Arrival(name, silence, now_s) for name in awaited), now_s)
        return session
    finally:
        stream.close()


def follow(
    stream: LiveStream, stall_s: float | None = None, pause_for_stacks: bool = False
) -> Iterator[Session]:
    """Gives the session once each interval, until every node has ended. A slow caller skips ticks."""
    stacks = StackRequester(stream.request, pause_for_stacks)
    session = Session(stream.expected, stream.now_s(), stall_s, stacks=stacks)
    interval_s, deadline_s = stream.options.interval_s, stream.now_s() + CONNECT_TIMEOUT_S
    awaited = set(stream.expected)
    while awaited and stream.now_s() < deadline_s:
        session.ingest(arrivals := stream.poll(0.5), stream.now_s())
        # Rates need two samples.
        awaited -= {a.node for a in arrivals if _ends(a) or session.statuses[a.node].samples >= 2}
    require_an_answer(session)
    due_s = stream.now_s() + interval_s / 4  # a little after the samples, so that each tick has new ones
    while True:
        while (left_s := due_s - stream.now_s()) > 0:
            session.ingest(stream.poll(min(left_s, 0.5)))
        # After a slow caller, more samples are waiting than one poll takes.
        while stream.now_s() < due_s + interval_s and (arrivals := stream.poll(0)):
            session.ingest(arrivals)
        session.ingest((), stream.now_s())
        yield session
        if all(node.state == "ended" for node in session.statuses.values()):
            return
        due_s = max(due_s + interval_s, stream.now_s())


def require_an_answer(session: Session) -> None:
    """Raises `UserError`, with the first node's reason, if no node has sent a sample."""
    nodes = session.snapshot.ordered
    if not any(node.samples for node in nodes):
        raise UserError(f"{nodes[0].name}: {nodes[0].cause}" if nodes else "no node was named")


def _ends(arrival: Arrival) -> bool:
    return isinstance(arrival.message, Event) and arrival.message.kind in ("lost", "ended")
