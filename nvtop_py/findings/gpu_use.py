"""Jobs that hold a GPU and use little of it."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.analysis.cluster import Cluster, Node
from nvtop_py.analysis.kernels.rows import KernelRow, grid_bounds, kernel_rows
from nvtop_py.analysis.processes.jobs import Job, running_jobs
from nvtop_py.findings.gpu_faults import reporting
from nvtop_py.findings.rule import Finding, Severity
from nvtop_py.wording import duration, memory, number, numbered, plural

UNDERFILLED_FOR_S = 10.0
BUSY_PCT = 80
FEW_SMS_PCT = 25
MUCH_NCCL_PCT = 20
IDLE_FOR_S = 60.0


def _by_job(cluster: Cluster, node: Node, places: list[int]) -> list[tuple[Job | None, list[int]]]:
    """These GPUs, grouped by the largest job on each. A GPU whose processes are unknown has none."""
    groups: list[tuple[Job | None, list[int]]] = []
    left = set(places)
    for job in running_jobs(cluster) if left else ():
        if held := left & {
            place for member in job.members if member.host == node.name for place in member.gpus
        }:
            groups.append((job, sorted(held)))
            left -= held
    return [*groups, (None, sorted(left))] if left else groups


def _may_wait_in_nccl(job: Job | None) -> bool:
    if job is None:
        return True
    gpus = {(member.host, place) for member in job.members for place in member.gpus}
    parallel = len(gpus) > 1 or any((member.process.size or 1) > 1 for member in job.members)
    libraries = (member.process.libraries for member in job.members)
    return parallel and any(mapped is None or {"nccl", "nvshmem"} & {*mapped} for mapped in libraries)


def gpu_underfilled(cluster: Cluster) -> Iterator[Finding]:
    for node in reporting(cluster):
        history, gpus = node.gpus, node.gpus.layout.gpus
        suspect = (history.latest("busy_pct") >= BUSY_PCT / 2) & ~(history.latest("sm_active_pct") >= 50)
        if node.watched_s < UNDERFILLED_FOR_S or not suspect.any():
            continue
        bounds = grid_bounds(node.kernels, gpus, UNDERFILLED_FOR_S)
        busy_pct = history.mean("busy_pct", UNDERFILLED_FOR_S)
        measured_pct = history.mean("sm_active_pct", UNDERFILLED_FOR_S)
        # A bound says nothing about time in which no kernel was seen, so that time counts as full.
        bound_pct = bounds.sm_active_pct + np.maximum(busy_pct - bounds.kernel_pct, 0)
        sm_pct = np.where(np.isnan(measured_pct), bound_pct, measured_pct)
        # NCCL's kernels are small on purpose, and spin while they wait.
        low = suspect & (busy_pct >= BUSY_PCT) & (sm_pct < FEW_SMS_PCT) & ~(bounds.nccl_pct >= MUCH_NCCL_PCT)
        places = [p for p in np.flatnonzero(low).tolist() if any(not user.graphics for user in gpus[p].users)]
        for job, held in _by_job(cluster, node, places):
            worst = min(held, key=lambda place: sm_pct[place])
            rows = kernel_rows(node.kernels, gpus[worst].uuid, UNDERFILLED_FOR_S)
            kernel = next((row for row in rows if not row.nccl), None)
            unsure = bool(np.isnan(bounds.nccl_pct[worst])) and _may_wait_in_nccl(job)
            evidence = [
                f"GPU {gpus[place].index}: busy {busy_pct[place]:.0f} %, SMs active "
                f"{'at most ' if np.isnan(measured_pct[place]) else ''}{sm_pct[place]:.0f} %, "
                f"over {duration(UNDERFILLED_FOR_S)}"
                for place in held
            ]
            indices = tuple(gpus[place].index for place in held)
            cause, facts, advice = _explained(kernel, sm_pct[worst], unsure)
            yield Finding(
                "gpu-underfilled",
                "info" if unsure else "warning",
                f"{numbered('GPU', indices)} look{'s' * (len(held) == 1)} {busy_pct[worst]:.0f} % busy, "
                f"but {cause}.",
                "\n".join([*evidence, *facts]),
                advice,
                node.name,
                job.id if job else None,
                indices,
            )


def _explained(kernel: KernelRow | None, sm_pct: float, unsure: bool) -> tuple[str, list[str], str]:
    """The end of the summary, further evidence, and advice."""
    cause = f"only {sm_pct:.0f} % of the SMs are active"
    if kernel is None:
        facts = ["The job may be waiting in NCCL, whose kernels are small on purpose."] * unsure
        return cause, facts, "Start the job with nvtop-py run to see which kernel it is, and its grid."
    grid, block = ("×".join(map(str, shape)) for shape in (kernel.grid, kernel.block))
    facts = [f"{kernel.name}: {number(kernel.time_pct)} % of the time, grid {grid}, block {block}"]
    if kernel.sm_count and kernel.blocks < kernel.sm_count:
        return (
            f"{kernel.name} launches {plural(kernel.blocks, 'block')} for {kernel.sm_count} SMs",
            facts,
            f"A block runs on one SM. Launch at least {kernel.sm_count} blocks (a larger batch, or smaller "
            "blocks), or overlap kernels in streams, or share the GPU with MPS.",
        )
    advice = (
        "The grid is large enough, so kernels are very short or a few blocks finish last. Profile with ncu."
    )
    return f"{cause}, mostly in {kernel.name}", facts, advice


def gpu_held_idle(cluster: Cluster) -> Iterator[Finding]:
    """A server that waits for requests looks just the same, so it is a warning only beside busy peers."""
    for node in reporting(cluster):
        history, gpus = node.gpus, node.gpus.layout.gpus
        idle = history.held_idle_s >= IDLE_FOR_S
        if not idle.any():
            continue
        used_bytes, busy_pct = history.latest("memory_used_bytes"), history.mean("busy_pct", IDLE_FOR_S)
        for job, held in _by_job(cluster, node, np.flatnonzero(idle).tolist()):
            members = [member for member in job.members if member.host == node.name] if job else []
            working = {place for member in members for place in member.gpus if busy_pct[place] >= BUSY_PCT}
            # A rank that works on its own GPU often keeps a context on another, which wastes no GPU time.
            stranded = any(member.gpus and {*member.gpus} <= {*held} for member in members)
            severity: Severity = "warning" if job and job.certain and working and stranded else "info"
            indices = tuple(gpus[place].index for place in held)
            evidence = [
                f"GPU {gpus[place].index}: {memory(used_bytes[place])} held by "
                f"{numbered('pid', (user.pid for user in gpus[place].users))}"
                for place in held
            ]
            if working:
                evidence.append(
                    f"The same job keeps {numbered('GPU', (gpus[p].index for p in working))} busy."
                )
            yield Finding(
                "gpu-held-idle",
                severity,
                f"{job.program if job else 'A process'} holds {numbered('GPU', indices)} but has run nothing "
                f"there for {duration(history.held_idle_s[held].min())}.",
                "\n".join(evidence),
                "See how the job maps ranks to GPUs and splits its work."
                if severity == "warning"
                else "That is normal for a server awaiting requests. Otherwise it is stuck or forgotten.",
                node.name,
                job.id if job else None,
                indices,
            )
