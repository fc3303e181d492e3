"""`mpi-bound` and `communication-bound`: a job spends much of its time on transfers that nothing hides."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.budget.parts import MIN_LOSS_PCT, Budget
from nvtop_py.budget.times import JobTime
from nvtop_py.core.finding import Finding
from nvtop_py.core.wording import number, percent, rate, volume
from nvtop_py.jobs.rules import over_text
from nvtop_py.links.detours import detour_of
from nvtop_py.nccl.transports import pairs_by_path
from nvtop_py.ranks.names import sentence
from nvtop_py.ranks.rows import JobRow

# Intel APS draws the line for MPI time at the same share.
BOUND_PCT = 10.0
# Unseen NCCL kernels are taken to be the cause if they may fill this much of the time, at this traffic.
UNSEEN_PCT, UNSEEN_BYTES_PER_S = 60.0, 5e8


def findings(job: JobTime, budget: Budget) -> Iterator[Finding]:
    lost_pct = budget.price_pct("communication")
    row = max(job.rows, key=lambda row: (row.mpi_pct or 0) - row.lost_pct, default=None)
    # Beside more waiting, a little transfer is not worth a finding of its own.
    least_pct = min(max(budget.waiting_pct, MIN_LOSS_PCT), BOUND_PCT)
    if row and job.size > 1 and lost_pct >= least_pct and (row.mpi_pct or 0) >= BOUND_PCT:
        if not row.library.runs_beside_work:
            # A rank that loses its core inside a call holds the others there, which looks like transfer.
            if lost_pct > budget.queued_pct or _shuns_shared_memory(job):
                yield _in_mpi(job, row, lost_pct)
        # Only the GPU's work tells what NCCL's kernels hid. The ranks' own totals must bear the budget out.
        elif budget.work_pct and min(lost_pct, (row.mpi_pct or 0) - row.lost_pct) >= BOUND_PCT:
            yield _in_nccl(job, row, lost_pct)
    elif job.may_spin_unseen and budget.work_pct and budget.unknown_pct >= UNSEEN_PCT:
        yield from _unseen(job, budget)


def _shuns_shared_memory(job: JobTime) -> str | None:
    """Names the setting that sends messages between the ranks of one node through TCP."""
    tuning = (job.infos[0].tuning or {}) if job.infos else {}
    for name in ("OMPI_MCA_btl", "UCX_TLS") if job.size > len(job.nodes) else ():
        if {"tcp"} <= set(tuning.get(name, "").split(",")) <= {"tcp", "self"}:
            return f"{name}={tuning[name]}"
    return None


def _spent_on(row: JobRow) -> str:
    """Without a probe's times, ranks that take turns being late cannot be told from ranks that transfer."""
    return "on transfers" if row.imbalance_pct is not None else "on transfers or waiting"


def _in_mpi(job: JobTime, row: JobRow, lost_pct: float) -> Finding:
    split, setting = "", _shuns_shared_memory(job)
    advice = "Start it with `nvtop-py run` to tell waiting from transfer, and to see the functions."
    if row.imbalance_pct is not None:
        split = f", and {number(row.imbalance_pct, 1, '%')} waiting for each other"
        advice = "Send fewer and larger messages, overlap them with work, or give each rank more to do."
    evidence = [
        f"{over_text(row)}, the ranks spent {number(row.mpi_pct, 1, '%')} of their time in MPI{split}."
    ]
    if functions := row.functions:
        total_s = sum(function.mean_s for function in functions) or 1
        named = (f"{function.name} {percent(100 * function.mean_s / total_s)}" for function in functions[:3])
        evidence.append(f"Of the time in MPI: {', '.join(named)}.")
    return Finding(
        "mpi-bound",
        "warning" if setting else "info",
        f"{row.program} is MPI bound: its ranks spend {'about ' if row.estimated else ''}{percent(lost_pct)}"
        f" of their time {_spent_on(row)}{f', over TCP because of {setting}' if setting else ''}.",
        "\n".join([*evidence, *map(sentence, row.notes)]),
        f"Drop {setting}, so that the ranks of a node talk through shared memory." if setting else advice,
        job=row.id,
        lost_pct=lost_pct,
    )


def _path(job: JobTime) -> str:
    """Says which way its GPUs' traffic takes, by the counters of its first node."""
    node = job.gpus[0][0] if job.gpus else None
    gpus = [gpu for own, gpu in job.gpus if own is node]
    if node is None:
        return ""
    on_links = float(np.fmax.reduce(node.links.gpu_mean(job.seconds or 0)[gpus], None, initial=0))
    detour = detour_of(node, gpus)
    if on_links > (detour.bytes_per_s if detour else 0):
        return f"{rate(on_links)} over NVLink" if on_links >= UNSEEN_BYTES_PER_S else ""
    return detour.text if detour and detour.bytes_per_s >= UNSEEN_BYTES_PER_S else ""


def _in_nccl(job: JobTime, row: JobRow, lost_pct: float) -> Finding:
    top = max(row.collectives, key=lambda each: (each.time_pct or 0) - (each.wait_pct or 0), default=None)
    facts = [f"mostly {top.name} of {volume(top.bytes)}"] if top else []
    facts += [f"at {rate(top.bus_bytes_per_s)}"] if top and top.bus_bytes_per_s else []
    logged = " and ".join(pairs_by_path(row.transports))
    how = ", ".join(filter(None, [" ".join(facts), f"through {logged}" if logged else ""]))
    evidence = [
        f"{over_text(row)}, NCCL's kernels took {percent(row.mpi_pct)} of the time.",
        *([f"Its GPUs move {path}."] if (path := _path(job)) else []),
        *map(sentence, row.notes),
    ]
    # Between the GPUs of one node, the network is never the way that was meant.
    astray = len(job.nodes) == 1 and any(each.via == "net" for each in row.transports)
    advice = "Give each GPU more work for each exchange, overlap the two, or send less."
    if astray:
        advice = (
            "These ranks share a node, yet use the network. See NCCL_P2P_DISABLE, NCCL_SHM_DISABLE, /dev/shm."
        )
    elif not logged:
        advice += " Under `nvtop-py run --nccl-log`, NCCL says which path each pair of GPUs uses."
    return Finding(
        "communication-bound",
        "warning" if astray else "info",
        f"{row.program} spends {percent(lost_pct)} of its time {_spent_on(row)}{f': {how}' if how else ''}.",
        "\n".join(evidence),
        advice,
        job=row.id,
        lost_pct=lost_pct,
    )


def _unseen(job: JobTime, budget: Budget) -> Iterator[Finding]:
    if path := _path(job):
        yield Finding(
            "communication-bound",
            "info",
            f"{job.program} seems to spend most of its time on transfers: its GPUs move {path}.",
            f"They look busy with {percent(budget.work_pct)} of their SMs active, as in NCCL's kernels.",
            "Start it with `nvtop-py run --nccl-log` to see each collective's bandwidth, and the paths.",
            job=job.id,
        )
