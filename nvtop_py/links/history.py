"""NVLink counters as rates, totals and states. A last axis of two is sent, received."""

from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nvtop_py.core.arrays import (
    Flags,
    Floats,
    Ints,
    float_rows,
    group_sums,
    int_rows,
    memoized,
    old_indices,
    reordered,
)
from nvtop_py.core.node import Batch, NodeStatus
from nvtop_py.core.table import WINDOW_S, Table, TableView, counter
from nvtop_py.model import UNKNOWN
from nvtop_py.model.gpus import LINK_ERRORS, LINK_UNREAD, GpuLayout, GpuSample

HOLDS_FOR_S = 10.0  # the rules about traffic judge this much time
# A link that carries less is idle. Even an idle link exchanges about 1 MiB/s of protocol traffic.
IDLE_PAYLOAD_BYTES_PER_S = 1e6
IDLE_RAW_BYTES_PER_S = 5e6
# Far less already proves that a job can reach its links: payload counters of unused links stand still.
MOVED_PAYLOAD_BYTES = 1e5
# Protocol overhead and a reading's delay can take a counter past its link's capacity, but not so far.
MAX_TIMES_CAPACITY = 2.0
ERRORS_RECENT_S = 300.0
RING_MIB = 20
GPU_RING_MIB = 8


class _NodeLinks(NamedTuple):
    layout: GpuLayout = GpuLayout()
    states: str = ""
    held_since_s: dict[tuple[str, int], float] = {}  # noqa: RUF012
    recent_errors: tuple[tuple[float, Floats], ...] = ()
    now_s: float = 0.0
    raw_read_s: float = 0.0


_NO_LINKS = _NodeLinks()


def link_keys(layout: GpuLayout) -> list[tuple[str, int]]:
    """Returns each link's GPU UUID and id."""
    return [(gpu.uuid, link.id) for gpu in layout.gpus for link in gpu.links]


def _positive(spans_s: Floats) -> Floats:
    """A reading that is no newer than the last gives no rate."""
    return np.where(spans_s > 0, spans_s, np.nan)


def _plausible_rates(table: Table, name: str, nodes: Ints, readings: Ints, spans_s: Floats) -> Floats:
    """Step a byte counter. An increase that the links cannot have carried is unknown, and in no total."""
    gained = table.step(name, nodes, readings)
    # At least a second's worth, in case the driver updates a counter less often than we read it.
    max_bytes = MAX_TIMES_CAPACITY * table["capacity"][nodes] * np.fmax(spans_s, 1)
    if (np.fmax(gained[..., 0], gained[..., 1]) > max_bytes).any():
        implausible = gained > max_bytes[..., None]
        table[f"{name}_total"][nodes] -= np.where(implausible, gained, 0).astype(np.int64)
        gained[implausible] = np.nan
    rates: Floats = gained / spans_s.repeat(2, axis=1).reshape(gained.shape)
    return rates


