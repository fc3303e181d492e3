"""Judges whether a job stands still where no probe tells: by its stacks, and by cheap signs around them."""

from collections.abc import Mapping

import numpy as np

from nvtop_py.core.arrays import Floats, memoized
from nvtop_py.model.stacks import BUSY_THREAD_SHARE, ProcessStacks
from nvtop_py.processes.suspension import is_suspended, running_s
from nvtop_py.ranks.hangs import suspended_ranks
from nvtop_py.ranks.rows import JobRow
from nvtop_py.ranks.timing import LONG_CALL_S
from nvtop_py.stacks.job_stacks import STANDING_MPI_SHARE, latest_stacks
from nvtop_py.stacks.rows import location_of
from nvtop_py.stacks.stalls import MIN_IO_BYTES_PER_S, StackStall, stall_of, standing_s, state_of

# One tick of a sampled rank that waits has at least this share in MPI, even on a crowded core.
WAITING_TICK_SHARE = 0.9
# The first stacks are taken some seconds after the signs began. They vouch for no more than this before them.
MAX_HEAD_START_S = 15.0
# Two samplings are at least this far apart, so one that ends this close to the stall time has to do.
VOUCHES_FOR_S = 7.0


def may_be_stalled(job: JobRow, for_s: float) -> bool:
    """A probe tells for how long ranks have been in their calls. Without one, the last seconds count."""
    live = int(job.live.sum())
    if job.timing.tells_calls:
        return 2 * int((job.current.age_s >= for_s).sum()) >= live > 0
    if job.timing.measures:
        return 2 * int((job.shares.mpi >= STANDING_MPI_SHARE).sum()) >= live > 1
    return live > 1 and any(thread.idle for thread in job.threads)


def looks_stalled(job: JobRow, for_s: float) -> bool:
    """Beside what `may_be_stalled` sees, ranks may idle outside any call that is measured."""
    if may_be_stalled(job, for_s):
        return True
    idle = (_idles(job, index) for index in range(len(job.ranks)) if job.thread(index))
    if not job.timing.measures:
        return job.live.sum() > 1 and any(idle)
    return job.live.sum() > 1 and next(idle, False) and all(idle)


def _idles(job: JobRow, index: int) -> bool:
    """A rank that has only just been resumed has used no CPU either, and that is no sign."""
    if not (idle_s := _idle_s(job, index)):
        return False
    node, pid = job.node_of(index), job.members.pids[index]
    return is_suspended(node, pid) or running_s(node, pid, idle_s) >= LONG_CALL_S


def _idle_s(job: JobRow, index: int) -> float:
    thread = job.thread(index)
    since_s = thread and thread.latest.idle_since_s
    return (job.node_of(index).mono_s or 0) - since_s if since_s else 0.0


@memoized
def _in_mpi_s(job: JobRow) -> Floats:
    """Gives for how long each rank has been in MPI without a break, as far as history reaches."""
    waiting = job.timing.past_shares(ticks=1000)[::-1] >= WAITING_TICK_SHARE
    seconds: Floats = np.logical_and.accumulate(waiting).sum(0) * job.node_of(0).interval_s
    return seconds


def _age_s(job: JobRow, sampled: Mapping[int, ProcessStacks]) -> float:
    return min((job.node_of(index).wall_s or 0) - process.wall_s for index, process in sampled.items())


def stood_s(job: JobRow, sampled: Mapping[int, ProcessStacks]) -> float:
    """Gives how long the ranks had stood still when their stacks were last taken, from the first signs."""
    seen_s = min((standing_s(process) for process in sampled.values() if process.stacks), default=0)
    if not seen_s:
        return 0.0
    signs_s = (max(_idle_s(job, index), _in_mpi_s(job)[index]) for index in sampled)
    earlier_s = min(filter(None, signs_s), default=0) - _age_s(job, sampled) - seen_s
    return seen_s + min(max(float(earlier_s), 0), MAX_HEAD_START_S)


def _has_moved_on(job: JobRow, index: int, process: ProcessStacks) -> bool:
    """A rank that was stuck has used the CPU since its stacks were taken."""
    thread = job.thread(index)
    if state_of(process) != "stuck" or not (thread and process.until):
        return False
    since_s = max((job.node_of(index).mono_s or 0) - process.until.mono_s, 1)
    return thread.latest.cpu_us / 1e6 - process.until.cpu_ms / 1e3 > BUSY_THREAD_SHARE * since_s


@memoized
def unprobed_stall(job: JobRow, stall_s: float) -> StackStall | None:
    """A probe knows better while it sees ranks in a call. It does not see gloo, a lock or a file."""
    sampled = latest_stacks(job) if job.current.age_s.max() < LONG_CALL_S else {}
    if not (sampled and looks_stalled(job, stall_s)):
        return None
    suspended = suspended_ranks(job)
    awake = [index for index in sampled if index not in suspended]
    if not awake or any(_has_moved_on(job, index, sampled[index]) for index in awake):
        return None
    # Where only sampling is refused, a rank that spins has no frames, though one that sleeps has.
    spins_unseen = any(not have_frames({i: p}) and p.on_core + p.queued > 0.5 for i, p in sampled.items())
    if have_frames(sampled) and not spins_unseen:
        stall = stall_of(sampled, job.size, 0, suspended)
        confirmed_s, age_s = stood_s(job, sampled), _age_s(job, sampled)
    else:
        stall, age_s = _unread_stall(job, sampled), 0.0
        confirmed_s = stall.seconds if stall else 0.0
    seconds = min(running_s(job.node_of(index), sampled[index].pid, confirmed_s + age_s) for index in awake)
    if stall and confirmed_s and seconds >= stall_s and seconds - age_s >= stall_s - VOUCHES_FOR_S:
        return stall._replace(seconds=seconds)
    return None


def have_frames(sampled: Mapping[int, ProcessStacks]) -> bool:
    return any(stack.frames for process in sampled.values() for stack in process.stacks)


def _unread_stall(job: JobRow, sampled: Mapping[int, ProcessStacks]) -> StackStall | None:
    """Stacks were refused. Most ranks are in MPI all the time, and the rest neither enter it nor do I/O.

    Where sampling is refused too, ranks that spin may as well be computing. Then it takes an idle rank,
    and it is more than a guess only if that one is held by a pipe, a lock or a file.
    """
    live = np.flatnonzero(job.live).tolist()
    signs_s = {i: float(_in_mpi_s(job)[i]) if job.timing.measures else _idle_s(job, i) for i in live}
    waiting = [index for index in live if bool(signs_s[index]) == job.timing.measures]
    odd = [index for index in live if bool(signs_s[index]) != job.timing.measures]
    if not odd or len(odd) > len(waiting):
        return None  # a benchmark is in MPI all the time too
    for index in odd:
        usage = job.node_of(index).processes.usage(job.members.pids[index])
        rates = (usage.read_bytes_per_s, usage.written_bytes_per_s) if usage else ()
        if job.shares.mpi[index] > 0.01 or sum(filter(None, rates)) >= MIN_IO_BYTES_PER_S:
            return None
    held = any(sampled[i].awaited or location_of(sampled[i]).file for i in odd if i in sampled)
    seconds = float(np.median([sign_s for sign_s in signs_s.values() if sign_s]))
    return StackStall(job.timing.measures or held, seconds, waiting, odd, mismatched=False)
