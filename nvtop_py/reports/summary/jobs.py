"""The jobs of a run's summary, each over its whole life."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, structs

from nvtop_py.core.arrays import known_mean
from nvtop_py.core.wording import known
from nvtop_py.jobs.members import job_id_of
from nvtop_py.model.programs import program_name
from nvtop_py.model.ranks import DIED, EXITED, RankOrigin, base_job
from nvtop_py.nccl.collectives import CollectiveRow
from nvtop_py.nccl.transports import TransportRow, pairs_by_path
from nvtop_py.processes.history import ProcessUsage
from nvtop_py.ranks.deaths import Death, first_death
from nvtop_py.ranks.history.job import JobView
from nvtop_py.ranks.history.tables import starts_or_ends_mpi
from nvtop_py.ranks.rows import JobRow, run_row
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.usage import MEASURES, Footprint, Usage, extremes, footprint, total, usage_of


class FunctionTotal(Struct, frozen=True):
    name: str
    calls: int  # summed over ranks, as are the bytes
    mean_s: float  # a rank's time in it, averaged over ranks
    bytes: int | None
    time_pct: float | None  # of a rank's elapsed time


class RankTotal(Struct, frozen=True):
    rank: int
    host: str
    pid: int
    mpi_pct: float | None
    call: str | None  # what it was in when last seen
    elapsed_s: float | None
    mpi_s: float | None
    wait_s: float | None
    died: bool
    # Its time outside MPI, in three parts.
    work_pct: float | None = None
    queued_pct: float | None = None
    blocked_pct: float | None = None


class JobTotal(Struct, frozen=True, kw_only=True):
    id: str
    program: str
    user: str | None = None
    # When it ran, counted from the start of the recording.
    start_s: float = 0.0
    end_s: float = 0.0
    source: RankOrigin = None
    estimated: bool = False
    running: bool  # when last seen
    size: int | None = None  # more than there are `ranks` if some were not watched
    processes: int
    nodes: int
    ranks_per_node: tuple[int, int]  # the least and the most, as with the threads
    threads_per_rank: tuple[int, int] | None
    elapsed_s: float | None
    mpi_s: float | None = None
    mpi_pct: float | None = None
    imbalance_s: float | None = None
    imbalance_pct: float | None = None
    overlapped_pct: float | None = None
    estimated_waiting_pct: float | None = None  # stands in for `imbalance_pct` where no probe measures that
    io_s: float | None = None  # in MPI-IO
    load_balance: float | None = None
    straggler: int | None = None
    slow_node: str | None = None
    first_death: Death | None = None
    read_bytes: int | None
    written_bytes: int | None
    resident: Footprint
    virtual: Footprint
    usage_sampled: bool  # memory and I/O are as last seen, and may lack the last seconds
    functions: Sequence[FunctionTotal] = ()
    collectives: Sequence[CollectiveRow] = ()
    transports: Sequence[TransportRow] = ()
    ranks: Sequence[RankTotal] = ()

    @property
    def library(self) -> str:
        return "NCCL" if self.source == "nccl" else "MPI"

    @property
    def paths(self) -> dict[str, str]:
        return pairs_by_path(self.transports)

    @property
    def mostly_start_up(self) -> bool:
        """Its MPI time says how long MPI takes to start and to end, and little about the program."""
        ends_s = sum(one.mean_s for one in self.functions if starts_or_ends_mpi(one.name))
        # Waiting in Finalize for a rank that still works is imbalance like any other.
        return ends_s > (self.mpi_s or 0) / 2 >= (self.imbalance_s or 0)


class Seen(NamedTuple):
    host: str
    usage: ProcessUsage


class SummarizedJob(NamedTuple):
    """A job, and what ties it to GPUs, kernels and findings."""

    total: JobTotal
    row: JobRow | None  # for a job with ranks
    processes: list[Seen]


def every_job(log: RunLog, runs: Collection[str]) -> list[SummarizedJob]:
    """Those of these runs, or else all that were seen. The one that took the most time comes first."""
    snapshot = log.session.snapshot
    seen = [
        Seen(node.name, usage)
        for node in snapshot.nodes.values()
        for usage in node.processes.everyone()
        if not runs or usage.process.run in runs
    ]
    by_job: dict[str, list[Seen]] = {}
    for one in seen:
        by_job.setdefault(job_id_of(one.host, one.usage.process), []).append(one)
    histories = [job for job in snapshot.ranks.jobs if (job.members.run in runs if runs else job.witnessed)]
    found = [_of_ranks(log, history, by_job.get(base_job(history.members.id), [])) for history in histories]
    ranked = {history.members.id for history in histories}
    others = [_of_processes(job, own) for job, own in by_job.items() if job not in ranked]
    # The rest are launchers and scripts, which count only if they are all there is.
    found += [job for job in others if any(one.usage.process.gpus_held for one in job.processes)]
    dated = [job._replace(total=_dated(job.total, log)) for job in found or others]
    lengths: dict[str, float] = {}
    for job in dated:
        job_id, length = base_job(job.total.id), job.total.processes * (job.total.elapsed_s or 0)
        lengths[job_id] = max(lengths.get(job_id, 0), length)
    return sorted(dated, key=lambda job: (-lengths[base_job(job.total.id)], -_communication_s(job.total)))


def _communication_s(job: JobTotal) -> float:
    """It decides which side comes first in a job with both MPI and NCCL."""
    return (job.mpi_s or 0) - sum(one.mean_s for one in job.functions if starts_or_ends_mpi(one.name))


def _dated(job: JobTotal, log: RunLog) -> JobTotal:
    start_s, end_s = (round(at_s, 3) for at_s in log.job_spans.within(job.id, log.length_s))
    return structs.replace(job, user=log.job_spans.of(job.id).user, start_s=start_s, end_s=end_s)


def _of_ranks(log: RunLog, history: JobView, processes: list[Seen]) -> SummarizedJob:
    row = run_row(log.session.snapshot, history)
    totals = row.totals
    unfinished = {
        info.rank
        for info, state in zip(history.members.infos, history.states, strict=True)
        if state != EXITED
    }
    open_calls = {
        rank: call for rank, call in log.open_calls.get(history.number, {}).items() if rank in unfinished
    }
    names = [*history.function_names, None]
    ranks = [
        RankTotal(
            info.rank, host, info.pid, known(100 * share),
            names[function] or open_calls.get(info.rank),
            known(elapsed_s), known(mpi_s), known(wait_s), state == DIED,
            *(100 * part for part in row.split(index) or ()),
        )
        for index, info, host, share, function, elapsed_s, mpi_s, wait_s, state in zip(
            range(len(row.ranks)),
            history.members.infos, history.members.hosts, row.shares.mpi, history.calls.function, *totals,
            history.states, strict=True,
        )
    ]  # fmt: skip
    by_pid = {(host, usage.process.pid): usage for host, usage in processes}
    finals = {measure: history.usage(measure) for measure in MEASURES}
    usages = [
        usage_of(
            rank.host,
            f"rank {rank.rank}",
            by_pid.get((rank.host, rank.pid)),
            {measure: known(values[index]) for measure, values in finals.items()},
        )
        for index, rank in enumerate(ranks)
    ]
    mean_elapsed_s = known_mean(totals.elapsed_s)
    mpi_s = known_mean(totals.mpi_s)
    # Ranks differ in their lifetimes. This scale makes the functions' shares add up to MPI's.
    pct_per_s = row.mpi_pct / mpi_s if row.mpi_pct and mpi_s else 100 / (mean_elapsed_s or 1)
    job = JobTotal(
        id=history.members.id,
        program=history.members.program,
        source=row.source,
        estimated=row.estimated,
        running=history.running,
        size=history.members.size,
        elapsed_s=float(np.nanmax(totals.elapsed_s)) if mean_elapsed_s else _seen_for_s(processes),
        mpi_s=mpi_s,
        mpi_pct=row.mpi_pct,
        imbalance_s=known_mean(totals.wait_s),
        imbalance_pct=row.imbalance_pct,
        overlapped_pct=row.overlapped_pct,
        estimated_waiting_pct=row.estimated_waiting_pct,
        io_s=known_mean(history.usage("io_us") / 1e6),
        load_balance=row.load_balance,
        straggler=row.straggler,
        slow_node=row.slow_node,
        first_death=first_death(
            (info, rank.host) for info, rank in zip(history.members.infos, ranks, strict=True) if rank.died
        ),
        functions=[
            FunctionTotal(one.name, one.calls, one.mean_s, one.bytes, one.mean_s * pct_per_s)
            for one in history.tables.functions()
            if mean_elapsed_s and (history.members.source != "nccl" or row.timed_by_nccl_probe)
        ],
        collectives=row.collectives,
        transports=row.transports,
        ranks=ranks,
        **_resources(usages),
    )
    return SummarizedJob(job, row, processes)


def _of_processes(job_id: str, processes: list[Seen]) -> SummarizedJob:
    users = [one for one in processes if one.usage.process.gpus_held] or processes
    first = users[0].usage.process
    job = JobTotal(
        id=job_id,
        program=program_name(first.command) or f"pid {first.pid}",
        running=any(usage.running for _, usage in processes),
        elapsed_s=_seen_for_s(users),
        **_resources([usage_of(host, f"pid {usage.process.pid}", usage, {}) for host, usage in users]),
    )
    return SummarizedJob(job, None, processes)


def _seen_for_s(processes: Sequence[Seen]) -> float | None:
    spans_s = [
        usage.last_seen_s - usage.first_seen_s
        for _, usage in processes
        if usage.last_seen_s is not None and usage.first_seen_s is not None
    ]
    return max(spans_s, default=0.0) or None


def _resources(usages: Sequence[Usage]) -> dict[str, Any]:
    per_node = Counter(usage.host for usage in usages)
    return {
        "processes": len(usages),
        "nodes": len(per_node),
        "ranks_per_node": extremes(per_node.values()),
        "threads_per_rank": extremes(usage.threads for usage in usages),
        "read_bytes": total(usage.read_bytes for usage in usages),
        "written_bytes": total(usage.written_bytes for usage in usages),
        "resident": footprint(usages, "peak_resident_bytes"),
        "virtual": footprint(usages, "peak_virtual_bytes"),
        "usage_sampled": not all(usage.final for usage in usages),
    }