class LinkHistory:
    def __init__(self, min_ticks: int) -> None:
        self._links = Table(
            2,
            RING_MIB,
            min_ticks,
            gpu=np.int32(-1),
            capacity=np.float32(np.nan),
            idle_below=np.float32(np.nan),
            peaks=np.full(2, np.nan, np.float32),
            active_s=np.nan,
            raw_rates=np.full(2, np.nan, np.float32),
            **counter("bytes", 2),
            **counter("raw_bytes", 2),
            **counter("errors", len(LINK_ERRORS)),
        )
        self._gpus = Table(
            2,
            GPU_RING_MIB,
            min_ticks,
            lost=False,
            has_links=False,
            only_total=False,  # it counts nothing but the sum over its links
            capacity=np.nan,
            idle_below=0.0,
            moved_s=np.nan,
            first_moved_s=np.nan,
            read_s=np.nan,
            raw_read_s=np.nan,
            **counter("bytes", 2),
        )
        self._nodes: dict[int, _NodeLinks] = {}

    def set_layout(self, node: NodeStatus, layout: GpuLayout) -> None:
        own = self._nodes.get(node.index, _NO_LINKS)
        for table in (self._links, self._gpus):
            table.reserve(node.index + 1)
        old_keys, keys = link_keys(own.layout), link_keys(layout)
        if keys != old_keys:
            indices = old_indices(old_keys, keys)
            self._links.reorder(node.index, indices)
            own = own._replace(
                states="".join((own.states + LINK_UNREAD)[index] for index in indices),
                recent_errors=tuple((at_s, reordered(rise, indices, 0)) for at_s, rise in own.recent_errors),
            )
        counted = {gpu.uuid: gpu.link_counter for gpu in own.layout.gpus}
        if (uuids := [gpu.uuid for gpu in layout.gpus]) != list(counted):
            self._gpus.reorder(node.index, old_indices(counted, uuids))
        start = 0
        for column, gpu in enumerate(layout.gpus):
            raw, links = (
                gpu.link_counter == "raw",
                (node.index, slice(start, start := start + len(gpu.links))),
            )
            self._links["gpu"][links] = column
            self._links["capacity"][links] = [link.capacity_bytes_per_s or np.nan for link in gpu.links]
            self._links["idle_below"][links] = IDLE_RAW_BYTES_PER_S if raw else IDLE_PAYLOAD_BYTES_PER_S
            if counted.get(gpu.uuid) != gpu.link_counter:  # the values to come count something else
                self._links["bytes"][links] = UNKNOWN
            capacity = sum(link.capacity_bytes_per_s or 0 for link in gpu.links)
            self._gpus["capacity"][node.index, column] = capacity or np.nan
            self._gpus["lost"][node.index, column] = bool(gpu.error)
            self._gpus["has_links"][node.index, column] = bool(gpu.links)
            self._gpus["only_total"][node.index, column] = gpu.link_counter == "total"
            self._gpus["idle_below"][node.index, column] = IDLE_RAW_BYTES_PER_S * len(gpu.links) if raw else 0
            if not any((gpu.uuid, user.pid) in own.held_since_s for user in gpu.users):
                self._gpus["first_moved_s"][node.index, column] = np.nan
        held = [(gpu.uuid, user.pid) for gpu in layout.gpus for user in gpu.users]
        held_since_s = {key: own.held_since_s.get(key, own.now_s) for key in held}
        self._nodes[node.index] = own._replace(layout=layout, held_since_s=held_since_s)

    def ingest(self, batch: Batch[GpuSample]) -> None:
        links, gpus, nodes = self._links, self._gpus, batch.nodes
        for time, sample in zip(batch.times, batch.samples, strict=True):
            layout, _, held_since_s, errors, _, raw_read_s = self._nodes.get(time.node, _NO_LINKS)
            errors = errors and tuple(rise for rise in errors if rise[0] >= time.watched_s - ERRORS_RECENT_S)
            raw_read_s = time.watched_s if sample.link_raw_bytes else raw_read_s
            self._nodes[time.node] = _NodeLinks(
                layout, sample.link_states, held_since_s, errors, time.watched_s, raw_read_s
            )
        if not any(sample.link_states for sample in batch.samples):
            return
        for table in (links, gpus):
            table.reserve(nodes.max() + 1)
        if batch.rebooted.any():
            for values in (links["bytes"], links["raw_bytes"], links["errors"], gpus["bytes"]):
                values[nodes[batch.rebooted]] = UNKNOWN

        read_s = float_rows([sample.mono_s for sample in batch.samples], gpus.columns)
        spans_s = _positive(read_s - gpus["read_s"][nodes])
        gpus["read_s"][nodes] = read_s
        rates = self._rates("bytes", nodes, [sample.link_bytes for sample in batch.samples], spans_s)
        links.append(nodes, batch.watched_s, batch.span_s, rates)
        links["peaks"][nodes] = np.fmax(links["peaks"][nodes], rates)
        now_s = batch.watched_s[:, None]
        active = np.fmax(rates[..., 0], rates[..., 1]) >= links["idle_below"][nodes]
        links["active_s"][nodes] = np.where(active, now_s, links["active_s"][nodes])

        gpu_rates = group_sums(rates, links["gpu"][nodes], gpus.columns)
        rows, totals = batch.having("link_total_bytes")
        if rows:
            counted = _plausible_rates(
                gpus, "bytes", nodes[rows], int_rows(totals, gpus.columns, 2), spans_s[rows]
            )
            gpu_rates[rows] = np.where(gpus["only_total"][nodes[rows], :, None], counted, gpu_rates[rows])
        gpus.append(nodes, batch.watched_s, batch.span_s, gpu_rates)
        busier = np.fmax(gpu_rates[..., 0], gpu_rates[..., 1])
        moved = (busier * spans_s >= MOVED_PAYLOAD_BYTES) & (busier >= gpus["idle_below"][nodes])
        gpus["moved_s"][nodes] = np.where(moved, now_s, gpus["moved_s"][nodes])
        gpus["first_moved_s"][nodes] = np.fmin(gpus["first_moved_s"][nodes], np.where(moved, now_s, np.nan))
        self._ingest_tables(batch, read_s)

    def _rates(self, name: str, nodes: Ints, readings: list[tuple[int, ...]], gpu_spans_s: Floats) -> Floats:
        firsts = np.arange(len(nodes))[:, None] * gpu_spans_s.shape[1]
        spans_s = gpu_spans_s.take(firsts + self._links["gpu"][nodes])  # an unused column has no readings
        return _plausible_rates(self._links, name, nodes, int_rows(readings, self._links.columns, 2), spans_s)

    def _ingest_tables(self, batch: Batch[GpuSample], read_s: Floats) -> None:
        rows, readings = batch.having("link_raw_bytes")
        if rows:
            nodes = batch.nodes[rows]
            spans_s = _positive(read_s[rows] - self._gpus["raw_read_s"][nodes])
            self._links["raw_rates"][nodes] = self._rates("raw_bytes", nodes, readings, spans_s)
            self._gpus["raw_read_s"][nodes] = read_s[rows]
        rows, readings = batch.having("link_errors")
        if rows:
            nodes = batch.nodes[rows]
            rises = self._links.step(
                "errors", nodes, int_rows(readings, self._links.columns, len(LINK_ERRORS))
            )
            for row in np.flatnonzero((rises > 0).any((1, 2))):
                own = self._nodes[nodes[row]]
                rise = np.nan_to_num(rises[row, : len(own.states)]).astype(np.float32)
                self._nodes[nodes[row]] = own._replace(recent_errors=(*own.recent_errors, (own.now_s, rise)))

    def freeze(self, nodes: int) -> "ClusterLinks":
        return ClusterLinks(self._links.freeze(nodes), self._gpus.freeze(nodes), dict(self._nodes))


