"""What the Kernels pane says about one launch shape: its columns, and the lines under the table."""

import math
from collections.abc import Mapping

from nvtop_py.core.wording import DASH, count, duration, memory, number, percent, plural
from nvtop_py.kernels.rows import KernelRow
from nvtop_py.model.kernels import Triple
from nvtop_py.widgets.base.table import Column
from nvtop_py.widgets.base.text import Line, Role, bar, joined

_SHORT_LIMITERS = {"registers": "regs", "shared memory": "shared"}


def kernel_columns(gpu_indices: Mapping[str, int]) -> list[Column[KernelRow]]:
    """`gpu_indices` is read at each drawing."""
    return [
        Column(
            "GPU",
            "the GPU's index, as nvidia-smi numbers it",
            3,
            lambda row, _: number(gpu_indices.get(row.gpu_uuid)),
            lambda row: _negated(gpu_indices.get(row.gpu_uuid)),
            optional=2,
        ),
        Column(
            "kernel",
            "its name, shortened; Enter gives all of it",
            19,
            _name,
            lambda row: row.name,
            left=True,
            grow=41,
        ),
        Column(
            "time",
            "the share of the time in which it ran",
            5,
            lambda row, _: _estimate(row, percent(row.time_pct)),
            lambda row: row.time_pct,
        ),
        Column(
            "",
            "",
            10,
            lambda row, width: bar(row.time_pct and row.time_pct / 100, width),
            left=True,
            optional=12,
        ),
        Column(
            "calls/s",
            "launches that ended, per second",
            7,
            lambda row, _: _estimate(row, _rate(row.calls_per_s)),
            lambda row: row.calls_per_s,
            optional=5,
        ),
        Column(
            "mean",
            "the mean duration of a call",
            7,
            lambda row, _: duration(row.mean_s),
            lambda row: row.mean_s,
            optional=3,
        ),
        Column(
            "longest",
            "the longest call since the process started",
            7,
            lambda row, _: duration(row.longest_s),
            lambda row: row.longest_s,
            optional=9,
        ),
        Column(
            "grid",
            "blocks in x, y and z",
            9,
            lambda row, cells: _fitted(row.grid, cells),
            lambda row: row.blocks,
            optional=1,
            grow=2,
        ),
        Column(
            "block",
            "threads in a block",
            5,
            lambda row, _: str(math.prod(row.block)),
            lambda row: math.prod(row.block),
            optional=4,
        ),
        Column(
            "regs",
            "registers for each thread",
            4,
            lambda row, _: str(row.registers),
            lambda row: row.registers,
            optional=10,
        ),
        Column(
            "shared",
            "shared memory for each block, static and dynamic",
            8,
            lambda row, _: memory(_shared_bytes(row)),
            _shared_bytes,
            optional=10,
        ),
        Column(
            "SMs at most",
            "a block runs on one SM, so the grid covers no more SMs than this",
            11,
            _sms,
            lambda row: row.sms_at_most,
        ),
        Column(
            "waves",
            "how many times the grid fills the GPU; under 1, part of it stays empty",
            5,
            lambda row, _: _waves(row.waves),
            lambda row: row.waves,
            optional=6,
        ),
        Column(
            "max occ",
            "theoretical occupancy: the share of an SM's warps that this shape can hold",
            7,
            lambda row, _: percent(row.occupancy_pct),
            lambda row: row.occupancy_pct,
            optional=7,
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
            "pid", "its process", 7, lambda row, _: str(row.pid or DASH), lambda row: -row.pid, optional=11
        ),
        Column(
            "program",
            "what that process runs",
            12,
            lambda row, _: row.program,
            lambda row: row.program,
            left=True,
            optional=13,
        ),
    ]


def describe(row: KernelRow) -> list[Line]:
    """Everything about a row, whichever columns had room."""
    rank = "" if row.rank is None else f"rank {row.rank}"
    timing = (
        f"running for {duration(row.running_s)}"
        if row.running_s
        else f"mean {duration(row.mean_s)}, longest {duration(row.longest_s)}"
    )
    fit = "this GPU's limits are not known"
    if row.blocks_per_sm is not None:
        fit = (
            f"occupancy at most {percent(row.occupancy_pct)}: {plural(row.blocks_per_sm, 'block')} per SM,"
            f" limited by {row.occupancy_limiter} · {_waves(row.waves)} waves"
        )
    return [
        [(row.full_name, "strong")],
        joined([row.program, f"pid {row.pid or DASH}", rank, timing]),
        joined(
            [
                f"grid {_dimensions(row.grid)}",
                f"block {_dimensions(row.block)}",
                f"{row.registers} registers",
                f"{memory(_shared_bytes(row))} shared",
            ]
        ),
        [(fit, "plain")],
    ]


def _negated(value: int | None) -> int | None:
    return None if value is None else -value


def _shared_bytes(row: KernelRow) -> int:
    return row.static_shared_bytes + row.dynamic_shared_bytes


def _fitted(sizes: Triple, cells: int) -> str:
    """Trailing ones are the first to go."""
    text = _dimensions(sizes)
    while len(text) > cells and text.endswith("×1"):
        text = text.removesuffix("×1")
    return text


def _dimensions(sizes: Triple) -> str:
    return "×".join(map(str, sizes))


def _estimate(row: KernelRow, text: str) -> str:
    return f"~{text}" if row.sampled and text != DASH else text


def _rate(per_s: float | None) -> str:
    return number(per_s, 1) if per_s and per_s < 9.95 else count(per_s)


def _waves(waves: float | None) -> str:
    if waves and waves < 0.005:
        return "<0.01"
    return number(waves, 2) if waves is None or waves < 9.995 else count(waves)


def _name(row: KernelRow, width: int) -> Line:
    return [("▶ ", "accent"), (row.name, "plain")] if row.running_s else [(row.name, "plain")]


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
