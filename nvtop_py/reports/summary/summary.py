"""A whole run in one struct, from which the text, the JSON and the HTML page are all made."""

import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec import Struct, structs

from nvtop_py.core.errors import UserError
from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node
from nvtop_py.core.window import Since
from nvtop_py.core.wording import duration, plural
from nvtop_py.gpus.rows import GpuRow
from nvtop_py.jobs.rows import JobFigures
from nvtop_py.kernels.rows import KernelRow, merged_rows, run_grid_bounds, run_launches
from nvtop_py.links.rows import LinkRow
from nvtop_py.model.kernels import Trace
from nvtop_py.model.ranks import base_job
from nvtop_py.ranks.deaths import CLOCK_ERROR_S
from nvtop_py.reports.summary.events import TimelineEntry
from nvtop_py.reports.summary.findings import TimedFinding, timed_findings
from nvtop_py.reports.summary.gpus import counted_gpus, counted_links
from nvtop_py.reports.summary.jobs import SummarizedJob, every_job
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.timeline import timeline

MAX_KERNELS = 200
_LATE_START_S = 3.0
_TIMEOUT_STATUS = 124
_MAX_NCCL_WARNINGS = 20
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)


class StopSignal(Struct, frozen=True):
    """A signal to `run` that asked the job to end."""

    name: str
    wall_s: float


class Summary(Struct, frozen=True):
    command: str | None  # what `run` started
    exit_status: int | None
    stop_signal: StopSignal | None
    ended_by: str | None  # the signal that ended it from outside, as at a time limit; it has then not failed
    out_of_memory: bool  # the job ended as the kernel killed a process for memory
    started_wall_s: float | None
    elapsed_s: float  # of that command, or else of the recording
    recorded_s: float
    part_s: tuple[float, float] | None  # what `--from` and `--to` chose, in seconds from the start
    hosts: Sequence[str]
    simulated: bool
    jobs: Sequence[JobFigures]  # the one that took the most time first
    gpus: Sequence[GpuRow]
    links: Sequence[LinkRow]
    kernels: Sequence[KernelRow]
    findings: Sequence[TimedFinding]
    timeline: Sequence[TimelineEntry]
    warnings: Sequence[str]  # what may be missing from these figures
    nccl_warnings: Sequence[str]  # the first different WARN lines of its log, each with where it is from
    output: Sequence[str]  # the job's last lines, if `run` kept them

    @property
    def on_gpus(self) -> bool:
        """Otherwise the figures of GPUs and links are the nodes', and may be other people's work."""
        return any(gpu.in_job for gpu in self.gpus)

    @property
    def own_gpus(self) -> list[GpuRow]:
        return [gpu for gpu in self.gpus if gpu.in_job] or list(self.gpus)

    @property
    def own_links(self) -> list[LinkRow]:
        whole_nodes = not self.on_gpus
        return [link for link in self.links if link.state != "unused" and (link.in_job or whole_nodes)]

    @property
    def links_by_gpu(self) -> dict[tuple[str, int], list[LinkRow]]:
        return grouped(((link.host, link.gpu), link) for link in self.own_links)

    def gpu_mean(self, figure: str) -> float | None:
        values = [value for gpu in self.own_gpus if (value := getattr(gpu, figure)) is not None]
        return sum(values) / len(values) if values else None

    def gpu_sum(self, figure: str) -> float | None:
        values = [value for gpu in self.own_gpus if (value := getattr(gpu, figure)) is not None]
        return sum(values) if values else None

    @property
    def sm_active_is_bound(self) -> bool:
        return any(gpu.sm_active_source == "bound" for gpu in self.own_gpus)


def summarise(
    log: RunLog,
    only_job: str | None = None,
    warnings: Sequence[str] = (),
    part_s: tuple[float, float] | None = None,
) -> Summary:
    """It is about the job that `run` or `wrap` started, or `only_job`, or else all that the nodes did."""
    since: Since = "watching" if part_s and part_s[0] else "start"
    found = _chosen(every_job(log, (), since), only_job) if only_job else []
    pids = {(rank.host, rank.pid) for job in found for rank in job.total.ranks}
    pids |= {(host, usage.process.pid) for job in found for host, usage in job.processes}

    def own(node: Node, of: Trace) -> bool:
        return (node.name, of.pid) in pids if only_job else not log.runs or of.run in log.runs

    nodes = [node for node in log.session.snapshot.ordered if node.samples]
    shapes, held = _kernels(nodes, own, since)  # first, so that the ranks' rows can take the memory it frees
    found = found or every_job(log, log.runs, since)
    ids = {job.total.id for job in found}
    base_ids = set(map(base_job, ids))
    bounds = {node: run_grid_bounds(node, partial(own, node), since) for node in nodes}
    held |= {uuid for job in found for _, usage in job.processes for uuid in usage.process.gpus_held}
    counts = {node: log.job_intervals.during(node, base_ids) for node in nodes}
    start = log.starts[0] if log.starts else None
    # The recorder of `wrap` starts a moment after the job does.
    length_s = max([log.length_s, *(job.total.elapsed_s or 0 for job in found if start)])
    elapsed_s = log.exit.wall_s - start.wall_s if start and log.exit else length_s
    jobs = [job.total for job in found]
    if log.exit and len(jobs) == 1 and not only_job and jobs[0].mpi_s is None:  # nothing has timed it
        jobs = [structs.replace(jobs[0], elapsed_s=elapsed_s)]
    chosen = ids if only_job or log.runs else None
    findings = timed_findings(log, found, chosen)
    ended_by = _ended_by(log, jobs)
    return Summary(
        command=start.text or None if start else None,
        exit_status=log.exit.code if log.exit else None,
        stop_signal=_stop_signal(log),
        ended_by=ended_by,
        out_of_memory=_out_of_memory(log, jobs[0] if jobs else None),
        started_wall_s=start.wall_s if start and start.text else log.first_wall_s,
        elapsed_s=elapsed_s,
        recorded_s=log.length_s,
        part_s=part_s,
        hosts=[node.name for node in nodes],
        simulated=any(node.simulated for node in nodes),
        jobs=jobs,
        gpus=[gpu for node in nodes for gpu in counted_gpus(node, counts[node], held, bounds[node])],
        links=[link for node in nodes for link in counted_links(node, counts[node], held)],
        kernels=shapes[:MAX_KERNELS],
        findings=findings,
        timeline=timeline(log, jobs, findings, chosen, ended_by),
        warnings=[
            *warnings,
            *log.session.troubles,
            *_unwatched(found, nodes, log.length_s),
            *_dropped(log, len(shapes)),
        ],
        nccl_warnings=_nccl_warnings(log, base_ids),
        output=log.output,
    )


