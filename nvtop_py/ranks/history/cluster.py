"""Sorts each node's ranks into jobs, and translates the node's numbers into the job's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from nvtop_py.core.arrays import Ints, ints, with_nan
from nvtop_py.core.node import Batch, NodeStatus, SampleTime
from nvtop_py.model.ranks import (
    CALL,
    COVERED,
    ENTERED,
    FUNCTION,
    HIDDEN_JOB,
    INSTANCE,
    LAUNCH,
    NO_CALL,
    NO_GROUP,
    PACE,
    PEER,
    RUNNING_KERNEL,
    SENT,
    SERIES_TOTAL,
    SIZE,
    TIMES,
    USAGE,
    RankLayout,
    RankSample,
)
from nvtop_py.nccl.history import NcclTables
from nvtop_py.ranks.history.job import JobHistory, JobView, Report
from nvtop_py.ranks.history.tables import NodeTables

MAX_ROUNDS = 200
ROUNDS_MIB = 24  # over all ranks of the cluster
# Finished jobs are kept for reports. The newest few always stay; of the rest, the smallest go first.
FINISHED_KEPT = 200
NEWEST_KEPT = 8
_SIZE_CLASSES = 128


class _Part(NamedTuple):
    """One job's ranks on one node."""

    job: JobHistory
    node: int
    indices: Ints  # in the node's layout
    slots: Ints  # in the job's history


class _Numbering(NamedTuple):
    """From a node's layout to the histories. The last entry of `functions` and `groups` stands for none."""

    parts: list[_Part]
    functions: Ints
    groups: Ints
    ranks: Ints
    part_of_group: Ints
    part_of_rank: Ints
    series: Ints
    part_of_series: Ints


def _rows(values: tuple[int, ...] | None, columns: tuple[str, ...]) -> Ints:
    return ints(values or ()).reshape(-1, len(columns))


def _chosen(values: tuple[int, ...], columns: tuple[str, ...], rows: list[int]) -> tuple[int, ...]:
    return tuple(value for row in rows for value in values[row * len(columns) : (row + 1) * len(columns)])


def _renumbered(rows: Ints, part_of: Ints, part: int, *numberings: Ints) -> Ints:
    """One part's rows, with their leading columns translated."""
    chosen: Ints = rows.compress(part_of[rows[:, 0]] == part, 0) if part or part_of.any() else rows
    for column, numbering in enumerate(numberings):
        chosen[:, column] = numbering[chosen[:, column]]
    return chosen


class ClusterRanks(NamedTuple):
    jobs: Sequence[JobView]  # finished ones too, oldest first

    def running(self) -> list[JobView]:
        return [job for job in self.jobs if job.running]

    def job(self, job_id: str) -> JobView | None:
        """The newest that has this id."""
        return next((job for job in reversed(self.jobs) if job.members.id == job_id), None)


class RankHistory:
    def __init__(self, min_ticks: int) -> None:
        self._min_rounds = min_ticks
        self._by_id: dict[str, JobHistory] = {}
        self._jobs: list[JobHistory] = []
        self._started = self._ranks = 0  # how many jobs there have been, and how many ranks there are
        self._function_names: list[str] = []
        self._function_numbers: dict[str, int] = {}
        self._numberings: dict[int, _Numbering] = {}

    def set_layout(self, node: NodeStatus, layout: RankLayout) -> None:
        for name in layout.functions:
            if name not in self._function_numbers:
                self._function_numbers[name] = len(self._function_names)
                self._function_names.append(name)
        numbering = _Numbering(
            parts=[],
            functions=np.array([*(self._function_numbers[name] for name in layout.functions), NO_CALL]),
            groups=np.full(len(layout.teams) + 1, NO_GROUP),
            ranks=np.array([info.rank for info in layout.ranks], np.int64),
            part_of_group=np.full(len(layout.teams), -1),
            part_of_rank=np.zeros(len(layout.ranks), np.int64),
            series=np.zeros(len(layout.series), np.int64),
            part_of_series=np.full(len(layout.series), -1),
        )
        indices_by_job: dict[str, list[int]] = {}
        for index, info in enumerate(layout.ranks):
            indices_by_job.setdefault(info.job, []).append(index)
        for job_id, indices in indices_by_job.items():
            self._add_part(node.name, layout, numbering, job_id, indices)
        previous, self._numberings[node.index] = self._numberings.get(node.index), numbering
        for part in previous.parts if previous else ():
            if part.job.id not in indices_by_job:
                part.job.set_layout(node.name, [], [])
        self._ranks += len(layout.ranks) - (len(previous.ranks) if previous else 0)

    def _add_part(
        self, host: str, layout: RankLayout, into: _Numbering, job_id: str, indices: list[int]
    ) -> None:
        infos = [layout.ranks[index] for index in indices]
        job = self._by_id.get(job_id)
        if job is None or job.was_another_run(infos):
            self._forget_old_jobs()
            self._started += 1
            job = self._by_id[job_id] = JobHistory(job_id, self._started, self._function_names)
            self._jobs.append(job)
        own = [index for index, group in enumerate(layout.teams) if group.job == job_id]
        node, slots, into.groups[own] = job.set_layout(host, infos, [layout.teams[index] for index in own])
        into.part_of_group[own] = into.part_of_rank[indices] = len(into.parts)
        for index, series in enumerate(layout.series):
            if layout.teams[series.group].job == job_id:
                in_job = series.compared_as in own
                renumbered = structs.replace(
                    series,
                    group=int(into.groups[series.group]),
                    function=int(into.functions[series.function]),
                    compared_as=int(into.groups[series.compared_as]) if in_job else NO_GROUP,
                )
                into.series[index], into.part_of_series[index] = job.nccl.number(renumbered), len(into.parts)
        into.parts.append(_Part(job, node, np.array(indices), slots))

    def _forget_old_jobs(self) -> None:
        older = [job for job in self._jobs if not job.running][:-NEWEST_KEPT]
        for job in older:
            job.forget_rounds()
        if (excess := len(older) + NEWEST_KEPT - FINISHED_KEPT) > 0:
            for job in sorted(older, key=lambda job: float(np.nansum(job.freeze().totals().elapsed_s)))[
                :excess
            ]:
                self._jobs.remove(job)
                if self._by_id.get(job.id) is job:
                    del self._by_id[job.id]

    def ingest(self, batch: Batch[RankSample]) -> None:
        affordable = ROUNDS_MIB * 2**20 // (8 * len(TIMES) * max(self._ranks, 1))
        rounds, jobs = min(max(affordable, self._min_rounds), MAX_ROUNDS), set()
        for time, sample in zip(batch.times, batch.samples, strict=True):
            if sample.states:
                numbering = self._numberings[time.node]
                _ingest(numbering, time, sample, rounds)
                jobs.update([part.job for part in numbering.parts])
        for job in jobs:
            job.flush()

    def freeze(self, nodes: int) -> ClusterRanks:
        return ClusterRanks([job.freeze() for job in self._jobs if not job.id.startswith(HIDDEN_JOB)])


