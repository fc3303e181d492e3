"""Gathers what is measured of one job, and puts its claims on the job's time in order."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nvtop_py.budget.parts import MIN_QUEUED_PCT, Budget, Claim, Part, budget_of
from nvtop_py.core.arrays import known_mean, memoized
from nvtop_py.core.averages import fmean
from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.kernels.rows import grid_bounds
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.model.ranks import base_job
from nvtop_py.model.stacks import ProcessStacks
from nvtop_py.processes.jobs import Job, gpus_by_pid, job_id_of, running_jobs
from nvtop_py.processes.scheduling import ThreadShares
from nvtop_py.ranks.history.tables import starts_or_ends_mpi
from nvtop_py.ranks.rows import JobRow, job_rows
from nvtop_py.ranks.time_split import TimeSplit, split_time, thread_shares
from nvtop_py.stacks.causes import input_share

# Time in MPI and NCCL is that of all ranks. The scheduler and the GPUs are read for some of a job's
# processes, and for fewer where there are many jobs, so that those cost little more than a few.
MAX_PROCESSES, MAX_PROCESSES_OF_ALL = 16, 128
MAX_LISTED_RANKS = 256


class JobProcess(NamedTuple):
    node: Node
    pid: int
    row_index: int | None = None  # in the job's first row

    @property
    def info(self) -> ProcessInfo | None:
        usage = None if self.pid in self.node.processes.by_pid else self.node.processes.usage(self.pid)
        return usage.process if usage else self.node.processes.by_pid.get(self.pid)


class Scheduled(NamedTuple):
    process: JobProcess
    thread: ThreadShares
    split: TimeSplit


class JobTime:
    """One job over one window. It has a row for each library that times it, and none if it has no ranks."""

    def __init__(
        self,
        job_id: str,
        program: str,
        rows: Sequence[JobRow],
        others: Sequence[JobProcess] = (),
        seconds: float | None = WINDOW_S,
        past_profiles: Sequence[ProcessStacks] = (),
    ) -> None:
        """`others` are the processes of a job without ranks. `seconds` is None for a whole run."""
        self.id, self.program, self.rows, self.seconds = base_job(job_id), program, rows, seconds
        self.others, self._past_profiles = others, past_profiles
        self.most_processes = MAX_PROCESSES
        self.size = rows[0].size if rows else len(others)
        self._timed = [row for row in rows if row.mpi_pct is not None]

    @cached_property
    def nodes(self) -> list[Node]:
        return self.rows[0].nodes if self.rows else list(dict.fromkeys(each.node for each in self.others))

    @cached_property
    def processes(self) -> list[JobProcess]:
        """They are spread evenly over the job, and include the rank that the others wait for."""
        if not self.rows:
            return list(self.others[: self.most_processes])
        row = self.rows[0]
        indices = np.flatnonzero(row.live) if self.seconds else np.arange(len(row.ranks))
        chosen = indices[:: -(-len(indices) // self.most_processes) or 1].tolist()
        if len(indices) > self.most_processes and row.blamed.typical not in (None, *chosen):
            chosen.append(row.blamed.typical)
        return [JobProcess(row.node_of(index), row.members.info(index).pid, index) for index in chosen]

    @cached_property
    def infos(self) -> list[ProcessInfo]:
        return [info for process in self.processes if (info := process.info)]

    @property
    def first(self) -> ProcessInfo | None:
        row = self.rows[0] if self.rows else None
        return (JobProcess(row.node_of(0), row.members.info(0).pid) if row else self.others[0]).info

    @property
    def run(self) -> str | None:
        return self.rows[0].run if self.rows else self.first.run if self.first else None

    @cached_property
    def gpu_count(self) -> int:
        own = ((node, info) for node in self.nodes for info in node.processes.layout.processes)
        return len(
            {gpu for node, info in own if job_id_of(node.name, info) == self.id for gpu in info.gpus_held}
        )

    @cached_property
    def on_gpus(self) -> bool:
        return any(info.gpus_held for info in self.infos) or bool(self.gpus or self._in_nccl)

    @cached_property
    def gpus(self) -> list[tuple[Node, int]]:
        """Lists the GPUs that its chosen processes hold now, each by its place in its node's layout."""
        held = (
            (node, gpu)
            for node, pid, _ in (self.processes if self.seconds else ())
            for gpu in gpus_by_pid(node).get(pid, ())
        )
        return list(dict.fromkeys(held))

    @cached_property
    def profiles(self) -> Sequence[ProcessStacks]:
        """Gives the latest profile of each of its processes that has one, or those of its whole run."""
        return self._past_profiles or [
            kept[0]
            for node in self.nodes
            for pid, kept in node.stacks.profiles.items()
            if kept and (info := JobProcess(node, pid).info) and job_id_of(node.name, info) == self.id
        ]

    @cached_property
    def scheduled(self) -> list[Scheduled]:
        found = []
        for process in self.processes:
            if thread := thread_shares(process.node, process.pid, not self.seconds, self.seconds or 0):
                timed = self.rows[0].split(process.row_index) if process.row_index is not None else None
                split = timed or split_time(thread, 0, 0, mpi_sleeps=False)
                found.append(Scheduled(process, thread, split))
        return found

    @cached_property
    def queued(self) -> float:
        """All ranks lose what the busiest one queues, but only until another rank's work sets the pace."""
        if not self.scheduled:
            return 0.0
        busiest = max(self.scheduled, key=lambda each: (round(sum(each.split), 2), each.thread.queued))
        return min(busiest.thread.queued, 1 - max(e.split.work + e.split.blocked for e in self.scheduled))

    @property
    def is_crowded(self) -> bool:
        return any(100 * each.thread.queued >= MIN_QUEUED_PCT for each in self.scheduled)

    def gauge(self, name: str) -> float:
        """Gives the mean of a gauge over its GPUs as a share, or NaN if that is unknown."""
        return _mean_share([self._gauge_pct(name, node, gpu) for node, gpu in self.gpus])

    def _gauge_pct(self, name: str, node: Node, gpu: int) -> float:
        return float(node.views.gpus.mean(name, self.seconds or WINDOW_S).item(node.index, gpu))

    @cached_property
    def budget(self) -> Budget:
        return budget_of(self._of_gpus() if self.on_gpus else self._of_ranks())

    def price_if_known(self, part: Part) -> float | None:
        """A part that nothing measures is unknown, not small."""
        measured = self.scheduled if part == "queued" else self._timed and self.budget.work_pct
        blind = part == "communication" and self.may_spin_unseen
        return self.budget.price_pct(part) if measured and not blind else None

    @cached_property
    def _in_nccl(self) -> JobRow | None:
        return next((row for row in self._timed if row.library.runs_beside_work), None)

    @property
    def may_spin_unseen(self) -> bool:
        """Nothing times its NCCL kernels, which keep a GPU busy while they wait."""
        several = self.size > 1 or len(self.gpus) > 1
        return several and not self._in_nccl and any(info.may_use_nccl for info in self.infos)

    def _busy(self) -> float:
        """A GPU that another job uses too counts only as far as the driver tells their shares apart."""
        shares = []
        for node, gpu in self.gpus:
            pids = [user.pid for user in node.gpus.layout.gpus[gpu].users if not user.graphics]
            infos = filter(None, map(node.processes.by_pid.get, pids[1:] and pids))
            own = {info.pid: job_id_of(node.name, info) == self.id for info in infos}
            if all(own.values()):
                shares.append(self._gauge_pct("busy_pct", node, gpu))
            else:
                uses = (node.gpus.uses.get((gpu, pid)) for pid in own if own[pid])
                shares.append(
                    sum(np.nan if not use or use.busy_pct is None else use.busy_pct for use in uses)
                )
        return _mean_share(shares)

    def _in_timed_kernels(self) -> float:
        """The driver's "busy" is a brief look, and counts the gaps between short kernels.

        The probe counts kernels twice where they overlap, and may miss some, so the driver's gauges bound it.
        This is NaN unless the job has one GPU to itself.
        """
        node, gpu = self.gpus[0]
        if (
            self.gpus[1:]
            or not node.kernels.layout.traces
            or len(node.gpus.layout.gpus[gpu].users) > self.size
        ):
            return np.nan
        seconds = self.seconds or WINDOW_S
        timed_pct = grid_bounds(node, seconds).kernel_pct[gpu]
        busy_pct = node.gpus.mean("busy_pct", max(seconds, WINDOW_S))[gpu]
        return float(np.maximum(np.minimum(timed_pct, busy_pct) / 100, self.gauge("sm_active_pct")))

    def _of_gpus(self) -> Iterator[Claim]:
        busy, nccl = self._busy(), self._in_nccl
        work = busy
        if nccl:
            traced = nccl.timing.computing()
            computing = None if traced is None else known_mean(traced)
            work = busy - (nccl.mpi_pct or 0) / 100 if computing is None else float(np.fmin(computing, busy))
        elif self.may_spin_unseen:
            work = float(np.minimum(self.gauge("sm_active_pct"), busy))  # NCCL's kernels take few SMs
        elif self.gpus and not math.isnan(timed := self._in_timed_kernels()):
            work = timed
        yield Claim("work", work)
        for row in sorted(self._timed, key=lambda row: row is not nccl):
            yield from _in_library(row)
        if math.isnan(busy):
            return
        if nccl or self.may_spin_unseen:
            yield Claim("unknown", busy - np.fmax(work, 0) - (nccl.mpi_pct or 0 if nccl else 0) / 100)
        yield from self._by_profiles()
        yield Claim("queued", self.queued)
        # Only its stacks tell what a sleeping process waits for.
        awake = fmean(each.thread.on_core for each in self.scheduled) if self.scheduled else 0.0
        yield Claim("host", 1.0 if self.profiles else awake)

    def _of_ranks(self) -> Iterator[Claim]:
        row = self._timed[0] if self._timed else None
        splits = [each.split for each in self.scheduled]
        outside = 1 - (row.mpi_pct or 0) / 100 if row else 1.0
        if not row and (not splits or (self.size > 1 and not self.profiles)):
            return  # ranks may spin while they wait, so being on a core does not show that they work
        work, queued, blocked = (
            outside * np.sum(splits, 0) / np.sum(splits) if np.sum(splits) else (outside, 0, 0)
        )
        if not row:
            work = min(work, 1 - self.queued - sum(claim.share for claim in self._by_profiles()))
        yield Claim("work", work)
        yield Claim("queued", self.queued)
        if not row:
            yield from self._by_profiles()
            yield Claim("waiting", queued - self.queued)
            yield Claim("host", 1.0 if self.profiles else 0.0)
            return
        loading = min(blocked, self._mean_input()) if blocked else 0.0
        yield from (Claim("input", loading), Claim("host", blocked - loading))
        # Ranks wait for what the others queue outside MPI. What those queue inside looks like transfer.
        behind_busiest = min(self.queued - queued, (self.size - 1) * queued)
        behind_others = self._behind_others(row.lost_pct / 100 - behind_busiest)
        yield Claim("queued", behind_others)
        yield from _in_library(row, of_queueing=behind_busiest + behind_others)

    def _behind_others(self, waiting: float) -> float:
        """Ranks lose their cores at different moments, and each holds up the rest.

        Gives the part of this waiting that uneven work does not explain, and their queueing can.
        """
        if not self.is_crowded:
            return 0.0
        needed = [each.split.work + each.split.blocked for each in self.scheduled]
        any_queues = 1 - math.prod(1 - each.thread.queued for each in self.scheduled)
        return max(min(waiting - (max(needed) - fmean(needed)), any_queues - self.queued), 0.0)

    def _mean_input(self) -> float:
        return fmean(input_share(profile) for profile in self.profiles) if self.profiles else 0.0

    def _by_profiles(self) -> Iterator[Claim]:
        """Where nothing times the ranks, what one spends communicating beyond the least is waiting."""
        if self.profiles and not self._timed:
            activities = [profile.activities for profile in self.profiles]
            inside = [own.get("communication", 0) + own.get("transfer", 0) for own in activities]
            yield from (Claim("waiting", fmean(inside) - min(inside)), Claim("communication", min(inside)))
        yield Claim("input", self._mean_input())


