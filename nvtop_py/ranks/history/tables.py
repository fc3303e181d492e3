"""What a job's ranks called and whom they sent to, from the tables of its nodes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Flags, Floats, Ints, memoized
from nvtop_py.core.table import WINDOW_S
from nvtop_py.model import UNKNOWN
from nvtop_py.model.ranks import TABLES

_NO_ROWS = np.zeros((0, 3), np.int64)


class NodeTables(NamedTuple):
    """One node's rows for one job, with rank numbers for indices, and the history's functions and groups."""

    functions: Ints
    sizes: Ints
    peers: Ints
    entered: Ints


class FunctionRow(Struct, frozen=True):
    name: str
    calls: int  # summed over ranks, as are the bytes
    mean_s: float  # a rank's time in it, averaged over the ranks with the probe
    bytes: int | None  # None if a rank does not know its own
    sizes: dict[int, int]  # calls by `size_class`


def starts_or_ends_mpi(function: str) -> bool:
    return function.startswith(("Init", "Finalize"))


def _joined(nodes: Iterable[NodeTables], table: str) -> Ints:
    none = np.empty((0, len(TABLES[table])), np.int64)
    return np.concatenate([none, *(getattr(tables, table) for tables in nodes)])


class RankTables:
    """Each node's latest tables, and those before them."""

    def __init__(
        self, names: Sequence[str], latest: dict[int, NodeTables], earlier: dict[int, NodeTables]
    ) -> None:
        self._names, self._latest, self._earlier = names, latest, earlier

    def copy(self) -> "RankTables":
        return RankTables(self._names, dict(self._latest), dict(self._earlier))

    def add(self, node: int, tables: NodeTables, elapsed_s: float) -> None:
        """A node's first tables cover all of its ranks' `elapsed_s`, which is recent only in a young job."""
        if node in self._latest:
            # Nothing asks what the other two gained.
            self._earlier[node] = self._latest[node]._replace(peers=_NO_ROWS, entered=_NO_ROWS)
        elif elapsed_s <= 2 * WINDOW_S:
            self._earlier[node] = NodeTables(*(rows[:0] for rows in tables))
        self._latest[node] = tables

    def _newest(self, recent: bool) -> list[NodeTables]:
        return [self._latest[node] for node in (self._earlier if recent else self._latest)]

    def _rows(self, table: str, recent: bool = False) -> Ints:
        """Recent rows add up to what was gained."""
        rows = _joined(self._newest(recent), table)
        if not recent:
            return rows
        earlier = _joined(self._earlier.values(), table)
        earlier[:, TABLES[table].index("calls") :] *= -1
        return np.concatenate([rows, earlier])

    def cover(self, ranks: Ints, recent: bool = False) -> Flags:
        """Which of `ranks` the tables tell of."""
        return np.isin(ranks, _joined(self._newest(recent), "functions")[:, 0])

    @memoized
    def functions(self, recent: bool = False) -> list[FunctionRow]:
        """Longest first: over the whole run, or between the last two tables, which are 5 s apart."""
        rows = self._rows("functions", recent)
        totals = np.zeros((len(self._names), 3), np.int64)
        for column in range(3):  # far quicker than all at once
            np.add.at(totals[:, column], rows[:, 1], rows[:, 2 + column])
        whole_run = self._rows("functions") if recent else rows
        unknown_bytes = set(whole_run[whole_run[:, 4] == UNKNOWN, 1].tolist())
        sizes: dict[int, dict[int, int]] = {}
        _, function_of, class_of, calls_of = self._rows("sizes", recent).T
        for function, size_class, calls in zip(
            function_of.tolist(), class_of.tolist(), calls_of.tolist(), strict=True
        ):
            counts = sizes.setdefault(function, {})
            counts[size_class] = counts.get(size_class, 0) + calls
        ranks = int(np.count_nonzero(np.bincount(rows[:, 0])))
        return [
            FunctionRow(
                self._names[function],
                max(int(totals[function, 0]), 0),
                max(int(totals[function, 1]), 0) / 1e6 / ranks,
                None if function in unknown_bytes else max(int(totals[function, 2]), 0),
                {size: calls for size, calls in sorted(sizes.get(function, {}).items()) if calls > 0},
            )
            for function in np.argsort(-totals[:, 1], kind="stable").tolist()
            if totals[function, :2].max() > 0  # recent time without calls: one call lasted throughout
        ]

    def calls_by_rank(self, ranks: Ints, recent: bool = False) -> tuple[list[str], Ints]:
        """The functions that were called, and how often by each of `ranks`, which are sorted."""
        rows = self._rows("functions", recent)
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
