"""Kernel time: for each traced process in arrays over the cluster, and for each launch shape by node.

Launch shapes stay with their node because one node may have thousands, and the next none.
"""

import heapq
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from nvtop_py.core.arrays import (
    Flags,
    Floats,
    Ints,
    int_rows,
    ints,
    memoized,
    old_indices,
    reordered,
    with_nan,
)
from nvtop_py.core.node import Batch, NodeStatus
from nvtop_py.core.table import NEARLY_ALL, WINDOW_S, Table, TableView
from nvtop_py.core.window import Since
from nvtop_py.kernels.names import is_nccl
from nvtop_py.model import UNKNOWN
from nvtop_py.model.kernels import (
    IN_GRAPH_KIND,
    KERNEL_KIND,
    TRACE_COUNTERS,
    TRACE_ENDED,
    TRACE_PAUSED,
    TRACE_TAKEN,
    KernelLayout,
    KernelSample,
    Trace,
    Triple,
)

CLOCK, KERNEL, SM, NCCL, SAMPLED = range(len(TRACE_COUNTERS))
SAMPLED_WINDOW_S = 20.0  # estimates need longer to settle than counts do
LAUNCH_TICKS = 32
MAX_ENDED = 1000  # launches, and traces, for each node
RING_MIB = 20


class Launch(Struct, frozen=True):
    """A kernel with its launch shape, in one process on one GPU."""

    trace: Trace
    name: str
    grid: Triple
    block: Triple
    registers: int
    static_shared_bytes: int
    dynamic_shared_bytes: int
    kind: int = KERNEL_KIND


class LaunchTotals(NamedTuple):
    """What a launch added up to over some time."""

    calls: float
    time_s: float
    mean_s: float | None
    longest_s: float  # of the whole run
    over_s: float  # the probe's time that this covers
    sampled: bool
    unwatched: tuple[float, float, float] = (0, 0, 0)  # its calls, time and `over_s` when it was first read

    def since(self, since: Since) -> "LaunchTotals":
        if since != "watching":
            return self
        calls, time_s, over_s = np.subtract((self.calls, self.time_s, self.over_s), self.unwatched).tolist()
        return self._replace(
            calls=calls, time_s=time_s, over_s=over_s, mean_s=time_s / calls if calls else None
        )


class _NodeKernels(Struct, frozen=True):
    layout: KernelLayout = KernelLayout()
    sampled_once: bool = False
    states: str = ""
    running_s: dict[int, float] = {}
    # For each entry: calls, time in µs, longest call in ns; then the first two as they were when first read.
    counts: Ints = np.zeros((0, 5), np.int64)
    steps: tuple[tuple[float, Floats], ...] = ()  # each tick's end, and its rows of: entry, calls, µs gained
    ended_launches: dict[Launch, LaunchTotals] = {}
    ended_traces: dict[Trace, Floats] = {}  # the last counters and the first, in seconds
    nccl_in_graphs: frozenset[Trace] = frozenset()  # their time in NCCL is unknown, unless CUPTI traces them


_NO_KERNELS = _NodeKernels()


def _launch(layout: KernelLayout, index: int) -> Launch:
    entry = layout.entries[index]
    name, *shape = structs.astuple(layout.shapes[entry.shape])
    return Launch(layout.traces[entry.trace], layout.names[name], *shape)


def _launches(layout: KernelLayout) -> list[Launch]:
    return [_launch(layout, index) for index in range(len(layout.entries))]


def _renumbered(step: Floats, moved_to: Ints) -> Floats:
    entries = moved_to[step[:, 0].astype(np.int64)]
    kept: Floats = step[entries >= 0]
    kept[:, 0] = entries[entries >= 0]
    return kept


def _run_totals(own: _NodeKernels, counters: Ints, indices: list[int]) -> Iterator[LaunchTotals]:
    """Gives those of these entries. `counters` has the last and the first reading of each trace."""
    traces = np.maximum(counters, 0).tolist()
    for index, counts in zip(indices, np.maximum(own.counts[indices], 0).tolist(), strict=True):
        calls, time_us, longest_ns, first_calls, first_us = counts
        mean_s = max(time_us / 1e6 - own.running_s.get(index, 0), 0) / calls if calls else None
        if mean_s and longest_ns:  # the time includes a call that has not ended, and so is not yet counted
            mean_s = min(mean_s, longest_ns / 1e9)
        trace, first = traces[own.layout.entries[index].trace]
        unwatched = first_calls, first_us / 1e6, first[CLOCK] / 1e6
        yield LaunchTotals(
            calls, time_us / 1e6, mean_s, longest_ns / 1e9, trace[CLOCK] / 1e6, trace[SAMPLED] > 0, unwatched
        )


