"""The two providers of a job's time in MPI."""

from functools import cached_property

from nvtop_py.core.arrays import Ints
from nvtop_py.ranks.history.job import JobView
from nvtop_py.ranks.timing.interface import Current, JobTiming, TimingInputs

# A rank that spends less than this in MPI may have used it only to start NCCL.
IDLE_MPI_SHARE = 0.01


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
