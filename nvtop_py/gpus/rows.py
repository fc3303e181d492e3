"""One row for each GPU, whatever the window."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Floats, known_values
from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import WINDOW_S
from nvtop_py.kernels.rows import grid_bounds
from nvtop_py.model.gpus import COUNTERS, GAUGES, THROTTLE_REASONS, FabricState, GpuInfo, LinkCounter

SmSource = Literal["gpm", "dcgm", "bound"]

# States, whose mean over a window would be a value that the GPU never had.
_LEVELS = (
    "memory_used_bytes",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "pcie_generation",
    "pcie_width",
    "throttle_bits",
)


class MigRow(Struct, frozen=True):
    """One instance of a GPU that MIG has divided."""

    id: int
    uuid: str
    profile: str
    sm_count: int | None
    memory_bytes: int | None
    memory_used_bytes: int | None


class GpuRow(Struct, frozen=True, kw_only=True):
    """Gauges are means over the window. States and error counts are as last seen."""

    host: str
    index: int
    uuid: str
    name: str
    error: str | None
    pci: str
    in_job: bool  # a job was seen to hold it
    busy_pct: float | None
    sm_count: int | None
    sm_active_pct: float | None  # an upper limit where the source is "bound"
    sm_active_source: SmSource | None
    sm_occupancy_pct: float | None
    tensor_pct: float | None
    fp64_pct: float | None
    fp32_pct: float | None
    memory_bandwidth_pct: float | None
    memory_busy_pct: float | None
    memory_used_bytes: int | None
    memory_bytes: int | None
    unified_memory: bool
    power_w: float | None
    power_limit_w: float | None
    energy_j: float | None
    temperature_c: float | None
    fan_pct: float | None
    sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    throttle_reasons: tuple[str, ...] | None
    encoder_pct: float | None
    decoder_pct: float | None
    pcie_tx_bytes_per_s: float | None
    pcie_rx_bytes_per_s: float | None
    pcie_sampled: bool
    pcie_generation: int | None
    pcie_width: int | None
    c2c_tx_bytes_per_s: float | None
    c2c_rx_bytes_per_s: float | None
    ecc_corrected: int | None
    ecc_uncorrected: int | None
    rows_remapped: int | None
    remap_pending: int | None
    remap_failed: int | None
    pcie_replays: int | None
    mig: bool
    mig_instances: Sequence[MigRow]
    fabric: FabricState | None
    fabric_faults: Sequence[str]
    faults: Sequence[str]
    pids: tuple[int, ...]  # as the driver names them
    link_counter: LinkCounter
    link_note: str | None
    # These four are summed over its links.
    link_tx_bytes_per_s: float | None
    link_rx_bytes_per_s: float | None
    tx_bytes: int | None
    rx_bytes: int | None


class GpuWindow(NamedTuple):
    """What a node's GPUs did over a window. Arrays run over its layout, with NaN for unknown."""

    means: Mapping[str, Floats]  # by gauge
    sm_bound_pct: Floats
    energy_j: Floats
    link_bytes_per_s: Floats  # sent and received
    link_bytes: Floats


def throttle_reasons(bits: int) -> tuple[str, ...]:
    return tuple(reason for bit, reason in THROTTLE_REASONS.items() if bits & bit)


def whole(value: float | None) -> int | None:
    return round(value) if value is not None and math.isfinite(value) else None


def _sm_activity(
    gpu: GpuInfo, measured_pct: float | None, bound_pct: float | None
) -> tuple[float | None, SmSource | None]:
    """Returns the measured figure, or else the bound from the kernels' grids, and which of them it is."""
    if measured_pct is not None and (gpu.sm_source or bound_pct is None):
        return measured_pct, gpu.sm_source
    return bound_pct, None if bound_pct is None else "bound"


def gpu_rows(node: Node, seconds: float = WINDOW_S) -> list[GpuRow]:
    """They cover the last seconds, in the layout's order. A GPU that is lost has no figures."""
    gpus, span_s = node.gpus, min(seconds, node.watched_s)

    values = np.array([*gpus.means(seconds).values(), grid_bounds(node, seconds).sm_active_pct], np.float64)
    *gauges, bound_pct = np.where(gpus.lost, np.nan, values.round(2))
    means, rates = dict(zip(GAUGES, gauges, strict=True)), node.links.gpu_mean(seconds)
    window = GpuWindow(means, bound_pct, means["power_w"] * (span_s or np.nan), rates, rates * span_s)
    return gpu_rows_from(node, window, [gpu.uuid for gpu in gpus.layout.gpus if gpu.users])


def gpu_rows_from(node: Node, window: GpuWindow, held: Collection[str]) -> list[GpuRow]:
    """`held` are the UUIDs of the GPUs that a job was seen on."""
    gpus = node.gpus
    means = known_values(np.array([window.means[name] for name in GAUGES]).T)
    levels = known_values(np.array([*map(gpus.latest, _LEVELS), *gpus.counters().T[1:]]).T)
    bounds_pct, energies_j, rates, moved = map(known_values, window[1:])
    rows = []
    for column, gpu in enumerate(gpus.layout.gpus):
        figures: dict[str, Any] = dict(zip(GAUGES, means[column], strict=True))
        for name, level in zip((*_LEVELS, *COUNTERS[1:]), levels[column], strict=True):
            figures[name] = None if gpu.error or level is None else round(level)
        figures["sm_active_pct"], source = _sm_activity(gpu, figures["sm_active_pct"], bounds_pct[column])
        bits = figures.pop("throttle_bits")
        rows.append(
            GpuRow(
                host=node.name,
                index=gpu.index,
                uuid=gpu.uuid,
                name=gpu.name,
                error=gpu.error,
                pci=gpu.pci,
                sm_count=gpu.sm_count,
                sm_active_source=source,
                memory_bytes=gpu.memory_bytes,
                unified_memory=gpu.unified_memory,
                power_limit_w=gpu.power_limit_w,
                throttle_reasons=None if bits is None else throttle_reasons(bits),
                pcie_sampled=gpu.pcie_sampled,
                mig=gpu.mig,
                mig_instances=[
                    MigRow(
                        part.id,
                        part.uuid,
                        part.profile,
                        part.sm_count,
                        part.memory_bytes,
                        gpus.mig_used_bytes.get(part.uuid),
                    )
                    for part in gpu.mig_instances
                ],
                fabric=gpu.fabric,
                fabric_faults=list(gpu.fabric_faults),
                faults=list(gpu.faults),
                pids=tuple(user.pid for user in gpu.users),
                in_job=gpu.uuid in held,
                energy_j=energies_j[column],
                link_counter=gpu.link_counter,
                link_note=gpu.link_note,
                link_tx_bytes_per_s=rates[column][0],
                link_rx_bytes_per_s=rates[column][1],
                tx_bytes=whole(moved[column][0]),
                rx_bytes=whole(moved[column][1]),
                **figures,
            )
        )
    return rows
