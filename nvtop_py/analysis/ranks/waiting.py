"""The waiting that no node can see alone: for ranks on other nodes.

A collector takes for transfer whatever time even its quickest rank spent in a call. Where a rank on
another node was quicker still, the difference was waiting too. docs/probes.md has the method.

Every row is credited with the best estimate at once, and corrected as the other nodes report.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nvtop_py.analysis.ranks.attendance import Attendance
from nvtop_py.analysis.ring import Flags, Floats, Ints
from nvtop_py.model.ranks import RankGroup

# A node that needs this many times as long as the quickest for the same message is waiting. Less can
# be the difference between shared memory and the network.
SLOWER_THAN_TRANSFER = 3
_PENDING_PER_NODE = 4096
_SEQUENCE_BITS = 44
_NEVER = np.iinfo(np.int64).max


def _least_of_each(keys: Ints, values: Ints) -> tuple[Ints, Ints]:
    """For every row: the least value among the rows with its key, and how many those are."""
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    least = np.full(len(counts), _NEVER)
    np.minimum.at(least, group, values)
    return least[group], counts[group]


class Found(NamedTuple):
    """Corrections to the waiting in earlier reports."""

    reports: Ints  # the number of the report that each belongs to
    by_rank_us: Callable[[Flags], Floats]  # adds up the chosen ones


class _Ledger:
    """Rows that may yet be corrected, each led by its node, its report and the µs credited so far."""

    def __init__(self, columns: int) -> None:
        self.rows: Ints = np.empty((0, 3 + columns), np.int64)
        self._new: list[tuple[int, int, Ints]] = []

    def add(self, node: int, report: int, rows: Ints) -> None:
        self._new.append((node, report, rows))

    def take_in(self) -> bool:
        """Whether anything has been added since the last call."""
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
        self._ledger = _Ledger(3)

    def add(self, node: int, report: int, paces: Ints) -> None:
        """Rows of: the kind of call, its time in ns, the calls that the node's ranks made."""
        self._ledger.add(node, report, paces)

    def settle(self, attendance: Attendance, node_of_rank: Ints, all_heard: bool) -> Found | None:
        """Nodes tick out of step, so a pace stays in the comparison until its node reports again."""
        if not self._ledger.take_in():
            return None
        _, report, credited_us, kind, each_ns, calls = self._ledger.rows.T
        least_ns, _ = _least_of_each(kind, each_ns)
        lost_us = (each_ns > SLOWER_THAN_TRANSFER * least_ns) * (each_ns - least_ns) / 1e3 * calls
        latest = np.isin(report, [attendance.latest[node] for node in attendance.reporting()])
        gathering = not all_heard and attendance.recent_from_s <= 0
        node, report, change_us = self._ledger.credit(np.fmax(lost_us, credited_us), latest | gathering).T[:3]
        ranks = np.bincount(node_of_rank)

        def by_rank_us(chosen: Flags) -> Floats:
            return np.bincount(node, change_us * chosen, len(ranks))[node_of_rank] / ranks[node_of_rank]

        return Found(report, by_rank_us)


