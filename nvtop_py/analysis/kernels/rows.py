"""Kernels as they are shown: each shape's time, beside what its grid allows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from nvtop_py.analysis.kernels.history import KERNEL, NCCL, SM, KernelHistory, Launch, Tally
from nvtop_py.analysis.ring import WINDOW_S, Floats
from nvtop_py.metrics.kernel_names import is_nccl, short_name
from nvtop_py.metrics.occupancy import Limiter, occupancy, sms_at_most, waves
from nvtop_py.model.gpus import GpuInfo
from nvtop_py.model.kernels import TRACE_BLIND, TRACE_COUNTERS, TRACE_ENDED, TRACE_TAKEN, Triple
from nvtop_py.wording import known


class KernelRow(Struct, frozen=True):
    name: str  # shortened
    full_name: str
    nccl: bool
    gpu_uuid: str
    pid: int
    rank: int | None
    program: str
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
    time_pct: float | None  # of the window, or of its process's life
    time_s: float
    calls: int
    calls_per_s: float | None
    mean_s: float | None
    longest_s: float | None  # of the whole run
    running_s: float | None  # the age of a call that is taking long
    sampled: bool  # its time and calls are estimates


def kernel_rows(
    history: KernelHistory, gpu_uuid: str | None = None, seconds: float = WINDOW_S, most: int | None = None
) -> list[KernelRow]:
    """What ran in the last seconds on a node, or on one of its GPUs, with the most time first."""
    tallies = history.window_tallies(seconds, gpu_uuid, most)
    return [_row(history.launches[place], tally, history.running_s.get(place)) for place, tally in tallies]


def run_kernel_rows(history: KernelHistory, gpu_uuid: str | None = None) -> list[KernelRow]:
    """As `kernel_rows`, over the whole life of each process, ended ones included."""
    rows = [
        _row(launch, tally, None)
        for launch, tally in history.run_tallies().items()
        if gpu_uuid in (None, launch.trace.gpu) and (tally.calls or tally.time_s)
    ]
    return sorted(rows, key=_most_time_first)


class GridBounds(NamedTuple):
    """Per GPU, in per cent of the time; NaN unless every process on it is being traced."""

    sm_active_pct: Floats  # at most: each kernel's time, weighed by the share of the SMs that it could cover
    kernel_pct: Floats
    nccl_pct: Floats


def grid_bounds(history: KernelHistory, gpus: Sequence[GpuInfo], seconds: float = WINDOW_S) -> GridBounds:
    sums = np.full((len(gpus), len(TRACE_COUNTERS)), np.nan)
    if history.layout.traces:
        shares = history.shares(seconds)
        traced: dict[str, list[int]] = {}
        for place, (trace, state) in enumerate(zip(history.layout.traces, history.states, strict=True)):
            if state not in (TRACE_ENDED, TRACE_TAKEN, TRACE_BLIND):
                traced.setdefault(trace.gpu, []).append(place)
        for row, gpu in enumerate(gpus):
            places = traced.get(gpu.uuid, ())
            if len(places) >= max(sum(not user.graphics for user in gpu.users), 1) and not gpu.mig:
                sums[row] = shares[places[0]] if len(places) == 1 else shares[places].sum(0)
    sums = np.minimum(sums, 1) * 100
    return GridBounds(sums[:, SM], sums[:, KERNEL], sums[:, NCCL])


def _most_time_first(row: KernelRow) -> tuple[float, str]:
    return -row.time_s, row.full_name


def _row(launch: Launch, tally: Tally, running_s: float | None) -> KernelRow:
    trace, blocks = launch.trace, math.prod(launch.grid)
    shared_bytes = launch.static_shared_bytes + launch.dynamic_shared_bytes
    fit = occupancy(trace.compute_capability, math.prod(launch.block), launch.registers, shared_bytes)
    time_pct = min(100 * tally.time_s / tally.over_s, 100) if tally.over_s else None
    return KernelRow(
        short_name(launch.name),
        launch.name,
        is_nccl(launch.name),
        trace.gpu,
        trace.pid,
        trace.rank,
        trace.program,
        trace.run,
        launch.grid,
        launch.block,
        blocks,
        launch.registers,
        launch.static_shared_bytes,
        launch.dynamic_shared_bytes,
        trace.sm_count,
        sms_at_most(blocks, trace.sm_count),
        waves(blocks, trace.sm_count, fit),
        fit.blocks_per_sm if fit else None,
        fit.occupancy_pct if fit else None,
        fit.limiter if fit else None,
        known(time_pct),
        tally.time_s,
        round(tally.calls),
        tally.calls / tally.over_s if tally.over_s else None,
        tally.mean_s,
        max(tally.longest_s, running_s or 0) or None,
        running_s,
        tally.sampled,
    )
