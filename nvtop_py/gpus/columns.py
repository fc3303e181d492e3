"""The columns of a table of GPUs."""

from collections.abc import Callable
from operator import attrgetter

from nvtop_py.core.columns import Column, Line, bar_of, figure, share
from nvtop_py.core.wording import DASH, memory, number, percent, rate, volume
from nvtop_py.gpus.rows import GpuRow

_SLOWDOWNS = ("too hot", "hardware slowdown", "power brake")


def short_name(name: str) -> str:
    return name.removeprefix("NVIDIA ").removeprefix("GeForce ").removeprefix("Tesla ")


def sm_figure(row: GpuRow, worded: Callable[[float | None], str] = percent) -> str:
    return f"{'≤' if row.sm_active_source == 'bound' else ''}{worded(row.sm_active_pct)}"


def energy(value_j: float | None) -> str:
    if value_j is None or value_j < 1e4:
        return number(value_j, 0, " J")
    return number(value_j / 1e3, 1, " kJ") if value_j < 3.6e6 else number(value_j / 3.6e6, 2, " kWh")


def _watts(power_w: float | None) -> str:
    return number(power_w, 0, " W").replace(",", "")


def _celsius(degrees: float | None) -> str:
    return number(degrees, 0, "°C")


def _clock(row: GpuRow, _: int) -> str | Line:
    mhz = DASH if row.sm_clock_mhz is None else str(row.sm_clock_mhz)
    slowed = any(reason.startswith(_SLOWDOWNS) for reason in row.throttle_reasons or ())
    return [(f"↓{mhz}", "warning")] if slowed else mhz


def _pcie_bytes_per_s(row: GpuRow) -> float | None:
    tx, rx = row.pcie_tx_bytes_per_s, row.pcie_rx_bytes_per_s
    return None if tx is None or rx is None else tx + rx


def _pcie(row: GpuRow, _: int) -> str:
    moved = _pcie_bytes_per_s(row)
    return f"{'~' if row.pcie_sampled and moved is not None else ''}{rate(moved)}"


def _field(
    title: str,
    help: str,
    width: int,
    name: str,
    optional: int,
    worded: Callable[[float | None], str] = percent,
) -> Column[GpuRow]:
    return figure(title, help, width, attrgetter(name), worded, optional)


INDEX = Column[GpuRow]("GPU", "its index as nvidia-smi counts", 3, lambda row, _: str(row.index))
HOST = Column[GpuRow]("host", "its node", 10, lambda row, _: row.host, left=True)
MODEL = Column[GpuRow]("model", "its name", 16, lambda row, _: short_name(row.name), left=True, optional=12)
BUSY = _field(
    "busy",
    "the share of time in which any kernel ran, however small; what nvidia-smi calls utilization",
    4,
    "busy_pct",
    0,
)
SMS = Column[GpuRow](
    "SMs active",
    "the share of SM time with a warp resident; ≤ marks a bound from the kernels' grids",
    11,
    lambda row, _: sm_figure(row),
    lambda row: row.sm_active_pct,
    precise=lambda row: sm_figure(row, share),
)
SMS_BAR: Column[GpuRow] = bar_of(lambda row: row.sm_active_pct, 10, "good", grow=20)
OCCUPANCY = _field(
    "occ", "occupancy: the warps resident, of the most that the SMs can hold", 4, "sm_occupancy_pct", 2
)
UNITS = (
    _field("tensor", "the share of time in which the tensor cores worked", 6, "tensor_pct", 6),
    _field("FP64", "the share of time in which the double-precision units worked", 4, "fp64_pct", 9),
    _field("FP32", "the share of time in which the single-precision units worked", 4, "fp32_pct", 10),
)
BANDWIDTH = _field("mem BW", "memory bandwidth in use, of the peak", 6, "memory_bandwidth_pct", 7)
MEMORY_BUSY = _field(
    "mem busy", "the share of time in which memory was read or written", 8, "memory_busy_pct", 7
)
MEMORY = _field("memory", "how much is in use", 8, "memory_used_bytes", 1, memory)
POWER = _field("power", "what the board draws", 6, "power_w", 3, _watts)
TEMPERATURE = _field("temp", "the chip's temperature", 4, "temperature_c", 4, _celsius)
FAN = _field("fan", "the fan's speed, of its maximum", 4, "fan_pct", 11)
CLOCK = Column(
    "MHz",
    "the SM clock; ↓ when heat or the power supply holds it down",
    5,
    _clock,
    attrgetter("sm_clock_mhz"),
    optional=8,
)
PCIE = Column(
    "PCIe",
    "sent and received; ~ marks a look of 20 ms each tick, not a mean",
    10,
    _pcie,
    _pcie_bytes_per_s,
    optional=11,
)
LINK_RATES = (
    _field("NVLink tx", "what it sends over all of its links", 9, "link_tx_bytes_per_s", 0, rate),
    _field("rx", "what it receives", 9, "link_rx_bytes_per_s", 0, rate),
)
TOTALS = (
    _field("energy", "what the board used", 8, "energy_j", 0, energy),
    _field("NVLink sent", "over all of its links", 11, "tx_bytes", 0, volume),
    _field("received", "over all of its links", 8, "rx_bytes", 0, volume),
)
