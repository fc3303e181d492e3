"""Estimates how long one process without the probe spends inside MPI.

A waiting rank spins inside MPI's libraries, so the share of samples that fall there is its MPI share.
"""

import os
from contextlib import ExitStack

from nvtop_py.collectors.processes.proc_files import read_mappings
from nvtop_py.collectors.ranks.code_map import CodeMap, SampleCounts
from nvtop_py.collectors.ranks.perf_events import PERIOD_NS, RING_SAMPLES, ThreadSampler

# The time constant of the moving averages.
_SMOOTHING_S = 5.0


class MpiSampling:
    """Follows the main thread, which is the one that calls MPI in nearly every program."""

    def __init__(self, pid: int, mono_s: float, interval_s: float) -> None:
        self.mpi_s = 0.0
        # Shares of recent time: inside MPI, and where a sample cannot look.
        self.mpi_share = self.asleep_share = self.queued_share = 0.0
        self.elapsed_s = 0.0
        self._pid = pid
        self._code = CodeMap(read_mappings(pid))
        self._code_stale = False
        self._returns = self._returns_to_mpi = 0.0
        self._awake_left_s = self._latest_part = 0.0
        self._started_s = mono_s
        self._period_ns = max(PERIOD_NS, int(interval_s * 2e9 / RING_SAMPLES))
        with ExitStack() as opened:
            self._schedstat = os.open(f"/proc/{pid}/schedstat", os.O_RDONLY)
            opened.callback(os.close, self._schedstat)
            self._sampler = ThreadSampler(pid, self._period_ns)
            opened.callback(self._sampler.close)
            self._ran_ns, self._queued_ns = self._scheduled_ns()
            self.close = opened.pop_all().close

    def _scheduled_ns(self) -> tuple[int, int]:
        ran_ns, queued_ns, _ = os.pread(self._schedstat, 64, 0).split()
        return int(ran_ns), int(queued_ns)

    def advance(self, mono_s: float, tables: bool) -> None:
        """Count the samples since the last call. Raises OSError once the process is gone."""
        span_s = mono_s - self._started_s - self.elapsed_s
        if span_s <= 0:
            return
        if tables and self._code_stale:
            self._code, self._code_stale = CodeMap(read_mappings(self._pid)), False
        counts = self._code.classify(self._sampler.drain())
        self._code_stale |= counts.unmapped > 0
        ran_ns, queued_ns = self._scheduled_ns()
        ran = (ran_ns - self._ran_ns) / 1e9 / span_s
        queued = (queued_ns - self._queued_ns) / 1e9 / span_s
        self._ran_ns, self._queued_ns = ran_ns, queued_ns
        self.elapsed_s += span_s
        weight = span_s / min(self.elapsed_s, max(_SMOOTHING_S, span_s))
        # Time in the queue for a core is shared out as the time on the core is; sleep is not.
        # The kernel adds a wait in the queue only when it ends, so what exceeds this tick goes to the next.
        self._awake_left_s += (ran + queued) * span_s
        awake = min(self._awake_left_s / span_s, 1.0)
        self._awake_left_s -= awake * span_s
        if counts.samples:  # a rank that hardly got a core may have none, which is no sign of work
            self._latest_part = self._mpi_part(counts, ran * span_s, weight)
        in_mpi = awake * self._latest_part
        self.mpi_s += in_mpi * span_s
        self.mpi_share += weight * (in_mpi - self.mpi_share)
        self.asleep_share += weight * (1 - awake - self.asleep_share)
        self.queued_share += weight * (queued - self.queued_share)

    def _mpi_part(self, counts: SampleCounts, ran_s: float, weight: float) -> float:
        """Returns the part of the time on a core that went to MPI."""
        seen = counts.in_mpi / counts.samples
        self._returns += weight * (counts.returning - self._returns)
        self._returns_to_mpi += weight * (counts.returning_to_mpi - self._returns_to_mpi)
        expected = ran_s * 1e9 / self._period_ns
        if self._sampler.sees_kernel or expected <= counts.samples or not self._returns:
            return seen
        # MPICH waits in sched_yield, and the kernel hides those samples. Credit them to whoever makes
        # the system calls.
        return (counts.in_mpi + (expected - counts.samples) * self._returns_to_mpi / self._returns) / expected
