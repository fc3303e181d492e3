"""Sorts each node's ranks into jobs, which span nodes."""

from typing import NamedTuple

import numpy as np

from nvtop_py.analysis.moment import Moment
from nvtop_py.analysis.ranks.job_history import JobHistory
from nvtop_py.analysis.ranks.tables import NodeTables
from nvtop_py.analysis.ring import Floats, Ints
from nvtop_py.model.ranks import (
    CALL,
    COVERED,
    ENTERED,
    FUNCTION,
    INSTANCE,
    NO_CALL,
    NO_GROUP,
    PACE,
    PEER,
    SIZE,
    TIMES,
    USAGE,
    RankLayout,
    RankSample,
)

# Finished jobs kept for reports. The newest few always stay; of the rest, the smallest go first.
FINISHED_KEPT = 200
NEWEST_KEPT = 8
_SIZE_CLASSES = 128


class _Part(NamedTuple):
    """One job's ranks on one node."""

    job: JobHistory
    node: int
    places: Ints  # in the node's layout
    slots: Ints  # in the job's history


class _Numbering(NamedTuple):
    """From a node's layout to the histories. The last entry of `functions` and `teams` stands for none."""

    parts: list[_Part]
    functions: Ints
    teams: Ints
    ranks: Ints
    part_of_team: Ints
    part_of_place: Ints


def _rows(values: tuple[int, ...] | None, columns: tuple[str, ...]) -> Ints:
    return np.fromiter(values or (), np.int64, len(values or ())).reshape(-1, len(columns))


def _with_nan(values: Ints) -> Floats:
    return np.where(values < 0, np.nan, values)


def _renumbered(rows: Ints, part_of: Ints, part: int, *numberings: Ints) -> Ints:
    """A part's rows, with their leading columns translated."""
    if not len(rows):
        return rows
    chosen: Ints = rows.compress(part_of[rows[:, 0]] == part, 0)
    if chosen[:, : len(numberings)].min(initial=0) < 0:
        raise ValueError("a negative index")
    for column, numbering in enumerate(numberings):
        chosen[:, column] = numbering[chosen[:, column]]
    return chosen


