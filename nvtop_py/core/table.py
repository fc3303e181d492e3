"""One kind of thing (GPUs, links, traces) across the whole cluster, as arrays of [node, column, ...].

A node's things take its first columns, in the order of its layout, and the other columns stay blank.
Besides its named arrays a table has a ring of the last ticks. Each node has its own position in that
ring, because nodes tick out of step.
"""

import math
from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np

from nvtop_py.core.arrays import Array, Flags, Floats, Ints, memoized, reordered, weighted_mean
from nvtop_py.model import UNKNOWN

WINDOW_S = 5.0  # what "now" means on the live screen
HISTORY_TICKS = 240
# A ring that would outgrow its memory holds fewer ticks, but enough for every rule at the usual interval.
MIN_TICKS = 12
# This much of a window counts as all of it. Otherwise jitter would often add a tick to the window.
NEARLY_ALL = 0.98
# A view shares the ring with its table. Only after this many more samples does it lose its oldest tick.
SPARE_TICKS = 4


def counter(name: str, *shape: int) -> dict[str, Array]:
    """Returns the arrays that `Table.step` keeps for a cumulative counter."""
    return {
        name: np.full(shape, UNKNOWN, np.int64),
        f"{name}_total": np.zeros(shape, np.int64),
        f"{name}_missed": np.zeros(shape, np.bool_),
    }


class _Ring(NamedTuple):
    rows: Floats  # [node, slot, column, value]
    ends_s: Floats  # [node, slot]; a row covers the span before its end
    spans_s: Floats

    @classmethod
    def empty(cls, nodes: int, slots: int, columns: int, values: int) -> "_Ring":
        rows = np.full((nodes, slots, columns, values), np.nan, np.float32)
        return cls(rows, np.full((nodes, slots), np.nan), np.zeros((nodes, slots)))


