"""Chooses the provider that times a job. Nothing else asks which one it is."""

import numpy as np

from nvtop_py.core.arrays import Floats
from nvtop_py.ranks.timing.interface import JobTiming, TimingInputs
from nvtop_py.ranks.timing.mpi import IDLE_MPI_SHARE, MpiProbe, SampledMpi
from nvtop_py.ranks.timing.nccl import NcclKernels, NcclProbe

# Starting MPI can take seconds, so over a whole run NCCL counts only if it took several times as long.
NCCL_OVER_MPI = 4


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
    if hardly_any(timing.shares.mpi[inputs.live]) and (kernels := NcclKernels(inputs)).has_kernels:
        return kernels
    return timing


def hardly_any(mpi: Floats) -> bool:
    """Tells whether the middle rank spends next to no time in MPI."""
    return 2 * int(np.count_nonzero(mpi >= IDLE_MPI_SHARE)) < max(len(mpi), 1)