class CollectivesAcrossNodes:
    """One job's blocking collectives. Nodes, teams and ranks go by the numbers that its history gave them."""

    def __init__(self) -> None:
        self._seats_by_node: dict[int, Sequence[tuple[int, int]]] = {}
        # Per node and team: every collective after the first, and through the second, has been looked at.
        self._covered: Ints = np.zeros((0, 0, 2), np.int64)
        self._wait_share: Floats = np.zeros((0, 0))  # in the collectives that were last compared
        # Per team.
        self._sizes: list[int] = []
        self._settled: Ints = np.zeros(0, np.int64)
        self._known_from_s: Floats = np.zeros(0)
        self._ledger = _Ledger(4)

    def seat(self, node: int, seats: Sequence[tuple[int, int]], teams: Sequence[RankGroup]) -> None:
        """`seats` pairs each team with each of its ranks on this node."""
        self._seats_by_node[node] = seats
        self.__dict__.pop("_seats", None)
        nodes_held, teams_held, _ = self._covered.shape
        self._sizes += [team.size for team in teams[teams_held:]]
        more_teams = (0, len(teams) - teams_held)
        if node >= nodes_held or len(teams) > teams_held:
            more_nodes = (0, 2 * node + 1 - nodes_held if node >= nodes_held else 0)
            self._covered = np.pad(self._covered, (more_nodes, more_teams, (0, 0)))
            self._wait_share = np.pad(self._wait_share, (more_nodes, more_teams))
            self._settled = np.pad(self._settled, more_teams)
            self._known_from_s = np.pad(self._known_from_s, more_teams, constant_values=np.inf)

    def add(self, node: int, report: int, covered: Ints, instances: Ints) -> None:
        """COVERED and INSTANCE rows."""
        teams, after, through = covered.T
        held = self._covered[node]
        held[teams, 0] = np.where(after == held[teams, 1], held[teams, 0], after)
        held[teams, 1] = through
        self._ledger.add(node, report, instances)

    def settle(self, attendance: Attendance, ranks: int) -> Found | None:
        if not self._ledger.take_in():
            return None
        node, _, _, team, sequence, _, worth_us = self._ledger.rows.T
        speakers, after, through, gathering = self._comparable(attendance)
        compared = (after[team] < sequence) & (sequence <= through[team])
        compared_shares = self._compare(self._ledger.rows[compared], speakers)
        # What some node has yet to report, or never will, is taken to be like the rest.
        shares = self._wait_share[node, team]
        shares[compared] = compared_shares
        closing = (speakers > 0) & (after < through) & ~gathering
        self._settled = np.where(closing, through, self._settled)
        kept = ~closing[team] | (sequence > through[team])
        kept[np.flatnonzero(kept)[: -_PENDING_PER_NODE * len(self._seats_by_node)]] = False
        node, report, change_us, team = self._ledger.credit(worth_us * shares, kept).T[:4]
        return Found(report, lambda chosen: self._by_rank(self._sums(node, team, change_us * chosen), ranks))

    def _comparable(self, attendance: Attendance) -> tuple[Ints, Ints, Ints, Flags]:
        """Per team: the nodes that speak for it, the range that they all looked at, and if more may come."""
        seat_node, seat_team, _ = self._seats
        heard = np.zeros(self._wait_share.shape, np.bool_)
        heard[seat_node, seat_team] = present = np.isin(seat_node, list(attendance.reporting()))
        after = np.maximum(np.where(heard, self._covered[..., 0], 0).max(0), self._settled)
        through = np.where(heard, self._covered[..., 1], _NEVER).min(0)
        self._known_from_s = np.minimum(self._known_from_s, attendance.now_s)
        lacking = np.bincount(seat_team, present, len(through)) < self._sizes
        return heard.sum(0), after, through, lacking & (self._known_from_s >= attendance.recent_from_s)

    def _compare(self, rows: Ints, speakers: Ints) -> Floats:
        """The share of waiting in each row."""
        node, _, _, team, sequence, least_us, worth_us = rows.T
        overall_us, nodes = _least_of_each(team << _SEQUENCE_BITS | sequence, least_us)
        # A node leaves an instance out when one of its ranks was too quick to sample it.
        shares: Floats = 1 - np.where(nodes >= speakers[team], overall_us / np.maximum(least_us, 1), 0)
        spent_us = self._sums(node, team, worth_us)
        np.divide(self._sums(node, team, worth_us * shares), spent_us, self._wait_share, where=spent_us > 0)
        return shares

    @cached_property
    def _seats(self) -> Ints:
        """Three rows: node, team and rank."""
        seats = [(node, *seat) for node, seats in self._seats_by_node.items() for seat in seats]
        return np.array(seats, np.int64).reshape(-1, 3).T

    def _sums(self, node: Ints, team: Ints, values: Floats | Ints) -> Floats:
        nodes, teams = self._wait_share.shape
        return (
            np.bincount(node * teams + team, values, nodes * teams).astype(np.float64).reshape(nodes, teams)
        )

    def _by_rank(self, by_node_and_team: Floats, ranks: int) -> Floats:
        seat_node, seat_team, seat_rank = self._seats
        return np.bincount(seat_rank, by_node_and_team[seat_node, seat_team], ranks).astype(np.float64)
