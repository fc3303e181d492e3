"""A rank's time outside MPI, split into on a core, queued for one, and blocked."""

from typing import NamedTuple

import numpy as np

from nvtop_py.core.arrays import Floats
from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import percent
from nvtop_py.processes.jobs import gpus_by_pid
from nvtop_py.processes.scheduling import IDLE_SHARE, ThreadShares, shares_between

# The scheduler's counts and MPI's times cover windows that differ by some seconds.
SLACK = 0.1
MIN_NAMED_SHARE = 0.05


class TimeSplit(NamedTuple):
    """Shares of all the time. They add up to the time outside MPI."""

    work: float  # on a core, or asleep while its GPU or its other threads work
    queued: float
    blocked: float

    @property
    def is_held_up(self) -> bool:
        return max(self.queued, self.blocked) >= MIN_NAMED_SHARE


def thread_shares(
    node: Node, pid: int, whole_run: bool = False, seconds: float = WINDOW_S
) -> ThreadShares | None:
    # Its counts come only every few seconds, and not on the dot.
    if (counted := node.stacks.counted(pid, whole_run, seconds - 1)) is None:
        return None
    first, last = counted
    return shares_between(first.counts, last.counts, last.watched_s - first.watched_s)


def gpu_busy_share(node: Node, pid: int, whole_run: bool) -> float:
    """Tells how busy the busiest GPU was that the process holds or has held, or 0 if it has none."""
    busy_pct: Floats
    if whole_run:
        usage = node.processes.usage(pid)
        held = usage.process.gpus_held if usage else ()
        indices = [index for index, gpu in enumerate(node.gpus.layout.gpus) if gpu.uuid in held]
        total, seconds = node.gpus.run_sums("busy_pct")
        busy_pct = total[indices] / np.maximum(seconds[indices], 1e-9)
    else:
        busy_pct = node.gpus.mean("busy_pct")[list(gpus_by_pid(node).get(pid, ()))]
    return float(np.fmax.reduce(busy_pct, initial=0)) / 100


def sleeps_in_mpi(thread: ThreadShares, mpi: float) -> bool:
    """Most MPIs spin while they wait. With one that does not, a rank sleeps for longer than it is outside."""
    return thread.asleep > 1 - mpi + SLACK


def split_time(thread: ThreadShares, mpi: float, gpu_busy: float, mpi_sleeps: bool) -> TimeSplit:
    outside = 1 - mpi
    asleep = min(max(thread.asleep - mpi, 0) if mpi_sleeps else thread.asleep, outside)
    # Its other threads queue for a core as much as it does, and it sleeps through that too.
    others = thread.other_threads * (1 + thread.queued / max(thread.on_core, IDLE_SHARE))
    blocked = max(asleep - max(gpu_busy, others), 0)
    # A rank queues as much inside MPI as outside, since it spins there.
    queued = (outside - asleep) * thread.queued / max(thread.on_core + thread.queued, 1e-9)
    return TimeSplit(outside - blocked - queued, queued, blocked)


def queued_text(thread: ThreadShares) -> str:
    """'behind ffmpeg (pid 812)', or nothing if that is unknown."""
    if thread.latest.throttled:
        return "throttled by its cgroup"
    if thread.latest.behind:
        return f"behind {', '.join(thread.latest.behind)}"
    return "behind its own threads" if thread.other_threads >= thread.queued / 2 else ""


def blocked_text(thread: ThreadShares) -> str:
    """'on /data/x' or 'in futex', or nothing if that is unknown."""
    counts = thread.latest
    return f"on {counts.file}" if counts.file else f"in {counts.call}" if counts.call else ""


def split_text(thread: ThreadShares | None, split: TimeSplit) -> str:
    """'working 2%; blocked 93% on /data/x'."""
    parts = [f"working {percent(100 * split.work)}"]
    if thread and split.queued >= MIN_NAMED_SHARE:
        parts.append(f"queued for a core {percent(100 * split.queued)} {queued_text(thread)}")
    if thread and split.blocked >= MIN_NAMED_SHARE:
        parts.append(f"blocked {percent(100 * split.blocked)} {blocked_text(thread)}")
    return "; ".join(map(str.rstrip, parts))