def _mean_share(values_pct: Sequence[float]) -> float:
    known_pct = [value for value in values_pct if not math.isnan(value)]
    return fmean(known_pct) / 100 if known_pct else math.nan


def _in_library(row: JobRow, of_queueing: float = 0.0) -> Iterator[Claim]:
    """`of_queueing` is the part of the waiting that only follows from a wait for cores."""
    inside, waiting = (row.mpi_pct or 0) / 100, row.lost_pct / 100
    rest = inside - waiting - (row.overlapped_pct or 0) / 100
    yield Claim("waiting", waiting - of_queueing)
    # Listing the functions of a large job is slow, so there they must matter more.
    functions = row.functions if rest >= (0.01 if len(row.ranks) <= MAX_LISTED_RANKS else 0.1) else []
    per_s = inside / (sum(function.mean_s for function in functions) or 1)
    starting = per_s * sum(f.mean_s for f in functions if starts_or_ends_mpi(f.name))
    in_files = per_s * sum(f.mean_s for f in functions if f.name.startswith("File_"))
    yield Claim("host", min(starting, rest))
    yield Claim("input", min(in_files, rest - starting))
    yield Claim("communication", rest - starting - in_files)


def _is_listed(job: Job) -> bool:
    """Among processes without ranks, those on a GPU count, and the one that `run` started."""
    return bool(job.first.process.run) or any(member.gpus for member in job.members)


@memoized
def job_times(snapshot: Snapshot, seconds: float) -> dict[str, JobTime]:
    """Gives the running jobs by their ids: first those with ranks, then the others."""
    sides = grouped((base_job(row.id), row) for row in job_rows(snapshot, seconds))
    times = {job_id: JobTime(job_id, rows[0].program, rows, (), seconds) for job_id, rows in sides.items()}
    others = [job for job in running_jobs(snapshot) if job.id not in times and _is_listed(job)]
    # The NCCL probe may know the same processes as a job of another id.
    renamed = [
        row.members for rows in sides.values() for row in rows if others and row.id.startswith("nccl:")
    ]
    ranked = {process for members in renamed for process in zip(members.hosts, members.pids, strict=True)}
    for job in others:
        members = [member for member in job.members if member.gpus] or job.members
        if (members[0].host, members[0].process.pid) not in ranked:
            processes = [JobProcess(snapshot.nodes[member.host], member.process.pid) for member in members]
            times[job.id] = JobTime(job.id, job.program, (), processes, seconds)
    for time in times.values():
        time.most_processes = min(max(MAX_PROCESSES_OF_ALL // len(times), 1), MAX_PROCESSES)
    return times