def _kernels(
    nodes: Sequence[Node], own: Callable[[Node, Trace], bool], since: Since
) -> tuple[list[KernelRow], set[str]]:
    """Returns the launch shapes, and the UUIDs of the GPUs that they ran on."""
    launches = [
        each for node in nodes for each in run_launches(node.kernels, since) if own(node, each[0].trace)
    ]
    return merged_rows(launches), {launch.trace.gpu for launch, _ in launches if launch.trace.gpu}


def _dropped(log: RunLog, shapes: int) -> Iterator[str]:
    for amount, what in (
        (log.events.dropped, "of the earliest marks or Xids"),
        (log.session.snapshot.ranks.forgotten, "of the smallest finished jobs"),
        (shapes - MAX_KERNELS, "of the launch shapes with the least time"),
    ):
        if amount > 0:
            yield f"left out, since there were too many: {amount:,} {what}"


def _nccl_warnings(log: RunLog, job_ids: set[str]) -> list[str]:
    writers: dict[str, list[str]] = {}
    for job_id in sorted(job_ids):
        for host, nccl_log in log.session.snapshot.nccl.logs(job_id):
            who = f"pid {nccl_log.pid}" if nccl_log.rank is None else f"rank {nccl_log.rank}"
            for warning in nccl_log.warnings:
                writers.setdefault(warning, []).append(f"{who} on {host}")
    return [
        f"{warning} ({first}, and {len(others):,} more)" if others else f"{warning} ({first})"
        for warning, (first, *others) in list(writers.items())[:_MAX_NCCL_WARNINGS]
    ]


def _stop_signal(log: RunLog) -> StopSignal | None:
    """Others, such as SIGUSR1, count only if the job died of them."""
    for number, event in log.signals.items():
        if number in _STOP_SIGNALS or (log.exit and log.exit.code == 128 + number):
            return StopSignal(signal.Signals(number).name, event.wall_s)
    return None


def _ended_by(log: RunLog, jobs: Sequence[JobFigures]) -> str | None:
    """A launcher also sends SIGTERM to the ranks that outlive a failed one, so the first death decides."""
    death, stop = jobs[0].first_death if jobs else None, _stop_signal(log)
    if death and not (stop and (death.wall_s or stop.wall_s) >= stop.wall_s - CLOCK_ERROR_S):
        return None
    status = log.exit.code if log.exit else 0
    if stop:
        return stop.name if status or any(rank.died for job in jobs for rank in job.ranks) else None
    timed_out = status == _TIMEOUT_STATUS and any(start.text.startswith("timeout ") for start in log.starts)
    return "SIGTERM" if timed_out or status == 128 + signal.SIGTERM else None


def _out_of_memory(log: RunLog, job: JobFigures | None) -> bool:
    """Without a probe nothing tells how a rank ended, so the job must have failed right after the kill."""
    snapshot = log.session.snapshot
    if job and (death := job.first_death) and death.wall_s and death.signal:
        pid = next((rank.pid for rank in job.ranks if rank.rank == death.rank), None)
        return death.signal == signal.SIGKILL and any(
            kill.fits(death.wall_s) and pid not in kill.spared_pids
            for kill in snapshot.memory_kills.get(snapshot.nodes[death.host].index, ())
        )
    if not (log.exit and log.exit.code) or log.signals:
        return False
    kills = (kill for own in snapshot.memory_kills.values() for kill in own)
    return any(kill.fits(log.exit.wall_s) and log.runs.isdisjoint(kill.spared_runs) for kill in kills)


def _unwatched(found: Sequence[SummarizedJob], nodes: Sequence[Node], recorded_s: float) -> Iterator[str]:
    for job in found[:1]:
        if (early_s := (job.total.elapsed_s or 0) - recorded_s) > _LATE_START_S:
            yield f"the ranks' totals include {duration(early_s)} before the recording began"
        if job.row and job.row.since == "watching":
            yield "peaks count from the job's start; calls and bytes are estimates"
        yield from job.total.notes
    if users := next((node.hello.users for node in nodes if node.hello and node.hello.users), None):
        yield f"only the jobs of {', '.join(users)} are listed{'' if found else ', and none was seen'}"
    for node in nodes:
        if node.gpus.layout.hidden:
            yield f"{node.name}: a cgroup or container hid {plural(node.gpus.layout.hidden, 'GPU')}"
        if node.gpus.layout.broken:
            yield f"{node.name}: {node.gpus.layout.note}"


def _chosen(found: list[SummarizedJob], wanted: str) -> list[SummarizedJob]:
    chosen = [job for job in found if wanted in (job.total.id, job.total.program)]
    if not chosen:
        names = ", ".join(f"{job.total.id} ({job.total.program})" for job in found[:8])
        raise UserError(f"the recording has no job '{wanted}'; it has {names or 'none at all'}")
    return chosen
