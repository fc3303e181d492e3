"""One row for a job, whatever the window. Its fields are the keys of the JSON and of the Python API."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, structs

from nvtop_py.budget.hot import HotPlace, hot_places
from nvtop_py.budget.parts import Budget
from nvtop_py.budget.times import JobTime, job_times
from nvtop_py.core.arrays import known_mean
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.window import Since
from nvtop_py.model.programs import program_name
from nvtop_py.model.ranks import RankOrigin, base_job
from nvtop_py.nccl.collectives import CollectiveRow
from nvtop_py.nccl.transports import TransportRow, pairs_by_path
from nvtop_py.pace.counters import PaceSource
from nvtop_py.pace.tracks import pace_of
from nvtop_py.processes.history import ProcessUsage
from nvtop_py.ranks.deaths import Death, first_death
from nvtop_py.ranks.history.tables import FunctionRow, starts_or_ends_mpi
from nvtop_py.ranks.rows import JobRow, RankRow, job_rows
from nvtop_py.ranks.timing import REMARKS, Library, library_of
from nvtop_py.ranks.usage import Footprint, Usage, extremes, footprint, total, usage_of


class GroupRow(Struct, frozen=True):
    """Ranks that have one role."""

    ranks: Sequence[int]
    mark: str | None


class JobFigures(Struct, frozen=True, kw_only=True):
    """A job over the last seconds, a part of a recording, or its whole run."""

    id: str
    program: str
    user: str | None = None
    # When it ran, counted from the start of the watching or the recording.
    start_s: float = 0.0
    end_s: float = 0.0
    running: bool  # when last seen
    source: RankOrigin = None
    estimated: bool = False
    simulated: bool = False
    notes: Sequence[str] = ()
    size: int | None = None  # more than there are `ranks` if some were not watched
    processes: int
    nodes: int
    # These are of the window.
    elapsed_s: float | None
    mpi_s: float | None = None
    mpi_pct: float | None = None
    imbalance_s: float | None = None
    imbalance_pct: float | None = None
    overlapped_pct: float | None = None
    estimated_waiting_pct: float | None = None  # stands in for `imbalance_pct` where no probe measures that
    load_balance: float | None = None
    straggler: int | None = None
    slow_node: str | None = None
    step_s: float | None = None
    iteration_s: float | None = None  # of a solver inside the step
    pace_pct: float | None = None  # 100 at its usual speed
    pace_source: PaceSource | None = None
    tflops_per_s: float | None = None  # an estimate, over all of its GPUs
    memory_full_in_s: float | None = None
    budget: Budget = Budget()
    hot: Sequence[HotPlace] = ()
    # The rest takes a look at every rank, so only a detailed row has it.
    io_s: float | None = None  # in MPI-IO
    ranks_per_node: tuple[int, int] | None = None  # the least and the most, as with the threads
    threads_per_rank: tuple[int, int] | None = None
    first_death: Death | None = None
    # Bytes and peaks count from the start of each process.
    read_bytes: int | None = None
    written_bytes: int | None = None
    resident: Footprint = Footprint(None, None)
    virtual: Footprint = Footprint(None, None)
    usage_sampled: bool = True  # memory and I/O are as last seen, and may lack the last seconds
    functions: Sequence[FunctionRow] = ()
    collectives: Sequence[CollectiveRow] = ()
    transports: Sequence[TransportRow] = ()
    groups: Sequence[GroupRow] = ()
    ranks: Sequence[RankRow] = ()

    @property
    def library(self) -> Library:
        return library_of(self.source)

    @property
    def how_timed(self) -> str:
        """Returns a remark on its time in its library, unless a probe timed MPI itself."""
        return REMARKS.get(self.source, "")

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
    """A process, and the node that it was seen on."""

    host: str
    usage: ProcessUsage


def job_figures(job: JobRow, detailed: bool = False) -> JobFigures:
    """Without the details it costs little even for tens of thousands of ranks, as a pane needs."""
    totals, first, node = job.totals, job.process(0), job.node_of(0)
    started_wall_s = first.process.started_wall_s if first else None
    age_s = node.wall_s - started_wall_s if node.wall_s and started_wall_s else job.watched_s
    figures = JobFigures(
        id=job.id,
        program=job.program,
        user=first.process.user or None if first else None,
        start_s=round(max(node.watched_s - max(age_s, job.watched_s), 0.0), 3),
        end_s=round(node.watched_s, 3),
        running=job.history.running if job.history else True,
        source=job.timing.source,
        estimated=job.estimated,
        simulated=job.simulated,
        notes=job.notes,
        size=job.size,
        processes=len(job.ranks),
        nodes=len(job.nodes),
        elapsed_s=float(np.nanmax(totals.elapsed_s)) if known_mean(totals.elapsed_s) else None,
        mpi_s=known_mean(totals.mpi_s),
        mpi_pct=job.mpi_pct,
        imbalance_s=known_mean(totals.wait_s),
        imbalance_pct=job.imbalance_pct,
        overlapped_pct=job.overlapped_pct,
        estimated_waiting_pct=job.estimated_waiting_pct,
        load_balance=job.load_balance,
        straggler=job.straggler if job.numbered else None,
        slow_node=job.slow_node,
    )
    return _with_details(figures, job) if detailed else figures


def running_figures(snapshot: Snapshot, seconds: float, detailed: bool = True) -> list[JobFigures]:
    """Lists the jobs that have ranks, and then the other processes on GPUs, over the last seconds."""
    times = job_times(snapshot, seconds)
    jobs = [job_figures(row, detailed) for row in job_rows(snapshot, seconds)]
    jobs += [_of_processes(snapshot, job) for job in times.values() if not job.rows and job.on_gpus]
    return [
        structs.replace(
            job,
            budget=times[base_job(job.id)].budget,
            hot=hot_places((profile, 1) for profile in times[base_job(job.id)].profiles),
            **structs.asdict(pace_of(snapshot, job.id).recently),
        )
        for job in jobs
    ]


def _of_processes(snapshot: Snapshot, job: JobTime) -> JobFigures:
    seen = [Seen(node.name, usage) for node, pid, _ in job.others if (usage := node.processes.usage(pid))]
    figures, end_s = process_figures(snapshot, job.id, seen, "start"), job.nodes[0].watched_s
    return structs.replace(
        figures,
        start_s=round(max(end_s - (figures.elapsed_s or 0), 0), 3),
        end_s=round(end_s, 3),
        elapsed_s=figures.elapsed_s and min(figures.elapsed_s, job.seconds or 0),
    )


def _with_details(figures: JobFigures, job: JobRow) -> JobFigures:
    ranks = job.rank_rows()
    return structs.replace(
        figures,
        io_s=_io_s(job),
        first_death=first_death(
            (job.members.info(index), rank.host) for index, rank in enumerate(ranks) if rank.died
        ),
        functions=job.functions,
        collectives=job.collectives,
        transports=job.transports,
        groups=[GroupRow(job.ranks[role.indices].tolist(), role.mark) for role in job.roles],
        ranks=ranks,
        **_resources([job.usage(index) for index in range(len(ranks))]),
    )


def _io_s(job: JobRow) -> float | None:
    whole_s = known_mean(job.history.usage("io_us") / 1e6) if job.history else None
    if whole_s is None or job.since == "start":
        return whole_s
    return float(sum(row.mean_s for row in job.functions if row.name.startswith("File_")))


def process_figures(snapshot: Snapshot, job_id: str, processes: Sequence[Seen], since: Since) -> JobFigures:
    """Returns a job without ranks. If some of its processes hold GPUs, the others are only their helpers."""
    users = [one for one in processes if one.usage.process.gpus_held] or processes
    first = users[0].usage.process
    usages = [usage_of(host, f"pid {usage.process.pid}", usage, {}) for host, usage in users]
    return JobFigures(
        id=job_id,
        program=program_name(first.command) or f"pid {first.pid}",
        user=first.user or None,
        running=any(usage.running for _, usage in processes),
        simulated=any("processes" in snapshot.nodes[host].simulated for host, _ in users),
        processes=len(users),
        nodes=len({host for host, _ in users}),
        elapsed_s=seen_for_s(users),
        **_resources([usage.of_part() for usage in usages] if since == "watching" else usages),
    )


def seen_for_s(processes: Sequence[Seen]) -> float | None:
    spans_s = [
        usage.last_seen_s - usage.first_seen_s
        for _, usage in processes
        if usage.last_seen_s is not None and usage.first_seen_s is not None
    ]
    return max(spans_s, default=0.0) or None


def _resources(usages: Sequence[Usage]) -> dict[str, Any]:
    per_node = Counter(usage.host for usage in usages)
    return {
        "ranks_per_node": extremes(per_node.values()),
        "threads_per_rank": extremes(usage.threads for usage in usages),
        "read_bytes": total(usage.read_bytes for usage in usages),
        "written_bytes": total(usage.written_bytes for usage in usages),
        "resident": footprint(usages, "peak_resident_bytes"),
        "virtual": footprint(usages, "peak_virtual_bytes"),
        "usage_sampled": not all(usage.final for usage in usages),
    }
