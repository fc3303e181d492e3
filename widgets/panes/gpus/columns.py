"""The columns of the GPUs pane."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from nvtop_py.core.wording import DASH, number, percent, rate
from nvtop_py.gpus.rows import GpuRow
from nvtop_py.model.gpus import GpuInfo
from nvtop_py.widgets.base.table import Column
from nvtop_py.widgets.base.text import Line, Role, bar, fit, sparkline

GIB = 2**30
_SLOWDOWNS = ("too hot", "hardware slowdown", "power brake")


class Shown(NamedTuple):
    column: int  # in the node's arrays
    info: GpuInfo
    row: GpuRow
    recent: list[float]  # of SM activity where it is measured, else of busy; from 0 to 1
    flagged: Role | None  # how bad the worst finding about it is


def short_name(name: str) -> str:
    return name.removeprefix("NVIDIA ").removeprefix("GeForce ").removeprefix("Tesla ")


def sm_figure(row: GpuRow) -> str:
    return f"{'≤' if row.sm_active_source == 'bound' else ''}{percent(row.sm_active_pct)}"


def sm_role(row: GpuRow) -> Role:
    few = row.sm_active_pct is not None and row.sm_active_pct < (row.busy_pct or 0) / 4
    return "warning" if few and (row.busy_pct or 0) >= 50 else "good"


def _text(text: str) -> Line:
    return [(text, "dim" if text in (DASH, "0%") else "plain")]


def _meter(value_pct: float | None, figure: str, width: int, role: Role) -> Line:
    """A bar and its figure, or the figure alone where a bar would be too short to read."""
    if value_pct is None or width < 9:
        return fit(_text(figure), width, right=True)
    return [*bar(value_pct / 100, width - 6, role), *fit(_text(figure), 6, right=True)]


def _index(gpu: Shown, _: int) -> Line:
    mark: Line = [("▲", gpu.flagged)] if gpu.flagged else []
    return [*mark, (str(gpu.row.index), "strong")]


def _memory(gpu: Shown, width: int) -> Line:
    used, total = gpu.row.memory_used_bytes, gpu.row.memory_bytes
    if used is None or not total:
        return _text(DASH)
    figure = fit(f"{used / GIB:.{1 if 0 < used < 9.95 * GIB else 0}f}/{total / GIB:.0f}G", 8, right=True)
    return [*bar(used / total, width - 8, "transfer"), *figure] if width >= 12 else figure


def _clock(gpu: Shown, _: int) -> Line:
    slowed = any(reason.startswith(_SLOWDOWNS) for reason in gpu.row.throttle_reasons or ())
    figure = DASH if gpu.row.sm_clock_mhz is None else str(gpu.row.sm_clock_mhz)
    return [(f"↓{figure}", "warning")] if slowed else _text(figure)


def _pcie_bytes_per_s(row: GpuRow) -> float | None:
    tx, rx = row.pcie_tx_bytes_per_s, row.pcie_rx_bytes_per_s
    return None if tx is None or rx is None else tx + rx


def _pcie(gpu: Shown, _: int) -> Line:
    moved = _pcie_bytes_per_s(gpu.row)
    return _text(f"{'~' if gpu.row.pcie_sampled and moved is not None else ''}{rate(moved)}")


def _figure(
    title: str,
    text: str,
    width: int,
    gauge: str,
    optional: int,
    worded: Callable[[float | None], str] = percent,
) -> tuple[str, Column[Shown]]:
    def value(gpu: Shown) -> float | None:
        figure: float | None = getattr(gpu.row, gauge)
        return figure

    return gauge, Column(
        title, text, width, lambda gpu, _: _text(worded(value(gpu))), value, optional=optional
    )


_BUSY_HELP = "the share of time in which any kernel ran, however small; what nvidia-smi calls utilization"
BUSY = _figure("busy", _BUSY_HELP, 4, "busy_pct", 0)[1]
# Where nothing measures the SMs, busy takes their bar.
BUSY_WITH_BAR: Column[Shown] = Column(
    "busy",
    _BUSY_HELP,
    10,
    lambda gpu, width: _meter(gpu.row.busy_pct, percent(gpu.row.busy_pct), width, "accent"),
    BUSY.order,
    grow=16,
)

HISTORY: Column[Shown] = Column(
    "history",
    "of SMs active, one tick to a cell; of busy where the title says so",
    10,
    lambda gpu, width: sparkline(gpu.recent, width),
    grow=40,
    optional=5,
)
BUSY_HISTORY = replace(HISTORY, title="busy history", width=12)

# Each with the figure that it shows: a column is left out if no GPU has that figure.
COLUMNS: tuple[tuple[str, Column[Shown]], ...] = (
    ("index", Column("GPU", "its index as nvidia-smi counts; ▲ marks a finding about it", 3, _index)),
    (
        "name",
        Column("model", "its name", 16, lambda gpu, _: short_name(gpu.row.name), left=True, optional=12),
    ),
    ("index", BUSY),
    (
        "sm_active_pct",
        Column(
            "SMs active",
            "the share of SM time with a warp resident; ≤ marks a bound from the kernels' grids",
            11,
            lambda gpu, width: _meter(gpu.row.sm_active_pct, sm_figure(gpu.row), width, sm_role(gpu.row)),
            lambda gpu: gpu.row.sm_active_pct,
            grow=15,
        ),
    ),
    _figure(
        "occ", "occupancy: the warps resident, of the most that the SMs can hold", 4, "sm_occupancy_pct", 2
    ),
    _figure("tensor", "the share of time in which the tensor cores worked", 6, "tensor_pct", 6),
    _figure("FP64", "the share of time in which the double-precision units worked", 4, "fp64_pct", 9),
    _figure("FP32", "the share of time in which the single-precision units worked", 4, "fp32_pct", 10),
    _figure("mem BW", "memory bandwidth in use, of the peak", 6, "memory_bandwidth_pct", 7),
    _figure("mem busy", "the share of time in which memory was read or written", 8, "memory_busy_pct", 7),
    (
        "index",
        Column(
            "memory",
            "GiB in use, of all",
            8,
            _memory,
            lambda gpu: gpu.row.memory_used_bytes,
            grow=8,
            optional=1,
        ),
    ),
    _figure(
        "power",
        "what the board draws",
        6,
        "power_w",
        3,
        lambda watts: number(watts, 0, " W").replace(",", ""),
    ),
    _figure(
        "temp", "the chip's temperature", 4, "temperature_c", 4, lambda degrees: number(degrees, 0, "°C")
    ),
    _figure("fan", "the fan's speed, of its maximum", 4, "fan_pct", 11),
    (
        "sm_clock_mhz",
        Column(
            "MHz",
            "the SM clock; ↓ when heat or the power supply holds it down",
            5,
            _clock,
            lambda gpu: gpu.row.sm_clock_mhz,
            optional=8,
        ),
    ),
    (
        "pcie_tx_bytes_per_s",
        Column(
            "PCIe",
            "sent and received; ~ marks a look of 20 ms each tick, not a mean",
            10,
            _pcie,
            lambda gpu: _pcie_bytes_per_s(gpu.row),
            optional=11,
        ),
    ),
    ("busy_pct", HISTORY),
)


def columns_for(rows: list[GpuRow]) -> list[Column[Shown]]:
    known = {figure for figure, _ in COLUMNS if any(getattr(row, figure) is not None for row in rows)}
    if "memory_bandwidth_pct" in known:
        known.discard("memory_busy_pct")
    columns = [column for figure, column in COLUMNS if figure in known]
    if rows and "sm_active_pct" not in known:
        columns[columns.index(BUSY)] = BUSY_WITH_BAR
    if HISTORY in columns and not any(row.sm_active_source in ("gpm", "dcgm") for row in rows):
        columns[-1] = BUSY_HISTORY
    return columns
