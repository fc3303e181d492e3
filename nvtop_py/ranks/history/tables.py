"""What a job's ranks called and whom they sent to, from the tables of its nodes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from nvtop_py.core.arrays import Flags, Floats, Ints, known_mean, memoized
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.window import Since
from nvtop_py.model import UNKNOWN
from nvtop_py.model.ranks import TABLES
from nvtop_py.ranks.balance import mean_pct
from nvtop_py.ranks.history.times import Totals

_MAX_SIZE_CLASS = 64
_NO_ROWS = np.zeros((0, 3), np.int64)


class NodeTables(NamedTuple):
    """One node's rows for one job, with rank numbers for indices, and the history's functions and groups."""

    functions: Ints
    sizes: Ints
    peers: Ints
    entered: Ints
    elapsed_s: float  # of its ranks


class FunctionRow(Struct, frozen=True):
    """One MPI function over a window."""

    name: str
    calls: int  # summed over ranks, as are the bytes
    mean_s: float  # a rank's time in it, averaged over the ranks with the probe
    bytes: int | None  # None if a rank does not know its own
    each_s: float  # the mean time of a call
    sizes: Sequence[int]  # the n-th counts the calls of less than 2**n bytes, and at least half of that
    time_pct: float | None = None  # of a rank's elapsed time


def starts_or_ends_mpi(function: str) -> bool:
    return function.startswith(("Init", "Finalize"))


def with_shares(
    rows: Sequence[FunctionRow], mpi_pct: float | None, mpi_s: float | None = None
) -> list[FunctionRow]:
    """Divides the job's share among its functions. Without `mpi_s`, their own times stand for all of it."""
    pct_per_s = (mpi_pct or 0) / (mpi_s or sum(row.mean_s for row in rows) or 1)
    return [structs.replace(row, time_pct=row.mean_s * pct_per_s) for row in rows]


def _joined(nodes: Iterable[NodeTables], table: str) -> Ints:
    none = np.empty((0, len(TABLES[table])), np.int64)
    return np.concatenate([none, *(getattr(tables, table) for tables in nodes)])


