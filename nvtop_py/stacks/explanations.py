"""Adds to a finding about a late or stuck rank why that is so, where, and advice that fits."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from nvtop_py.core.finding import Finding, Where
from nvtop_py.core.wording import capitalised, number, percent
from nvtop_py.model.stacks import Awaited, Frame, ProcessStacks, SuspendedBy
from nvtop_py.processes.jobs import gpus_by_pid
from nvtop_py.processes.suspension import latest_suspension
from nvtop_py.ranks.hangs import suspended_ranks
from nvtop_py.ranks.names import members_named, sentence
from nvtop_py.ranks.rows import JobRow
from nvtop_py.ranks.time_split import queued_text, split_text
from nvtop_py.stacks import job_stacks
from nvtop_py.stacks.causes import Cause, Reason, why_in_turns, why_late
from nvtop_py.stacks.rows import (
    Group,
    doing_text,
    frame_text,
    group_state,
    group_text,
    holder_text,
    location_of,
    members_text,
    merge,
    stack_text,
    thread_frames,
    thread_heading,
)
from nvtop_py.stacks.stalls import does_io_or_has_busy_children, has_left

MAX_GROUPS = 6
MAX_THREADS = 3
# A GPU is slow if it is kept busy at a clock this far below its peers'.
SLOW_CLOCK_RATIO = 0.85
SLOW_GPU_BUSY_PCT = 50.0

ADVICE: dict[Cause | None, str] = {
    "more-work": "Give it less to do there: even out the data, or spread that work over the ranks.",
    "blocked": "It sleeps there, so more cores will not help. Take that wait out of the step.",
    "file-io": "Read or write less often, in the background or from all ranks, or use a faster file system.",
    "cpu-contention": "Give it a core of its own: bind the ranks, move other load, or raise the CPU limit.",
    "garbage-collection": "Call gc.freeze() after start-up, or gc.disable() and gc.collect() in step.",
    "data-loader": "Raise the DataLoader's num_workers and give them cores, or prepare the data beforehand.",
    "slow-gpu": "See in the GPUs pane what holds its clock down (power, heat, a limit), or run without it.",
}
SUSPENDED_BY: dict[SuspendedBy, str] = {
    "signal": "suspended by a signal",
    "debugger": "stopped by a debugger",
    "freezer": "frozen with its cgroup",
    "machine": "suspended",
}
LEFT_EARLY = "The job cannot go on: end it. Look in its output for an error or an exception on that rank."
RESUME = "It goes on once it is resumed: by fg, kill -CONT, scontrol resume or docker unpause."
_DOES: dict[Cause | None, str] = {
    "blocked": "blocked",
    "file-io": "in file I/O",
    "garbage-collection": "collecting garbage",
}


def where_of(frame: Frame | None) -> Where | None:
    return Where(frame.function, frame.file or None, frame.line) if frame else None


def place_text(why: Reason) -> str:
    """', in write_checkpoint (train.py:40), on /data/x', as far as that is known."""
    return (f", in {frame_text(why.where)}" if why.where else "") + (f", on {why.file}" if why.file else "")


def loader_text(process: ProcessStacks, why: Reason) -> str:
    """'its DataLoader, whose one worker is in decode_image (train.py:12)'."""
    if process.workers:
        who = "whose one worker is" if process.workers == 1 else f"whose {process.workers} workers are"
    else:
        who = "which has no workers and is"
    return "its DataLoader" + (f", {who} in {frame_text(why.where)}" if why.where else "")


def outside_text(job: JobRow, index: int) -> str:
    """'was outside MPI 95% of the time (working 2%; blocked 93% on /data/x)'."""
    text = f"was outside {job.library} {percent(100 * job.shares.work[index])} of the time"
    split = job.split(index)
    return f"{text} ({split_text(job.thread(index), split)})" if split else text


def _reason(job: JobRow, late: int, process: ProcessStacks, why: Reason) -> str | None:
    more = f"{percent(100 * why.share)} more of its time"
    if why.cause == "cpu-contention":
        behind = queued_text(thread) if (thread := job.thread(late)) else ""
        return f"it queues for a core {percent(100 * process.queued)} of the time, {behind}".rstrip(", ")
    if why.cause == "data-loader":
        return f"it spends {more} than the others waiting for {loader_text(process, why)}"
    if why.cause in _DOES:
        return f"it spends {more} {_DOES[why.cause]} than the others{place_text(why)}"
    if why.where:
        extra = percent(100 * why.where_share)
        return f"it spends {extra} more of its time in {frame_text(why.where)} than the others"
    return f"it computes for {more} than the others" if why.cause else None


def _clock_mhz(job: JobRow, index: int) -> float:
    """Of the rank's GPU, if it has one and keeps that busy."""
    gpus = job.node_of(index).gpus
    held = gpus_by_pid(job.node_of(index)).get(job.members.pids[index], ())
    busy = [gpu for gpu in held if gpus.mean("busy_pct")[gpu] >= SLOW_GPU_BUSY_PCT]
    return float(gpus.mean("sm_clock_mhz")[busy[0]]) if len(busy) == 1 else np.nan