class _LinkFigures:
    """Arrays of [node, link] for the cluster, and of [link] for one node; of GPUs where the name says so."""

    def __init__(self, links: TableView, gpus: TableView) -> None:
        self.rates, self.gpu_rates = links, gpus
        self.gpu_of: Ints = links["gpu"]  # the index of each link's GPU in its node's layout
        self.capacities: Floats = links["capacity"]
        self.idle_below: Floats = links["idle_below"]
        self.peaks: Floats = links["peaks"]
        self.active_s: Floats = links["active_s"]  # when each link was last above idle; NaN for never
        self.raw_rates: Floats = links["raw_rates"]  # between the last two tables
        self.errors: Ints = links["errors"]  # as the driver counts them
        self.new_errors: Ints = links["errors_total"]  # while watched
        self.gpu_moved_s: Floats = gpus["moved_s"]  # when each GPU last moved bytes; NaN for never
        self.gpu_first_moved_s: Floats = gpus["first_moved_s"]  # the first time under its present holders
        self.gpu_idle_below: Floats = gpus["idle_below"]  # what raw counters cannot see; else 0
        self.gpu_has_links: Flags = gpus["has_links"]
        self.gpu_only_total: Flags = gpus["only_total"]

    def mean(self, seconds: float = WINDOW_S) -> Floats:
        """Returns each link's rates over the last seconds; unknown as soon as its GPU is lost."""
        rates, lost = self.rates.mean(seconds), self.gpu_rates["lost"]
        if lost.any():
            rates[np.take_along_axis(lost, self.gpu_of, -1)] = np.nan
        return rates

    @memoized
    def gpu_mean(self, seconds: float = WINDOW_S) -> Floats:
        rates = self.gpu_rates.mean(seconds)
        rates[self.gpu_rates["lost"]] = np.nan
        return rates

    @memoized
    def busier(self, seconds: float) -> Floats:
        """Returns each link's mean rate over the last seconds, in the direction that carried more."""
        rates = self.mean(seconds)
        return np.fmax(rates[..., 0], rates[..., 1])

    def per_gpu(self, values: Floats) -> Floats:
        """Sums over each GPU's links; NaN where none of them is known."""
        return group_sums(values, self.gpu_of, self.gpu_moved_s.shape[-1])

    def totals(self, raw: bool = False) -> Floats:
        """Returns bytes on each link since watching began; NaN for a link that has no counter."""
        name = "raw_bytes" if raw else "bytes"
        totals = self.rates[f"{name}_total"]
        return np.where((self.rates[name] >= 0) | (totals > 0), totals, np.nan)

    def gpu_totals(self) -> Floats:
        counted = np.where(self.gpu_rates["bytes"] >= 0, self.gpu_rates["bytes_total"], np.nan)
        return np.where(self.gpu_only_total[..., None], counted, self.per_gpu(self.totals()))


