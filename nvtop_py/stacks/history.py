"""Each node's latest stacks, and the scheduler's counts of its processes."""

from msgspec import Struct, structs

from nvtop_py.core.node import Batch, NodeStatus
from nvtop_py.model.stacks import MIN_PROFILE_S, ProcessStacks, Scheduling, StackLayout, StackSample

MIN_SPAN_S, KEPT_S = 4.0, 9.0
MAX_ENDED = 1024  # for each node; the oldest are forgotten


class Counted(Struct, frozen=True):
    watched_s: float
    counts: Scheduling


class _Table(Struct, frozen=True):
    watched_s: float
    rows: dict[int, Scheduling]


class NodeStacks(Struct, frozen=True):
    """All dictionaries are by pid."""

    note: str | None = None
    latest: dict[int, ProcessStacks] = {}
    profiles: dict[int, tuple[ProcessStacks, ...]] = {}  # the last two long samplings, the newest first
    tables: tuple[_Table, ...] = ()
    first: dict[int, Counted] = {}
    ended: dict[int, Counted] = {}  # as last seen

    def with_layout(self, layout: StackLayout) -> "NodeStacks":
        profiles = {}
        for process in layout.processes:
            kept = self.profiles.get(process.pid, ())
            if process.seconds >= MIN_PROFILE_S and process not in kept:
                kept = (process, *kept[:1])
            profiles[process.pid] = kept
        latest = {process.pid: process for process in layout.processes}
        return structs.replace(self, note=layout.note, latest=latest, profiles=profiles)

    def with_sample(self, watched_s: float, sample: StackSample) -> "NodeStacks":
        rows = {row.pid: row for row in sample.scheduling}
        before = self.tables[-1] if self.tables else _Table(0, {})
        tables = (*self.tables, _Table(watched_s, rows))
        while len(tables) > 2 and watched_s - tables[1].watched_s >= KEPT_S:
            tables = tables[1:]
        if rows.keys() == before.rows.keys():
            return structs.replace(self, tables=tables)
        ended = self.ended | {pid: Counted(before.watched_s, row) for pid, row in before.rows.items()}
        ended = dict([(pid, last) for pid, last in ended.items() if pid not in rows][-MAX_ENDED:])
        first = {pid: self.first[pid] for pid in (*before.rows, *ended) if pid in rows or pid in ended}
        first |= {pid: Counted(watched_s, row) for pid, row in rows.items() if pid not in before.rows}
        return structs.replace(self, tables=tables, first=first, ended=ended)

    def counted(
        self, pid: int, whole_run: bool, span_s: float = MIN_SPAN_S
    ) -> tuple[Counted, Counted] | None:
        """Returns the readings at both ends of the last seconds, or of all the time for which it was seen."""
        recent = [Counted(table.watched_s, table.rows[pid]) for table in self.tables if pid in table.rows]
        while not whole_run and len(recent) > 2 and recent[-1].watched_s - recent[1].watched_s >= span_s:
            del recent[0]
        if not whole_run:
            return (recent[0], recent[-1]) if recent else None
        return (self.first[pid], self.ended.get(pid) or recent[-1]) if pid in self.first else None


_NO_STACKS = NodeStacks()


class StackHistory:
    def __init__(self) -> None:
        self._nodes: dict[int, NodeStacks] = {}

    def set_layout(self, node: NodeStatus, layout: StackLayout) -> None:
        self._nodes[node.index] = self._nodes.get(node.index, _NO_STACKS).with_layout(layout)

    def ingest(self, batch: Batch[StackSample]) -> None:
        for time, sample in zip(batch.times, batch.samples, strict=True):
            self._nodes[time.node] = self._nodes.get(time.node, _NO_STACKS).with_sample(
                time.watched_s, sample
            )

    def freeze(self, nodes: int) -> list[NodeStacks]:
        return [self._nodes.get(node, _NO_STACKS) for node in range(nodes)]
