"""Jobs that hold a GPU and use little of it."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.core.arrays import memoized
from nvtop_py.core.finding import Finding, Rule, Severity
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.wording import duration, memory, number, numbered, plural
from nvtop_py.kernels.rows import KernelRow, cluster_grid_bounds, kernel_rows
from nvtop_py.processes.jobs import Job, running_jobs

UNDERFILLED_FOR_S = 10.0
BUSY_PCT = 80
FEW_SMS_PCT = 25
MUCH_NCCL_PCT = 20
IDLE_FOR_S = 60.0


def _by_job(snapshot: Snapshot, node: Node, indices: list[int]) -> list[tuple[Job | None, list[int]]]:
    """These GPUs, grouped by the largest job on each. A GPU whose processes are unknown has none."""
    groups: list[tuple[Job | None, list[int]]] = []
    left = set(indices)
    for job in running_jobs(snapshot) if left else ():
        if held := left & {gpu for member in job.by_host.get(node.name, ()) for gpu in member.gpus}:
            groups.append((job, sorted(held)))
            left -= held
    return [*groups, (None, sorted(left))] if left else groups


@memoized
def _may_wait_in_nccl(job: Job) -> bool:
    gpus = {(member.host, index) for member in job.members for index in member.gpus}
    parallel = len(gpus) > 1 or any((member.process.size or 1) > 1 for member in job.members)
    return parallel and any(member.process.may_use_nccl for member in job.members)


def gpu_underfilled(snapshot: Snapshot) -> Iterator[Finding]:
    cluster = snapshot.gpus
    suspect = (cluster.latest("busy_pct") >= BUSY_PCT / 2) & ~(cluster.latest("sm_active_pct") >= 50)
    suspect &= (snapshot.live & (snapshot.watched_s >= UNDERFILLED_FOR_S))[:, None]
    if not suspect.any():
        return
    bounds = cluster_grid_bounds(snapshot, UNDERFILLED_FOR_S)
    busy, measured = (cluster.mean(gauge, UNDERFILLED_FOR_S) for gauge in ("busy_pct", "sm_active_pct"))
    # A bound says nothing about time in which no kernel was seen, so that time counts as full.
    active = np.where(
        np.isnan(measured), bounds.sm_active_pct + np.maximum(busy - bounds.kernel_pct, 0), measured
    )
    # NCCL's kernels are small on purpose, and spin while they wait.
    underfilled = suspect & (busy >= BUSY_PCT) & (active < FEW_SMS_PCT) & ~(bounds.nccl_pct >= MUCH_NCCL_PCT)
    for node in snapshot.where(underfilled):
        gpus, low = node.gpus.layout.gpus, underfilled[node.index]
        busy_pct, measured_pct, sm_pct = busy[node.index], measured[node.index], active[node.index]
        columns = [
            p for p in np.flatnonzero(low).tolist() if any(not user.graphics for user in gpus[p].users)
        ]
        for job, held in _by_job(snapshot, node, columns):
            worst = min(held, key=lambda index: sm_pct[index])
            rows = kernel_rows(node.kernels, gpus[worst].uuid, UNDERFILLED_FOR_S)
            kernel = next((row for row in rows if not row.nccl), None)
            unsure = bool(np.isnan(bounds.nccl_pct[node.index, worst])) and (
                job is None or _may_wait_in_nccl(job)
            )
            evidence = [
                f"GPU {gpus[index].index}: busy {busy_pct[index]:.0f}%, SMs active "
                f"{'at most ' if np.isnan(measured_pct[index]) else ''}{sm_pct[index]:.0f}%, "
                f"over {duration(UNDERFILLED_FOR_S)}"
                for index in held
            ]
            indices = tuple(gpus[index].index for index in held)
            cause, facts, advice = _explained(kernel, sm_pct[worst], unsure)
            yield Finding(
                "gpu-underfilled",
                "warning" if _has_small_grid(kernel) and not unsure else "info",
                f"{numbered('GPU', indices)} {'looks' if len(held) == 1 else 'look'} "
                f"{busy_pct[worst]:.0f}% busy, but {cause}.",
                "\n".join([*evidence, *facts]),
                advice,
                node.name,
                job.id if job else None,
                indices,
                lost_pct=None if unsure else float(np.mean(busy_pct[held] - sm_pct[held])),
            )


def _has_small_grid(kernel: KernelRow | None) -> bool:
    """That can be mended. Short kernels may be all that the work allows."""
    return bool(kernel and kernel.sm_count and kernel.blocks < kernel.sm_count)


def _explained(kernel: KernelRow | None, sm_pct: float, unsure: bool) -> tuple[str, list[str], str]:
    """Returns the end of the summary, further evidence, and advice."""
    cause = f"only {sm_pct:.0f}% of the SMs are active"
    if kernel is None:
        facts = ["The job may be waiting in NCCL, whose kernels are small on purpose."] if unsure else []
        return cause, facts, "Start the job with nvtop-py run to see which kernel it is, and its grid."
    grid, block = ("×".join(map(str, shape)) for shape in (kernel.grid, kernel.block))
    facts = [f"{kernel.name}: {number(kernel.time_pct)}% of the time, grid {grid}, block {block}"]
    if _has_small_grid(kernel):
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


def gpu_held_idle(snapshot: Snapshot) -> Iterator[Finding]:
    """A server that waits for requests looks just the same, so it is a warning only beside busy peers."""
    for node in snapshot.where((snapshot.gpus.held_idle_s >= IDLE_FOR_S) & snapshot.live[:, None]):
        history, gpus = node.gpus, node.gpus.layout.gpus
        idle = history.held_idle_s >= IDLE_FOR_S
        used_bytes, busy_pct = history.latest("memory_used_bytes"), history.mean("busy_pct", IDLE_FOR_S)
        for job, held in _by_job(snapshot, node, np.flatnonzero(idle).tolist()):
            members = job.by_host[node.name] if job else []
            working = {index for member in members for index in member.gpus if busy_pct[index] >= BUSY_PCT}
            # A rank that works on its own GPU often keeps a context on another, which wastes no GPU time.
            stranded = any(member.gpus and {*member.gpus} <= {*held} for member in members)
            severity: Severity = "warning" if job and job.certain and working and stranded else "info"
            indices = tuple(gpus[index].index for index in held)
            evidence = [
                f"GPU {gpus[index].index}: {memory(used_bytes[index])} held by "
                f"{numbered('pid', (user.pid for user in gpus[index].users))}"
                for index in held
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
                since_s=snapshot.unix_time(node.last_seen_s - float(history.held_idle_s[held].min())),
                lost_pct=100 * len(held) / len({*held, *working}) if severity == "warning" else None,
            )


RULES = (
    Rule(
        "gpu-underfilled",
        about="job",
        needs_s=UNDERFILLED_FOR_S,
        check=gpu_underfilled,
        title="kernels were too small to fill a GPU",
        help="A GPU looks busy, but under a quarter of its SMs are active",
    ),
    Rule(
        "gpu-held-idle",
        about="job",
        needs_s=IDLE_FOR_S,
        check=gpu_held_idle,
        title="a GPU was held but idle",
        help="A process holds a GPU and has run nothing on it for a minute",
    ),
)
