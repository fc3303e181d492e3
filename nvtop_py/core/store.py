"""Takes the messages of every node, and hands each part to the history that keeps it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct

from nvtop_py.core.node import Batch, History, NodeState, NodeStatus, SampleTime
from nvtop_py.core.table import Table
from nvtop_py.model.encoding import BadMessage
from nvtop_py.model.messages import Event, Hello, Layout, Message, Sample
from nvtop_py.model.validation import validate

# Silence beyond a node's interval, after which it counts as stale, and as unreachable.
STALE_AFTER_S = 2.5
UNREACHABLE_AFTER_S = 15.0
MAX_EVENTS = 100  # for each node
MAX_TROUBLES = 50
# Enough to spread numpy's cost for each call thinly, and few enough to hold up no key.
BATCH_SAMPLES = 128


class HistoryRow(Struct, frozen=True):
    name: str  # of its view in the snapshot
    part: str | None  # its field in `Layout` and in `Sample`; None for a history that takes them whole
    history: Callable[[int], History]  # from the fewest ticks that it must keep


class Store:
    def __init__(
        self, histories: Iterable[HistoryRow], names: Iterable[str], now_s: float, min_ticks: int
    ) -> None:
        self.now_s = now_s
        self.excused_s = 0.0  # all the time in which we stood still or were behind
        self.nodes = {name: NodeStatus(name, index, now_s) for index, name in enumerate(dict.fromkeys(names))}
        self.troubles: dict[str, None] = {}  # what has kept data from arriving, in words
        self._histories = [(row, row.history(min_ticks)) for row in histories]
        self._pending: dict[int, tuple[SampleTime, Sample]] = {}  # by node
        list(self.freeze())  # which makes room for all of the expected nodes at once

    def ingest(self, name: str, message: Message, now_s: float, validated: bool = False) -> None:
        self.now_s = now_s
        if name not in self.nodes:
            self.nodes[name] = NodeStatus(name, len(self.nodes), now_s)
        node = self.nodes[name]
        try:
            if not validated:
                validate(message, node.layout)
        except BadMessage as error:
            message = Event("lost", 0, str(error))
        if node.index in self._pending or len(self._pending) >= BATCH_SAMPLES:
            self._flush()
        if isinstance(message, Sample):
            if time := self._advance(node, message):
                self._pending[node.index] = time, message
        elif isinstance(message, Layout):
            self._set_layout(node, message)
        elif isinstance(message, Hello):
            if node.hello and node.hello.boot != message.boot:
                node.mono_s = None
            node.hello, node.sampled_since_hello = message, False
        else:
            self._add_event(node, message)

    def resume_at(self, now_s: float) -> None:
        """Moves the clock on over a time in which nobody listened. It counts towards no node's silence."""
        self._excuse(now_s - self.now_s)
        self.now_s = now_s

    def _excuse(self, seconds: float) -> None:
        if seconds > 0:
            self.excused_s += seconds
            for node in self.nodes.values():
                node.excused_s += seconds

    def state_of(self, node: NodeStatus) -> NodeState:
        """Returns the node's state now, given how long it has been silent."""
        late_s = self._late_s(node) - node.excused_s
        if node.state != "ended" and late_s > UNREACHABLE_AFTER_S:
            return "unreachable"
        return "stale" if node.state == "live" and late_s > STALE_AFTER_S else node.state

    def freeze(self) -> Iterator[tuple[str, Any]]:
        """Gives the name and a view of each history in turn."""
        self._flush()
        return ((row.name, history.freeze(len(self.nodes))) for row, history in self._histories)

    def tables(self) -> list[Table]:
        return [own for _, each in self._histories for own in vars(each).values() if isinstance(own, Table)]

    def _late_s(self, node: NodeStatus) -> float:
        return self.now_s - node.last_seen_s - node.interval_s

    def _advance(self, node: NodeStatus, sample: Sample) -> SampleTime | None:
        """Moves the node's clocks on to a sample. Returns None if that is no newer than the last."""
        if node.mono_s is not None and sample.mono_s <= node.mono_s:
            if sample.mono_s == node.mono_s or self._late_s(node) <= STALE_AFTER_S:
                return None
            node.mono_s = None  # a clock that stays behind has started again, whatever the boot id says
        rebooted = node.mono_s is None and node.samples > 0
        span_s = 0.0 if node.mono_s is None else sample.mono_s - node.mono_s
        node.watched_s += max(self.now_s - node.last_seen_s, 0) if rebooted else span_s
        node.mono_s, node.wall_s, node.last_seen_s = sample.mono_s, sample.wall_s, self.now_s
        node.state, node.problem, node.excused_s = "live", None, 0.0
        node.samples += 1
        after_hello, node.sampled_since_hello = not node.sampled_since_hello, True
        return SampleTime(
            node.index,
            sample.mono_s,
            node.watched_s,
            span_s,
            self.now_s,
            rebooted,
            after_hello,
            node.interval_s,
        )

    def _set_layout(self, node: NodeStatus, layout: Layout) -> None:
        node.layout, node.derived = node.layout.updated(layout), {}
        for row, history in self._histories:
            if (part := getattr(layout, row.part) if row.part else layout) is not None:
                history.set_layout(node, part)

    def _add_event(self, node: NodeStatus, event: Event) -> None:
        if event.kind == "ended":
            node.state, node.problem = "ended", event.text or None
        elif event.kind == "lost":
            recent = node.samples and self._late_s(node) - node.excused_s <= UNREACHABLE_AFTER_S
            node.state, node.problem = "stale" if recent else "unreachable", event.text
        elif event.kind == "behind":
            self._excuse(min(event.code or 0, 2**31) / 1000)
        elif event.kind == "findings":
            node.served = event
        elif event.kind == "mark":  # among the node's events, they would push the Xids out
            for _, history in self._histories:
                if add_mark := getattr(history, "add_mark", None):
                    add_mark(node, event)
        else:
            node.events = (*node.events[1 - MAX_EVENTS :], event)
        if event.kind in ("lost", "fault") and event.text and len(self.troubles) < MAX_TROUBLES:
            self.troubles[f"{node.name}: {event.text}"] = None

    def _flush(self) -> None:
        if self._pending:
            whole, self._pending = Batch(*zip(*self._pending.values(), strict=True)), {}
            for row, history in self._histories:
                if batch := whole.of_part(row.part) if row.part else whole:
                    history.ingest(batch)
