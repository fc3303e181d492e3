"""What times a job's ranks: four providers behind one interface. Only `choose_timing` tells them apart."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Array, Flags, Floats, Ints
from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.window import Since
from nvtop_py.kernels.history import CLOCK, KERNEL, SAMPLED_WINDOW_S, ClusterKernels
from nvtop_py.kernels.history import NCCL as IN_NCCL
from nvtop_py.model.ranks import NO_CALL, NO_PEER, RankOrigin
from nvtop_py.nccl.calls import nccl_calls, nccl_traffic
from nvtop_py.nccl.groups import compared_ranks
from nvtop_py.nccl.kernel_waiting import NcclKernelShares, nccl_past, nccl_ranks, recent_times_us, run_times_s
from nvtop_py.ranks.history.job import Calls, JobView
from nvtop_py.ranks.history.members import JobRanks
from nvtop_py.ranks.history.times import Shares, Totals

LONG_CALL_S = 1.0
# A rank that spends less than this in MPI may have used it only to start NCCL.
IDLE_MPI_SHARE = 0.01
# Starting MPI can take seconds, so over a whole run NCCL counts only if it took several times as long.
NCCL_OVER_MPI = 4
BLIND_SHARE = 0.05


class Library(Struct, frozen=True):
    """What a job communicates through, and how sentences about the job differ with it."""

    name: str
    inside: str  # where a rank is while it communicates
    abrupt_end: str
    advice_on_hang: str
    runs_beside_work: bool  # then its share of the time is no loss by itself

    def __str__(self) -> str:
        return self.name


MPI = Library("MPI", "MPI", "ended without MPI_Finalize", "", runs_beside_work=False)
NCCL = Library(
    "NCCL",
    "NCCL kernels",
    "ended abruptly",
    " NCCL_DEBUG=INFO logs each rank's collectives.",
    runs_beside_work=True,
)


REMARKS: dict[RankOrigin, str] = {"sampled": "estimated by sampling", "nccl": "time in NCCL's kernels"}


def library_of(source: RankOrigin) -> Library:
    return NCCL if source == "nccl" else MPI


class Current(Struct, frozen=True):
    """What each rank is in now."""

    names: Array  # of str, or None
    age_s: Floats  # 0 outside a call
    peers: Ints
    seen: Flags  # the ranks of which this is known
    calls: Calls | None = None  # with their groups and sequence numbers, if a probe tells them
    sizes: Ints | None = None  # their bytes, if the NCCL probe tells them


class TimingInputs(NamedTuple):
    """Everything that a provider may time one job by, and the window to time it over."""

    members: JobRanks
    history: JobView | None  # None for ranks that only their kernels show up
    cluster: Sequence[Node]
    kernels: ClusterKernels
    node_indices: Ints  # of each rank, in `cluster`
    live: Flags
    since: Since
    seconds: float = WINDOW_S  # how far back "recently" goes


class JobTiming:
    """One job's times over a window. Arrays run over its ranks, with NaN for unknown.

    By itself it gives the answers for a job that nothing measures.
    """

    source: RankOrigin = None  # its name in JSON
    estimated = False
    exact = False  # a probe measures waiting call by call
    tells_calls = False  # it can tell which call a rank is in, and since when
    samples_per_s: float | None = None  # behind each share, if those are counts of samples
    counts_functions = False  # it has each function's calls and time
    overlap_can_be_told = False

    def __init__(self, inputs: TimingInputs) -> None:
        self._inputs = inputs
        self.measures, self.library = self.source is not None, library_of(self.source)
        self.seconds = inputs.seconds if inputs.since == "recently" else None
        self.watched_s = inputs.history.watched_s if inputs.history else np.inf

    @cached_property
    def totals(self) -> Totals:
        history, live = self._inputs.history, self._inputs.live
        if history is None:
            return Totals.unknown(len(live))
        totals = history.totals(self._inputs.since, self.seconds or 0)
        return totals if self.seconds is None or live.all() else Totals(*np.where(live, totals, np.nan))

    @cached_property
    def shares(self) -> Shares:
        return self.totals.shares()

    @cached_property
    def current(self) -> Current:
        ranks = len(self._inputs.live)
        return Current(
            np.empty(ranks, object), np.zeros(ranks), np.full(ranks, NO_PEER), np.zeros(ranks, np.bool_)
        )

    def _told(self, history: JobView, calls: Calls, sizes: Ints | None = None) -> Current:
        """Returns the calls as a probe tells them."""
        names = np.array([*history.function_names, None], object)[calls.function]
        seen = history.members.probed & self._inputs.live
        age_s = np.where(seen & (calls.function != NO_CALL), calls.age_s, 0)
        return Current(names, age_s, calls.peer, seen, calls, sizes)

    def past_shares(self, ticks: int) -> Floats:
        """Returns the share of time spent communicating: up to so many ticks by the ranks, oldest first."""
        history = self._inputs.history
        return history.last_mpi(ticks) if history else np.empty((0, len(self._inputs.live)))

    def traffic(self) -> tuple[Ints, Ints, Ints] | None:
        """Senders, receivers and point-to-point bytes of the whole run; None if no probe counts them."""
        return None

    def compared_for_straggler(self) -> list[Ints]:
        """The sets of ranks within which to look for a straggler, if it knows better than their roles."""
        return []

    def computing(self) -> Floats | None:
        """Each rank's share of time in which its GPU ran other kernels, which may have hidden waiting."""
        return None

    def sees_communication(self) -> bool:
        """Tells whether a hang would show in these times, so that nobody need guess at one."""
        return False

    def notes(self, why_no_nccl_probe: str | None) -> list[str]:
        """Returns what is missing from these figures, and why."""
        members = self._inputs.members
        # Outside `run`, the advice to use it says enough of a job that nothing measures.
        wanted = members.run and not self.measures
        return [*members.notes, *([why_no_nccl_probe] if wanted and why_no_nccl_probe else [])]


