"""What only the NCCL probe tells of a job: its series of calls, its launches and its running kernels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct, structs

from nvtop_py.core.arrays import Floats, Ints, memoized, with_nan
from nvtop_py.core.table import NEARLY_ALL, WINDOW_S
from nvtop_py.core.window import Since
from nvtop_py.model.ranks import (
    LAUNCH,
    RUNNING_KERNEL,
    SENT,
    SERIES_TOTAL,
    RankGroup,
    RankLayout,
    RankSample,
    Series,
)

if TYPE_CHECKING:
    from nvtop_py.ranks.history.numbering import Numbering

_MAX_TABLES_KEPT = 4


class NcclTables(Struct, frozen=True):
    """One node's rows for one job, with rank numbers for indices, and the history's other numbers."""

    series: Ints
    sent: Ints
    launched: Ints
    mismatched: Ints
    elapsed_s: float  # of its ranks
    viewer_s: float
    across_us: Floats  # `CollectivesAcrossNodes.totals_us` as of then


class Rates(Struct, frozen=True):
    """What was gained per second. A rank's series may have two rows, which add up."""

    ranks: Ints
    series: Ints
    calls: Floats
    bytes: Floats
    time: Floats  # NaN while nothing is timed
    wait: Floats  # as far as the rank's own node can tell
    across: Floats  # per group: the share of the rest of `time` that was waiting for other nodes
    span_s: float


class NcclView(Struct, frozen=True, dict=True, eq=False):
    series: Sequence[Series]
    _tables: Sequence[Sequence[NcclTables]]  # for each node: its first, and then its last few
    _kernels: Sequence[Ints]
    _across_us: Floats

    @property
    def counts_calls(self) -> bool:
        """It is False once the probe has stepped aside."""
        return any(len(tables[-1].launched) or len(tables[-1].series) for tables in self._tables)

    @memoized
    def rates(self, since: Since) -> Rates:
        """Recent rates are those between tables that are about 5 s apart."""
        keys, gains, spans_s = [np.empty((0, 2), np.int64)], [np.empty((0, 4))], [0.0]
        for tables in self._tables:
            earlier = _earlier(tables, since)
            ends = [(tables[-1], 1), (earlier, -1)] if earlier else [(tables[-1], 1)]
            span_s = sum(sign * end.elapsed_s for end, sign in ends)
            for end, sign in ends if span_s > 0 else ():
                keys.append(end.series[:, :2])
                gains.append(with_nan(end.series[:, 2:]) * (sign / span_s) * (1, 1, 1e-6, 1e-6))
            spans_s.append(span_s)
        across_us = self._across_us.copy()
        if self._tables and (earlier := _earlier(self._tables[0], since)):
            across_us[: len(earlier.across_us)] -= earlier.across_us
        across = np.clip(across_us[:, 1] / np.maximum(across_us[:, 0], 1), 0, 1)
        (ranks, series), (calls, moved, time, wait) = np.concatenate(keys).T, np.concatenate(gains).T
        return Rates(ranks, series, calls, moved, time, wait, across, max(spans_s))

    @memoized
    def launches(self) -> tuple[Ints, Floats]:
        """The LAUNCH rows of each rank's last collectives, and when by the viewer's clock each row came."""
        latest = [tables[-1] for tables in self._tables]
        came_s = np.repeat([each.viewer_s for each in latest], [len(each.launched) for each in latest])
        return _joined([each.launched for each in latest], LAUNCH), came_s

    def sent(self) -> Ints:
        return _joined([tables[-1].sent for tables in self._tables], SENT)

    def mismatched(self) -> Ints:
        return _joined([tables[-1].mismatched for tables in self._tables], LAUNCH)

    @memoized
    def kernels(self) -> Ints:
        return _joined(self._kernels, RUNNING_KERNEL)


def _earlier(tables: Sequence[NcclTables], since: Since) -> NcclTables | None:
    """Returns the tables from which a window counts, or None if it counts from nothing."""
    if since == "watching":
        return tables[0]
    return tables[1] if since == "recently" and len(tables) > 2 else None


class NcclHistory:
    """One job's. It takes NCCL's own tables out of each layout and sample of the ranks."""

    def __init__(self) -> None:
        self._kernels: dict[int, Ints] = {}  # by node
        self._series: dict[tuple[int, int, int], tuple[int, Series]] = {}
        self._tables: dict[int, list[NcclTables]] = {}

    def set_layout(self, layout: RankLayout, numbering: "Numbering") -> None:
        """Adds the job's series to `numbering`, which already has its groups and functions."""
        groups, functions = numbering.numbers["group"].tolist(), numbering.numbers["function"].tolist()
        numbers = {}
        for index, series in enumerate(layout.series):
            if (group := groups[series.group]) >= 0:
                key = group, functions[series.function], series.size_class
                numbers[index], _ = self._series.get(key, (len(self._series), None))
                self._series[key] = numbers[index], Series(*key, series.algorithm, groups[series.compared_as])
        numbering.add_column("series", len(layout.series), numbers)

    def add_kernels(self, node: int, sample: RankSample, numbering: "Numbering") -> None:
        if sample.kernels or self._kernels:
            self._kernels[node] = numbering.rows(sample.kernels, RUNNING_KERNEL)

    def add_tables(
        self,
        node: int,
        sample: RankSample,
        numbering: "Numbering",
        elapsed_s: float,
        viewer_s: float,
        across_us: Floats,
    ) -> None:
        if sample.launched is None:
            return
        tables = NcclTables(
            numbering.rows(sample.series, SERIES_TOTAL),
            numbering.rows(sample.sent, SENT),
            numbering.rows(sample.launched, LAUNCH),
            numbering.rows(sample.mismatched, LAUNCH),
            elapsed_s,
            viewer_s,
            across_us,
        )
        first, *kept = *self._tables.get(node, [tables]), tables
        # Tables also come out of turn, and rates between two close ones would be noise.
        while len(kept) > 2 and elapsed_s - kept[1].elapsed_s >= WINDOW_S * NEARLY_ALL:
            del kept[0]
        del kept[1 : 1 - _MAX_TABLES_KEPT]
        self._tables[node] = [first, *kept]

    def freeze(self, across_us: Floats) -> NcclView:
        series = [series for _, series in self._series.values()]
        return NcclView(series, list(self._tables.values()), list(self._kernels.values()), across_us)


def _joined(parts: Sequence[Ints], columns: tuple[str, ...]) -> Ints:
    return np.concatenate([np.empty((0, len(columns)), np.int64), *parts])


def with_other_nodes(group: RankGroup, known: RankGroup) -> RankGroup:
    """Returns a node's members of a communicator, together with those that are known from other nodes."""
    if not (group.full_size and known.full_size):
        return group
    ranks = {
        position: rank
        for part in (known, group)
        for position, rank in zip(part.positions, part.runs[::3], strict=True)
    }
    positions = tuple(sorted(ranks))
    runs = tuple(value for position in positions for value in (ranks[position], 1, 1))
    return structs.replace(group, runs=runs, positions=positions)


def world_ranks(groups: Sequence[RankGroup], numbers: Ints, members: Ints) -> Ints:
    """Ranks within communicators as ranks of the world; -1 for one on a node that is not watched."""
    ranks = [
        groups[number].world_rank(member)
        for number, member in zip(numbers.tolist(), members.tolist(), strict=True)
    ]
    return np.array(ranks, np.int64)
