"""The state and times of one rank that has the NCCL probe."""

from itertools import chain

from nvtop_py.collectors.nccl.file import ALL_TO_ALL, FUNCTIONS, Communicator, Counts, SeriesCounts
from nvtop_py.collectors.ranks.waiting_by_size import Waiter
from nvtop_py.model.ranks import DIED, EXITED, RUNNING, RankInfo, size_class

# With more of its calls unseen than this, a rank's times would mislead.
MAX_UNSEEN_SHARE = 0.1


class SeriesTimes(Waiter):
    """One rank's waiting in one series, and the counts up to which that has been worked out."""

    def __init__(self) -> None:
        self.ended = self.time_ns = 0


class NcclRank:
    def __init__(self, info: RankInfo, counts: Counts) -> None:
        self.info, self.counts = info, counts
        self.state = RUNNING
        self.now_ns = counts.facts.started_ns
        self.series_times: dict[int, SeriesTimes] = {}  # by the series' id
        self.elapsed_us = self.nccl_us = self.wait_us = 0
        self._all_calls_us = 0

    @property
    def ended(self) -> bool:
        return self.state != RUNNING

    @property
    def counting(self) -> bool:
        return self.counts.facts.counting

    @property
    def uses_graphs(self) -> bool:
        return any(each.captured_calls for each in self.counts.series.values())

    @property
    def timing(self) -> bool:
        """Tells whether the probe's times cover the rank's calls, and not just some part of them."""
        series = self.counts.series.values()
        unseen, calls = sum(each.unseen_calls for each in series), sum(each.calls for each in series)
        return self.counting and not self.uses_graphs and unseen <= 1 + MAX_UNSEEN_SHARE * calls

    def ingest(self, counts: Counts, now_ns: int, alive: bool) -> None:
        """The time of a process that was killed ends where it was last seen."""
        self.counts = counts
        if alive:
            self.now_ns = now_ns
            return
        communicators = counts.communicators.values()
        last_heard_ns = max((each.entered_ns for each in communicators), default=0)
        self.now_ns = min(max(counts.facts.ended_ns, last_heard_ns, self.now_ns), now_ns)
        orderly = counts.facts.ended_ns or all(each.destroyed for each in communicators)
        self.state = EXITED if orderly else DIED

    def running_kernels(self) -> list[Communicator]:
        """Returns the communicators that have a kernel running, oldest kernel first."""
        if not self.counting:
            return []
        busy = [each for each in self.counts.communicators.values() if 0 <= each.function < len(FUNCTIONS)]
        return sorted(busy, key=lambda each: each.since_ns)

    def running_us(self, series: SeriesCounts) -> int:
        """Gives the age of the series' running kernel, or 0. All sizes of an all-to-all are one series."""
        kernel = self.counts.communicators[series.communicator]
        is_its_size = series.function == ALL_TO_ALL or size_class(kernel.bytes) == series.size_class
        return self.age_us(kernel.since_ns) if kernel.function == series.function and is_its_size else 0

    def current_call(self) -> Communicator | None:
        """Returns the oldest running kernel, or else a call that NCCL has yet to launch."""
        if self.ended or not self.counting:
            return None
        on_host = (
            Communicator(
                c.id, c.rank, c.size, function=c.host_function, bytes=c.host_bytes, since_ns=c.host_since_ns
            )
            for c in self.counts.communicators.values()
            if 0 <= c.host_function < len(FUNCTIONS)
        )
        return next(chain(self.running_kernels(), on_host), None)

    def age_us(self, since_ns: int) -> int:
        return max(self.now_ns - since_ns, 0) // 1000

    def add_up_times(self) -> None:
        """A running kernel counts as waiting. Overlapping kernels add up, to at most the time passed."""
        running_us = sum(self.age_us(kernel.since_ns) for kernel in self.running_kernels())
        all_calls_us = sum(each.time_ns for each in self.counts.series.values()) // 1000 + running_us
        elapsed_us = self.age_us(self.counts.facts.started_ns)
        gained_us = all_calls_us - self._all_calls_us
        if len(self.counts.communicators) > 1:
            gained_us = min(gained_us, elapsed_us - self.elapsed_us)
        self.nccl_us = min(max(self.nccl_us + gained_us, 0), elapsed_us)
        waited_ns = sum(times.wait_ns for times in self.series_times.values())
        self.wait_us = max(int(waited_ns / 1e3) + running_us, 0)
        self.elapsed_us, self._all_calls_us = elapsed_us, all_calls_us
