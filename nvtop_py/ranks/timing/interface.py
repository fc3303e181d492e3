"""What every provider of a job's times offers, and the answers for a job that nothing measures."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nvtop_py.core.arrays import Array, Flags, Floats, Ints
from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.window import Since
from nvtop_py.kernels.history import ClusterKernels
from nvtop_py.model.ranks import NO_CALL, NO_PEER, RankOrigin
from nvtop_py.ranks.history.job import Calls, JobView
from nvtop_py.ranks.history.members import JobRanks
from nvtop_py.ranks.history.times import Shares, Totals

LONG_CALL_S = 1.0


class Library(NamedTuple):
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


class Current(NamedTuple):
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
    """One job's times over a window. Arrays run over its ranks, with NaN for unknown."""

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
        return self._reported_totals()

    def _reported_totals(self) -> Totals:
        history, live = self._inputs.history, self._inputs.live
        if history is None:
            return Totals.unknown(len(live))
        if self.seconds is None:
            return history.totals(self._inputs.since)
        totals = history.totals("recently", self.seconds)
        return totals if live.all() else Totals(*np.where(live, totals, np.nan))

    @cached_property
    def shares(self) -> Shares:
        return self.totals.shares()

    @cached_property
    def current(self) -> Current:
        return self._nothing_known()

    def _nothing_known(self) -> Current:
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
