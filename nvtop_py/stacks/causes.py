"""Why a rank is late or a GPU idles, from sampled stacks. With weak evidence, the cause is unknown."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from nvtop_py.core.averages import fmean, median
from nvtop_py.core.finding import Cause as Cause
from nvtop_py.model.stacks import BUSY_THREAD_SHARE, Activity, Frame, ProcessStacks, Stack

# Shares of all the time. A few seconds of samples are good to about half of the first.
MIN_EXTRA = 0.08
MIN_STARVING = 0.4
# A cause must be so many times as large as the next.
MIN_LEAD = 2.0
# A function takes the blame from its caller if it holds so much of the extra time.
MIN_CALLEE_PART = 0.6
# A function makes ranks late in turns if it has this much more of the time while others wait than usually.
MIN_TURN_EXCESS = 0.3
# A process that is on a core for so much of the time can launch kernels no faster.
MIN_LAUNCHING = 0.8

_ACTIVITIES: dict[Cause, tuple[Activity, ...]] = {
    "more-work": ("work", "running"),
    "garbage-collection": ("garbage-collection",),
    "file-io": ("file-io",),
    "blocked": ("blocked", "input", "asleep"),
}
_DATA_LOADER = "utils/data/dataloader.py"
_ON_A_CORE: tuple[Cause, ...] = ("more-work", "garbage-collection")


class Reason(Struct, frozen=True):
    cause: Cause | None = None
    share: float = 0.0  # of the time that goes to the cause, beyond the peers' if there are any
    where: Frame | None = None
    where_share: float = 0.0
    file: str | None = None


def _time_in(process: ProcessStacks, cause: Cause) -> float:
    return sum(process.activities.get(activity, 0) for activity in _ACTIVITIES[cause])


def _slowdown(process: ProcessStacks) -> float:
    """How much longer its work takes because it queues for a core. Its other threads do its work too."""
    running = process.on_core + sum(thread.on_core * thread.count for thread in process.threads)
    return 1 + process.queued / running if running > 0.02 else 1.0


def in_data_loader(stack: Stack) -> bool:
    return any(frame.file.endswith(_DATA_LOADER) for frame in stack.frames)


def _loading(process: ProcessStacks) -> float:
    return sum(stack.share for stack in process.python if in_data_loader(stack))


def input_share(process: ProcessStacks) -> float:
    """A data loader without workers reads its files itself, so the two may be the same time."""
    return max(_loading(process), _time_in(process, "file-io"))


def running_stacks(process: ProcessStacks) -> list[Stack]:
    """Gives the stacks of the leading thread and of the busy others. Shares are of one thread's time."""
    busy = [thread for thread in process.threads if thread.on_core >= BUSY_THREAD_SHARE]
    # Under Python, a thread without Python frames works for the line that the leading one is at.
    others = [
        replace(stack, share=stack.share * thread.count)
        for thread in busy
        for stack in thread.stacks
        if stack.activity == "work" and not (_is_idle(stack) or all(frame.library for frame in stack.frames))
    ]
    return [*(stack for stack in process.stacks if not (others and _is_idle(stack))), *others]


def _is_idle(stack: Stack) -> bool:
    """It waits in OpenMP's library for the other threads of its team."""
    return any(
        "omp" in frame.file.rpartition("/")[2] for frame in takewhile(lambda f: f.library, stack.frames)
    )


def stacks_of_worker(process: ProcessStacks) -> list[Stack]:
    """A forked worker has its parent's stack below its own, and none of that runs there."""
    return [
        replace(stack, frames=tuple(takewhile(lambda f: not f.file.endswith(_DATA_LOADER), stack.frames)))
        for stack in process.worker_stacks
    ]


def _stacks_of(process: ProcessStacks, cause: Cause | None) -> Sequence[Stack]:
    """Python's stacks do not tell what was done in them."""
    if process.python or cause not in _ACTIVITIES:
        return running_stacks(process)
    return [stack for stack in running_stacks(process) if stack.activity in _ACTIVITIES[cause]]


def _own(stack: Stack) -> list[Frame]:
    return [frame for frame in stack.frames if not frame.library] or list(stack.frames)


def _shares(stacks: Iterable[Stack], key: Callable[[Frame], Hashable]) -> dict[Hashable, float]:
    """Returns the time in each function or line, with what it calls."""
    shares: dict[Hashable, float] = {}
    for stack in stacks:
        for found in set(map(key, _own(stack))):
            shares[found] = shares.get(found, 0) + stack.share
    return shares


def extra_time(stacks: Sequence[Stack], peers: Sequence[Sequence[Stack]]) -> tuple[Frame | None, float]:
    """The innermost function with most of the time by which `stacks` exceed the peers', and that time."""

    def extras(key: Callable[[Frame], Hashable]) -> dict[Hashable, float]:
        theirs = [_shares(peer, key) for peer in peers] or [{}]
        return {k: own - median(t.get(k, 0) for t in theirs) for k, own in _shares(stacks, key).items()}

    def function(frame: Frame) -> Hashable:
        return frame.function, frame.file

    by_function, by_line = extras(function), extras(lambda frame: frame)

    def extra(frame: Frame) -> float:
        # In one function, one line may take what the peers spend waiting in another.
        return max(by_function[function(frame)], by_line[frame])

    frames = dict.fromkeys(frame for stack in stacks for frame in _own(stack))
    most = max(map(extra, frames), default=0)
    if most < MIN_EXTRA:
        return None, 0.0
    large = (frame for frame in frames if extra(frame) >= MIN_CALLEE_PART * most)
    # Each function is represented by its line with the most extra time.
    chosen = {function(frame): frame for frame in sorted(large, key=lambda frame: by_line[frame])}
    callers = {
        function(caller)
        for stack in stacks
        for depth, frame in enumerate(_own(stack))
        if function(frame) in chosen
        for caller in _own(stack)[depth + 1 :]
        if function(caller) != function(frame)
    }
    innermost = [frame for name, frame in chosen.items() if name not in callers] or list(chosen.values())
    where = max(innermost, key=extra)
    return where, extra(where)


