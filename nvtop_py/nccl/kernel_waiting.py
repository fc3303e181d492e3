"""Waiting as NCCL's kernels show it, for ranks that wait on the GPU rather than inside MPI.

A collective's kernel runs until its last rank arrives, so the rank with the least NCCL time is waited for.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Array, Floats, Ints, memoized
from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.window import Since
from nvtop_py.kernels.history import CLOCK, NCCL, SAMPLED_WINDOW_S, ClusterKernels
from nvtop_py.kernels.names import is_nccl, short_name
from nvtop_py.model.kernels import TRACE_BLIND, TRACE_COUNTERS

PRESUMED = "NCCL (presumed)"
BUSY_PCT = 50.0


class NcclKernelShares(Struct, frozen=True):
    """Arrays over a job's ranks."""

    share: Floats  # NaN for a rank without the CUDA probe or without NCCL
    calls: Array  # the name of the kernel that has not been seen to end, or None
    age_s: Floats
    traces: Ints  # each rank's trace on its node, or -1
    sampled: bool
    seconds: float  # what the shares cover
    traced_s: float  # since the first of the probes started


@memoized
def _traces_by_process(kernels: ClusterKernels) -> tuple[Ints, Ints]:
    """A sorted key of node and pid, and the trace. A process's trace with the most NCCL time is last."""
    nccl_s = kernels.totals_s()[..., NCCL]
    nodes, traces = np.nonzero(nccl_s > 0)
    keys = nodes << 32 | kernels.pids[nodes, traces]
    order = np.lexsort((nccl_s[nodes, traces], keys))
    return np.append(-1, keys[order]), np.append(-1, traces[order])


def nccl_traces(kernels: ClusterKernels, nodes: Ints, pids: Ints) -> Ints:
    """Each process's trace, or -1 if it has run no NCCL kernel. One with several GPUs counts its worst."""
    (keys, traces), wanted = _traces_by_process(kernels), nodes << 32 | pids
    found = keys.searchsorted(wanted, "right") - 1
    return np.where(keys[found] == wanted, traces[found], -1)


def nccl_ranks(
    kernels: ClusterKernels, cluster: Sequence[Node], nodes: Ints, pids: Ints, seconds: float
) -> NcclKernelShares | None:
    """`nodes` has each rank's index in `cluster`. None unless one of the ranks has run an NCCL kernel."""
    traces = nccl_traces(kernels, nodes, pids)
    if not (traced := traces >= 0).any():
        return None
    # A few timed launches say little, so estimates are taken over a longer time.
    if kernels.sampled(seconds)[np.unique(nodes)].any():
        seconds = max(seconds, SAMPLED_WINDOW_S)
    share = np.where(traced, kernels.shares(seconds)[nodes, traces, NCCL], np.nan).astype(np.float64)
    calls = np.empty(len(pids), object)
    age_s = np.zeros(len(pids))
    for rank in np.flatnonzero(traced & kernels.in_state(TRACE_BLIND)[nodes, traces]).tolist():
        if _keeps_gpu_busy(cluster[nodes[rank]], int(pids[rank]), traces[rank]):
            calls[rank], age_s[rank] = PRESUMED, kernels.quiet_s[nodes[rank], traces[rank]]
    running = kernels.running()
    for rank, key in enumerate(zip(nodes.tolist(), traces.tolist(), strict=True) if running else ()):
        for name, running_s in running.get(key, ()):
            if is_nccl(name):
                calls[rank], age_s[rank] = _collective(short_name(name)), running_s
    if age_s.any():
        presumed = calls == PRESUMED
        share[presumed] = np.fmax(share, np.minimum(age_s / WINDOW_S, 1))[presumed]
    own = nodes[traced], traces[traced]
    sampled, traced_s = kernels.sampled(seconds)[own].any(), kernels.totals_s()[..., CLOCK][own].max()
    return NcclKernelShares(share, calls, age_s, traces, bool(sampled), seconds, float(traced_s))


def _keeps_gpu_busy(node: Node, pid: int, trace: int) -> bool:
    """A launch that is not timed is not seen to run, but it keeps its GPU busy."""
    uuids = [gpu.uuid for gpu in node.gpus.layout.gpus]
    if (uuid := node.kernels.layout.traces[trace].gpu) not in uuids:
        return False
    gpu = uuids.index(uuid)
    if (users := len(node.gpus.layout.gpus[gpu].users)) > 1:
        use = node.gpus.uses.get((gpu, pid))
        return bool(use and (use.busy_pct or 0) >= BUSY_PCT / users)
    return bool(node.gpus.latest("busy_pct")[gpu] >= BUSY_PCT)


def _collective(kernel: str) -> str:
    """ncclDevKernel_AllReduce_Sum_f32_RING_LL is NCCL's AllReduce."""
    return f"NCCL {kernel.split('_')[1]}" if "_" in kernel else "NCCL"


def nccl_past(kernels: ClusterKernels, nodes: Ints, ranks: NcclKernelShares, ticks: int) -> Floats:
    """Gives each rank's share of time in NCCL for up to so many ticks, oldest first."""
    return np.where(ranks.traces >= 0, kernels.last_nccl_shares(ticks)[nodes, :, ranks.traces].T, np.nan)


def run_times_s(cluster: Sequence[Node], nodes: Ints, pids: Ints, since: Since) -> Floats:
    """TRACE_COUNTERS of each process, ended ones too, summed over its GPUs; NaN for one without NCCL."""
    found: dict[tuple[int, int], Floats] = {}
    for node in set(nodes.tolist()):
        for trace, totals_s in cluster[node].kernels.run_traces(since).items():
            if totals_s[NCCL] > 0:
                before_s = found.get((node, trace.pid), 0 * totals_s)
                found[node, trace.pid] = both_s = before_s + totals_s
                both_s[CLOCK] = max(before_s[CLOCK], totals_s[CLOCK])
    unknown = np.full(len(TRACE_COUNTERS), np.nan)
    return np.array([found.get(key, unknown) for key in zip(nodes.tolist(), pids.tolist(), strict=True)])


def recent_times_us(kernels: ClusterKernels, nodes: Ints, pids: Ints, seconds: float) -> Floats:
    """Gives what each process's TRACE_COUNTERS gained in the last seconds."""
    traces = nccl_traces(kernels, nodes, pids)
    times_us = np.full((len(pids), len(TRACE_COUNTERS)), np.nan)
    times_us[traces >= 0] = kernels.gained_us(seconds)[nodes[traces >= 0], traces[traces >= 0]]
    return times_us
