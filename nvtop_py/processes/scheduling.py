"""How a main thread's time divides into on a core, queued for one, and blocked."""

from collections.abc import Hashable

from msgspec import Struct

from nvtop_py.model.stacks import Scheduling

# Below this share of a core, over all its threads, a process only wakes up to look at the time.
IDLE_SHARE = 0.02


class ThreadShares(Struct, frozen=True):
    """Shares of the time between two readings."""

    on_core: float
    queued: float
    other_threads: float  # the cores that the rest of the process used
    latest: Scheduling

    @property
    def asleep(self) -> float:
        return max(1 - self.on_core - self.queued, 0)

    @property
    def idle(self) -> bool:
        return self.on_core + self.other_threads < IDLE_SHARE

    @property
    def kind(self) -> Hashable:
        """Processes of one kind are probably doing the same."""
        return round(4 * self.asleep), self.idle, self.latest.call if self.asleep > 0.9 else None


def shares_between(before: Scheduling, after: Scheduling, seconds: float) -> ThreadShares | None:
    """Returns None if the pid has passed to another process."""
    on_core_us, queued_us = after.on_core_us - before.on_core_us, after.queued_us - before.queued_us
    if seconds <= 0 or min(on_core_us, queued_us) < 0:
        return None
    span_us = max(seconds * 1e6, on_core_us + queued_us)
    other_us = max(after.cpu_us - before.cpu_us - on_core_us, 0)
    # Without the monitor, the thread would have spent this time on its core.
    ours_us = min(max(after.by_monitor_us - before.by_monitor_us, 0), queued_us)
    on_core_us, queued_us = on_core_us + ours_us, queued_us - ours_us
    return ThreadShares(on_core_us / span_us, queued_us / span_us, other_us / span_us, after)
