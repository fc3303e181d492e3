"""Kernels as they are shown: each shape's time, beside what its grid allows."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter

import numpy as np
from msgspec import Struct, structs

from nvtop_py.core.arrays import Floats, Ints, group_sums, int_rows, memoized
from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.window import Since
from nvtop_py.core.wording import known, numbered
from nvtop_py.kernels.history import (
    KERNEL,
    NCCL,
    SM,
    ClusterKernels,
    Launch,
    LaunchTotals,
    NodeKernels,
    shares_of,
)
from nvtop_py.kernels.names import is_nccl, short_name
from nvtop_py.kernels.occupancy import Limiter, occupancy, sms_at_most, waves
from nvtop_py.model.kernels import (
    GRAPH_KIND,
    IN_GRAPH_KIND,
    TRACE_BLIND,
    TRACE_COUNTERS,
    TRACE_ENDED,
    TRACE_FULL,
    TRACE_PAUSED,
    TRACE_SAMPLED,
    TRACE_TAKEN,
    Trace,
    Triple,
)

UNSEEN_BUSY_PCT = 50
UNSEEN_FOR_S = 3.0  # longer than the driver takes to notice that a GPU has gone idle


class KernelRow(Struct, frozen=True):
    """One launch shape over a window: in one process, or merged over all of them."""

    name: str  # shortened
    full_name: str
    nccl: bool
    gpu_uuid: str | None  # these five are None where a merged row has several
    pid: int | None
    rank: int | None
    program: str | None
    run: str | None
    grid: Triple
    block: Triple
    blocks: int
    registers: int
    static_shared_bytes: int
    dynamic_shared_bytes: int
    sm_count: int | None
    sms_at_most: int | None
    waves: float | None
    blocks_per_sm: int | None
    occupancy_pct: float | None  # theoretical
    occupancy_limiter: Limiter | None
    time_pct: float | None  # of the window or of its process's life; in a merged row, of all kernel time
    time_s: float | None  # None for a kernel `in_graph`, whose time is in its graph's row
    calls: int
    calls_per_s: float | None
    mean_s: float | None
    longest_s: float | None  # of the whole run
    running_s: float | None  # the age of a call that is taking long
    sampled: bool  # its times are estimates
    exact_calls: bool = True  # only in recordings of earlier versions are they ever estimates
    is_graph: bool = False  # the row is a whole graph's, with the grid and block of its widest kernel
    in_graph: bool = False  # these launches were a graph's, and their own times are unknown


def kernel_rows(
    kernels: NodeKernels,
    gpu_uuid: str | None = None,
    seconds: float | None = WINDOW_S,
    limit: int | None = None,
) -> list[KernelRow]:
    """Returns what ran on a node, or on one of its GPUs, with the most time first.

    That is in the last seconds. If they are None, it is the whole run, with ended processes too.
    """
    if seconds is not None:
        return [_row(*found) for found in kernels.window_totals(seconds, gpu_uuid, limit)]
    rows = [_row(*each, None) for each in run_launches(kernels) if gpu_uuid in (None, each[0].trace.gpu)]
    return sorted(rows, key=_by_time)[:limit]


def _by_time(row: KernelRow) -> tuple[float, str]:
    return -(row.time_s or 0), row.full_name


def run_launches(kernels: NodeKernels, since: Since = "start") -> list[tuple[Launch, LaunchTotals]]:
    counted = ((launch, totals.since(since)) for launch, totals in kernels.run_totals().items())
    return [(launch, totals) for launch, totals in counted if totals.calls or totals.time_s]


def merged_rows(launches: Iterable[tuple[Launch, LaunchTotals]]) -> list[KernelRow]:
    """Returns one row for each launch shape, summed over processes and GPUs, with the most time first."""
    shapes = grouped(
        ((of.name, of.grid, of.block, of.kind == IN_GRAPH_KIND), (of, own)) for of, own in launches
    )
    rows = sorted(map(_merged, shapes.values()), key=_by_time)
    all_s = sum(row.time_s or 0 for row in rows)
    return [
        structs.replace(row, time_pct=100 * row.time_s / all_s if all_s and row.time_s is not None else None)
        for row in rows
    ]


def _merged(alike: list[tuple[Launch, LaunchTotals]]) -> KernelRow:
    traces, own = [launch.trace for launch, _ in alike], [totals for _, totals in alike]
    calls, time_s = sum(round(each.calls) for each in own), sum(each.time_s for each in own)
    mean_s, longest_s = time_s / calls if calls and time_s else None, max(each.longest_s for each in own)
    totals = LaunchTotals(calls, time_s, mean_s, longest_s, 0, any(each.sampled for each in own))
    owners = {"gpu_uuid": "gpu", "pid": "pid", "rank": "rank", "program": "program", "run": "run"}
    return structs.replace(
        _row(alike[0][0], totals, None),
        **{name: None for name, field in owners.items() if len(set(map(attrgetter(field), traces))) > 1},
        calls_per_s=sum(each.calls / each.over_s for each in own if each.over_s) or None,
        exact_calls=all(launch.trace.exact_calls or not each.sampled for launch, each in alike),
    )


class GridBounds(Struct, frozen=True):
    """Per GPU, in per cent of the time; NaN unless every process on it is being traced."""

    sm_active_pct: Floats  # at most: each kernel's time, weighed by the share of the SMs that it could cover
    kernel_pct: Floats
    nccl_pct: Floats


def _bounds(shares: Floats, gpu_of: Ints, needed: Ints) -> GridBounds:
    """Adds up the traces of each GPU that has as many as it needs. A trace on GPU -1 is left out."""
    on_gpu = gpu_of[..., None, :] == np.arange(needed.shape[-1])[:, None]
    unknown = (on_gpu.sum(-1) < needed)[..., None] | (
        on_gpu[..., None] & np.isnan(shares[..., None, :, :])
    ).any(-2)
    sums = np.where(unknown, np.nan, group_sums(shares, gpu_of, needed.shape[-1]))
    sums = np.minimum(sums, 1) * 100
    return GridBounds(sums[..., SM], sums[..., KERNEL], sums[..., NCCL])


def _recent_bounds(
    kernels: NodeKernels | ClusterKernels, gpu_of: Ints, needed: Ints, seconds: float
) -> GridBounds:
    unseen = kernels.in_state(TRACE_ENDED, TRACE_PAUSED, TRACE_TAKEN, TRACE_BLIND)
    return _bounds(kernels.shares(seconds), np.where(unseen, -1, gpu_of), needed)


def _gpu_columns(node: Node) -> dict[str, int]:
    """A bound says nothing about a GPU that MIG has divided."""
    return {gpu.uuid: column for column, gpu in enumerate(node.gpus.layout.gpus) if not gpu.mig}


@per_layout
def _traces_and_users(node: Node) -> tuple[Ints, Ints]:
    """Returns the GPU of each trace, and how many traces each GPU needs for all of its users to be seen."""
    columns = _gpu_columns(node)
    gpu_of = [columns.get(trace.gpu, -1) for trace in node.kernels.layout.traces]
    users = [sum(not user.graphics for user in gpu.users) for gpu in node.gpus.layout.gpus]
    return np.array(gpu_of, np.int64), np.maximum(np.array(users, np.int64), 1)


def grid_bounds(node: Node, seconds: float = WINDOW_S) -> GridBounds:
    if not node.kernels.layout.traces:
        return GridBounds(*np.full((3, len(node.gpus.layout.gpus)), np.nan))
    return _recent_bounds(node.kernels, *_traces_and_users(node), seconds)


@memoized
def cluster_grid_bounds(snapshot: Snapshot, seconds: float) -> GridBounds:
    gpu_of, needed = zip(*map(_traces_and_users, snapshot.nodes.values()), strict=True)
    traces, gpus = snapshot.kernels.pids.shape[1], snapshot.gpus.lost.shape[1]
    return _recent_bounds(snapshot.kernels, int_rows(gpu_of, traces), int_rows(needed, gpus, fill=1), seconds)


def run_grid_bounds(node: Node, chosen: Callable[[Trace], bool], since: Since = "start") -> GridBounds:
    """Over the life of each chosen process, ended ones included."""
    columns = _gpu_columns(node)
    traces = {
        trace: totals
        for trace, totals in node.kernels.run_traces(since).items()
        if chosen(trace) and totals[KERNEL] > 0
    }
    shares = shares_of(np.array([*traces.values()]).reshape(-1, len(TRACE_COUNTERS)))
    gpu_of = np.array([columns.get(trace.gpu, -1) for trace in traces], np.int64)
    return _bounds(shares, gpu_of, np.ones(len(node.gpus.layout.gpus), np.int64))


def unseen_remark(node: Node) -> str:
    """Names the GPUs that are busy although the probes on them see nothing run; empty if there are none."""
    kernels = node.kernels
    traces = list(zip(kernels.layout.traces, kernels.states, kernels.quiet_s.tolist(), strict=True))
    blind = {trace.gpu for trace, state, _ in traces if state == TRACE_BLIND}
    reporting = [(trace, quiet_s) for trace, state, quiet_s in traces if state in (TRACE_FULL, TRACE_SAMPLED)]
    working = {trace.gpu for trace, quiet_s in reporting if quiet_s < UNSEEN_FOR_S}
    quiet_pids = {*kernels.layout.silent_pids, *(trace.pid for trace, _ in reporting)}
    if not blind and not quiet_pids:
        return ""
    gpus = zip(node.gpus.layout.gpus, node.gpus.latest("busy_pct"), strict=True)
    busy = [gpu for gpu, busy_pct in gpus if busy_pct >= UNSEEN_BUSY_PCT and gpu.uuid not in working]
    # A process without the probe may be what keeps the GPU busy. In a container, pids cannot be compared.
    probes = Counter(trace.gpu for trace, state, _ in traces if state != TRACE_ENDED)
    if untimed := [gpu.index for gpu in busy if gpu.uuid in blind and len(gpu.users) <= probes[gpu.uuid]]:
        return f"{numbered('GPU', untimed)}: busy with a kernel whose launch was not timed"
    unseen = [gpu.index for gpu in busy if gpu.users and {user.pid for user in gpu.users} <= quiet_pids]
    if not unseen:
        return ""
    return f"{numbered('GPU', unseen)}: busy, but the probe sees no launch; try `run --trace-kernels`"


def _row(launch: Launch, totals: LaunchTotals, running_s: float | None) -> KernelRow:
    trace, blocks = launch.trace, math.prod(launch.grid)
    shared_bytes = launch.static_shared_bytes + launch.dynamic_shared_bytes
    is_graph, in_graph = launch.kind == GRAPH_KIND, launch.kind == IN_GRAPH_KIND
    capability = None if is_graph else trace.compute_capability
    fit = occupancy(capability, math.prod(launch.block), launch.registers, shared_bytes)
    time_pct = min(100 * totals.time_s / totals.over_s, 100) if totals.over_s and not in_graph else None
    return KernelRow(
        name=short_name(launch.name),
        full_name=launch.name,
        nccl=is_nccl(launch.name),
        gpu_uuid=trace.gpu,
        pid=trace.pid,
        rank=trace.rank,
        program=trace.program,
        run=trace.run,
        grid=launch.grid,
        block=launch.block,
        blocks=blocks,
        registers=launch.registers,
        static_shared_bytes=launch.static_shared_bytes,
        dynamic_shared_bytes=launch.dynamic_shared_bytes,
        sm_count=trace.sm_count,
        sms_at_most=sms_at_most(blocks, trace.sm_count),
        waves=waves(blocks, trace.sm_count, fit),
        blocks_per_sm=fit.blocks_per_sm if fit else None,
        occupancy_pct=fit.occupancy_pct if fit else None,
        occupancy_limiter=fit.limiter if fit else None,
        time_pct=known(time_pct),
        time_s=None if in_graph else totals.time_s,
        calls=round(totals.calls),
        calls_per_s=totals.calls / totals.over_s if totals.over_s else None,
        mean_s=None if in_graph else totals.mean_s,
        longest_s=max(totals.longest_s, running_s or 0) or None,
        running_s=running_s,
        sampled=totals.sampled,
        exact_calls=trace.exact_calls or not totals.sampled,
        is_graph=is_graph,
        in_graph=in_graph,
    )
