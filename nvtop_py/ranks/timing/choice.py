"""Chooses the provider that times a job. Nothing else asks which one it is."""

import numpy as np

from nvtop_py.core.arrays import Floats
from nvtop_py.ranks.timing.interface import Evidence, Timing
from nvtop_py.ranks.timing.mpi import IDLE_MPI_SHARE, MpiProbe, MpiSampling
from nvtop_py.ranks.timing.nccl import NcclKernels, NcclProbe

# Starting MPI can take seconds, so over a whole run NCCL counts only if it took several times as long.
NCCL_OVER_MPI = 4


def choose_timing(evidence: Evidence, has_nccl_side: bool) -> Timing:
    """A probe's times, or those of sampling. Where those show next to nothing, NCCL's kernels."""
    history, source = evidence.history, evidence.members.source
    if history and source == "nccl":
        timed = not np.isnan(history.totals().mpi_s).all()
        return NcclProbe(evidence, history) if timed else NcclKernels(evidence)
    if history and source == "probe":
        timing: Timing = MpiProbe(evidence, history)
    else:
        timing = MpiSampling(evidence) if source == "sampled" else Timing(evidence)
    if has_nccl_side:  # that side is a job of its own, which has the kernels
        return timing
    if evidence.since != "recently":
        kernels = NcclKernels(evidence)
        outweighs = np.nansum(kernels.totals.mpi_s) > NCCL_OVER_MPI * np.nansum(timing.totals.mpi_s)
        return kernels if outweighs else timing
    if hardly_any(timing.shares.mpi[evidence.live]) and (kernels := NcclKernels(evidence)).has_kernels:
        return kernels
    return timing


def hardly_any(mpi: Floats) -> bool:
    """Whether the middle rank spends next to no time in MPI."""
    return 2 * int(np.count_nonzero(mpi >= IDLE_MPI_SHARE)) < max(len(mpi), 1)
