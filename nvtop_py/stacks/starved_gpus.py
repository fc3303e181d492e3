"""`gpu-starved`: a GPU gets work but mostly idles, because the process that feeds it does something else."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.wording import duration, numbered, percent
from nvtop_py.kernels.rows import kernel_rows
from nvtop_py.model.stacks import ProcessStacks
from nvtop_py.ranks.names import sentence
from nvtop_py.ranks.time_split import thread_shares
from nvtop_py.stacks import job_stacks
from nvtop_py.stacks.causes import MIN_LAUNCHING, Cause, Reason, why_gpu_idles
from nvtop_py.stacks.explanations import ADVICE, loader_text, place_text, where_of
from nvtop_py.stacks.job_stacks import STARVED_BUSY_PCT, STARVED_WINDOWS_S, IdleGpus
from nvtop_py.stacks.stalls import awaits_input

# Many programs share their work between CPU and GPU by design, so only these causes count sooner.
MOSTLY_IDLE_BUSY_PCT = 20.0
_AVOIDABLE = ("data-loader", "synchronizing", "launch-bound")
_EXCUSED = ("communication", "transfer", "gpu")
# A framework needs some 10 to 40 µs for each launch, so at this rate launching is what it does.
MIN_LAUNCHES_PER_S = 10_000
# Imports, loading weights and compiling leave a GPU nearly idle, for minutes in a large job.
LONGEST_START_UP_S = 600

_DOES: dict[Cause | None, str] = {
    "more-work": "computes on the CPU",
    "blocked": "is blocked",
    "file-io": "waits for file I/O",
    "garbage-collection": "collects garbage",
    "cpu-contention": "queues for a core",
    "launch-bound": "cannot launch its short kernels fast enough",
    "synchronizing": "waits for copies or synchronises",
}
_ADVICE: dict[Cause | None, str] = {
    **ADVICE,
    "more-work": "Move that work to the GPU or to worker processes, or overlap it with the GPU's.",
    "file-io": "Read ahead or write in the background, or use a faster file system.",
    "garbage-collection": "Call gc.freeze() after start-up, or raise the thresholds with gc.set_threshold().",
    "launch-bound": "Launch fewer kernels: use CUDA graphs or torch.compile, or a larger batch.",
    "synchronizing": "Keep the data on the GPU, or copy less often, without blocking and into pinned memory.",
    None: "See what it does instead, with `nvtop-py stacks`. A lightly loaded server looks the same.",
}


def _steady_busy_pct(node: Node, gpu: int, seconds: float) -> float:
    """The higher of the window's two halves. NaN if either had no work, as around a pause or a checkpoint."""
    whole, later = (float(node.gpus.mean("busy_pct", span_s)[gpu]) for span_s in (seconds, seconds / 2))
    earlier = 2 * whole - later
    return max(earlier, later) if node.watched_s >= seconds and min(earlier, later) >= 0.5 else np.nan


def _has_short_kernels(node: Node, pid: int) -> bool | None:
    """Only a probe knows. A graph's kernels need no launch of their own."""
    rows = [row for row in kernel_rows(node.kernels, seconds=STARVED_WINDOWS_S[0]) if row.pid == pid]
    launches = sum(row.calls_per_s or 0 for row in rows if not row.in_graph)
    return launches >= MIN_LAUNCHES_PER_S if rows else None


def _may_be_starting(snapshot: Snapshot, idle: IdleGpus) -> bool:
    pace, started_s = snapshot.paces.get(idle.job.id), idle.job.first.process.started_wall_s
    is_young = started_s is not None and (idle.node.wall_s or 0) - started_s < LONGEST_START_UP_S
    return is_young and not (pace and pace.stepping)


def _finding(idle: IdleGpus, process: ProcessStacks | None, may_be_starting: bool) -> Finding | None:
    node, program = idle.node, idle.job.program
    idle_share = 1 - float(node.gpus.mean("busy_pct", STARVED_WINDOWS_S[0])[list(idle.feeders)].mean()) / 100
    why, pid = Reason(), process.pid if process else next(iter(idle.feeders.values()))
    if process and process.seconds:
        why = why_gpu_idles(process, idle_share, _has_short_kernels(node, pid))
    elif (thread := thread_shares(node, pid)) and thread.on_core >= MIN_LAUNCHING:
        # The probe's count of launches needs no stacks.
        why = Reason("launch-bound") if _has_short_kernels(node, pid) else why
    loading, avoidable = why.cause == "data-loader", why.cause in _AVOIDABLE
    if process and not avoidable and (awaits_input(process) or process.activity in _EXCUSED):
        return None
    limit_pct = STARVED_BUSY_PCT if avoidable else MOSTLY_IDLE_BUSY_PCT
    for seconds in STARVED_WINDOWS_S if loading else STARVED_WINDOWS_S[:1]:
        if starved := [gpu for gpu in idle.feeders if _steady_busy_pct(node, gpu, seconds) <= limit_pct]:
            break
    else:
        return None
    if process and loading:
        reason = f": {program} waits for {loader_text(process, why)}"
    else:
        reason = f": {program} {_DOES[why.cause]}{place_text(why)}" if why.cause else f" while {program} runs"
    busy_pct = node.gpus.mean("busy_pct", seconds)
    numbers = tuple(node.gpus.layout.gpus[gpu].index for gpu in starved)
    evidence = [
        f"GPU {n}: busy {percent(busy_pct[g])} over {duration(seconds)}"
        for n, g in zip(numbers, starved, strict=True)
    ]
    if process and why.share:
        evidence.append(
            f"That took {percent(100 * why.share)} of the {duration(process.seconds)} for which"
            f" pid {process.pid} was sampled."
        )
    if excused := may_be_starting and not loading:
        evidence.append("The job has shown no steady pace yet, so it may still be starting up.")
    evidence += map(sentence, process.notes if process else filter(None, [node.stacks.note]))
    pids = {idle.feeders[gpu] for gpu in starved}
    ranks = (member.process.rank for member in idle.job.by_host[node.name] if member.process.pid in pids)
    return Finding(
        "gpu-starved",
        "info" if excused or why.cause in (None, "launch-bound") else "warning",
        f"{numbered('GPU', numbers)} {'is' if len(numbers) == 1 else 'are'} idle "
        f"{percent(100 - busy_pct[starved].mean())} of the time{reason}.",
        "\n".join(evidence),
        _ADVICE[why.cause],
        node.name,
        idle.job.id,
        numbers,
        ranks=tuple(rank for rank in ranks if rank is not None),
        cause=why.cause,
        where=where_of(why.where),
        lost_pct=100 - float(busy_pct[starved].mean()),
    )


def gpu_starved(snapshot: Snapshot) -> Iterator[Finding]:
    """It waits for the stacks, since only they tell a starved GPU from one that has nothing to do."""
    for idle in job_stacks.idle_gpus(snapshot):
        stacks = idle.node.stacks
        sampled = (
            (stacks.profiles.get(pid) or [stacks.latest[pid]])[0]
            for pid in idle.feeders.values()
            if pid in stacks.latest
        )
        process = next(
            (p for p in sampled if job_stacks.is_recent(idle.node, p, job_stacks.EXPLAINS_FOR_S)), None
        )
        if (process or stacks.note) and (
            finding := _finding(idle, process, _may_be_starting(snapshot, idle))
        ):
            yield finding


RULES = (
    Rule(
        "gpu-starved",
        about="job",
        needs_s=STARVED_WINDOWS_S[0],
        check=gpu_starved,
        title="a GPU waited for its program",
        help="A GPU gets work but mostly idles; it says what the program does",
    ),
)
