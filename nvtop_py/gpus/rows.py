"""One struct per GPU, for the pane, `status` and its JSON."""

from typing import Any, Literal

from msgspec import Struct

from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import known
from nvtop_py.kernels.rows import grid_bounds
from nvtop_py.model.gpus import COUNTERS, GAUGES, THROTTLE_REASONS, GpuInfo

SmSource = Literal["gpm", "dcgm", "bound"]

# States, whose mean over a window would be a value that the GPU never had.
_LEVELS = ("memory_used_bytes", "sm_clock_mhz", "memory_clock_mhz", "pcie_generation", "pcie_width")
_ERRORS = COUNTERS[1:]


class GpuRow(Struct, frozen=True, kw_only=True):
    index: int
    uuid: str
    name: str
    error: str | None
    pci: str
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
    pids: tuple[int, ...]  # as the driver names them


def throttle_reasons(bits: int) -> tuple[str, ...]:
    return tuple(reason for bit, reason in THROTTLE_REASONS.items() if bits & bit)


def whole(value: float) -> int | None:
    return None if known(value) is None else round(value)


def sm_activity(
    gpu: GpuInfo, measured_pct: float | None, bound_pct: float | None
) -> tuple[float | None, SmSource | None]:
    """The measured figure, or else the bound from the kernels' grids, and which of them it is."""
    if measured_pct is not None and (gpu.sm_source or bound_pct is None):
        return measured_pct, gpu.sm_source
    return bound_pct, None if bound_pct is None else "bound"


def gpu_rows(node: Node, seconds: float = WINDOW_S) -> list[GpuRow]:
    """In the order of the layout. A GPU that is lost has no figures, however recent."""
    gpus = node.gpus
    means = {name: values.tolist() for name, values in gpus.means(seconds).items()}
    states = {name: gpus.latest(name).tolist() for name in (*_LEVELS, "throttle_bits")}
    states |= {name: gpus.counter(name).tolist() for name in _ERRORS}
    bounds_pct = grid_bounds(node, seconds).sm_active_pct.tolist()
    rows = []
    for column, gpu in enumerate(gpus.layout.gpus):
        figures: dict[str, Any] = {name: known(round(means[name][column], 2)) for name in GAUGES}
        figures |= {name: whole(values[column]) for name, values in states.items()}
        if gpu.error:
            figures = dict.fromkeys(figures)
        bound_pct = None if gpu.error else known(round(bounds_pct[column], 2))
        figures["sm_active_pct"], source = sm_activity(gpu, figures["sm_active_pct"], bound_pct)
        bits = figures.pop("throttle_bits")
        rows.append(
            GpuRow(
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
                pids=tuple(user.pid for user in gpu.users),
                **figures,
            )
        )
    return rows
