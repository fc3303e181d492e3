"""The ranks of one job, across its nodes: their history, and its frozen view."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from nvtop_py.core.arrays import Floats, Ints, ints, reset, with_nan
from nvtop_py.core.node import SampleTime
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.window import Since
from nvtop_py.model.ranks import (
    CALL,
    EXITED,
    FINALIZED,
    NO_CALL,
    NO_GROUP,
    NO_PEER,
    RUNNING,
    TIMES,
    USAGE,
    RankGroup,
    RankInfo,
    RankOrigin,
)
from nvtop_py.nccl.history import NcclHistory, NcclView, with_other_nodes
from nvtop_py.ranks.history.members import JobRanks, RankSlots
from nvtop_py.ranks.history.progress import NodeProgress
from nvtop_py.ranks.history.roles import Role, roles
from nvtop_py.ranks.history.tables import NodeTables, RankTables
from nvtop_py.ranks.history.times import RankTimes, RankTimeSeries, Shares, Totals
from nvtop_py.ranks.history.waiting import CollectivesAcrossNodes, PacesAcrossNodes

ROLES_EVERY_S = 30.0
_NEARLY_AN_INTERVAL = 0.9  # ticks jitter
_IDLE = (NO_CALL, 0, NO_PEER, NO_GROUP, 0, 0)
_ALIVE = (RUNNING.encode(), FINALIZED.encode())


class Calls(Struct, frozen=True):
    """What each rank is in now; see CALL in the model."""

    function: Ints  # into `JobView.function_names`, or NO_CALL
    age_s: Floats
    peer: Ints
    group: Ints  # into `JobView.groups`, or NO_GROUP
    sequence: Ints
    calls_made: Floats  # while it was watched


class JobView(Struct, frozen=True, dict=True, eq=False, weakref=True):
    """Arrays run over the ranks that have been seen, in rank order."""

    number: int  # tells apart jobs that had the same id
    members: JobRanks
    states: str
    witnessed: bool  # False for a job that was over before its nodes' first samples
    began_unwatched: bool  # its counters may have been running before its nodes were watched
    function_names: Sequence[str]
    groups: Sequence[RankGroup]
    roles: list[Role]
    calls: Calls
    tables: RankTables
    nccl: NcclView
    _usage: Floats
    _times: RankTimes

    @property
    def watched_s(self) -> float:
        return self._times.ended_s

    @property
    def running(self) -> bool:
        """It goes by the last reports, so the ranks of a node that fell silent stay as they were."""
        return RUNNING in self.states or FINALIZED in self.states

    def shares(self, seconds: float = WINDOW_S) -> Shares:
        """They cover the last seconds, or as many of them as history holds."""
        return self.totals("recently", seconds).shares()

    def last_mpi(self, ticks: int) -> Floats:
        """Returns the MPI shares of up to so many rounds, oldest first, by the ranks."""
        return self._times.last_mpi(ticks).take(self.members.slots, axis=1)

    def totals(self, since: Since = "start", seconds: float = WINDOW_S) -> Totals:
        elapsed_s, mpi_s, wait_s = (
            self._times.gained_us(since, seconds).take(self.members.slots, axis=0).T / 1e6
        )
        return Totals(elapsed_s, mpi_s, np.clip(wait_s, 0, mpi_s))

    def usage(self, name: str) -> Floats:
        """A column of USAGE in the model, over the whole run."""
        return self._usage[:, USAGE.index(name)].take(self.members.slots)

    def less(self, times_us: Ints, functions: Ints) -> "JobView":
        """Takes TIMES off each rank's totals, and FUNCTION rows off its tables."""
        now_us = self._times.now_us.copy()
        now_us[self.members.slots] -= times_us
        return replace(self, tables=self.tables.less(functions), _times=self._times._replace(now_us=now_us))


class RankReport(NamedTuple):
    """One node's sample of its ranks in one job. The ranks with the probe come first."""

    slots: Ints
    states: str
    times_us: Sequence[int]  # TIMES for each rank
    calls: Sequence[int]  # CALL for each rank with the probe
    functions: Ints  # from the node's numbers to the job's; the last entry stands for none
    groups: Ints


