"""Sorts each node's ranks into jobs, and translates the node's numbers into the job's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Ints, ints, with_nan
from nvtop_py.core.grouping import grouped
from nvtop_py.core.node import Batch, NodeStatus, SampleTime
from nvtop_py.model.ranks import (
    CALL,
    COVERED,
    ENTERED,
    FUNCTION,
    HIDDEN_JOB,
    INSTANCE,
    NO_CALL,
    PACE,
    PEER,
    SIZE,
    TIMES,
    USAGE,
    RankLayout,
    RankSample,
)
from nvtop_py.ranks.history.job import JobHistory, JobView, RankReport
from nvtop_py.ranks.history.numbering import Numbering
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
    numbering: Numbering


def _chosen(values: tuple[int, ...], columns: tuple[str, ...], rows: list[int]) -> tuple[int, ...]:
    return tuple(value for row in rows for value in values[row * len(columns) : (row + 1) * len(columns)])


class ClusterRanks(Struct, frozen=True):
    jobs: Sequence[JobView]  # finished ones too, oldest first
    forgotten: int  # how many finished jobs have made way for others

    def running(self) -> list[JobView]:
        return [job for job in self.jobs if job.running]

    def job(self, job_id: str) -> JobView | None:
        """Returns the newest that has this id."""
        return next((job for job in reversed(self.jobs) if job.members.id == job_id), None)


class RankHistory:
    def __init__(self, min_ticks: int) -> None:
        self._min_rounds = min_ticks
        self._by_id: dict[str, JobHistory] = {}
        self._jobs: list[JobHistory] = []
        self._started = self._ranks = 0  # how many jobs there have been, and how many ranks there are
        self._function_names: list[str] = []
        self._function_numbers: dict[str, int] = {}
        self._parts: dict[int, list[_Part]] = {}  # by node

    def set_layout(self, node: NodeStatus, layout: RankLayout) -> None:
        for name in layout.functions:
            if name not in self._function_numbers:
                self._function_numbers[name] = len(self._function_names)
                self._function_names.append(name)
        functions = np.array([*(self._function_numbers[name] for name in layout.functions), NO_CALL])
        indices_by_job = grouped((info.job, index) for index, info in enumerate(layout.ranks))
        previous = self._parts.get(node.index, [])
        self._parts[node.index] = [
            self._part(node.name, layout, functions, job_id, indices)
            for job_id, indices in indices_by_job.items()
        ]
        for part in previous:
            if part.job.id not in indices_by_job:
                part.job.set_layout(node.name, [], [])
        self._ranks += len(layout.ranks) - sum(len(part.indices) for part in previous)

    def _part(self, host: str, layout: RankLayout, functions: Ints, job_id: str, indices: list[int]) -> _Part:
        infos = [layout.ranks[index] for index in indices]
        job = self._by_id.get(job_id)
        if job is None or job.was_another_run(infos):
            self._forget_old_jobs()
            self._started += 1
            job = self._by_id[job_id] = JobHistory(job_id, self._started, self._function_names)
            self._jobs.append(job)
        groups = {index: group for index, group in enumerate(layout.teams) if group.job == job_id}
        node, slots, numbers = job.set_layout(host, infos, list(groups.values()))
        numbering = Numbering({"function": functions}, {})
        numbering.add_column("index", len(layout.ranks), {i: layout.ranks[i].rank for i in indices})
        numbering.add_column("group", len(layout.teams), dict(zip(groups, numbers, strict=True)))
        job.nccl.set_layout(layout, numbering)
        return _Part(job, node, np.array(indices), slots, numbering)

    def _forget_old_jobs(self) -> None:
        older = [job for job in self._jobs if not job.running][:-NEWEST_KEPT]
        for job in older:
            job.forget_rounds()
        if (excess := len(older) + NEWEST_KEPT - FINISHED_KEPT) > 0:
            older.sort(key=lambda job: float(np.nansum(job.freeze().totals().elapsed_s)))
            for job in older[:excess]:
                self._jobs.remove(job)
                if self._by_id.get(job.id) is job:
                    del self._by_id[job.id]

    def ingest(self, batch: Batch[RankSample]) -> None:
        affordable = ROUNDS_MIB * 2**20 // (8 * len(TIMES) * max(self._ranks, 1))
        rounds, jobs = min(max(affordable, self._min_rounds), MAX_ROUNDS), set()
        for time, sample in zip(batch.times, batch.samples, strict=True):
            parts = self._parts[time.node] if sample.states else []
            for part in parts:
                _ingest(part, len(parts) == 1, time, sample, rounds)
                jobs.add(part.job)
        for job in jobs:
            job.flush()

    def freeze(self, nodes: int) -> ClusterRanks:
        return ClusterRanks(
            [job.freeze() for job in self._jobs if not job.id.startswith(HIDDEN_JOB)],
            self._started - len(self._jobs),
        )


def _ingest(part: _Part, alone: bool, time: SampleTime, sample: RankSample, max_rounds: int) -> None:
    job, node, indices, slots, numbering = part
    states, times_us, calls = sample.states, sample.times, sample.calls
    if not alone:
        own = indices.tolist()
        states = "".join([states[index] for index in own])
        times_us, calls = _chosen(times_us, TIMES, own), _chosen(calls, CALL, own)
    number = job.begin_report(node, time, max_rounds)
    if sample.covered or sample.paces:
        new = 1.0
        if time.after_hello:  # a collector that was started again reports the whole run again
            new = job.times.unreported_share(slots, with_nan(ints(times_us)).reshape(-1, len(TIMES)))
        _add_waiting(part, sample, number, new)
    job.nccl.add_kernels(node, sample, numbering)
    if sample.functions is not None:
        elapsed_s = float(ints(times_us[:: len(TIMES)]).max()) / 1e6
        _add_tables(part, sample, elapsed_s)
        job.nccl.add_tables(node, sample, numbering, elapsed_s, time.viewer_s, job.collectives.totals_us)
    functions, groups = numbering.numbers["function"], numbering.numbers["group"]
    job.end_report(RankReport(slots, states, times_us, calls, functions, groups), time, max_rounds)


def _add_waiting(part: _Part, sample: RankSample, report: int, share: float) -> None:
    if sample.covered and len(covered := part.numbering.rows(sample.covered, COVERED)):
        instances = part.numbering.rows(sample.instances, INSTANCE)
        instances[:, -1] = instances[:, -1] * share
        part.job.collectives.add(part.node, report, covered, instances)
    if sample.paces:
        paces = part.numbering.rows(sample.paces, PACE)
        paces[:, 2] += paces[:, 1] * _SIZE_CLASSES
        paces[:, -1] = paces[:, -1] * share
        part.job.paces.add(part.node, report, paces[:, 2:])


def _add_tables(part: _Part, sample: RankSample, elapsed_s: float) -> None:
    rows = part.numbering.rows
    tables = NodeTables(
        rows(sample.functions, FUNCTION),
        rows(sample.sizes, SIZE),
        rows(sample.peers, PEER),
        rows(sample.entered, ENTERED),
        elapsed_s,
    )
    usage = rows(sample.usage, USAGE)
    probed = part.indices.searchsorted(len(usage))
    part.job.add_tables(part.node, tables, part.slots[:probed], usage[part.indices[:probed]])