def _leader(shares: dict[Cause, float], least: float) -> tuple[Cause | None, float]:
    first, second, *_ = sorted(shares, key=lambda cause: -shares[cause])
    clear = shares[first] >= max(least, MIN_LEAD * shares[second])
    return (first, shares[first]) if clear else (None, 0.0)


def _busiest_file(process: ProcessStacks, cause: Cause | None) -> str | None:
    activities = _ACTIVITIES.get(cause, ()) if cause else ()
    return next((stack.file for stack in process.native if stack.file and stack.activity in activities), None)


def _in_loader(process: ProcessStacks, share: float) -> Reason:
    """The place is the worker's, if it has one."""
    stacks = stacks_of_worker(process) or [
        s for s in process.python if in_data_loader(s) and not process.workers
    ]
    return Reason("data-loader", share, *extra_time(stacks, []))


def why_late(late: ProcessStacks, peers: Sequence[ProcessStacks]) -> Reason:
    """All were sampled at the same time, and the peers do the same job as the late rank."""
    peers = [peer for peer in peers if peer.seconds]
    if not (late.seconds and peers):
        return Reason()
    usual = median(map(_slowdown, peers))
    extras: dict[Cause, float] = {}
    for cause in _ACTIVITIES:
        extra = _time_in(late, cause) - median(_time_in(peer, cause) for peer in peers)
        extras[cause] = extra * min(usual, _slowdown(late)) if cause in _ON_A_CORE else extra
    # On a machine where all ranks queue alike, queueing is not what makes one of them late.
    extras["cpu-contention"] = sum(_time_in(late, cause) for cause in _ON_A_CORE) * (_slowdown(late) - usual)
    # The kernel writes pages back on the writer's core, so heavy file I/O brings queueing of its own.
    if extras["file-io"] >= max(MIN_EXTRA, extras["cpu-contention"] / MIN_LEAD):
        extras["cpu-contention"] = 0
    loading = _loading(late) - median(map(_loading, peers))
    if loading >= max(MIN_EXTRA, max(extras.values()) / 2):
        return _in_loader(late, loading)
    found, share = _leader(extras, MIN_EXTRA)
    if found == "cpu-contention":
        return Reason(found, share)
    if found is None and extras["cpu-contention"] >= MIN_EXTRA:
        return Reason()  # queueing stretches every function, so none can be blamed
    where, where_share = extra_time(_stacks_of(late, found), [_stacks_of(peer, found) for peer in peers])
    return Reason(found, share, where, where_share, _busiest_file(late, found))


def why_in_turns(ranks: Sequence[ProcessStacks], waiting: float) -> Reason:
    """Tells what ranks do that take turns being late. Each waits for that share of the time."""
    # Collections come at different moments on each rank, so each holds up all the others.
    garbage = fmean(_time_in(rank, "garbage-collection") / max(1 - rank.queued, 0.1) for rank in ranks)
    if garbage >= MIN_EXTRA / 2 and garbage * max(len(ranks) - 1, 1) >= waiting / 2:
        return Reason("garbage-collection", garbage)
    stacks = [stack for rank in ranks if not rank.python for stack in rank.while_awaited]
    if (total := sum(stack.share for stack in stacks)) < MIN_EXTRA:
        return Reason()
    # Where ranks are late by chance, they then do what they always do, and no function stands out.
    usual = [stack for rank in ranks for stack in rank.native if stack.activity == "work"]
    where, part = extra_time(_as_whole(stacks), [_as_whole(usual)])
    return Reason("more-work", total / len(ranks), where, part) if part >= MIN_TURN_EXCESS else Reason()


def _as_whole(stacks: Sequence[Stack]) -> list[Stack]:
    total = sum(stack.share for stack in stacks) or 1
    return [replace(stack, share=stack.share / total) for stack in stacks]


def why_gpu_idles(
    process: ProcessStacks, idle: float = math.nan, short_kernels: bool | None = None
) -> Reason:
    """Tells what the process that feeds a GPU does instead. Only a probe knows of `short_kernels`."""
    if (loading := _loading(process)) >= min(MIN_STARVING, MIN_CALLEE_PART * idle):
        return _in_loader(process, loading)
    in_driver = process.activities.get("gpu", 0)
    if short_kernels is None:
        # A framework's many small operations spread the time over its code, and all lead into the driver.
        in_libraries = [stack.share for stack in process.python if stack.frames and stack.frames[0].library]
        short_kernels = sum(in_libraries) >= MIN_LAUNCHING and 0 < in_driver < MIN_STARVING
    if short_kernels and process.on_core + process.queued >= MIN_LAUNCHING > 4 * process.queued:
        return Reason("launch-bound", process.on_core, *extra_time(process.stacks, []))
    # While its GPU works it may well wait for that. What it spends in the driver beyond, the GPU idles too.
    if in_driver - (1 - idle) >= idle / 2:
        return Reason("synchronizing", in_driver, *extra_time(process.stacks, []))
    shares = {cause: _time_in(process, cause) for cause in _ACTIVITIES}
    shares["cpu-contention"] = process.queued
    found, share = _leader(shares, MIN_STARVING)
    if found in (None, "cpu-contention"):
        return Reason(found, share)
    return Reason(found, share, *extra_time(_stacks_of(process, found), []), _busiest_file(process, found))