def _process(info: RankInfo | None) -> tuple[int, int, RankOrigin] | None:
    return (info.pid, info.start_ticks, info.source) if info else None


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
        self._layouts: dict[int, tuple[Sequence[RankInfo], Sequence[RankGroup], Ints]] = {}  # by node
        self._progress = NodeProgress()
        self._witnessed = False
        self._began_unwatched: bool | None = None  # not known until something has timed a rank
        self._tables = RankTables(function_names)
        self._roles: tuple[float, list[Role]] = (-np.inf, [])  # with when they are due again
        self._pending: list[tuple[int, RankReport]] = []
        self._size = 0
        self._ranks = RankSlots()  # the arrays below run over its slots
        self._states = np.zeros(0, "S1")
        self._calls: Ints = np.zeros((0, len(CALL)), np.int64)
        self._first_calls_made: Floats = np.zeros(0)
        self._usage: Floats = np.zeros((0, len(USAGE)))
        self._members: JobRanks | None = None
        self._view: JobView | None = None

    @property
    def running(self) -> bool:
        states = self._states[: len(self._ranks.infos)].tobytes()
        return any(state in states for state in _ALIVE)

    def was_another_run(self, infos: Sequence[RankInfo]) -> bool:
        """Tells whether these ranks are a new job that has got the id of this, finished, one."""
        held = (self._ranks.info(info.rank) or info for info in infos)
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
        node = self._ranks.node(host)
        numbers = [self._group_numbers.setdefault(group.id, len(self._group_numbers)) for group in groups]
        old_infos, old_groups, slots = self._layouts.get(node, ([], [], np.zeros(0, np.int64)))
        if infos != old_infos:
            slots = self._set_ranks(host, infos, slots)
        if (infos, groups) != (old_infos, old_groups):
            members = []
            for number, group in zip(numbers, groups, strict=True):
                known = self.groups[number] if number < len(self.groups) else group
                self.groups[number : number + 1] = [with_other_nodes(group, known)]
                runs = group.ranges()
                members += [
                    (number, self._ranks.by_rank[i.rank]) for i in infos if any(i.rank in run for run in runs)
                ]
            self.collectives.set_members(node, members, self.groups)
            self._layouts[node], self._view = (infos, groups, slots), None
        return node, slots, numbers

    def _set_ranks(self, host: str, infos: Sequence[RankInfo], old_slots: Ints) -> Ints:
        started = [_process(self._ranks.info(info.rank)) != _process(info) for info in infos]
        slots = self._ranks.add(host, infos)
        self._size = max([self._size, *(info.size or 0 for info in infos)])
        if any(started):
            self._start(slots[started])
        gone = np.setdiff1d(old_slots[self._ranks.node_of[old_slots] == self._ranks.node(host)], slots)
        self._states[gone[np.isin(self._states[gone], _ALIVE)]] = EXITED
        self._calls[gone, :-1] = _IDLE[:-1]
        self._members = None
        return slots

    def _start(self, slots: Ints) -> None:
        self.times.start(slots)
        self._roles = -np.inf, []
        self._states = reset(self._states, slots, RUNNING)
        self._calls = reset(self._calls, slots, _IDLE)
        self._first_calls_made = reset(self._first_calls_made, slots, np.nan)
        self._usage = reset(self._usage, slots, np.nan)

    def begin_report(self, node: int, time: SampleTime, max_rounds: int) -> int:
        """Gives the report's number."""
        progress, self._view = self._progress, None
        # A node that is only catching up with the others, or sends an extra sample, starts no round.
        if (first_s := progress.reported.get(node)) is not None:
            lasted = time.watched_s - first_s >= _NEARLY_AN_INTERVAL * time.interval_s
            if (lasted and progress.watched_s > self.times.ended_s) or not self.times.past:
                self._end_round(max_rounds)
        self._witnessed = self._witnessed or (time.span_s > 0 and node not in progress.latest)
        progress.add_report(node, time)
        return progress.reports

    def add_tables(self, node: int, tables: NodeTables, slots: Ints, usage: Ints) -> None:
        self._tables.add(node, tables)
        self._usage[slots] = with_nan(usage)

    def end_report(self, report: RankReport, time: SampleTime, max_rounds: int) -> None:
        if self._began_unwatched is None and (elapsed_us := max(report.times_us[:: len(TIMES)])) > 0:
            self._began_unwatched = bool(elapsed_us / 1e6 > time.watched_s)
        self._pending.append((self._progress.reports, report))
        self._witnessed = self._witnessed or RUNNING in report.states
        gathering = not self.times.past and len(self._ranks.infos) < self._size
        if self._progress.complete and not gathering:
            self._end_round(max_rounds)

    def flush(self) -> None:
        """Copies the pending reports into the arrays, all at once."""
        if not self._pending:
            return
        (numbers, reports), self._pending = zip(*self._pending, strict=True), []
        own_slots, states, times_us, own_calls, functions, groups = zip(*reports, strict=True)
        slots, calls = np.concatenate(own_slots), ints(*own_calls).reshape(-1, len(CALL))
        self._states[slots] = np.frombuffer("".join(states).encode(), "S1")
        times = with_nan(ints(*times_us)).reshape(len(slots), -1)
        self.times.add(np.repeat(numbers, list(map(len, states))), slots, times)
        probed = [len(own) // len(CALL) for own in own_calls]
        if len(calls) < len(slots):
            slots = np.concatenate([own[:count] for own, count in zip(own_slots, probed, strict=True)])
        for column, numberings in ((CALL.index("function"), functions), (CALL.index("group"), groups)):
            # Where the numberings are joined, -1 finds the last entry of the one before, which is "none" too.
            starts = np.repeat([0, *accumulate(map(len, numberings[:-1]))], probed)
            calls[:, column] = np.concatenate(numberings)[starts + calls[:, column]]
        self._calls[slots] = calls
        self._first_calls_made[slots] = np.fmin(self._first_calls_made[slots], calls[:, -1])

    def _correct_waiting(self) -> None:
        ranks, progress = len(self._ranks.infos), self._progress
        all_reported = len(progress.latest) == len(self._ranks.nodes) and ranks >= self._size
        for corrections in (
            self.collectives.compare(progress, ranks),
            self.paces.compare(progress, self._ranks.node_of, all_reported),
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
            members = self._members = self._members or JobRanks(self._ranks)
            order = members.slots
            function, age_us, peer, group, sequence, calls_made = self._calls.take(order, axis=0).T
            calls = Calls(
                function, age_us / 1e6, peer, group, sequence, calls_made - self._first_calls_made[order]
            )
            self._view = JobView(
                number=self._number,
                members=members,
                states=self._states[order].tobytes().decode(),
                witnessed=self._witnessed,
                began_unwatched=self._began_unwatched is not False,
                function_names=tuple(self._function_names),
                groups=tuple(self.groups),
                # An NCCL job's ranks are compared by their communicators instead.
                roles=[] if members.source == "nccl" else self._current_roles(members),
                calls=calls,
                tables=self._tables.copy(),
                nccl=self.nccl.freeze(self.collectives.totals_us),
                _usage=self._usage.copy(),
                _times=self.times.freeze(),
            )
        return self._view

    def _current_roles(self, members: JobRanks) -> list[Role]:
        """A rank's pattern of calls forms early, so it is looked at ever less often, and again at the end."""
        watched_s = self.times.ended_s
        if watched_s >= self._roles[0] or not self.running:
            programs = [info.program for info in members.infos] if len(members.programs) > 1 else []
            found = roles(programs, *self._tables.calls_by_rank(members.ranks))
            self._roles = watched_s + min(watched_s / 4, ROLES_EVERY_S), found
        return self._roles[1]
