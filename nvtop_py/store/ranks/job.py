"""The ranks of one job, across its nodes: their history, and its frozen view."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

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
from nvtop_py.store.arrays import Flags, Floats, Ints, reset, with_nan
from nvtop_py.store.node import SampleTime
from nvtop_py.store.ranks.nccl import NcclHistory, NcclView, with_other_nodes
from nvtop_py.store.ranks.progress import NodeProgress
from nvtop_py.store.ranks.roles import Role, roles
from nvtop_py.store.ranks.tables import NodeTables, RankTables
from nvtop_py.store.ranks.times import RankTimes, RankTimeSeries, Shares, Totals
from nvtop_py.store.ranks.waiting import CollectivesAcrossNodes, PacesAcrossNodes
from nvtop_py.store.table import WINDOW_S

ROLES_EVERY_S = 30.0
_IDLE = (NO_CALL, 0, NO_PEER, NO_GROUP, 0, 0)
_SOURCES: tuple[RankOrigin, ...] = ("probe", "nccl", "sampled")
_ALIVE = (RUNNING.encode(), FINALIZED.encode())


class JobRanks:
    """Who a job's ranks are, in rank order. It changes with a layout, not with every tick."""

    def __init__(self, infos: Sequence[RankInfo], hosts: Sequence[str]) -> None:
        self.infos, self.hosts = infos, hosts
        self.id, self.program, self.run = infos[0].job, infos[0].program, infos[0].run
        self.size = max(infos[0].size or 0, len(infos))  # more than there are, if some nodes are not watched
        self.ranks: Ints = np.array([info.rank for info in infos], np.int64)
        self.pids = [info.pid for info in infos]
        self.probed: Flags = np.array([info.source in ("probe", "nccl") for info in infos])
        self.estimated = any(info.estimated for info in infos)
        self.notes = list(dict.fromkeys(info.note for info in infos if info.note))
        sources = {info.source for info in infos}
        self.source = next((source for source in _SOURCES if source in sources), None)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(hosts))}
        self.node_names = list(numbers)
        self.nodes: Ints = np.array([numbers[host] for host in hosts])  # into `node_names`

    @cached_property
    def pid_array(self) -> Ints:
        return np.array(self.pids, np.int64)


class Calls(NamedTuple):
    """What each rank is in now; see CALL in the model."""

    function: Ints  # into `JobView.function_names`, or NO_CALL
    age_s: Floats
    peer: Ints
    group: Ints  # into `JobView.groups`, or NO_GROUP
    sequence: Ints
    calls_made: Floats  # while it was watched


@dataclass(frozen=True, eq=False)
class JobView:
    """Arrays run over the ranks that have been seen, in rank order."""

    number: int  # tells apart jobs that had the same id
    members: JobRanks
    states: str
    witnessed: bool  # False for a job that was over before its nodes' first samples
    function_names: Sequence[str]
    groups: Sequence[RankGroup]
    roles: list[Role]
    calls: Calls
    tables: RankTables
    nccl: NcclView
    _usage: Floats
    _times: RankTimes
    _order: Ints  # the slot of each rank

    @property
    def watched_s(self) -> float:
        return self._times.ended_s

    @property
    def running(self) -> bool:
        """As last reported: the ranks of a node that fell silent stay as they were."""
        return RUNNING in self.states or FINALIZED in self.states

    def shares(self, seconds: float = WINDOW_S) -> Shares:
        """Over the last seconds, or as many of them as history holds."""
        return Shares.of(self._times.gained_us(seconds).take(self._order, axis=0))

    def last_mpi(self, ticks: int) -> Floats:
        """The MPI shares of up to so many rounds, oldest first, by the ranks."""
        return self._times.last_mpi(ticks).take(self._order, axis=1)

    def totals(self) -> Totals:
        elapsed_s, mpi_s, wait_s = self._times.now_us[self._order].T / 1e6
        return Totals(elapsed_s, mpi_s, np.minimum(wait_s, mpi_s))

    def usage(self, name: str) -> Floats:
        """A column of USAGE in the model, over the whole run."""
        return self._usage[:, USAGE.index(name)].take(self._order)


class Report(NamedTuple):
    """One node's sample of its ranks in one job. The ranks with the probe come first."""

    slots: Ints
    states: str
    times_us: Ints
    calls: Ints  # only of the ranks with the probe


