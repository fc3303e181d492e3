"""`gpu-starved`: a GPU gets work but mostly idles, because the process that feeds it does something else."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.wording import duration, numbered, percent
from nvtop_py.model.stacks import ProcessStacks
from nvtop_py.ranks.names import sentence
from nvtop_py.stacks import job_stacks
from nvtop_py.stacks.causes import Cause, Reason, why_gpu_idles
from nvtop_py.stacks.explanations import ADVICE, loader_text, place_text, where_of
from nvtop_py.stacks.job_stacks import STARVED_BUSY_PCT, STARVED_WINDOWS_S, IdleGpus
from nvtop_py.stacks.stalls import awaits_input

# Many programs share their work between CPU and GPU by design, so only a DataLoader counts sooner.
MOSTLY_IDLE_BUSY_PCT = 20.0
_EXCUSED = ("communication", "transfer", "gpu")

_DOES: dict[Cause | None, str] = {
    "more-work": "computes on the CPU",
    "blocked": "is blocked",
    "file-io": "waits for file I/O",
    "garbage-collection": "collects garbage",
    "cpu-contention": "queues for a core",
}
_ADVICE: dict[Cause | None, str] = {
    **ADVICE,
    "more-work": "Move that work to the GPU or to worker processes, or overlap it with the GPU's.",
    "file-io": "Read ahead or write in the background, or use a faster file system.",
    "garbage-collection": "Call gc.freeze() after start-up, or raise the thresholds with gc.set_threshold().",
    None: "See what it does instead, with `nvtop-py stacks`. A lightly loaded server looks the same.",
}


def _steady_busy_pct(node: Node, gpu: int, seconds: float) -> float:
    """The higher of the window's two halves. NaN if either had no work, as around a pause or a checkpoint."""
    whole, later = (float(node.gpus.mean("busy_pct", span_s)[gpu]) for span_s in (seconds, seconds / 2))
    earlier = 2 * whole - later
    return max(earlier, later) if node.watched_s >= seconds and min(earlier, later) >= 0.5 else np.nan


def _finding(idle: IdleGpus, process: ProcessStacks | None) -> Finding | None:
    node, program = idle.node, idle.job.program
    why = why_gpu_idles(process) if process else Reason()
    loading = why.cause == "data-loader"
    if process and not loading and (awaits_input(process) or process.activity in _EXCUSED):
        return None
    limit_pct = STARVED_BUSY_PCT if loading else MOSTLY_IDLE_BUSY_PCT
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
    if process and why.cause:
        evidence.append(
            f"Pid {process.pid} spent {percent(100 * why.share)} of {duration(process.seconds)} so."
        )
    evidence += map(sentence, process.notes if process else filter(None, [node.stacks.note]))
    pids = {idle.feeders[gpu] for gpu in starved}
    ranks = (member.process.rank for member in idle.job.by_host[node.name] if member.process.pid in pids)
    return Finding(
        "gpu-starved",
        "warning" if why.cause else "info",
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
        if (process or stacks.note) and (finding := _finding(idle, process)):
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