def _slow_gpu(job: JobRow, late: int) -> str | None:
    peers_mhz = [_clock_mhz(job, peer) for peer in job_stacks.typical_peers(job, late, 3)]
    own_mhz, usual_mhz = _clock_mhz(job, late), float(np.fmin.reduce(peers_mhz, initial=np.nan))
    if own_mhz <= SLOW_CLOCK_RATIO * usual_mhz:
        return f"its GPU runs at {number(own_mhz)} MHz, and the others' at {number(usual_mhz)}"
    return None


def _with_notes(finding: Finding, processes: Sequence[ProcessStacks], lines: Sequence[str] = ()) -> Finding:
    notes = dict.fromkeys(note for process in processes for note in process.notes)
    return replace(finding, evidence="\n".join([finding.evidence, *lines, *map(sentence, notes)]))


def with_straggler_cause(finding: Finding, job: JobRow, late: int) -> Finding:
    """If the stacks or the GPU's clock tell why that rank is late, the finding says so instead."""
    sampled = next(
        (found for found in job_stacks.profiles(job, job_stacks.EXPLAINS_FOR_S) if late in found), {}
    )
    why, reason = Reason(), None
    if sampled:
        why = why_late(sampled[late], [process for index, process in sampled.items() if index != late])
        reason = _reason(job, late, sampled[late], why)
    if why.cause is None and (slow := _slow_gpu(job, late)):
        why, reason = Reason("slow-gpu"), slow
    latest = job_stacks.latest_stacks(job, job_stacks.EXPLAINS_FOR_S)
    finding = _with_notes(finding, [latest[late]] if late in latest else [])
    if reason is None:
        return finding
    lead = f"{capitalised(members_named(job, [late]))} is the straggler"
    if job.slow_node:
        lead = f"Node {job.slow_node} is slow as a whole"
        reason = f"{members_named(job, [late])} there is typical, and {reason}"
    return replace(
        finding,
        summary=f"{lead}: {reason}.",
        advice=ADVICE.get(why.cause, finding.advice),
        cause=why.cause,
        where=where_of(why.where),
    )


def with_cause_of_turns(finding: Finding, job: JobRow) -> Finding:
    """If the stacks tell what ranks do that take turns being late, the finding says so instead."""
    sampled = next(
        (found for found in job_stacks.profiles(job, job_stacks.EXPLAINS_FOR_S) if len(found) > 1), {}
    )
    why = why_in_turns(list(sampled.values()), job.lost_pct / 100) if sampled else Reason()
    if why.cause is None:
        return finding
    doing = f"in {frame_text(why.where)}" if why.where else "collecting garbage"
    return replace(
        finding,
        summary=f"The ranks of {job.program} take turns being late, {doing}.",
        severity="warning",
        advice="Have all ranks do that in the same step, or spread it evenly."
        if why.where
        else ADVICE[why.cause],
        cause=why.cause,
        where=where_of(why.where),
    )


