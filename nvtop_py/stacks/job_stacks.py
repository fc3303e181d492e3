"""The stacks that have been taken of a job's ranks, and the cheap signs that call for taking some."""

import re
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import memoized
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.model.stacks import ProcessStacks
from nvtop_py.processes.jobs import Job, gpus_by_pid, job_id_of, running_jobs
from nvtop_py.ranks.rows import JobRow
from nvtop_py.stacks.rows import ProcessRef, a_few_of_each
from nvtop_py.stacks.stalls import awaits_input

# Stacks older than this no longer count for a finding that they alone make, or as the cause of another.
FRESH_S = 60.0
EXPLAINS_FOR_S = 150.0
# A sampled rank that waits is in MPI all the time, give or take a sample.
STANDING_MPI_SHARE = 0.97
# How much less than its peers a rank must wait, if only its stacks tell.
MIN_LEAD = 0.15
_EXCHANGES = re.compile("reduce|gather|scatter|to_all|barrier")
STARVED_BUSY_PCT = 70.0
# A GPU that gets a batch only every few seconds shows its pattern only in the longer window.
STARVED_WINDOWS_S = (10.0, 60.0)


def is_recent(node: Node, process: ProcessStacks, seconds: float) -> bool:
    return node.state == "live" and (node.wall_s or 0) - process.wall_s <= seconds


def ref_of(job: JobRow, index: int) -> ProcessRef:
    return ProcessRef(
        job.hosts[index], job.members.pids[index], int(job.ranks[index]) if job.numbered else None, job.id
    )


def _sampled(job: JobRow) -> Iterator[tuple[int, Node, int]]:
    """Yields the index, node and pid of each running rank that has stacks."""
    for node in job.nodes:
        for index in np.flatnonzero(job.node_indices == node.index).tolist() if node.stacks.latest else ():
            if job.members.pids[index] in node.stacks.latest and job.live[index]:
                yield index, node, job.members.pids[index]


def latest_stacks(job: JobRow, max_age_s: float = FRESH_S) -> dict[int, ProcessStacks]:
    """By index in the job."""
    found = ((index, node, node.stacks.latest[pid]) for index, node, pid in _sampled(job))
    return {index: process for index, node, process in found if is_recent(node, process, max_age_s)}


def profiles(job: JobRow, max_age_s: float) -> list[dict[int, ProcessStacks]]:
    """The ranks that were sampled together for long enough to compare them, by index; the newest first."""
    by_request: dict[int, dict[int, ProcessStacks]] = {}
    for index, node, pid in _sampled(job):
        for process in node.stacks.profiles[pid]:
            if is_recent(node, process, max_age_s):
                by_request.setdefault(process.request, {})[index] = process
    return [by_request[request] for request in sorted(by_request, reverse=True)]


def representatives(job: JobRow, most: int) -> list[int]:
    """The indices of a few running ranks of each kind: by their call, their MPI share and their CPU use."""

    def kind(index: int) -> object:
        thread, mpi = job.thread(index), job.shares.mpi[index]
        return job.current.names[index], bool(mpi >= STANDING_MPI_SHARE), thread and thread.kind

    indices = [index for index in np.flatnonzero(job.live).tolist() if job.members.pids[index]]
    return indices if len(indices) <= most else a_few_of_each(((i, kind(i)) for i in indices), most)


def typical_peers(job: JobRow, late: int, most: int) -> list[int]:
    """Ranks of the same role whose MPI share is nearest to the median."""
    role = next((role.indices for role in job.roles if late in role.indices), np.arange(len(job.ranks)))
    others = role[(role != late) & ~np.isnan(job.shares.mpi[role])]
    mpi = job.shares.mpi[others]
    nearest: list[int] = others[np.argsort(abs(mpi - np.median(mpi)))[:most]].tolist() if len(mpi) else []
    return nearest


def waiting_share(process: ProcessStacks) -> float:
    """Time queued for a core is left out: how a rank would have spent it is unknown."""
    return process.activities.get("communication", 0) / max(1 - process.queued, 0.01)


def least_waiting(sampled: dict[int, ProcessStacks]) -> int | None:
    """Returns the rank that waits clearly less than any other, while the job moves."""
    shares = {index: waiting_share(process) for index, process in sampled.items()}
    if len(shares) < 2 or not all(process.native for process in sampled.values()):
        return None
    first, second, *_ = sorted(shares, key=lambda index: shares[index])
    if awaits_input(sampled[first]) or _only_takes_orders(sampled[second]):
        return None
    moves = not sampled[second].standing
    return first if moves and shares[second] - shares[first] >= MIN_LEAD else None


def _only_takes_orders(process: ProcessStacks) -> bool:
    """In an idle server, one rank polls for requests and keeps broadcasting that there are none."""
    innermost = (stack.frames[0] for stack in process.python if stack.frames)
    calls = {frame.function for frame in innermost if "torch/distributed/distributed_c10d" in frame.file}
    return any("broadcast" in call for call in calls) and not any(map(_EXCHANGES.search, calls))


def others_waiting(sampled: dict[int, ProcessStacks], late: int) -> float:
    return float(np.median([waiting_share(process) for index, process in sampled.items() if index != late]))


class IdleGpus(Struct, frozen=True):
    """GPUs of one job on one node that get work, but little."""

    job: Job
    node: Node
    feeders: dict[int, int]  # the pid of the process that uses each, by its index in the layout


@memoized
def idle_gpus(snapshot: Snapshot) -> list[IdleGpus]:
    short_s, long_s = (seconds / 2 for seconds in STARVED_WINDOWS_S)
    if not (running_jobs(snapshot) and (snapshot.gpus.mean("busy_pct", short_s) <= STARVED_BUSY_PCT).any()):
        return []
    short, long = snapshot.gpus.mean("busy_pct", short_s), snapshot.gpus.mean("busy_pct", long_s)
    idle = (short <= STARVED_BUSY_PCT) & ((short > 0) | ((long > 0) & (long <= STARVED_BUSY_PCT)))
    suspects = {node.name: node for node in snapshot.where(idle & snapshot.live[:, None])}
    return [
        IdleGpus(job, suspects[host], feeders)
        for job in running_jobs(snapshot)
        if suspects
        for host in job.by_host
        if host in suspects
        and (feeders := {g: pid for g, pid in _feeders(job, suspects[host]) if idle[suspects[host].index, g]})
    ]


def _feeders(job: Job, node: Node) -> Iterator[tuple[int, int]]:
    """The job's GPUs on a node, each with a pid that uses it. A later pid for a GPU is the better guess."""
    # In a container the driver names processes by the host's pids. If only one job uses CUDA, they are its.
    processes = node.processes.layout.processes
    unnamed = [p for p in processes if p.resolved and not p.gpus_held and "cuda" in (p.libraries or ())]
    if {job_id_of(node.name, process) for process in unnamed} == {job.id}:
        held = gpus_by_pid(node)
        yield from ((gpu, unnamed[0].pid) for p in processes if not p.resolved for gpu in held.get(p.pid, ()))
    # Ranks often keep a context on GPU 0 besides their own GPU.
    for member in sorted(job.by_host[node.name], key=lambda member: -len(member.gpus)):
        yield from ((gpu, member.process.pid) for gpu in member.gpus if member.process.resolved)