class Table:
    def __init__(self, values: int, max_mib: float, min_ticks: int, **blanks: Any) -> None:
        """The ring has `values` for each column and tick. Each of `blanks` is an unused cell of an array."""
        self._max_bytes, self._min_ticks = max_mib * 2**20, min_ticks
        self._blanks = {name: np.asarray(blank) for name, blank in blanks.items()}
        self._arrays = {name: np.empty((0, 0, *b.shape), b.dtype) for name, b in self._blanks.items()}
        self._ring = _Ring.empty(0, SPARE_TICKS + 1, 0, values)
        self._counts: Ints = np.zeros(0, np.int64)  # how many rows each node has added
        self._ring_is_shared = False
        self._frozen: dict[str, Array] = {}
        self._frozen_nodes = 0
        self._touched = set(blanks)  # the arrays that may have changed since they were frozen
        self._view: TableView | None = None  # the last, unless a tick has been added since

    def __getitem__(self, name: str) -> Array:
        self._touched.add(name)
        return self._arrays[name]

    @property
    def columns(self) -> int:
        return int(self._ring.rows.shape[2])

    def reserve(self, nodes: int, columns: int = 0) -> None:
        old_nodes, old_slots, old_columns, values = self._ring.rows.shape
        if nodes <= old_nodes and columns <= old_columns:
            return
        nodes = max(nodes, old_nodes * 9 // 8) if nodes > old_nodes else old_nodes
        columns = max(columns, old_columns)
        for name, blank in self._blanks.items():
            larger = np.full((nodes, columns, *blank.shape), blank)
            larger[:old_nodes, :old_columns] = self._arrays[name]
            self._arrays[name] = larger
        affordable = int(self._max_bytes / max(4 * nodes * columns * values, 1))
        slots = min(max(affordable, self._min_ticks), HISTORY_TICKS) + SPARE_TICKS
        ring, own = _Ring.empty(nodes, slots, columns, values), np.arange(old_nodes)
        for age in range(min(old_slots, slots, self._counts.max(initial=0))):
            ticks = self._counts - 1 - age
            ring.rows[own, ticks % slots, :old_columns] = self._ring.rows[own, ticks % old_slots]
            for new, old in zip(ring[1:], self._ring[1:], strict=True):
                new[own, ticks % slots] = old[own, ticks % old_slots]
        self._ring, self._ring_is_shared, self._view = ring, False, None
        self._touched.update(self._arrays)
        self._counts = np.pad(self._counts, (0, nodes - old_nodes))

    def reorder(self, node: int, indices: Ints) -> None:
        """Moves a node's columns as `old_indices` says."""
        self.reserve(node + 1, len(indices))
        indices = np.concatenate([indices, np.full(self.columns - len(indices), -1)])
        for name, blank in self._blanks.items():
            self[name][node] = reordered(self[name][node], indices, blank)
        if self._counts[node]:
            self.unshare()
            self._ring.rows[node] = reordered(self._ring.rows[node], indices, np.nan, axis=1)
            self._view = None

    def unshare(self) -> None:
        """Leaves the ring to the views that have it, and goes on with a copy."""
        if self._ring_is_shared:
            self._ring, self._ring_is_shared = _Ring(*(array.copy() for array in self._ring)), False

    def column(self, node: int, column: int) -> dict[str, Array]:
        return {name: array[node, column].copy() for name, array in self._arrays.items()}

    def append(self, nodes: Ints, ends_s: Floats, spans_s: Floats, rows: Array) -> None:
        """Adds one tick for each of `nodes`."""
        slots = self._counts[nodes] % self._ring.rows.shape[1]
        for array, values in zip(self._ring, (rows, ends_s, spans_s), strict=True):
            array[nodes, slots] = values
        self._counts[nodes] += 1
        self._view = None if self.columns else self._view

    def step(self, name: str, nodes: Ints, new: Ints) -> Floats:
        """Takes a counter's readings, and gives its increase: NaN for a first, unknown or lower reading.

        What a counter gained while it was unknown goes to its total, but to no increase.
        """
        values, totals, missed = (self[name + suffix] for suffix in ("", "_total", "_missed"))
        old = values[nodes]
        gained = new - old
        if (old | new | gained).min(initial=0) >= 0 and not missed[nodes].any():  # as it nearly always is
            totals[nodes] += gained
            values[nodes] = new
            return gained.astype(np.float64)
        counted, unknown = (old >= 0) & (gained >= 0), new < 0
        totals[nodes] += gained * counted
        increase = np.where(counted & ~missed[nodes], gained, np.nan)
        values[nodes], missed[nodes] = np.where(unknown, old, new), unknown
        return increase

    def freeze(self, nodes: int) -> "TableView":
        self.reserve(nodes)
        if nodes != self._frozen_nodes:
            self._frozen_nodes, self._view, self._touched = nodes, None, set(self._arrays)
        if self._view and not (self._touched and self.columns):
            return self._view  # with all that has been worked out from it, as where no GPU has links
        self._ring_is_shared = True
        ring, counts = _Ring(*(array[:nodes] for array in self._ring)), self._counts[:nodes].copy()
        ends_s = ring.ends_s[np.arange(nodes), (counts - 1) % ring.ends_s.shape[1]]
        while self._touched:
            array = self._arrays[name := self._touched.pop()][:nodes]
            # Many arrays seldom change, and then one copy serves every snapshot.
            if not name.endswith("_missed") and not _same_bytes(self._frozen.get(name), array):
                self._frozen[name] = array.copy()
                self._frozen[name].flags.writeable = False
        self._view = TableView(dict(self._frozen), ring, counts, ends_s)
        return self._view


def _same_bytes(frozen: Array | None, array: Array) -> bool:
    if frozen is None or frozen.shape != array.shape:
        return False
    if len(array) <= 8:
        return frozen.tobytes() == array.tobytes()
    bits = f"u{array.itemsize}"  # as which NaN equals NaN
    return all(
        np.array_equal(frozen[rows].view(bits), array[rows].view(bits)) for rows in (slice(8), slice(8, None))
    )


class TableView:
    """A table at one moment. The view of one node has the same methods, without the axis of nodes."""

    def __init__(
        self, arrays: dict[str, Array], ring: _Ring, counts: Ints, ends_s: Floats, cells: Any = ...
    ) -> None:
        self._arrays, self._ring, self._cells = arrays, ring, cells
        self._counts, self._ends_s = counts, ends_s
        self._nodes: Any = slice(None) if cells is ... else 0
        self._whole: TableView | None = None  # the cluster's view, if this is of its only node
        self.max_ticks = int(ring.ends_s.shape[1]) - SPARE_TICKS

    def of(self, node: int, columns: int) -> "TableView":
        own = slice(node, node + 1)
        ring = _Ring(self._ring.rows[own, :, :columns], self._ring.ends_s[own], self._ring.spans_s[own])
        view = TableView(self._arrays, ring, self._counts[own], self._ends_s[own], (node, slice(columns)))
        view._whole = self if len(self._counts) == 1 else None
        return view

    def __getitem__(self, name: str) -> Array:
        values: Array = self._arrays[name][self._cells]
        return values

    @property
    def end_s(self) -> Any:
        """This is when the last tick ended, or 0 before the first."""
        return np.fmax(self._ends_s, 0)[self._nodes]

    @memoized
    def _slots(self, seconds: float, ticks: int) -> tuple[Ints, Flags]:
        """Returns the slots of the last seconds, oldest first, and which of them each node has filled."""
        ages_s = self._ends_s[:, None] - self._ring.ends_s
        filled = ((ages_s >= 0) & (ages_s < seconds * NEARLY_ALL)).sum(1, keepdims=True)
        ages = np.arange(min(filled.max(initial=0), ticks, self.max_ticks), 0, -1)
        return (self._counts[:, None] - ages) % ages_s.shape[1], ages <= filled

    def _own_ticks(self, seconds: float, ticks: int, values: Any) -> tuple[Floats, Floats]:
        """Serves a view of one node, which the screen asks many times a tick, and which needs no mask."""
        (rows, ends_s, spans_s), count, end_s = self._ring, self._counts.item(), self._ends_s.item()

        def is_outside(age: int) -> bool:
            return not 0 <= end_s - ends_s.item((count - 1 - age) % ends_s.size) < seconds * NEARLY_ALL

        own = np.arange(count - bisect_left(range(min(ticks, self.max_ticks)), True, key=is_outside), count)
        spans_s, rows = spans_s.take(own, 1, mode="wrap"), rows.take(own, 1, mode="wrap")
        return spans_s[self._nodes], rows[self._nodes, ..., values]

    def _ticks(self, seconds: float, ticks: int, values: Any) -> tuple[Floats, Floats]:
        if len(self._counts) == 1:
            return self._own_ticks(seconds, ticks, values)
        slots, filled = self._slots(seconds, ticks)
        nodes = np.arange(len(slots))[:, None]
        rows = self._ring.rows[nodes, slots, :, values]
        rows[~filled] = np.nan
        return (self._ring.spans_s[nodes, slots] * filled)[self._nodes], rows[self._nodes]

    def window(self, seconds: float = WINDOW_S, values: Any = slice(None)) -> tuple[Floats, Floats]:
        """Returns the spans and the rows of the ticks that cover the last seconds, oldest first."""
        return self._ticks(seconds, HISTORY_TICKS, values)

    def last(self, ticks: int, values: Any = slice(None)) -> Floats:
        """Returns the rows of up to so many ticks, oldest first."""
        return self._ticks(math.inf, ticks, values)[1]

    def mean(self, seconds: float = WINDOW_S, values: Any = slice(None)) -> Floats:
        """One node has so few values that all are averaged at once, for the rules and the panes alike."""
        if len(self._counts) > 1:
            return weighted_mean(*self.window(seconds, values))
        means = self._whole._means(seconds)[self._cells] if self._whole else self._means(seconds)
        return means[..., values].copy()

    @memoized
    def _means(self, seconds: float) -> Floats:
        return weighted_mean(*self.window(seconds))

    @memoized
    def latest(self) -> Floats:
        slots = (self._counts - 1) % self._ring.ends_s.shape[1]
        rows: Floats = self._ring.rows[np.arange(len(slots)), slots][self._nodes]
        return rows