def _counted(own: _NodeKernels, counters: Ints, indices: Iterable[int]) -> dict[Launch, LaunchTotals]:
    """Returns the totals of those of these entries that have been read."""
    read = [index for index in indices if own.counts[index, 0] >= 0]
    return dict(zip(map(partial(_launch, own.layout), read), _run_totals(own, counters, read), strict=True))


def shares_of(gained: Floats) -> Floats:
    """TRACE_COUNTERS as shares of the clock, capped at 1 since streams overlap and estimates overshoot."""
    clock = gained[..., CLOCK, None]
    shares: Floats = np.minimum(gained / np.where(clock > 0, clock, np.nan), 1)
    return shares


class KernelHistory:
    def __init__(self, min_ticks: int) -> None:
        self._table = Table(
            len(TRACE_COUNTERS),
            RING_MIB,
            max(min_ticks, int(SAMPLED_WINDOW_S) + 1),
            pid=0,
            state=np.uint8(0),
            quiet_s=np.nan,
            nccl_in_graphs=False,
            unlisted=np.zeros(2),
            counters=np.full(len(TRACE_COUNTERS), UNKNOWN),
            first_counters=np.zeros(len(TRACE_COUNTERS), np.int64),
        )
        self._nodes: dict[int, _NodeKernels] = {}

    def set_layout(self, node: NodeStatus, layout: KernelLayout) -> None:
        table, own = self._table, self._nodes.get(node.index, _NO_KERNELS)
        if layout == own.layout:
            return
        table.reserve(node.index + 1)
        old, new = _launches(own.layout), _launches(layout)
        counters = np.stack([table[name][node.index] for name in ("counters", "first_counters")], 1)
        own = self._with_ended(own, counters, old, set(new), set(layout.traces))
        entries = old_indices(old, new)
        counts, moved_to = reordered(own.counts, entries, UNKNOWN), old_indices(new, old)
        if own.sampled_once:  # what the first layout lists may have been listed long ago
            for index in np.flatnonzero(entries < 0):
                counts[index] = ints(
                    (layout.entries[index].earlier_calls, layout.entries[index].earlier_us, 0, 0, 0)
                )
        traces = old_indices(own.layout.traces, layout.traces)
        if layout.traces != own.layout.traces:
            table.reorder(node.index, traces)
            table["pid"][node.index, : len(traces)] = [trace.pid for trace in layout.traces]
            table["counters"][node.index, np.flatnonzero(traces < 0)] = 0 if own.sampled_once else UNKNOWN
        in_graphs = own.nccl_in_graphs & {*layout.traces, *own.ended_traces}
        in_graphs |= {it.trace for it in new if it.kind == IN_GRAPH_KIND and is_nccl(it.name)}
        table["nccl_in_graphs"][node.index, : len(traces)] = [trace in in_graphs for trace in layout.traces]
        self._nodes[node.index] = structs.replace(
            own,
            nccl_in_graphs=in_graphs,
            layout=layout,
            states="".join((own.states + "?")[index] for index in traces),
            running_s={},
            counts=counts,
            steps=tuple((end_s, _renumbered(step, moved_to)) for end_s, step in own.steps),
        )

    @staticmethod
    def _with_ended(
        own: _NodeKernels, counters: Ints, launches: list[Launch], kept: set[Launch], kept_traces: set[Trace]
    ) -> _NodeKernels:
        """Keeps the totals of what is leaving the layout."""
        leaving = (index for index, launch in enumerate(launches) if launch not in kept)
        ended = own.ended_launches | _counted(own, counters, leaving)
        if len(ended) > MAX_ENDED:
            ended = dict(heapq.nlargest(MAX_ENDED, ended.items(), key=lambda item: item[1].time_s))
        traces = own.ended_traces | {
            trace: with_nan(counters[index]) / 1e6
            for index, trace in enumerate(own.layout.traces)
            if trace not in kept_traces
        }
        return structs.replace(
            own, ended_launches=ended, ended_traces=dict(list(traces.items())[-MAX_ENDED:])
        )

    def ingest(self, batch: Batch[KernelSample]) -> None:
        for time, sample in zip(batch.times, batch.samples, strict=True):
            if not sample.states and not (own := self._nodes.get(time.node, _NO_KERNELS)).sampled_once:
                self._nodes[time.node] = structs.replace(own, sampled_once=True)
        rows, states = batch.having("states")
        if not rows:
            return
        table, nodes, samples = self._table, batch.nodes[rows], [batch.samples[row] for row in rows]
        self._ingest_launches(nodes.tolist(), batch.watched_s[rows].tolist(), samples)
        counters = int_rows([sample.counters for sample in samples], table.columns, len(TRACE_COUNTERS))
        before = table["counters"][nodes]
        gained = counters - before
        if (unknown := np.minimum(before, gained) < 0).any():
            gained[unknown.any(-1)] = 0
            table["first_counters"][nodes] = np.where(before < 0, counters, table["first_counters"][nodes])
        table.append(nodes, batch.watched_s[rows], batch.span_s[rows], gained)
        table["counters"][nodes] = counters
        table["quiet_s"][nodes] = int_rows([sample.quiet_ms for sample in samples], table.columns) / 1e3
        letters = "".join([own.ljust(table.columns) for own in states]).encode("ascii", "replace")
        table["state"][nodes] = np.frombuffer(letters, np.uint8).reshape(len(rows), -1)
        rows, unlisted = batch.having("unlisted")
        if rows:
            table["unlisted"][batch.nodes[rows]] = int_rows(unlisted, table.columns, 2, fill=0) / (1, 1e6)

    def _ingest_launches(self, nodes: list[int], ends_s: list[float], samples: list[KernelSample]) -> None:
        """The nodes' arrays are joined for the arithmetic, and each node keeps its slice of the results."""
        owners = [self._nodes[node] for node in nodes]
        counts = np.concatenate([own.counts for own in owners])
        sent = ints(*[sample.counts for sample in samples]).reshape(-1, 4)
        first_entry = [0, *accumulate([len(own.counts) for own in owners])]
        first_sent = [0, *accumulate([len(sample.counts) // 4 for sample in samples])]
        entries = sent[:, 0] + np.repeat(first_entry[:-1], np.diff(first_sent))
        steps = np.empty((len(sent), 3), np.float32)
        steps[:, 0] = sent[:, 0]
        for column in range(3):
            before, now = counts[entries, column], sent[:, 1 + column]
            counts[entries, column] = now
            if column < 2:
                steps[:, 1 + column] = np.maximum(now - before, 0) * (before >= 0)
                counts[entries[before < 0], 3 + column] = now[before < 0]
        for n, (own, sample) in enumerate(zip(owners, samples, strict=True)):
            ages = zip(sample.running[::2], sample.running[1::2], strict=True) if sample.running else ()
            self._nodes[nodes[n]] = structs.replace(
                own,
                sampled_once=True,
                states=sample.states,
                running_s={entry: ms / 1e3 for entry, ms in ages if 0 <= entry < len(own.counts)},
                counts=counts[first_entry[n] : first_entry[n + 1]],
                steps=(*own.steps[1 - LAUNCH_TICKS :], (ends_s[n], steps[first_sent[n] : first_sent[n + 1]])),
            )

    def freeze(self, nodes: int) -> "ClusterKernels":
        return ClusterKernels(self._table.freeze(nodes), dict(self._nodes))


class _TraceFigures:
    """Arrays of [node, trace] for the cluster, and of [trace] for one node."""

    def __init__(self, table: TableView) -> None:
        self._table = table
        self.pids: Ints = table["pid"]
        self.quiet_s: Floats = table["quiet_s"]  # since a kernel of any kind was last seen to run
        self.unlisted: Floats = table["unlisted"]  # the launches that have no entry, and their seconds

    def in_state(self, *states: str) -> Flags:
        found: Flags = np.logical_or.reduce([self._table["state"] == ord(state) for state in states])
        return found

    @memoized
    def gained_us(self, seconds: float) -> Floats:
        gained: Floats = np.nansum(self._table.window(seconds)[1], -3)
        return gained

    def shares(self, seconds: float = WINDOW_S) -> Floats:
        """Returns the share of time in each of KERNEL, SM and NCCL, or NaN for a trace that is silent."""
        shares = shares_of(self.gained_us(seconds))
        shares[self.in_state(TRACE_ENDED, TRACE_PAUSED, TRACE_TAKEN)] = np.nan
        shares[self._table["nccl_in_graphs"] & self.sampled(seconds), NCCL] = np.nan
        return shares

    def sampled(self, seconds: float = WINDOW_S) -> Flags:
        """Tells whether the figures of the last seconds are estimates."""
        return self.gained_us(seconds)[..., SAMPLED] > 0

    def last_nccl_shares(self, ticks: int) -> Floats:
        """Returns them for up to so many ticks, oldest first, on an axis before that of the traces."""
        return shares_of(np.stack([self._table.last(ticks, column) for column in (CLOCK, NCCL)], -1))[..., 1]

    def totals_s(self) -> Floats:
        """Returns the seconds of each of TRACE_COUNTERS since the probe started."""
        return with_nan(self._table["counters"]) / 1e6


class ClusterKernels(_TraceFigures):
    def __init__(self, table: TableView, nodes: dict[int, _NodeKernels]) -> None:
        super().__init__(table)
        self._nodes = nodes

    def running(self) -> dict[tuple[int, int], list[tuple[str, float]]]:
        """Returns the name and age of each kernel that is taking long, by node and trace."""
        found: dict[tuple[int, int], list[tuple[str, float]]] = {}
        for node, own in self._nodes.items():
            for index, age_s in own.running_s.items():
                trace = own.layout.entries[index].trace
                found.setdefault((node, trace), []).append((_launch(own.layout, index).name, age_s))
        return found

    def of(self, node: int) -> "NodeKernels":
        own = self._nodes.get(node, _NO_KERNELS)
        return NodeKernels(self._table.of(node, len(own.layout.traces)), own)


class NodeKernels(_TraceFigures):
    def __init__(self, table: TableView, own: _NodeKernels) -> None:
        super().__init__(table)
        self._own, self.layout = own, own.layout
        self.states = own.states  # one character of model.kernels for each trace
        self.running_s = own.running_s  # the age of each launch that is taking long, by its index

    @cached_property
    def launches(self) -> list[Launch]:
        return _launches(self.layout)

    @cached_property
    def _counters(self) -> Ints:
        return np.stack([self._table["counters"], self._table["first_counters"]], 1)

    def window_totals(
        self, seconds: float, gpu_uuid: str | None, limit: int | None
    ) -> list[tuple[Launch, LaunchTotals, float | None]]:
        """Lists what ran in the last seconds, most time first, with the age of a call that still runs."""
        own = self._own
        steps = [step for end_s, step in own.steps if end_s > own.steps[-1][0] - seconds * NEARLY_ALL]
        if not steps:
            return []
        rows, gained = np.concatenate(steps), np.zeros((len(own.counts), 2), np.float32)
        np.add.at(gained, rows[:, 0].astype(np.int64), rows[:, 1:])
        traced = np.nansum(self._table.last(len(steps)), 0) / 1e6
        ran: Flags = (gained[:, 0] > 0) | (gained[:, 1] > 0)
        ran[[*self.running_s]] = True
        order = np.argsort(-gained[:, 1], kind="stable")
        traces = {index: self.layout.entries[index].trace for index in order[ran[order]].tolist()}
        chosen = [
            index for index, trace in traces.items() if gpu_uuid in (None, self.layout.traces[trace].gpu)
        ][:limit]
        found = []
        for index, run in zip(chosen, _run_totals(own, self._counters, chosen), strict=True):
            (calls, time_us), trace = gained[index].tolist(), traced[traces[index]].tolist()
            # The window's edges cut calls in two. Unless that is negligible, the whole run's mean is truer.
            mean_s = time_us / 1e6 / calls if calls and run.longest_s * 1e6 < time_us / 200 else run.mean_s
            totals = LaunchTotals(
                calls, time_us / 1e6, mean_s, run.longest_s, trace[CLOCK], trace[SAMPLED] > 0
            )
            found.append((_launch(self.layout, index), totals, self.running_s.get(index)))
        return found

    def run_totals(self) -> dict[Launch, LaunchTotals]:
        """Returns every launch since its process started, those of ended processes too."""
        return self._own.ended_launches | _counted(self._own, self._counters, range(len(self._own.counts)))

    def run_traces(self, since: Since = "start") -> dict[Trace, Floats]:
        """Does what `totals_s` does, for ended processes too."""
        traces = self._own.ended_traces | dict(
            zip(self.layout.traces, with_nan(self._counters) / 1e6, strict=True)
        )
        totals = {
            trace: last - (first if since == "watching" else 0) for trace, (last, first) in traces.items()
        }
        for trace in self._own.nccl_in_graphs & totals.keys():
            totals[trace][NCCL] = np.nan
        return totals