class RankHistory:
    def __init__(self) -> None:
        self.layouts: dict[str, RankLayout] = {}  # by node
        self._by_id: dict[str, JobHistory] = {}
        self._jobs: list[JobHistory] = []
        self._function_names: list[str] = []
        self._function_numbers: dict[str, int] = {}
        self._numberings: dict[str, _Numbering] = {}

    def job(self, job_id: str) -> JobHistory | None:
        return self._by_id.get(job_id)

    def running(self) -> list[JobHistory]:
        return [job for job in self._jobs if job.running]

    def every_job(self) -> list[JobHistory]:
        """Finished ones too, oldest first."""
        return list(self._jobs)

    def arrange(self, node: str, layout: RankLayout) -> None:
        previous = self._numberings.pop(node, None)
        self.layouts[node] = layout
        for name in layout.functions:
            if self._function_numbers.setdefault(name, len(self._function_names)) == len(
                self._function_names
            ):
                self._function_names.append(name)
        functions = np.array([*(self._function_numbers[name] for name in layout.functions), NO_CALL])
        ranks = np.array([info.rank for info in layout.ranks], np.int64)
        teams, part_of_team = np.full(len(layout.teams) + 1, NO_GROUP), np.full(len(layout.teams), -1)
        numbering = _Numbering([], functions, teams, ranks, part_of_team, np.zeros_like(ranks))
        places_by_job: dict[str, list[int]] = {}
        for place, info in enumerate(layout.ranks):
            places_by_job.setdefault(info.job, []).append(place)
        for job_id, places in places_by_job.items():
            self._add_part(node, layout, numbering, job_id, places)
        for part in previous.parts if previous else ():
            if part.job.id not in places_by_job:
                part.job.arrange(node, (), ())
        self._numberings[node] = numbering
        self._forget_old_jobs()

    def _add_part(
        self, node: str, layout: RankLayout, into: _Numbering, job_id: str, places: list[int]
    ) -> None:
        infos = [layout.ranks[place] for place in places]
        job = self._by_id.get(job_id)
        if job is None or job.was_another_run(infos):
            job = self._by_id[job_id] = JobHistory(job_id, self._function_names)
            self._jobs.append(job)
        own_teams = [index for index, team in enumerate(layout.teams) if team.job == job_id]
        number, slots, into.teams[own_teams] = job.arrange(node, infos, [layout.teams[i] for i in own_teams])
        into.part_of_team[own_teams] = into.part_of_place[places] = len(into.parts)
        into.parts.append(_Part(job, number, np.array(places), slots))

    def _forget_old_jobs(self) -> None:
        older = [job for job in self._jobs if not job.running][:-NEWEST_KEPT]
        for job in older:
            job.rounds.past.clear()
        if (excess := len(older) + NEWEST_KEPT - FINISHED_KEPT) > 0:
            for job in sorted(older, key=lambda job: float(np.nansum(job.totals().elapsed_s)))[:excess]:
                self._jobs.remove(job)
                if self._by_id.get(job.id) is job:
                    del self._by_id[job.id]

    def add(self, moment: Moment, sample: RankSample) -> None:
        numbering = self._numberings.get(moment.node)
        if numbering is None or not (numbering.parts or sample.states):
            return
        times = _with_nan(_rows(sample.times, TIMES))
        states = np.frombuffer(sample.states.encode("ascii"), "S1")
        if not len(times) == len(states) == len(numbering.ranks):
            raise ValueError(f"{len(times)} ranks for {len(numbering.ranks)}")
        calls = _rows(sample.calls, CALL)
        calls[:, 0], calls[:, 3] = numbering.functions[calls[:, 0]], numbering.teams[calls[:, 3]]
        for index, (job, node, places, slots) in enumerate(numbering.parts):
            report = job.begin_report(node, moment)
            if sample.covered or sample.paces:
                unheard = job.rounds.unheard_share(slots, times[places]) if moment.greeted else 1.0
                _add_waiting(numbering, index, sample, report, unheard)
            job.note_times(slots, states[places].tobytes(), times[places])
            probed = places.searchsorted(len(calls))
            job.note_calls(slots[:probed], calls[places[:probed]])
            if sample.functions is not None:
                _add_tables(numbering, index, sample)
            job.end_report()


def _add_waiting(numbering: _Numbering, index: int, sample: RankSample, report: int, unheard: float) -> None:
    """Only the `unheard` share counts: a collector that was started again tells of the whole run again."""
    job, node, _, _ = numbering.parts[index]
    if sample.covered:
        covered, instances = (
            _renumbered(rows, numbering.part_of_team, index, numbering.teams)
            for rows in (_rows(sample.covered, COVERED), _rows(sample.instances, INSTANCE))
        )
        if len(covered):
            instances[:, -1] = instances[:, -1] * unheard
            job.collectives.add(node, report, covered, instances)
    if sample.paces:
        by_function = (numbering.part_of_place, index, numbering.ranks, numbering.functions[:-1])
        paces = _renumbered(_rows(sample.paces, PACE), *by_function)
        paces[:, 2] += paces[:, 1] * _SIZE_CLASSES
        paces[:, -1] = paces[:, -1] * unheard
        job.paces.add(node, report, paces[:, 2:])


def _add_tables(numbering: _Numbering, index: int, sample: RankSample) -> None:
    job, node, places, slots = numbering.parts[index]
    by_rank = (numbering.part_of_place, index, numbering.ranks)
    tables = NodeTables(
        _renumbered(_rows(sample.functions, FUNCTION), *by_rank, numbering.functions[:-1]),
        _renumbered(_rows(sample.sizes, SIZE), *by_rank, numbering.functions[:-1]),
        _renumbered(_rows(sample.peers, PEER), *by_rank),
        _renumbered(_rows(sample.entered, ENTERED), *by_rank, numbering.teams[:-1]),
    )
    job.tables.add(node, tables, max(sample.times[len(TIMES) * place] for place in places) / 1e6)
    usage = _with_nan(_rows(sample.usage, USAGE))
    probed = places.searchsorted(len(usage))
    job.note_usage(slots[:probed], usage[places[:probed]])
