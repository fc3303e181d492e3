"""The two providers of a job's time in NCCL."""

from functools import cached_property

import numpy as np

from nvtop_py.core.arrays import Floats, Ints
from nvtop_py.kernels.history import CLOCK, KERNEL, NCCL, SAMPLED_WINDOW_S
from nvtop_py.nccl.calls import nccl_calls, nccl_traffic
from nvtop_py.nccl.groups import compared_ranks
from nvtop_py.nccl.kernel_waiting import NcclKernelShares, nccl_past, nccl_ranks, recent_times_us, run_times_s
from nvtop_py.ranks.history.job import JobView
from nvtop_py.ranks.history.times import Totals
from nvtop_py.ranks.timing.interface import LONG_CALL_S, Current, JobTiming, TimingInputs

BLIND_SHARE = 0.05


class _NcclTiming(JobTiming):
    """The NCCL probe may count calls that it does not time, so both providers listen to both probes."""

    source = "nccl"
    tells_calls = True

    @property
    def _counted(self) -> JobView | None:
        history = self._inputs.history
        return history if history and history.nccl.counts_calls else None

    @cached_property
    def _kernels(self) -> NcclKernelShares | None:
        own = self._inputs
        return nccl_ranks(own.kernels, own.cluster, own.node_indices, own.members.pid_array, own.seconds)

    def _run_times_s(self) -> Floats:
        own = self._inputs
        return run_times_s(own.cluster, own.node_indices, own.members.pid_array, own.since)

    @cached_property
    def current(self) -> Current:
        """The NCCL probe does not see a hang in a call that it cannot follow, but the CUDA probe may."""
        if history := self._counted:
            calls, sizes = nccl_calls(history, self.exact)
            if self.exact or calls.age_s.max() >= LONG_CALL_S or not self._kernels:
                return self._told(history, calls, sizes)
        unknown = self._nothing_known()
        if not self._kernels:
            return unknown
        seen = ~np.isnan(self._kernels.share) & self._inputs.live
        return Current(self._kernels.calls, np.where(seen, self._kernels.age_s, 0), unknown.peers, seen)

    def computing(self) -> Floats:
        own = self._inputs
        if self.seconds is None:
            times = self._run_times_s()
        else:
            times = recent_times_us(own.kernels, own.node_indices, own.members.pid_array, self.seconds)
        clock = np.where(times[:, CLOCK] > 0, times[:, CLOCK], np.nan)
        shares: Floats = np.minimum((times[:, KERNEL] - times[:, NCCL]) / clock, 1)
        return shares

    def traffic(self) -> tuple[Ints, Ints, Ints] | None:
        return nccl_traffic(self._counted) if self._counted else None

    def sees_communication(self) -> bool:
        return not np.isnan(self.shares.mpi).all()


class NcclProbe(_NcclTiming):
    """NCCL's profiler plugin times the calls: all of them, or those within short windows."""

    counts_functions = overlap_can_be_told = True

    def __init__(self, inputs: TimingInputs, history: JobView) -> None:
        self.estimated, self.exact = history.members.estimated, not history.members.estimated
        seconds = max(inputs.seconds, SAMPLED_WINDOW_S) if self.estimated else inputs.seconds
        super().__init__(inputs._replace(seconds=seconds))
        self._history = history

    def compared_for_straggler(self) -> list[Ints]:
        shares = self.shares.mpi
        return compared_ranks(self._history, shares, self._inputs.since) if self._counted else []

    def notes(self, why_no_nccl_probe: str | None) -> list[str]:
        return []


class NcclKernels(_NcclTiming):
    """The CUDA probe times NCCL's kernels. The least that any rank spends in them counts as transfer."""

    def __init__(self, inputs: TimingInputs) -> None:
        super().__init__(inputs)
        if self.seconds is not None and self._kernels:
            self.estimated, self.seconds = self._kernels.sampled, self._kernels.seconds
            if not inputs.history:  # its nodes may have been watched for long before it began
                self.watched_s = self._kernels.traced_s

    @cached_property
    def totals(self) -> Totals:
        if self.seconds is None:
            times_s = self._run_times_s()
            elapsed_s, nccl_s = times_s[:, CLOCK], np.minimum(times_s[:, NCCL], times_s[:, CLOCK])
        elif self._kernels:
            elapsed_s = np.where(self._inputs.live, min(self.seconds, self._kernels.traced_s), np.nan)
            nccl_s = self._kernels.share * elapsed_s
        else:
            return self._reported_totals()
        shares = nccl_s / np.where(elapsed_s > 0, elapsed_s, np.nan)
        if np.isnan(shares).all():
            return Totals(self._reported_totals().elapsed_s, shares, shares)
        wait_s = nccl_s - np.fmin.reduce(nccl_s)
        # Ranks that take turns being late have like totals, so a large floor may be waiting as well.
        blind = np.nanmean(shares) - np.nanmin(shares) < BLIND_SHARE < np.nanmin(shares)
        return Totals(elapsed_s, nccl_s, np.full_like(wait_s, np.nan) if blind else wait_s)

    @property
    def has_kernels(self) -> bool:
        return self._kernels is not None

    def past_shares(self, ticks: int) -> Floats:
        if not self._kernels:
            return super().past_shares(ticks)
        return nccl_past(self._inputs.kernels, self._inputs.node_indices, self._kernels, ticks)

    def notes(self, why_no_nccl_probe: str | None) -> list[str]:
        notes = [] if self._inputs.history else list(self._inputs.members.notes)
        if why_no_nccl_probe:
            instead = ", so waiting is estimated from kernel time" if self.sees_communication() else ""
            notes.append(why_no_nccl_probe + instead)
        if self.sees_communication() and np.isnan(self.shares.wait).all():
            notes.append("kernel times cannot show waiting for ranks that take turns")
        return notes
