"""The columns of a table of kernels, for the pane, `status` and reports."""

import math
import re
from collections.abc import Mapping

from msgspec.structs import replace

from nvtop_py.core.columns import Cell, Column, Line, Role, bar_of, figure, text_of
from nvtop_py.core.wording import DASH, count, duration, memory, number, percent
from nvtop_py.kernels.rows import KernelRow
from nvtop_py.model.kernels import Triple

_SHORT_LIMITERS = {"registers": "regs", "shared memory": "shared"}
KernelColumn = Column[KernelRow]


def _negated(value: int | None) -> int | None:
    return None if value is None else -value


def shared_bytes(row: KernelRow) -> int:
    return row.static_shared_bytes + row.dynamic_shared_bytes


def _fitted(sizes: Triple, cells: int) -> str:
    """Trailing ones are the first to go."""
    text = dimensions(sizes)
    while len(text) > cells and text.endswith("×1"):
        text = text.removesuffix("×1")
    return text


def dimensions(sizes: Triple) -> str:
    return "×".join(map(str, sizes))


def _estimate(column: KernelColumn, of_calls: bool = False) -> KernelColumn:
    """Returns the same figure, with ~ before it where it is scaled up from samples."""

    def marked(row: KernelRow, cell: Cell) -> Cell:
        is_estimate = not row.exact_calls if of_calls else row.sampled
        return f"~{cell}" if is_estimate and cell != DASH else cell

    cell, precise = column.cell, column.precise or (lambda row: column.cell(row, column.width))
    return replace(
        column,
        cell=lambda row, width: marked(row, cell(row, width)),
        precise=lambda row: marked(row, precise(row)),
    )


def _plain(value: float | None) -> str:
    return str(value)


def _rate(per_s: float | None) -> str:
    return number(per_s, 1) if per_s and per_s < 9.95 else count(per_s)


def waves_text(waves: float | None) -> str:
    if waves and waves < 0.005:
        return "<0.01"
    return number(waves, 2) if waves is None or waves < 9.995 else count(waves)


def _name(row: KernelRow, width: int) -> Line:
    mark: Line = [("graph: ", "dim")] if row.in_graph else [("▶ ", "accent")] if row.running_s else []
    # All of NCCL's names begin alike, and the collective comes after that.
    too_long = len(text_of(mark) + row.name) > width
    return [*mark, (re.sub(r"^nccl(Dev)?Kernel_", "nccl…", row.name) if too_long else row.name, "plain")]


def _sms(row: KernelRow, width: int) -> Line:
    if row.sms_at_most is None or row.sm_count is None:
        return [(DASH, "dim")]
    # A small grid matters only where the time goes, and NCCL's are small by design.
    wasteful = row.sms_at_most * 2 <= row.sm_count and (row.time_pct or 0) >= 20 and not row.nccl
    role: Role = "warning" if wasteful else "plain"
    return [(str(row.sms_at_most), role), (f" of {row.sm_count}", "dim")]


def _limiter(row: KernelRow, width: int) -> str:
    if row.occupancy_limiter is None:
        return DASH
    return (
        "" if row.occupancy_pct == 100 else _SHORT_LIMITERS.get(row.occupancy_limiter, row.occupancy_limiter)
    )


def gpu_column(indices: Mapping[str | None, int]) -> KernelColumn:
    """`indices` goes by UUID, and is read at each drawing."""
    return Column(
        "GPU",
        "the GPU's index, as nvidia-smi numbers it",
        3,
        lambda row, _: number(indices.get(row.gpu_uuid)),
        lambda row: _negated(indices.get(row.gpu_uuid)),
        optional=2,
    )


NAME = KernelColumn(
    "kernel",
    "its name, shortened; Enter gives all of it",
    19,
    _name,
    lambda row: row.name,
    left=True,
    grow=41,
)
SHARE = _estimate(
    figure("time", "the share of the time in which it ran", 5, lambda row: row.time_pct, percent)
)
BAR: KernelColumn = bar_of(lambda row: row.time_pct, 10, optional=12)
MEAN: KernelColumn = _estimate(
    figure("mean", "the mean duration of a call", 8, lambda row: row.mean_s, duration, 3)
)
GRID = KernelColumn(
    "grid",
    "blocks in x, y and z",
    9,
    lambda row, cells: _fitted(row.grid, cells),
    lambda row: row.blocks,
    optional=1,
    grow=2,
)
BLOCK: KernelColumn = replace(
    figure("block", "threads in a block", 5, lambda row: math.prod(row.block), _plain, 4),
    precise=lambda row: dimensions(row.block),
)
SMS = Column(
    "SMs at most",
    "a block runs on one SM, so the grid covers no more SMs than this",
    11,
    _sms,
    lambda row: row.sms_at_most,
)
LIVE_COLUMNS: tuple[KernelColumn, ...] = (
    NAME,
    SHARE,
    BAR,
    _estimate(figure("calls/s", "launches per second", 7, lambda row: row.calls_per_s, _rate, 5), True),
    MEAN,
    figure("longest", "the longest call that was timed", 7, lambda row: row.longest_s, duration, 9),
    GRID,
    BLOCK,
    figure(
        "regs",
        "registers for each thread",
        4,
        lambda row: None if row.is_graph else row.registers,
        number,
        10,
    ),
    figure(
        "shared",
        "shared memory for each block, static and dynamic",
        8,
        lambda row: None if row.is_graph else shared_bytes(row),
        memory,
        10,
    ),
    SMS,
    figure(
        "waves",
        "how many times the grid fills the GPU; under 1, part of it stays empty",
        5,
        lambda row: row.waves,
        waves_text,
        6,
    ),
    figure(
        "max occ",
        "theoretical occupancy: the share of an SM's warps that this shape can hold",
        7,
        lambda row: row.occupancy_pct,
        percent,
        7,
    ),
    Column(
        "limit",
        "what keeps more blocks from fitting on an SM",
        6,
        _limiter,
        lambda row: row.occupancy_limiter,
        left=True,
        optional=8,
    ),
    Column(
        "rank",
        "the rank of its process",
        4,
        lambda row, _: number(row.rank),
        lambda row: _negated(row.rank),
        optional=11,
    ),
    Column(
        "pid",
        "its process",
        7,
        lambda row, _: str(row.pid or DASH),
        lambda row: _negated(row.pid),
        optional=11,
    ),
    Column(
        "program",
        "what that process runs",
        12,
        lambda row, _: row.program or DASH,
        lambda row: row.program,
        left=True,
        optional=13,
    ),
)
RUN_COLUMNS: tuple[KernelColumn, ...] = (
    NAME,
    BAR,
    replace(SHARE, title="share", help="its share of all kernel time"),
    _estimate(figure("time", "summed over GPUs", 7, lambda row: row.time_s, duration)),
    _estimate(figure("calls", "summed over GPUs", 6, lambda row: row.calls, count), True),
    MEAN,
    GRID,
    BLOCK,
    SMS,
)
