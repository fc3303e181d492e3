"""What each process of a node spends in NCCL's kernels."""

from typing import NamedTuple

import numpy as np

from nvtop_py.analysis.kernels.history import CLOCK, NCCL, KernelHistory
from nvtop_py.analysis.ring import WINDOW_S
from nvtop_py.metrics.kernel_names import is_nccl, short_name
from nvtop_py.model.kernels import TRACE_BLIND


class NcclWait(NamedTuple):
    """What one process spends in NCCL's kernels, a running one included."""

    trace: int  # its place in the history's arrays
    share: float  # of the window, from 0 to 1; NaN once it reports no more
    total_s: float
    elapsed_s: float  # since its probe started
    sampled: bool
    running: str | None  # the NCCL kernel that it is in now, if that is taking long
    running_s: float | None
    quiet_s: float  # since a kernel of any kind was last seen to run
    blind: bool  # its launches stopped between two trace windows, so it may be in a kernel that was not seen


def nccl_waits(history: KernelHistory, seconds: float = WINDOW_S) -> dict[int, NcclWait]:
    """By pid, for each process that has run an NCCL kernel. One with several GPUs counts its worst."""
    totals_s = history.totals_s()
    places = sorted(np.flatnonzero(totals_s[:, NCCL] > 0).tolist(), key=lambda place: totals_s[place, NCCL])
    if not places:
        return {}
    shares, sampled = history.shares(seconds), history.sampled(seconds)
    running = {
        launch.trace: (short_name(launch.name), age_s)
        for place, age_s in history.running_s.items()
        if is_nccl((launch := history.launches[place]).name)
    }
    waits = {}
    for place in places:
        trace = history.layout.traces[place]
        name, age_s = running.get(trace, (None, None))
        waits[trace.pid] = NcclWait(
            place,
            float(shares[place, NCCL]),
            float(totals_s[place, NCCL]),
            float(totals_s[place, CLOCK]),
            sampled[place],
            name,
            age_s,
            float(history.quiet_s[place]),
            history.states[place] == TRACE_BLIND,
        )
    return waits
