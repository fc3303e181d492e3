"""GPU gauges and error counters: the last minutes, and the whole run."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from nvtop_py.core.arrays import Array, Flags, Floats, float_rows, int_rows, memoized, old_indices, with_nan
from nvtop_py.core.node import Batch, NodeStatus
from nvtop_py.core.table import HISTORY_TICKS, WINDOW_S, Table, TableView, counter
from nvtop_py.model import UNKNOWN
from nvtop_py.model.gpus import COUNTERS, GAUGES, GpuLayout, GpuSample

RING_MIB = 32
_GAUGE = {name: column for column, name in enumerate(GAUGES)}
_COUNTER = {name: column for column, name in enumerate(COUNTERS)}
_MEMORY_ERRORS = slice(_COUNTER["ecc_corrected"], _COUNTER["rows_remapped"] + 1)
# The weight of a first sample, which covers no time but is all there is to show.
_INSTANT_S = 1e-3
Value = TypeVar("Value")


class GpuUse(NamedTuple):
    """What one process takes of one GPU."""

    memory_bytes: int | None = None
    busy_pct: int | None = None


class _NodeGpus(NamedTuple):
    layout: GpuLayout = GpuLayout()
    # The last table of each kind, with the layout that it followed.
    uses: tuple[GpuLayout, Sequence[int | None], Sequence[int | None] | None] = (layout, (), None)
    mig_used_bytes: tuple[GpuLayout, Sequence[int | None]] = (layout, ())


class GpuHistory:
    def __init__(self, min_ticks: int) -> None:
        self._table = Table(
            len(GAUGES),
            RING_MIB,
            min_ticks,
            lost=False,
            used=False,
            held=False,  # by a process that computes
            limits=np.full(2, np.nan),  # the PCIe generation and width that it should reach
            switched=False,  # behind NVSwitches, and reached over PCIe
            widest_pcie=np.nan,
            read_s=np.nan,
            held_idle_s=0.0,
            sums=np.zeros(len(GAUGES)),
            known_s=np.zeros(len(GAUGES)),
            rose_s=np.full(len(COUNTERS), np.nan),
            **counter("counters", len(COUNTERS)),
        )
        self._nodes: dict[int, _NodeGpus] = {}
        self._absent: dict[tuple[int, str], dict[str, Array]] = {}  # so that totals outlive an absence

    def set_layout(self, node: NodeStatus, layout: GpuLayout) -> None:
        table, own = self._table, self._nodes.get(node.index, _NodeGpus())
        old, new = [gpu.uuid for gpu in own.layout.gpus], [gpu.uuid for gpu in layout.gpus]
        table.reserve(node.index + 1)
        if new != old:
            for column, uuid in enumerate(old):
                if uuid not in new:
                    self._absent[node.index, uuid] = table.column(node.index, column) | {
                        "held_idle_s": np.zeros(())
                    }
            table.reorder(node.index, old_indices(old, new))
            for column, uuid in enumerate(new):
                for name, values in self._absent.pop((node.index, uuid), {}).items():
                    table[name][node.index, column] = values
            own = _NodeGpus()
        for column, gpu in enumerate(layout.gpus):
            cell = node.index, column
            table["lost"][cell] = bool(gpu.error)
            table["used"][cell] = bool(gpu.users)
            table["held"][cell] = any(not user.graphics for user in gpu.users)
            # Beside a chip-to-chip link, PCIe is one lane for management.
            table["limits"][cell] = None if gpu.c2c else (gpu.pcie_max_generation, gpu.pcie_max_width)
            table["switched"][cell] = gpu.switched and not gpu.c2c
        self._nodes[node.index] = own._replace(layout=layout)

    def ingest(self, batch: Batch[GpuSample]) -> None:
        table, nodes, gauges = self._table, batch.nodes, []
        table.reserve(nodes.max() + 1)
        for time, sample in zip(batch.times, batch.samples, strict=True):
            layout, uses, mig = self._nodes.get(time.node, _NO_GPUS)
            gauges.append(_by_name(sample.gauges, layout.gauges, GAUGES, None))
            if sample.user_memory_bytes is not None:
                uses = layout, sample.user_memory_bytes, sample.user_busy_pct
            if sample.mig_used_bytes is not None:
                mig = layout, sample.mig_used_bytes
            self._nodes[time.node] = _NodeGpus(layout, uses, mig)
        rows = float_rows(gauges, table.columns, len(GAUGES))
        read_s = float_rows([sample.mono_s for sample in batch.samples], table.columns)
        rows[read_s == table["read_s"][nodes]] = np.nan  # the GPU has not answered since
        rows[np.abs(rows) > 1e30] = np.nan  # no gauge is so large, and the ring could not hold it
        table["read_s"][nodes] = read_s
        weights_s = np.maximum(batch.span_s, _INSTANT_S)
        table.append(nodes, batch.watched_s, weights_s, rows)
        table["widest_pcie"][nodes] = np.fmax(table["widest_pcie"][nodes], rows[..., _GAUGE["pcie_width"]])
        known = rows == rows
        table["sums"][nodes] += np.where(known, rows, 0) * weights_s[:, None, None]
        table["known_s"][nodes] += known * weights_s[:, None, None]
        self._count_idle_time(batch, rows)
        self._step_counters(batch)

    def _count_idle_time(self, batch: Batch[GpuSample], rows: Floats) -> None:
        coding = np.fmax(rows[..., _GAUGE["encoder_pct"]], rows[..., _GAUGE["decoder_pct"]]) > 0
        idle = self._table["held"][batch.nodes] & (rows[..., _GAUGE["busy_pct"]] == 0) & ~coding
        before_s = self._table["held_idle_s"][batch.nodes]
        # A gap in the samples, as a seek or a lost connection leaves, is idle only between two idle readings.
        spans_s = np.where(
            before_s > 0, batch.span_s[:, None], np.minimum(batch.span_s, batch.interval_s)[:, None]
        )
        self._table["held_idle_s"][batch.nodes] = (before_s + spans_s) * idle

    def _step_counters(self, batch: Batch[GpuSample]) -> None:
        table = self._table
        table["counters"][batch.nodes[batch.rebooted]] = UNKNOWN
        rows, tables = batch.having("counters")
        if rows:
            nodes = batch.nodes[rows]
            readings = [
                _by_name(values, self._nodes[node].layout.counters, COUNTERS, UNKNOWN)
                for node, values in zip(nodes.tolist(), tables, strict=True)
            ]
            before = table["counters_total"][nodes]
            table.step("counters", nodes, int_rows(readings, table.columns, len(COUNTERS)))
            rose = table["counters_total"][nodes] > before
            table["rose_s"][nodes] = np.where(rose, batch.watched_s[rows, None, None], table["rose_s"][nodes])

    def freeze(self, nodes: int) -> "ClusterGpus":
        return ClusterGpus(self._table.freeze(nodes), dict(self._nodes))


_NO_GPUS = _NodeGpus()


def _by_name(
    values: Sequence[Value], names: tuple[str, ...], wanted: tuple[str, ...], missing: Value
) -> Sequence[Value]:
    """A collector of another version may send other values for each GPU, or in another order."""
    if names == wanted or not values:
        return values
    gpus = (dict(zip(names, values[at:], strict=False)) for at in range(0, len(values), len(names)))
    return [gpu.get(name, missing) for gpu in gpus for name in wanted]


class _GpuFigures:
    """Arrays of [node, gpu] for the cluster, and of [gpu] for one node. NaN is unknown."""

    def __init__(self, table: TableView) -> None:
        self._table = table
        self.max_ticks = table.max_ticks

    @property
    def used(self) -> Flags:
        return self._table["used"]

    @property
    def lost(self) -> Flags:
        return self._table["lost"]

    @property
    def held_idle_s(self) -> Floats:
        """Tells for how long each GPU has had a user and no work."""
        return self._table["held_idle_s"]

    @property
    def pcie_limits(self) -> Floats:
        """Returns the generation and the width that each GPU's PCIe link should reach."""
        return self._table["limits"]

    @property
    def widest_pcie(self) -> Floats:
        """Returns the most lanes that each GPU has had while watched."""
        return self._table["widest_pcie"]

    @property
    def switched_pcie_width(self) -> Floats:
        """Returns the lanes of each GPU behind NVSwitches; NaN for any other."""
        return np.where(self._table["switched"], self.latest("pcie_width"), np.nan)

    @property
    def with_errors(self) -> Flags:
        """Returns the GPUs whose memory errors rose, or wait for repair."""
        rose = (self._table["counters_total"][..., _MEMORY_ERRORS] > 0).any(-1)
        found: Flags = rose | (self.counter("remap_pending") > 0) | (self.counter("remap_failed") > 0)
        return found

    @property
    def has_counted_faults(self) -> Flags:
        """Returns the GPUs on which any counter but that of energy is above zero, or has risen."""
        counts = np.maximum(self._table["counters"], self._table["counters_total"])
        found: Flags = counts[..., _COUNTER["energy_j"] + 1 :].max(-1) > 0
        return found

    def latest(self, gauge: str) -> Floats:
        return self._table.latest()[..., _GAUGE[gauge]]

    def last(self, gauge: str, ticks: int) -> Floats:
        """Gives up to so many ticks, oldest first, on an axis before that of the GPUs."""
        return self._table.last(ticks, _GAUGE[gauge])

    def window(self, gauge: str, seconds: float = WINDOW_S) -> Floats:
        """Gives the ticks of the last seconds, in the shape that `last` has."""
        return self._table.window(seconds, _GAUGE[gauge])[1]

    def run_sums(self, gauge: str) -> tuple[Floats, Floats]:
        """Returns a gauge summed over the whole run's time, and the seconds for which it was known."""
        sums, known_s = self.all_run_sums()
        return sums[..., _GAUGE[gauge]], known_s[..., _GAUGE[gauge]]

    @memoized
    def all_run_sums(self) -> tuple[Floats, Floats]:
        """Gives `run_sums` for all gauges at once, along a last axis."""
        known_s = self._table["known_s"]
        return np.where(known_s > _INSTANT_S, self._table["sums"], np.nan), known_s

    def energy_j(self) -> Floats:
        """Used while watched: by the GPU's meter as of the last tables, or else from its power."""
        metered = self.gained("energy_j")
        return np.where(np.isnan(metered), self.run_sums("power_w")[0], metered)

    @memoized
    def counters(self) -> Floats:
        """Gives COUNTERS as the driver last reported them, along a last axis."""
        return with_nan(self._table["counters"])

    def counter(self, name: str) -> Floats:
        return self.counters()[..., _COUNTER[name]]

    def gained(self, name: str) -> Floats:
        """Tells how far a counter rose while watched."""
        gained = self._table["counters_total"][..., _COUNTER[name]]
        return np.where(np.isnan(self.counter(name)) & (gained == 0), np.nan, gained)