class JobHistory:
    """Nodes tick out of step, so history goes by rounds: one ends when each has reported, or one twice."""

    def __init__(self, job: str, number: int, function_names: list[str]) -> None:
        self.id = job
        self.collectives = CollectivesAcrossNodes()
        self.paces = PacesAcrossNodes()
        self.nccl = NcclHistory()
        self.groups: list[RankGroup] = []
        self.times = RankTimeSeries()
        self._number, self._function_names = number, function_names
        self._group_numbers: dict[int, int] = {}
        self._nodes: dict[str, int] = {}
        self._layouts: dict[int, tuple[Sequence[RankInfo], Sequence[RankGroup], Ints]] = {}  # by node
        self._progress = NodeProgress()
        self._witnessed = False
        self._tables = RankTables(function_names, {}, {})
        self._roles: tuple[float, list[Role]] = (-np.inf, [])  # with when they are due again
        self._pending: list[tuple[int, Report]] = []
        self._size = 0
        # A rank keeps the slot in which it arrived, so that a new node moves no history.
        self._slots: dict[int, int] = {}
        self._infos: list[RankInfo] = []
        self._node_of: Ints = np.zeros(0, np.int64)
        self._states = np.zeros(0, "S1")
        self._calls: Ints = np.zeros((0, len(CALL)), np.int64)
        self._first_calls_made: Floats = np.zeros(0)
        self._usage: Floats = np.zeros((0, len(USAGE)))
        self._members: tuple[JobRanks, Ints] | None = None
        self._view: JobView | None = None

    @property
    def running(self) -> bool:
        states = self._states[: len(self._infos)].tobytes()
        return any(state in states for state in _ALIVE)

    def was_another_run(self, infos: Sequence[RankInfo]) -> bool:
        """Whether these ranks are a new job that has got the id of this, finished, one."""
        held = (self._infos[self._slots[info.rank]] if info.rank in self._slots else info for info in infos)
        return not self.running and any(
            (old.pid, old.start_ticks) != (new.pid, new.start_ticks)
            for old, new in zip(held, infos, strict=True)
        )

    def set_layout(
        self, host: str, infos: Sequence[RankInfo], groups: Sequence[RankGroup]
    ) -> tuple[int, Ints, list[int]]:
        """Gives this history's numbers for the node, the ranks and the groups. Ranks left out have ended."""
        if not infos:  # while its ranks are still members of their groups
            self._correct_waiting()
        node = self._nodes.setdefault(host, len(self._nodes))
        numbers = [self._group_numbers.setdefault(group.id, len(self._group_numbers)) for group in groups]
        old_infos, old_groups, slots = self._layouts.get(node, ([], [], np.zeros(0, np.int64)))
        if infos != old_infos:
            slots = self._set_ranks(node, infos, slots)
        if (infos, groups) != (old_infos, old_groups):
            members = []
            for number, group in zip(numbers, groups, strict=True):
                known = self.groups[number] if number < len(self.groups) else group
                self.groups[number : number + 1] = [with_other_nodes(group, known)]
                runs = group.ranges()
                members += [
                    (number, self._slots[i.rank]) for i in infos if any(i.rank in run for run in runs)
                ]
            self.collectives.set_members(node, members, self.groups)
            self._layouts[node], self._view = (infos, groups, slots), None
        return node, slots, numbers

    def _set_ranks(self, node: int, infos: Sequence[RankInfo], old_slots: Ints) -> Ints:
        started = []
        for info in infos:
            slot = self._slots.setdefault(info.rank, len(self._slots))
            old = self._infos[slot] if slot < len(self._infos) else None
            if not old or (old.pid, old.start_ticks, old.source) != (info.pid, info.start_ticks, info.source):
                started.append(slot)
            self._infos[slot : slot + 1] = [info]
            self._size = max(info.size or 0, self._size)
        if started:
            self._start(np.array(started))
        slots = np.array([self._slots[info.rank] for info in infos], np.int64)
        self._node_of[slots] = node
        gone = np.setdiff1d(old_slots[self._node_of[old_slots] == node], slots)
        self._states[gone[np.isin(self._states[gone], _ALIVE)]] = EXITED
        self._calls[gone, :-1] = _IDLE[:-1]
        self._members, self._roles = None, (-np.inf, [])
        return slots

    def _start(self, slots: Ints) -> None:
        self.times.start(slots)
        self._node_of = reset(self._node_of, slots, 0)
        self._states = reset(self._states, slots, RUNNING)
        self._calls = reset(self._calls, slots, _IDLE)
        self._first_calls_made = reset(self._first_calls_made, slots, np.nan)
        self._usage = reset(self._usage, slots, np.nan)

    def begin_report(self, node: int, time: SampleTime, max_rounds: int) -> int:
        """Gives the report's number."""
        progress, self._view = self._progress, None
        # A node that is only catching up with the others starts no round.
        if node in progress.reported and (progress.watched_s > self.times.ended_s or not self.times.past):
            self._end_round(max_rounds)
        self._witnessed = self._witnessed or (time.span_s > 0 and node not in progress.latest)
        progress.add_report(node, time)
        return progress.reports

    def add_tables(self, node: int, tables: NodeTables, elapsed_s: float, slots: Ints, usage: Ints) -> None:
        self._tables.add(node, tables, elapsed_s)
        self._usage[slots] = with_nan(usage)

    def end_report(self, report: Report, max_rounds: int) -> None:
        self._pending.append((self._progress.reports, report))
        self._witnessed = self._witnessed or RUNNING in report.states
        gathering = not self.times.past and len(self._infos) < self._size
        if self._progress.complete and not gathering:
            self._end_round(max_rounds)

    def flush(self) -> None:
        """Copies the pending reports into the arrays, all at once."""
        if not self._pending:
            return
        (numbers, reports), self._pending = zip(*self._pending, strict=True), []
        own_slots, states, times_us, own_calls = zip(*reports, strict=True)
        slots, calls = np.concatenate(own_slots), np.concatenate(own_calls)
        self._states[slots] = np.frombuffer("".join(states).encode(), "S1")
        self.times.add(np.repeat(numbers, list(map(len, states))), slots, with_nan(np.concatenate(times_us)))
        if len(calls) < len(slots):
            slots = np.concatenate([report.slots[: len(report.calls)] for report in reports])
        self._calls[slots] = calls
        self._first_calls_made[slots] = np.fmin(self._first_calls_made[slots], calls[:, -1])

    def _correct_waiting(self) -> None:
        ranks, progress = len(self._infos), self._progress
        all_reported = len(progress.latest) == len(self._nodes) and ranks >= self._size
        for corrections in (
            self.collectives.compare(progress, ranks),
            self.paces.compare(progress, self._node_of[:ranks], all_reported),
        ):
            if corrections and len(corrections.reports):
                self.times.correct(corrections)

    def _end_round(self, max_rounds: int) -> None:
        self.flush()
        self._correct_waiting()
        self.times.end_round(self._progress.watched_s, self._progress.reports, max_rounds)
        self._progress.begin_round()

    def forget_rounds(self) -> None:
        if self.times.past:
            self.times.past, self._view = [], None

    def freeze(self) -> JobView:
        if self._view is None:
            self._correct_waiting()
            members, order = self._members = self._members or self._sorted_members()
            function, age_us, peer, group, sequence, calls_made = self._calls.take(order, axis=0).T
            calls = Calls(
                function, age_us / 1e6, peer, group, sequence, calls_made - self._first_calls_made[order]
            )
            self._view = JobView(
                number=self._number,
                members=members,
                states=self._states[order].tobytes().decode(),
                witnessed=self._witnessed,
                function_names=tuple(self._function_names),
                groups=tuple(self.groups),
                roles=self._current_roles(members),
                calls=calls,
                tables=self._tables.copy(),
                nccl=self.nccl.freeze(self.collectives.found_us),
                _usage=self._usage.copy(),
                _times=self.times.freeze(),
                _order=order,
            )
        return self._view

    def _sorted_members(self) -> tuple[JobRanks, Ints]:
        order, names = np.argsort(np.array(list(self._slots), np.int64)), list(self._nodes)
        infos = [self._infos[slot] for slot in order.tolist()]
        return JobRanks(infos, [names[node] for node in self._node_of[order].tolist()]), order

    def _current_roles(self, members: JobRanks) -> list[Role]:
        """A rank's pattern of calls forms early, so it is looked at ever less often, and again at the end."""
        watched_s = self.times.ended_s
        if watched_s >= self._roles[0] or not self.running:
            found = roles(
                [info.program for info in members.infos], *self._tables.calls_by_rank(members.ranks)
            )
            self._roles = watched_s + min(watched_s / 4, ROLES_EVERY_S), found
        return self._roles[1]
