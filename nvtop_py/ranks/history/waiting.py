"""The waiting that no node can see alone: for ranks on other nodes.

A collector takes for transfer whatever time even its quickest rank spent in a call. Where a rank on
another node was quicker still, the difference was waiting too. docs/internals/probes.md has the method.

Every row is credited with the best estimate at once, and corrected as the other nodes report.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nvtop_py.core.arrays import Flags, Floats, Ints
from nvtop_py.model.ranks import RankGroup
from nvtop_py.ranks.history.progress import NodeProgress

# A node that needs this many times as long as the quickest for the same message is waiting. Less can
# be the difference between shared memory and the network.
SLOWER_THAN_TRANSFER = 3
_PENDING_PER_NODE = 4096
_SEQUENCE_BITS = 44
_NEVER = np.iinfo(np.int64).max


def _min_of_each(keys: Ints, values: Ints) -> tuple[Ints, Ints]:
    """Gives for every row the lowest value among the rows with its key, and how many those are."""
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    lowest = np.full(len(counts), _NEVER)
    np.minimum.at(lowest, group, values)
    return lowest[group], counts[group]


class Corrections(NamedTuple):
    """Corrections to the waiting in earlier reports."""

    reports: Ints  # the number of the report that each belongs to
    by_rank_us: Callable[[Flags], Floats]  # adds up the chosen ones


class _OpenRows:
    """Rows that may yet be corrected, each led by its node, its report and the µs credited so far."""

    def __init__(self, columns: int) -> None:
        self.rows: Ints = np.empty((0, 3 + columns), np.int64)
        self._new: list[tuple[int, int, Ints]] = []

    def add(self, node: int, report: int, rows: Ints) -> None:
        self._new.append((node, report, rows))

    def merge_new(self) -> bool:
        """Tells whether anything has been added since the last call."""
        new, self._new = self._new, []
        if new:
            leads = np.array([(node, report, 0) for node, report, _ in new], np.int64)
            bodies = [rows for _, _, rows in new]
            added = np.hstack([leads.repeat(list(map(len, bodies)), 0), np.concatenate(bodies)])
            self.rows = np.concatenate([self.rows, added])
        return bool(new)

    def credit(self, wait_us: Floats, kept: Flags) -> Ints:
        """Gives the rows whose waiting has changed, with the change in place of the credit."""
        rows, whole_us = self.rows, np.rint(wait_us).astype(np.int64)
        change_us = whole_us - rows[:, 2]
        changed: Ints = rows[change_us != 0]
        changed[:, 2], rows[:, 2] = change_us[change_us != 0], whole_us
        self.rows = rows[kept]
        return changed


class PacesAcrossNodes:
    """One job's calls that are judged by their size. Nodes go by the numbers that its history gave them."""

    def __init__(self) -> None:
        self._open = _OpenRows(3)

    def add(self, node: int, report: int, paces: Ints) -> None:
        """Rows of: the kind of call, its time in ns, the calls that the node's ranks made."""
        self._open.add(node, report, paces)

    def compare(self, progress: NodeProgress, node_of_rank: Ints, all_reported: bool) -> Corrections | None:
        """Nodes tick out of step, so a pace stays in the comparison until its node reports again."""
        if not self._open.merge_new():
            return None
        _, report, credited_us, kind, each_ns, calls = self._open.rows.T
        min_ns, _ = _min_of_each(kind, each_ns)
        lost_us = (each_ns > SLOWER_THAN_TRANSFER * min_ns) * (each_ns - min_ns) / 1e3 * calls
        latest = np.isin(report, [progress.latest[node] for node in progress.reporting()])
        gathering = not all_reported and progress.recent_from_s <= 0
        node, report, change_us = self._open.credit(np.fmax(lost_us, credited_us), latest | gathering).T[:3]
        ranks = np.bincount(node_of_rank)

        def by_rank_us(chosen: Flags) -> Floats:
            return np.bincount(node, change_us * chosen, len(ranks))[node_of_rank] / ranks[node_of_rank]

        return Corrections(report, by_rank_us)