class ClusterGpus(_GpuFigures):
    def __init__(self, table: TableView, nodes: dict[int, _NodeGpus]) -> None:
        super().__init__(table)
        self._nodes = nodes

    @memoized
    def mean(self, gauge: str, seconds: float = WINDOW_S) -> Floats:
        return self._table.mean(seconds, _GAUGE[gauge])

    def of(self, node: int) -> "NodeGpus":
        own = self._nodes.get(node, _NO_GPUS)
        return NodeGpus(self._table.of(node, len(own.layout.gpus)), own)


class NodeGpus(_GpuFigures):
    def __init__(self, table: TableView, own: _NodeGpus) -> None:
        super().__init__(table)
        self._own, self.layout = own, own.layout

    def mean(self, gauge: str, seconds: float = WINDOW_S) -> Floats:
        return self.means(seconds)[gauge]

    @memoized
    def means(self, seconds: float) -> dict[str, Floats]:
        return dict(zip(GAUGES, self._table.mean(seconds).T, strict=True))

    def past_of(self, gpu: int) -> dict[str, Floats]:
        """Returns every gauge's history for one GPU, oldest first."""
        return dict(zip(GAUGES, self._table.last(HISTORY_TICKS)[:, gpu].T, strict=True))

    def rose_ago_s(self, name: str) -> Floats:
        """Tells how long ago a counter last rose; NaN if it has not while watched."""
        ago_s: Floats = self._table.end_s - self._table["rose_s"][..., _COUNTER[name]]
        return ago_s

    @cached_property
    def uses(self) -> dict[tuple[int, int], GpuUse]:
        """The keys are the GPU's index in the layout and the driver's pid."""
        layout, memory_bytes, busy_pct = self._own.uses
        users = [(column, user.pid) for column, gpu in enumerate(layout.gpus) for user in gpu.users]
        return dict(zip(users, map(GpuUse, memory_bytes, busy_pct or [None] * len(users)), strict=True))

    @property
    def mig_used_bytes(self) -> dict[str, int | None]:
        """The keys are the instances' UUIDs."""
        layout, used_bytes = self._own.mig_used_bytes
        return dict(
            zip((part.uuid for gpu in layout.gpus for part in gpu.mig_instances), used_bytes, strict=True)
        )