class SampledMpi(JobTiming):
    """The collector samples where each rank is. That does not tell waiting from transfer."""

    source = "sampled"
    estimated = True
    samples_per_s = 99


class MpiProbe(JobTiming):
    """The probe inside each rank times every call."""

    source = "probe"
    exact = tells_calls = counts_functions = True

    def __init__(self, inputs: TimingInputs, history: JobView) -> None:
        super().__init__(inputs)
        self._history = history

    @cached_property
    def current(self) -> Current:
        return self._told(self._history, self._history.calls)

    def traffic(self) -> tuple[Ints, Ints, Ints]:
        return self._history.tables.traffic()

    def sees_communication(self) -> bool:
        return bool((self.shares.mpi >= IDLE_MPI_SHARE).any())


class _NcclTiming(JobTiming):
    """The NCCL probe may count calls that it does not time, so both providers listen to both probes."""

    source = "nccl"
    tells_calls = True

    @property
    def _counted(self) -> JobView | None:
        history = self._inputs.history
        return history if history and history.nccl.counts_calls else None

    @cached_property
    def kernel_shares(self) -> NcclKernelShares | None:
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
            if self.exact or calls.age_s.max() >= LONG_CALL_S or not self.kernel_shares:
                return self._told(history, calls, sizes)
        unknown = super().current
        if not (kernels := self.kernel_shares):
            return unknown
        seen = ~np.isnan(kernels.share) & self._inputs.live
        return Current(kernels.calls, np.where(seen, kernels.age_s, 0), unknown.peers, seen)

    def computing(self) -> Floats:
        own = self._inputs
        if self.seconds is None:
            times = self._run_times_s()
        else:
            times = recent_times_us(own.kernels, own.node_indices, own.members.pid_array, self.seconds)
        clock = np.where(times[:, CLOCK] > 0, times[:, CLOCK], np.nan)
        shares: Floats = np.minimum((times[:, KERNEL] - times[:, IN_NCCL]) / clock, 1)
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
        if self.seconds is not None and self.kernel_shares:
            self.estimated, self.seconds = self.kernel_shares.sampled, self.kernel_shares.seconds
            if not inputs.history:  # its nodes may have been watched for long before it began
                self.watched_s = self.kernel_shares.traced_s

    @cached_property
    def totals(self) -> Totals:
        if self.seconds is None:
            times_s = self._run_times_s()
            elapsed_s, nccl_s = times_s[:, CLOCK], np.minimum(times_s[:, IN_NCCL], times_s[:, CLOCK])
        elif self.kernel_shares:
            elapsed_s = np.where(self._inputs.live, min(self.seconds, self.kernel_shares.traced_s), np.nan)
            nccl_s = self.kernel_shares.share * elapsed_s
        else:
            return super().totals
        shares = nccl_s / np.where(elapsed_s > 0, elapsed_s, np.nan)
        if np.isnan(shares).all():
            return Totals(super().totals.elapsed_s, shares, shares)
        wait_s = nccl_s - np.fmin.reduce(nccl_s)
        # Ranks that take turns being late have like totals, so a large floor may be waiting as well.
        blind = np.nanmean(shares) - np.nanmin(shares) < BLIND_SHARE < np.nanmin(shares)
        return Totals(elapsed_s, nccl_s, np.full_like(wait_s, np.nan) if blind else wait_s)

    def past_shares(self, ticks: int) -> Floats:
        if not self.kernel_shares:
            return super().past_shares(ticks)
        return nccl_past(self._inputs.kernels, self._inputs.node_indices, self.kernel_shares, ticks)

    def notes(self, why_no_nccl_probe: str | None) -> list[str]:
        notes = [] if self._inputs.history else list(self._inputs.members.notes)
        if why_no_nccl_probe:
            instead = ", so waiting is estimated from kernel time" if self.sees_communication() else ""
            notes.append(why_no_nccl_probe + instead)
        if self.sees_communication() and np.isnan(self.shares.wait).all():
            notes.append("kernel times cannot show waiting for ranks that take turns")
        return notes


def choose_timing(inputs: TimingInputs, has_nccl_side: bool) -> JobTiming:
    """Returns a probe's times, or those of sampling. Where those show next to nothing, NCCL's kernels."""
    history, source = inputs.history, inputs.members.source
    if history and source == "nccl":
        timed = not np.isnan(history.totals().mpi_s).all()
        return NcclProbe(inputs, history) if timed else NcclKernels(inputs)
    if history and source == "probe":
        timing: JobTiming = MpiProbe(inputs, history)
    else:
        timing = SampledMpi(inputs) if source == "sampled" else JobTiming(inputs)
    if has_nccl_side:  # that side is a job of its own, which has the kernels
        return timing
    if inputs.since != "recently":
        kernels = NcclKernels(inputs)
        outweighs = np.nansum(kernels.totals.mpi_s) > NCCL_OVER_MPI * np.nansum(timing.totals.mpi_s)
        return kernels if outweighs else timing
    if hardly_any(timing.shares.mpi[inputs.live]) and (kernels := NcclKernels(inputs)).kernel_shares:
        return kernels
    return timing


def hardly_any(mpi: Floats) -> bool:
    """Tells whether the middle rank spends next to no time in MPI."""
    return 2 * int(np.count_nonzero(mpi >= IDLE_MPI_SHARE)) < max(len(mpi), 1)
