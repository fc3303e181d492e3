"""The latest count of everything that a job does again and again: marks, calls and kernels."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from nvtop_py.core.node import Batch, NodeStatus
from nvtop_py.model.kernels import KernelLayout
from nvtop_py.model.messages import Event, Layout, Sample, mark_form
from nvtop_py.model.ranks import ALL_SIZES, SERIES_TOTAL, SIZE, STEPS, RankLayout, RankSample

PaceSource = Literal["marks", "calls", "kernels", "gpu", "links"]
MAX_COUNTERS = 1024  # for each process and source, and of processes with marks; the oldest are forgotten


class Count(NamedTuple):
    """Times are as `Node.watched_s`."""

    rose_s: float  # when it was first read with this value, which for a long step is far more exact
    value: float
    read_s: float


class LoopCount(Struct, frozen=True):
    """How far the main loop of an MPI program has come; `RankSample.steps` explains the fields."""

    loop: int
    steps: int
    span_us: int
    age_us: int

    @property
    def mean_s(self) -> float | None:
        return self.span_us / self.steps / 1e6 if self.steps > 0 < self.span_us else None


class Loops(NamedTuple):
    steps: LoopCount = LoopCount(0, 0, 0, 0)
    iterations: LoopCount = LoopCount(0, 0, 0, 0)  # of a solver inside the step


Counted = tuple[Hashable, ...]  # what is counted; for calls, the function, the size and NCCL's communicator
# Each has a time of its own, since a sample carries only some of them.
Counters = dict[Counted, Count]


class NodeCounters(NamedTuple):
    counters: dict[tuple[int, PaceSource], Counters]  # by pid and source
    loops: dict[int, Loops]  # by pid


NO_COUNTERS = NodeCounters({}, {})


def is_of_mpi(what: Counted) -> bool:
    return what[1] == ALL_SIZES


def _rows(values: Sequence[int] | None, width: int) -> Iterator[tuple[int, ...]]:
    return zip(*[iter(values or ())] * width, strict=False)


def _counts(layout: Layout, sample: Sample) -> Iterator[tuple[int, PaceSource, Counted, int]]:
    """Gives a pid, a source, what was counted, and its count. A job's ranks keep step, so rank 0 will do."""
    what: Counted
    if (ranks := layout.ranks) and sample.ranks:
        for index, function, size_class, calls in _rows(sample.ranks.counts, len(SIZE)):
            yield ranks.ranks[index].pid, "calls", (ranks.functions[function], size_class), calls
        for index, number, calls, *_ in _rows(sample.ranks.series, len(SERIES_TOTAL)):
            if ranks.ranks[index].rank == 0:
                series = ranks.series[number]
                what = ranks.functions[series.function], series.size_class, ranks.teams[series.group].id
                yield ranks.ranks[index].pid, "calls", what, calls
    if (kernels := layout.kernels) and sample.kernels:
        for index, calls, *_ in _rows(sample.kernels.counts, 4):
            entry = kernels.entries[index]
            trace, shape = kernels.traces[entry.trace], kernels.shapes[entry.shape]
            if not trace.rank:
                # A shape's first field is the index of its name, which changes with the layout.
                what = trace.gpu, kernels.names[shape.name], structs.astuple(shape)[1:]
                yield trace.pid, "kernels", what, calls


def _loops(layout: RankLayout, sample: RankSample) -> dict[int, Loops]:
    loops: dict[int, Loops] = {}
    for name, rows in (("steps", sample.steps), ("iterations", sample.iterations)):
        for index, *rest in _rows(rows, len(STEPS)):
            pid = layout.ranks[index].pid
            loops[pid] = loops.get(pid, Loops())._replace(**{name: LoopCount(*rest)})
    return loops


class CounterHistory:
    """Takes whole samples. Its dictionaries are replaced and never changed, so a view stays as it was."""

    def __init__(self) -> None:
        self._layouts: dict[int, Layout] = {}  # only of the nodes that have a job's first process
        self._nodes: dict[int, NodeCounters] = {}

    def set_layout(self, node: NodeStatus, layout: Layout) -> None:
        numbers = [info.rank for info in (node.layout.ranks or RankLayout()).ranks]
        self._layouts[node.index] = node.layout
        if all(numbers) and all(trace.rank for trace in (node.layout.kernels or KernelLayout()).traces):
            del self._layouts[node.index]
        if layout.processes and (known := self._nodes.get(node.index)):
            pids = {process.pid for process in layout.processes.processes}
            kept = {key: own for key, own in known.counters.items() if key[0] in pids}
            self._nodes[node.index] = known._replace(counters=kept)

    def ingest(self, batch: Batch[Sample]) -> None:
        for time, sample in zip(batch.times, batch.samples, strict=True):
            if not (layout := self._layouts.get(time.node)):
                continue
            fresh: dict[tuple[int, PaceSource], Counters] = {}
            known = self._nodes.get(time.node, NO_COUNTERS).counters
            for pid, source, what, calls in _counts(layout, sample):
                old = known.get((pid, source), {}).get(what)
                rose_s = old.rose_s if old and old.value == calls else time.watched_s
                fresh.setdefault((pid, source), {})[what] = Count(rose_s, calls, time.watched_s)
            if fresh:
                self._add(time.node, fresh)
            if fresh and layout.ranks and sample.ranks:
                loops = _loops(layout.ranks, sample.ranks)
                self._nodes[time.node] = NodeCounters(self._nodes[time.node].counters, loops)

    def add_mark(self, node: NodeStatus, event: Event) -> None:
        if event.code and event.count and node.wall_s:
            at_s = node.watched_s + event.wall_s - node.wall_s
            count = Count(at_s, min(event.count, 2**53), at_s)
            self._add(node.index, {(event.code, "marks"): {(event.code, mark_form(event.text)): count}})

    def _add(self, node: int, fresh: dict[tuple[int, PaceSource], Counters]) -> None:
        before = self._nodes.get(node, NO_COUNTERS)
        known = dict(list(before.counters.items())[-MAX_COUNTERS:])
        for key, counters in fresh.items():
            known[key] = merged = known.get(key, {}) | counters
            if len(merged) > MAX_COUNTERS:
                known[key] = dict(sorted(merged.items(), key=lambda item: item[1].rose_s)[-MAX_COUNTERS:])
        self._nodes[node] = NodeCounters(known, before.loops)

    def freeze(self, nodes: int) -> dict[int, NodeCounters]:
        return dict(self._nodes)