class ClusterLinks(_LinkFigures):
    def __init__(self, links: TableView, gpus: TableView, nodes: dict[int, _NodeLinks]) -> None:
        super().__init__(links, gpus)
        self._nodes = [nodes.get(node, _NO_LINKS) for node in range(len(self.gpu_of))]
        self.states = [own.states for own in self._nodes]
        self.now_s: Floats = np.array([own.now_s for own in self._nodes])
        self.with_errors = [bool(own.recent_errors) for own in self._nodes]

    def of(self, node: int) -> "NodeLinks":
        own = self._nodes[node]
        return NodeLinks(
            self.rates.of(node, len(own.states)), self.gpu_rates.of(node, len(own.layout.gpus)), own
        )


class NodeLinks(_LinkFigures):
    """All times are on the clock of `Node.watched_s`."""

    def __init__(self, links: TableView, gpus: TableView, own: _NodeLinks) -> None:
        super().__init__(links, gpus)
        self.layout, self.states = own.layout, own.states
        self.now_s, self.raw_read_s = own.now_s, own.raw_read_s  # of the last sample, and the last raw counts
        self.held_since_s = own.held_since_s  # by GPU UUID and pid
        self.recent_errors = own.recent_errors  # when counts rose, and by how much
        self._starts = [0, *accumulate(len(gpu.links) for gpu in own.layout.gpus)]

    @cached_property
    def keys(self) -> list[tuple[str, int]]:
        return link_keys(self.layout)

    def span(self, gpu: int) -> slice:
        """Returns where one GPU's links are in the arrays."""
        return slice(self._starts[gpu], self._starts[gpu + 1])

    def first_held_s(self, gpu: int) -> float:
        """Since when a GPU has been held by one of its present users."""
        info = self.layout.gpus[gpu]
        return min((self.held_since_s[info.uuid, user.pid] for user in info.users), default=self.now_s)
