"""The columns of the GPUs pane."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from nvtop_py.core.columns import Cell, Column, through
from nvtop_py.core.wording import DASH, percent
from nvtop_py.gpus import columns as of_gpu
from nvtop_py.gpus.columns import sm_figure
from nvtop_py.gpus.rows import GpuRow
from nvtop_py.model.gpus import GpuInfo
from nvtop_py.widgets.base.text import Line, Role, bar, fit, sparkline

GIB = 2**30
_NOTHING = DASH, "0%"


class Shown(Struct, frozen=True):
    column: int  # in the node's arrays
    info: GpuInfo
    row: GpuRow
    recent: list[float]  # of SM activity where it is measured, else of busy; from 0 to 1
    flagged: Role | None  # how bad the worst finding about it is


def sm_role(row: GpuRow) -> Role:
    few = row.sm_active_pct is not None and row.sm_active_pct < (row.busy_pct or 0) / 4
    return "warning" if few and (row.busy_pct or 0) >= 50 else "good"


def _text(text: str) -> Line:
    return [(text, "dim" if text in _NOTHING else "plain")]


def _meter(value_pct: float | None, figure: str, width: int, role: Role) -> Line:
    """Draws a bar and its figure, or the figure alone where a bar would be too short to read."""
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


def _shown(column: Column[GpuRow], **changes: Any) -> Column[Shown]:
    """Dashes and zeros are dim, so that the eye goes to the figures that say something."""

    def dimmed(gpu: Shown, width: int) -> Cell:
        cell = column.cell(gpu.row, width)
        return [(cell, "dim")] if cell in _NOTHING and isinstance(cell, str) else cell

    return through(column, lambda gpu: gpu.row, **{"cell": dimmed} | changes)


BUSY = _shown(of_gpu.BUSY)
# Where nothing measures the SMs, busy takes their bar.
BUSY_WITH_BAR = replace(
    BUSY,
    width=10,
    grow=16,
    cell=lambda gpu, width: _meter(gpu.row.busy_pct, percent(gpu.row.busy_pct), width, "accent"),
)
SMS = _shown(
    of_gpu.SMS,
    grow=15,
    cell=lambda gpu, width: _meter(gpu.row.sm_active_pct, sm_figure(gpu.row), width, sm_role(gpu.row)),
)
BANDWIDTH, MEMORY_BUSY = _shown(of_gpu.BANDWIDTH), _shown(of_gpu.MEMORY_BUSY)
MEMORY = _shown(of_gpu.MEMORY, help="GiB in use, of all", grow=8, cell=_memory)
HISTORY: Column[Shown] = Column(
    "history",
    "of SMs active, one tick to a cell; of busy where the title says so",
    10,
    lambda gpu, width: sparkline(gpu.recent, width),
    grow=40,
    optional=5,
)
BUSY_HISTORY = replace(HISTORY, title="busy history", width=12)

COLUMNS = (
    _shown(of_gpu.INDEX, help=f"{of_gpu.INDEX.help}; ▲ marks a finding about it", cell=_index),
    _shown(of_gpu.MODEL),
    BUSY,
    SMS,
    *map(_shown, (of_gpu.OCCUPANCY, *of_gpu.UNITS)),
    BANDWIDTH,
    MEMORY_BUSY,
    MEMORY,
    *map(_shown, (of_gpu.POWER, of_gpu.TEMPERATURE, of_gpu.FAN, of_gpu.CLOCK, of_gpu.PCIE)),
    HISTORY,
)


def columns_for(gpus: list[Shown]) -> list[Column[Shown]]:
    """A column is left out if no GPU has its figure."""

    def known(column: Column[Shown]) -> bool:
        return column.order is None or any(column.order(gpu) is not None for gpu in gpus)

    columns = [column for column in COLUMNS if column in (BUSY, MEMORY) or known(column)]
    if BANDWIDTH in columns and MEMORY_BUSY in columns:
        columns.remove(MEMORY_BUSY)
    if gpus and SMS not in columns:
        columns[columns.index(BUSY)] = BUSY_WITH_BAR
    if not known(BUSY):
        columns.remove(HISTORY)
    elif not any(gpu.row.sm_active_source in ("gpm", "dcgm") for gpu in gpus):
        columns[-1] = BUSY_HISTORY
    return columns