class RankTables:
    """Each node's latest tables, and those from which each window counts."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._latest: dict[int, NodeTables] = {}
        self._earlier: dict[Since, dict[int, NodeTables]] = {"start": {}, "watching": {}, "recently": {}}

    def copy(self) -> "RankTables":
        copied = RankTables(self._names)
        copied._latest = dict(self._latest)
        copied._earlier = {since: dict(by_node) for since, by_node in self._earlier.items()}
        return copied

    def less(self, functions: Ints) -> "RankTables":
        """Takes the times of these FUNCTION rows off. The sums are the same whichever node holds them."""
        copied = self.copy()
        for node, tables in list(self._latest.items())[:1]:
            rows = functions.reshape(-1, len(TABLES["functions"])) * [1, 1, 0, -1, 0]
            copied._latest[node] = tables._replace(functions=np.concatenate([tables.functions, rows]))
        return copied

    def add(self, node: int, tables: NodeTables) -> None:
        """A node's first tables cover all of its ranks' lives, which is recent only in a young job."""
        # Nothing asks what the other two tables gained.
        before = self._latest.get(node, tables)._replace(peers=_NO_ROWS, entered=_NO_ROWS)
        if node in self._latest:
            self._earlier["recently"][node] = before
        else:
            self._earlier["watching"][node] = before
            if tables.elapsed_s <= 2 * WINDOW_S:
                nothing = before._replace(functions=before.functions[:0], sizes=before.sizes[:0], elapsed_s=0)
                self._earlier["recently"][node] = nothing
        self._latest[node] = tables

    def _newest(self, since: Since) -> list[NodeTables]:
        return [self._latest[node] for node in (self._latest if since == "start" else self._earlier[since])]

    def _rows(self, table: str, since: Since = "start") -> Ints:
        """They add up to what was gained."""
        rows = _joined(self._newest(since), table)
        if since == "start":
            return rows
        earlier = _joined(self._earlier[since].values(), table)
        earlier[:, TABLES[table].index("calls") :] *= -1
        return np.concatenate([rows, earlier])

    def cover(self, ranks: Ints, recent: bool = False) -> Flags:
        """Returns which of `ranks` the tables tell of."""
        return np.isin(ranks, _joined(self._newest("recently" if recent else "start"), "functions")[:, 0])

    @memoized
    def functions(self, since: Since = "start") -> list[FunctionRow]:
        """The longest comes first. Tables are 5 s apart, so a window is rounded to those."""
        rows = self._rows("functions", since)
        totals = np.zeros((len(self._names), 3), np.int64)
        for column in range(3):  # far quicker than all at once
            np.add.at(totals[:, column], rows[:, 1], rows[:, 2 + column])
        whole_run = rows if since == "start" else self._rows("functions")
        unknown_bytes = set(whole_run[whole_run[:, 4] == UNKNOWN, 1].tolist())
        sizes = np.zeros((len(self._names), _MAX_SIZE_CLASS + 1), np.int64)
        _, function_of, class_of, calls_of = self._rows("sizes", since).T
        np.add.at(sizes, (function_of, class_of.clip(0, _MAX_SIZE_CLASS)), calls_of)
        ranks = int(np.count_nonzero(np.bincount(rows[:, 0])))
        ends = ((sizes > 0) * np.arange(1, _MAX_SIZE_CLASS + 2)).max(1)  # just past the largest size in use
        found, clipped = [], totals.clip(0).tolist()
        for function in np.argsort(-totals[:, 1], kind="stable").tolist():
            calls, time_us, moved = clipped[function]
            if calls or time_us:  # time without calls: one call lasted throughout
                found.append(
                    FunctionRow(
                        name=self._names[function],
                        calls=calls,
                        mean_s=time_us / 1e6 / ranks,
                        bytes=None if function in unknown_bytes else moved,
                        each_s=time_us / 1e6 / max(calls, 1),
                        sizes=np.maximum(sizes[function, : ends[function]], 0).tolist(),
                    )
                )
        return found

    def function_rows(self, since: Since, totals: Totals) -> list[FunctionRow]:
        """Fits `functions` to the ranks' totals, which come each tick."""
        mpi_s = known_mean(totals.mpi_s) if since == "start" else None
        rows = with_shares(self.functions(since), mean_pct(totals.shares().mpi), mpi_s)
        if since != "watching" or not (elapsed_s := known_mean(totals.elapsed_s)):
            return rows
        # A part of a run is longer than the time between its first and last tables.
        spans_s = [self._latest[n].elapsed_s - then.elapsed_s for n, then in self._earlier[since].items()]
        stretch = elapsed_s * len(spans_s) / sum(spans_s) if sum(spans_s) else 1
        return [
            structs.replace(
                row,
                mean_s=elapsed_s * (row.time_pct or 0) / 100,
                calls=round(row.calls * stretch),
                bytes=row.bytes and round(row.bytes * stretch),
                sizes=[round(calls * stretch) for calls in row.sizes],
            )
            for row in rows
        ]

    def calls_by_rank(self, ranks: Ints, recent: bool = False) -> tuple[list[str], Ints]:
        """Returns the functions that were called, and how often by each of `ranks`, which are sorted."""
        rows = self._rows("functions", "recently" if recent else "start")
        in_use = np.bincount(rows[:, 1]) > 0
        used, columns = np.flatnonzero(in_use), (in_use.cumsum() - 1)[rows[:, 1]]
        calls = np.zeros((len(ranks), len(used)), np.int64)
        np.add.at(calls.reshape(-1), np.searchsorted(ranks, rows[:, 0]) * len(used) + columns, rows[:, 2])
        return [self._names[function] for function in used.tolist()], calls

    @memoized
    def traffic(self) -> tuple[Ints, Ints, Ints]:
        """Senders, receivers and point-to-point bytes over the whole run, for each rank's heaviest peers."""
        senders, receivers, sent_bytes = self._rows("peers").T
        return senders, receivers, sent_bytes

    def entered(self, group: int, ranks: Ints) -> Floats:
        """The last collective that each of `ranks` began in a group, as of its last table; 0 for none."""
        rows = self._rows("entered")
        rows = rows[(rows[:, 1] == group) & np.isin(rows[:, 0], ranks)]
        sequences = np.where(self.cover(ranks), 0.0, np.nan)
        sequences[np.searchsorted(ranks, rows[:, 0])] = rows[:, 2]
        return sequences
