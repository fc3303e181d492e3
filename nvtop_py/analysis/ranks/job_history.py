"""The ranks of one job, across its nodes. Whatever is public runs over the ranks seen, in rank order."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nvtop_py.analysis.moment import Moment
from nvtop_py.analysis.ranks.attendance import Attendance
from nvtop_py.analysis.ranks.balance import Shares
from nvtop_py.analysis.ranks.rounds import Rounds, Totals, shares_of
from nvtop_py.analysis.ranks.tables import RankTables
from nvtop_py.analysis.ranks.waiting import CollectivesAcrossNodes, PacesAcrossNodes
from nvtop_py.analysis.ring import WINDOW_S, Floats, Ints, blanked
from nvtop_py.model.ranks import (
    CALL,
    EXITED,
    FINALIZED,
    NO_CALL,
    NO_GROUP,
    NO_PEER,
    RUNNING,
    USAGE,
    RankGroup,
    RankInfo,
    RankOrigin,
)

ROUNDS = 200
_IDLE = (NO_CALL, 0, NO_PEER, NO_GROUP, 0, 0)
_SOURCES: tuple[RankOrigin, ...] = ("probe", "nccl", "sampled")


class Calls(NamedTuple):
    """What each rank is in now; see CALL in the model."""

    function: Ints  # into `JobHistory.function_names`, or NO_CALL
    age_s: Floats
    peer: Ints
    team: Ints  # into `JobHistory.teams`, or NO_GROUP
    sequence: Ints
    calls_made: Floats  # while it was watched


class JobHistory:
    """Nodes tick out of step, so history goes by rounds: one ends when each has reported, or one twice."""

    def __init__(self, job: str, function_names: list[str]) -> None:
        self.id = job
        self.function_names = function_names
        self.teams: list[RankGroup] = []
        self.tables = RankTables(function_names)
        self.collectives = CollectivesAcrossNodes()
        self.paces = PacesAcrossNodes()
        self.rounds = Rounds(ROUNDS)
        self.witnessed = False  # False for a job that was over before its nodes' first samples
        self._nodes: dict[str, int] = {}
        self._team_numbers: dict[int, int] = {}
        # A rank keeps the slot in which it arrived, so that a new node moves no history.
        self._slots: dict[int, int] = {}
        self._infos: list[RankInfo] = []
        self._node_of: Ints = np.zeros(0, np.int64)
        self._states = np.zeros(0, "S1")
        self._calls: Ints = np.zeros((0, len(CALL)), np.int64)
        self._first_calls_made: Floats = np.zeros(0)
        self._usage: Floats = np.zeros((0, len(USAGE)))
        self._attendance = Attendance()

    @cached_property
    def _order(self) -> Ints:
        return np.argsort(np.array([info.rank for info in self._infos], np.int64))

    @cached_property
    def infos(self) -> list[RankInfo]:
        return [self._infos[slot] for slot in self._order.tolist()]

    @cached_property
    def ranks(self) -> Ints:
        return np.array([info.rank for info in self.infos], np.int64)

    @cached_property
    def hosts(self) -> list[str]:
        names = list(self._nodes)
        return [names[node] for node in self._node_of[self._order].tolist()]

    @cached_property
    def source(self) -> RankOrigin:
        present = {info.source for info in self._infos}
        return next((source for source in _SOURCES if source in present), None)

    @property
    def watched_s(self) -> float:
        return self.rounds.ended_s

    @property
    def program(self) -> str:
        return self.infos[0].program

    @property
    def size(self) -> int:
        """More than `len(ranks)` if some are on nodes that are not watched."""
        return max(self.infos[0].size or 0, len(self._infos))

    @property
    def run(self) -> str | None:
        return self.infos[0].run

    @property
    def states(self) -> str:
        return self._states[self._order].tobytes().decode("ascii", "replace")

    @property
    def running(self) -> bool:
        """As last heard: the ranks of a node that fell silent stay as they were."""
        states = self._states.tobytes()
        return RUNNING.encode() in states or FINALIZED.encode() in states

    def shares(self, seconds: float = WINDOW_S) -> Shares:
        """Over the last seconds, or as many of them as history holds."""
        self._settle_waiting()
        return shares_of(self.rounds.gained_us(seconds)[self._order])

    def last_mpi(self, ticks: int) -> Floats:
        """The MPI shares of up to so many rounds, oldest first, by the ranks."""
        return self.rounds.last_mpi(ticks).take(self._order, axis=1)

    def totals(self) -> Totals:
        self._settle_waiting()
        elapsed_s, mpi_s, wait_s = self.rounds.now_us()[self._order].T / 1e6
        return Totals(elapsed_s, mpi_s, np.minimum(wait_s, mpi_s))

    def calls(self) -> Calls:
        function, age_us, peer, team, sequence, calls_made = self._calls[self._order].T
        return Calls(
            function, age_us / 1e6, peer, team, sequence, calls_made - self._first_calls_made[self._order]
        )

    def usage(self, name: str) -> Floats:
        """A column of USAGE in the model, over the whole run."""
        column: Floats = self._usage[self._order, USAGE.index(name)]
        return column

    # What follows is for RankHistory, which feeds this.

    def was_another_run(self, infos: Sequence[RankInfo]) -> bool:
        """Whether these ranks are a new job that has got the id of this, finished, one."""
        held = (self._infos[self._slots[info.rank]] if info.rank in self._slots else info for info in infos)
        return not self.running and any(
            (old.pid, old.start_ticks) != (new.pid, new.start_ticks)
            for old, new in zip(held, infos, strict=True)
        )

    def arrange(
        self, host: str, infos: Sequence[RankInfo], teams: Sequence[RankGroup]
    ) -> tuple[int, Ints, list[int]]:
        """Gives this history's numbers for the node, the ranks and the teams. Ranks left out have ended."""
        if not infos:  # while its ranks still have their seats
            self._settle_waiting()
        node = self._nodes.setdefault(host, len(self._nodes))
        fresh = []
        for info in infos:
            slot = self._slots.setdefault(info.rank, len(self._slots))
            old = self._infos[slot] if slot < len(self._infos) else None
            if not old or (old.pid, old.start_ticks, old.source) != (info.pid, info.start_ticks, info.source):
                fresh.append(slot)
            self._infos[slot : slot + 1] = [info]
        if fresh:
            self._start(np.array(fresh))
        slots = np.array([self._slots[info.rank] for info in infos], np.int64)
        self._node_of[slots] = node
        gone = self._node_of == node
        gone[slots] = False
        self._states[gone & np.isin(self._states, [RUNNING.encode(), FINALIZED.encode()])] = EXITED
        self._calls[gone, :-1] = _IDLE[:-1]
        for cached in ("_order", "infos", "ranks", "hosts", "source"):
            self.__dict__.pop(cached, None)
        numbers = [self._team_numbers.setdefault(team.id, len(self._team_numbers)) for team in teams]
        seats = []
        for number, team in zip(numbers, teams, strict=True):
            self.teams[number : number + 1] = [team]
            runs = team.ranges()
            seats += [(number, self._slots[i.rank]) for i in infos if any(i.rank in run for run in runs)]
        self.collectives.seat(node, seats, self.teams)
        return node, slots, numbers

    def _start(self, slots: Ints) -> None:
        self.rounds.start(slots)
        self._node_of = blanked(self._node_of, slots, 0)
        self._states = blanked(self._states, slots, RUNNING)
        self._calls = blanked(self._calls, slots, _IDLE)
        self._first_calls_made = blanked(self._first_calls_made, slots, np.nan)
        self._usage = blanked(self._usage, slots, np.nan)

    def begin_report(self, node: int, moment: Moment) -> int:
        """Gives the report's number."""
        attendance = self._attendance
        # A node that is only catching up with the others starts no round.
        if node in attendance.heard and (attendance.watched_s > self.watched_s or not self.rounds.past):
            self._end_round()
        self.witnessed = self.witnessed or (moment.span_s > 0 and node not in attendance.latest)
        attendance.note(node, moment)
        return attendance.reports

    def note_times(self, slots: Ints, states: bytes, times_us: Floats) -> None:
        self._states[slots] = np.frombuffer(states, "S1")
        self.rounds.note(self._attendance.reports, slots, times_us)
        self.witnessed = self.witnessed or RUNNING.encode() in states

    def note_calls(self, slots: Ints, calls: Ints) -> None:
        self._calls[slots] = calls
        self._first_calls_made[slots] = np.fmin(self._first_calls_made[slots], calls[:, -1])

    def note_usage(self, slots: Ints, usage: Floats) -> None:
        self._usage[slots] = usage

    def end_report(self) -> None:
        gathering = not self.rounds.past and len(self._infos) < self.size
        if self._attendance.complete and not gathering:
            self._end_round()

    def _settle_waiting(self) -> None:
        all_heard = len(self._attendance.latest) == len(self._nodes) and len(self._infos) == self.size
        for found in (
            self.collectives.settle(self._attendance, len(self._infos)),
            self.paces.settle(self._attendance, self._node_of, all_heard),
        ):
            if found and len(found.reports):
                self.rounds.credit(found)

    def _end_round(self) -> None:
        self._settle_waiting()
        self.rounds.end(self._attendance.watched_s, self._attendance.reports)
        self._attendance.begin_round()
