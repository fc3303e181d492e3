"""The state and times of one rank that has the NCCL probe."""

from itertools import chain

from nvtop_py.collectors.nccl.file import FUNCTIONS, Communicator, Counts, Mode, SeriesCounts
from nvtop_py.collectors.ranks.waiting_by_size import Waiter
from nvtop_py.model.ranks import DIED, EXITED, RUNNING, RankInfo

# As CALLS_IN_FLIGHT in the probe: more calls than this without a time are not merely queued.
MAX_QUEUED_CALLS = 4096


class SeriesTimes(Waiter):
    """One rank's time and waiting in one series, with the calls between windows filled in."""

    def __init__(self) -> None:
        self.time_us = self.wait_us = 0.0
        self.timed_calls = self.timed_ns = 0  # as of the last `update`
        self._timed_wait_us = 0.0
        self._mean_time_us = self._mean_wait_us = 0.0
        self._calls_filled_in = 0

    def update(self, counts: SeriesCounts, timed_wait_us: float, in_windows: bool) -> None:
        """A call between windows is taken to be like those that were timed last."""
        if (timed := counts.timed_calls - self.timed_calls) > 0:
            self._mean_time_us = (counts.timed_ns - self.timed_ns) / 1e3 / timed
            self._mean_wait_us = min(max(timed_wait_us - self._timed_wait_us, 0) / timed, self._mean_time_us)
            self.timed_calls, self.timed_ns = counts.timed_calls, counts.timed_ns
            self._timed_wait_us = timed_wait_us
        if not in_windows:
            self.time_us, self.wait_us = counts.timed_ns / 1e3, timed_wait_us
            self._calls_filled_in = counts.timed_calls
        elif self.timed_calls:
            calls, self._calls_filled_in = counts.calls - self._calls_filled_in, counts.calls
            self.time_us += calls * self._mean_time_us
            self.wait_us += calls * self._mean_wait_us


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
        return self.counts.facts.mode < Mode.OFF_FOR_GRAPH

    @property
    def in_windows(self) -> bool:
        return self.counts.facts.mode == Mode.TIMING_WINDOWS

    @property
    def timing(self) -> bool:
        """False before the first window, and if NCCL runs kernels that report no times."""
        series = self.counts.series.values()
        if self.in_windows:
            return any(each.timed_calls for each in series)
        untimed = sum(each.calls - each.timed_calls for each in series)
        return self.counts.facts.mode == Mode.TIMING_ALL and untimed <= MAX_QUEUED_CALLS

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
        """The communicators that have a kernel running, oldest kernel first."""
        if self.counts.facts.mode > Mode.TIMING_WINDOWS:
            return []
        busy = [each for each in self.counts.communicators.values() if 0 <= each.function < len(FUNCTIONS)]
        return sorted(busy, key=lambda each: each.since_ns)

    def current_call(self) -> Communicator | None:
        """The oldest running kernel, or else a call that NCCL has not launched yet, which has no number."""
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
        running_us = 0 if self.in_windows else sum(self.age_us(k.since_ns) for k in self.running_kernels())
        all_calls_us = int(sum(times.time_us for times in self.series_times.values())) + running_us
        elapsed_us = self.age_us(self.counts.facts.started_ns)
        gained_us = all_calls_us - self._all_calls_us
        # A first window fills in all earlier calls, so only what follows it is held to its own tick.
        if self.nccl_us and len(self.counts.communicators) > 1:
            gained_us = min(gained_us, elapsed_us - self.elapsed_us)
        self.nccl_us = min(max(self.nccl_us + gained_us, 0), elapsed_us)
        self.wait_us = max(int(sum(times.wait_us for times in self.series_times.values())) + running_us, 0)
        self.elapsed_us, self._all_calls_us = elapsed_us, all_calls_us