def _group_lines(group: Group) -> Iterator[str]:
    yield sentence(", ".join(filter(None, (group_text(group, max_depth=3), group_state(group)))))
    for thread in group.first.threads[:MAX_THREADS]:
        if not all(frame.library for frame in thread_frames(thread)):
            yield f"There also {thread_heading(thread)}, in {stack_text(thread_frames(thread))}."


def with_stacks(
    finding: Finding, lead: str, job: JobRow, sampled: dict[int, ProcessStacks], odd: Sequence[int]
) -> Finding:
    """Adds to a stall where each group of ranks stands.

    `lead` is the summary as a clause, which the cause follows. `odd` are the indices of the awaited ranks.
    """
    groups = merge({job_stacks.ref_of(job, index): process for index, process in sampled.items()})
    lines = [line for group in groups[:MAX_GROUPS] if group.location.frames for line in _group_lines(group)]
    if lines and len(sampled) < job.live.sum():
        lines.append(f"These are the stacks of {len(sampled)} ranks, chosen to be of every kind.")
    finding = _with_notes(finding, list(sampled.values()), lines)
    if suspended := sorted(set(odd).intersection(suspended_ranks(job))):
        latest = latest_suspension(job.node_of(suspended[0]), job.members.pids[suspended[0]])
        who = "it" if len(odd) == 1 else members_named(job, suspended[:1])
        how = SUSPENDED_BY[latest.by if latest else "machine"]
        return replace(finding, summary=f"{lead}: {who} is {how}.", cause="suspended", advice=RESUME)
    readable = [index for index in odd if index in sampled and sampled[index].stacks]
    if not (seen := [sampled[index] for index in readable]):
        return finding
    if raised := seen[0].raised:
        return replace(
            finding,
            summary=f"{lead}: it raised {raised.type} in {frame_text(raised.frame)}.",
            cause="exception",
            where=where_of(raised.frame),
            advice="End the job. Started as `python -m mpi4py SCRIPT`, it aborts when a rank raises.",
        )
    location = location_of(seen[0])
    if has_left(seen[0]):
        # A probe has said so already.
        said = "Finalize" in job.current.names
        cause = f"{'it has' if len(odd) == 1 else 'they have'} left the program for Finalize"
        return finding if said else replace(finding, summary=f"{lead}: {cause}.", advice=LEFT_EARLY)
    frame = next((frame for frame in location.frames if not frame.library), None)
    alike = next(group for group in groups if job_stacks.ref_of(job, readable[0]) in group.members).members
    who = "it is" if len(odd) == 1 else f"{members_text(alike)} {'is' if len(alike) == 1 else 'are'}"
    doing = f"{who} {doing_text(location) or 'running'}" + (f", in {frame_text(frame)}" if frame else "")
    if holder := holder_text(location, seen[0].pid):
        doing += f"; {holder}"
    finding = replace(finding, summary=f"{lead}: {doing}.", where=where_of(frame))
    if all(map(does_io_or_has_busy_children, seen)) and finding.severity == "warning":
        advice = "It still reads, writes or runs other programs. If such waits are normal, raise --stall."
        return replace(finding, severity="info", advice=advice)
    if location.activity == "file-io":
        advice = "Check that file system on its node, and dmesg there. The job goes on if the call returns."
        return replace(finding, cause="file-io", advice=advice)
    if location.awaited or location.activity in ("blocked", "input"):
        return replace(finding, cause="blocked", advice=_advice_on_wait(location.awaited, seen[0].pid))
    return replace(
        finding, advice="See why it stays there. If such a wait is normal for this job, raise --stall."
    )


def _advice_on_wait(awaited: Awaited | None, pid: int) -> str:
    if awaited is None:
        return (
            "Find out what should wake it there: a socket's other end, a thread that holds a mutex, a child."
        )
    if others := [holder.pid for holder in awaited.holders if holder.pid != pid]:
        return f"`nvtop-py stacks {others[0]}` shows what that process does."
    if awaited.kind == "lock":
        return (
            "If nothing on another node holds it either, a killed process has left the lock file: delete it."
        )
    return "Nothing is there to serve that pipe. Start what should, or see why it has ended."