class CollectivesAcrossNodes:
    """One job's blocking collectives. Nodes, groups and ranks have the numbers of its history."""

    def __init__(self) -> None:
        self._members_by_node: dict[int, Ints] = {}
        # Per node and group: every collective after the first, and through the second, has been looked at.
        self._covered: Ints = np.zeros((0, 0, 2), np.int64)
        self._wait_share: Floats = np.zeros((0, 0))  # in the collectives that were last compared
        # Per group.
        self._sizes: list[int] = []
        self._final: Ints = np.zeros(0, np.int64)
        self._known_from_s: Floats = np.zeros(0)
        self._open = _OpenRows(4)
        # Summed over its ranks: what the nodes counted as transfer, and the waiting found in that.
        self.totals_us: Floats = np.zeros((0, 2))  # replaced and never changed

    def set_members(self, node: int, members: Sequence[tuple[int, int]], groups: Sequence[RankGroup]) -> None:
        """`members` pairs each group with each of its ranks on this node."""
        self._members_by_node[node] = np.array([(node, *member) for member in members], np.int64).reshape(
            -1, 3
        )
        self.__dict__.pop("_members", None)
        nodes_held, groups_held, _ = self._covered.shape
        self._sizes += [group.size for group in groups[groups_held:]]
        more_groups = (0, len(groups) - groups_held)
        if node >= nodes_held or len(groups) > groups_held:
            more_nodes = (0, 2 * node + 1 - nodes_held if node >= nodes_held else 0)
            self._covered = np.pad(self._covered, (more_nodes, more_groups, (0, 0)))
            self._wait_share = np.pad(self._wait_share, (more_nodes, more_groups))
            self._final = np.pad(self._final, more_groups)
            self.totals_us = np.pad(self.totals_us, (more_groups, (0, 0)))
            self._known_from_s = np.pad(self._known_from_s, more_groups, constant_values=np.inf)

    def add(self, node: int, report: int, covered: Ints, instances: Ints) -> None:
        """COVERED and INSTANCE rows."""
        groups, after, through = covered.T
        held = self._covered[node]
        held[groups, 0] = np.where(after == held[groups, 1], held[groups, 0], after)
        held[groups, 1] = through
        self._open.add(node, report, instances)

    def compare(self, progress: NodeProgress, ranks: int) -> Corrections | None:
        new = slice(len(self._open.rows), None)
        if not self._open.merge_new():
            return None
        node, _, _, group, sequence, _, worth_us = self._open.rows.T
        new_us = self._over_ranks(node[new], group[new], worth_us[new])
        reporters, after, through, gathering = self._comparable(progress)
        compared = (after[group] < sequence) & (sequence <= through[group])
        compared_shares = self._wait_shares(self._open.rows[compared], reporters)
        # What some node has yet to report, or never will, is taken to be like the rest.
        shares = self._wait_share[node, group]
        shares[compared] = compared_shares
        closing = (reporters > 0) & (after < through) & ~gathering
        self._final = np.where(closing, through, self._final)
        kept = ~closing[group] | (sequence > through[group])
        kept[np.flatnonzero(kept)[: -_PENDING_PER_NODE * len(self._members_by_node)]] = False
        node, report, change_us, group = self._open.credit(worth_us * shares, kept).T[:4]
        found_us = self._over_ranks(node, group, change_us)
        self.totals_us = self.totals_us + np.stack([new_us, found_us], axis=1)
        return Corrections(
            report, lambda chosen: self._by_rank(self._sums(node, group, change_us * chosen), ranks)
        )

    def _comparable(self, progress: NodeProgress) -> tuple[Ints, Ints, Ints, Flags]:
        """Tells how many nodes report each group, the range that all looked at, and if more may come."""
        member_node, member_group, _ = self._members
        reported = np.zeros(self._wait_share.shape, np.bool_)
        reported[member_node, member_group] = present = np.isin(member_node, list(progress.reporting()))
        after = np.maximum(np.where(reported, self._covered[..., 0], 0).max(0), self._final)
        through = np.where(reported, self._covered[..., 1], _NEVER).min(0)
        self._known_from_s = np.minimum(self._known_from_s, progress.now_s)
        lacking = np.bincount(member_group, present, len(through)) < self._sizes
        return reported.sum(0), after, through, lacking & (self._known_from_s >= progress.recent_from_s)

    def _wait_shares(self, rows: Ints, reporters: Ints) -> Floats:
        """Returns the share of waiting in each row."""
        node, _, _, group, sequence, min_us, worth_us = rows.T
        overall_us, nodes = _min_of_each(group << _SEQUENCE_BITS | sequence, min_us)
        # A node leaves an instance out when one of its ranks was too quick to sample it.
        shares: Floats = 1 - np.where(nodes >= reporters[group], overall_us / np.maximum(min_us, 1), 0)
        spent_us = self._sums(node, group, worth_us)
        np.divide(self._sums(node, group, worth_us * shares), spent_us, self._wait_share, where=spent_us > 0)
        return shares

    @cached_property
    def _members(self) -> Ints:
        """Three rows: node, group and rank."""
        return np.concatenate(list(self._members_by_node.values())).T

    def _sums(self, node: Ints, group: Ints, values: Floats | Ints) -> Floats:
        nodes, groups = self._wait_share.shape
        return (
            np.bincount(node * groups + group, values, nodes * groups)
            .astype(np.float64)
            .reshape(nodes, groups)
        )

    def _over_ranks(self, node: Ints, group: Ints, values: Ints) -> Floats:
        """Returns each group's sum, in which a node's value counts once for each of its ranks."""
        member_node, member_group, _ = self._members
        by_member = self._sums(node, group, values)[member_node, member_group]
        return np.bincount(member_group, by_member, len(self._sizes)).astype(np.float64)

    def _by_rank(self, by_node_and_group: Floats, ranks: int) -> Floats:
        member_node, member_group, member_rank = self._members
        return np.bincount(member_rank, by_node_and_group[member_node, member_group], ranks).astype(
            np.float64
        )