def _ingest(numbering: _Numbering, time: SampleTime, sample: RankSample, max_rounds: int) -> None:
    for part, (job, node, indices, slots) in enumerate(numbering.parts):
        states, times_us, calls = sample.states, sample.times, sample.calls
        if len(numbering.parts) > 1:
            own = indices.tolist()
            states = "".join([states[index] for index in own])
            times_us, calls = _chosen(times_us, TIMES, own), _chosen(calls, CALL, own)
        report = Report(slots, states, times_us, calls, numbering.functions, numbering.groups)
        number = job.begin_report(node, time, max_rounds)
        if sample.covered or sample.paces:
            # A collector that was started again reports the whole run again, and only the new part counts.
            new = (
                job.times.unreported_share(slots, with_nan(_rows(times_us, TIMES)))
                if time.after_hello
                else 1.0
            )
            _add_waiting(numbering, part, sample, number, new)
        if sample.kernels or job.nccl.kernels:
            job.nccl.kernels[node] = _in_groups(numbering, part, _rows(sample.kernels, RUNNING_KERNEL))
        if sample.functions is not None:
            elapsed_s = ints(times_us[:: len(TIMES)]).max() / 1e6
            _add_tables(numbering, part, sample, elapsed_s)
            if sample.launched is not None:
                _add_nccl_tables(numbering, part, sample, elapsed_s, time.viewer_s)
        job.end_report(report, max_rounds)


def _add_waiting(numbering: _Numbering, part: int, sample: RankSample, report: int, share: float) -> None:
    job, node, _, _ = numbering.parts[part]
    if sample.covered:
        covered, instances = (
            _renumbered(rows, numbering.part_of_group, part, numbering.groups)
            for rows in (_rows(sample.covered, COVERED), _rows(sample.instances, INSTANCE))
        )
        if len(covered):
            instances[:, -1] = instances[:, -1] * share
            job.collectives.add(node, report, covered, instances)
    if sample.paces:
        paces = _renumbered(
            _rows(sample.paces, PACE), numbering.part_of_rank, part, numbering.ranks, numbering.functions
        )
        paces[:, 2] += paces[:, 1] * _SIZE_CLASSES
        paces[:, -1] = paces[:, -1] * share
        job.paces.add(node, report, paces[:, 2:])


def _add_tables(numbering: _Numbering, part: int, sample: RankSample, elapsed_s: float) -> None:
    job, node, indices, slots = numbering.parts[part]
    by_rank = (numbering.part_of_rank, part, numbering.ranks)
    tables = NodeTables(
        _renumbered(_rows(sample.functions, FUNCTION), *by_rank, numbering.functions),
        _renumbered(_rows(sample.sizes, SIZE), *by_rank, numbering.functions),
        _renumbered(_rows(sample.peers, PEER), *by_rank),
        _renumbered(_rows(sample.entered, ENTERED), *by_rank, numbering.groups),
    )
    usage = _rows(sample.usage, USAGE)
    probed = indices.searchsorted(len(usage))
    job.add_tables(node, tables, elapsed_s, slots[:probed], usage[indices[:probed]])


def _in_groups(numbering: _Numbering, part: int, rows: Ints) -> Ints:
    """One part's rows that begin with a rank and a group, with both translated."""
    rows = rows[numbering.part_of_group[rows[:, 1]] == part]
    return _renumbered(rows, numbering.part_of_rank, part, numbering.ranks, numbering.groups)


def _add_nccl_tables(
    numbering: _Numbering, part: int, sample: RankSample, elapsed_s: float, viewer_s: float
) -> None:
    job, node, _, _ = numbering.parts[part]
    series = _rows(sample.series, SERIES_TOTAL)
    series = series[numbering.part_of_series[series[:, 1]] == part]
    series = _renumbered(series, numbering.part_of_rank, part, numbering.ranks, numbering.series)
    sent = _in_groups(numbering, part, _rows(sample.sent, SENT))
    launched, mismatched = (
        _in_groups(numbering, part, _rows(rows, LAUNCH)) for rows in (sample.launched, sample.mismatched)
    )
    for rows in (launched, mismatched):
        rows[:, LAUNCH.index("function")] = numbering.functions[rows[:, LAUNCH.index("function")]]
    job.nccl.add_tables(
        node, NcclTables(series, sent, launched, mismatched, elapsed_s, viewer_s, job.collectives.totals_us)
    )
