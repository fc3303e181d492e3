"""GPUs in a box that has fewer lines than GPUs: one line to a figure, one column to a GPU."""

from collections.abc import Callable, Sequence

from nvtop_py.core.wording import DASH
from nvtop_py.gpus.rows import GpuRow
from nvtop_py.widgets.base.text import Line, Role, fit, sparkline
from nvtop_py.widgets.panes.gpus.columns import Shown, sm_role

LABEL_CELLS, NUMBER_CELLS, WIDEST_CELL = 5, 4, 7
MIN_BAND_LINES = 4


def _share_pct(part: float | None, whole: float | None) -> float | None:
    return 100 * part / whole if part is not None and whole else None


_FIGURES: dict[str, Callable[[GpuRow], float | None]] = {
    "busy": lambda row: row.busy_pct,
    "SMs": lambda row: row.sm_active_pct,
    "mem": lambda row: _share_pct(row.memory_used_bytes, row.memory_bytes),
    "power": lambda row: _share_pct(row.power_w, row.power_limit_w),
    "occ": lambda row: row.sm_occupancy_pct,
}


def gpus_across(gpus: Sequence[Shown], width: int, height: int) -> list[Line]:
    """Draws the GPUs in several bands, if that makes room for numbers."""
    bands = -(-len(gpus) // max((width - LABEL_CELLS) // NUMBER_CELLS, 1))
    bands = bands if bands * MIN_BAND_LINES <= height else 1
    each = -(-len(gpus) // bands)
    cells = min(max((width - LABEL_CELLS) // each, 1), WIDEST_CELL)
    return [
        line
        for first in range(0, len(gpus), each)
        for line in _band(gpus[first : first + each], cells)[: height // bands]
    ]


def _band(gpus: Sequence[Shown], cells: int) -> list[Line]:
    def line(label: str, contents: list[Line]) -> Line:
        spans = (span for content in contents for span in fit(content, cells, right=True))
        return [(label.ljust(LABEL_CELLS), "heading"), *spans]

    indices: list[Line] = [
        [(str(gpu.row.index)[-max(cells - 1, 1) :], gpu.flagged or "heading")] for gpu in gpus
    ]
    bounded = cells < NUMBER_CELLS and any(gpu.row.sm_active_source == "bound" for gpu in gpus)
    return [line("GPU", indices)] + [
        line("SMs ≤" if bounded and label == "SMs" else label, [_cell(gpu.row, label, cells) for gpu in gpus])
        for label, value in _FIGURES.items()
        if any(value(gpu.row) is not None for gpu in gpus)
    ]


def _cell(row: GpuRow, label: str, cells: int) -> Line:
    value_pct = _FIGURES[label](row)
    if value_pct is None:
        return [("✕", "critical") if row.error else (DASH, "dim")]
    role: Role = sm_role(row) if label == "SMs" else "plain"
    if cells < NUMBER_CELLS:
        return sparkline([value_pct / 100] * max(cells - 1, 1), max(cells - 1, 1), role)
    bound = "≤" if label == "SMs" and row.sm_active_source == "bound" else ""
    return [(f"{bound}{value_pct:.0f}", role)]
