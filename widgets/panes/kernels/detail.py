"""The lines under the Kernels pane's table, about the launch shape that the cursor is on."""

from nvtop_py.core.wording import DASH, duration, memory, percent, plural
from nvtop_py.kernels.columns import dimensions, shared_bytes, waves_text
from nvtop_py.kernels.rows import KernelRow
from nvtop_py.widgets.base.text import Line, joined


def describe(row: KernelRow) -> list[Line]:
    """Returns everything about a row, whichever columns had room."""
    rank = "" if row.rank is None else f"rank {row.rank}"
    timing = (
        f"running for {duration(row.running_s)}"
        if row.running_s
        else f"mean {'~' * row.sampled}{duration(row.mean_s)}, longest {duration(row.longest_s)}"
    )
    fit = "this GPU's limits are not known"
    if row.is_graph:
        fit = "the grid and block are those of its widest kernel"
    if row.in_graph:
        timing = "launched by a graph"
    if row.blocks_per_sm is not None:
        fit = (
            f"occupancy at most {percent(row.occupancy_pct)}: {plural(row.blocks_per_sm, 'block')} per SM,"
            f" limited by {row.occupancy_limiter} · {waves_text(row.waves)} waves"
        )
    return [
        [(row.full_name, "strong")],
        joined([row.program or "", f"pid {row.pid or DASH}", rank, timing]),
        joined(
            [
                f"grid {dimensions(row.grid)}",
                f"block {dimensions(row.block)}",
                "" if row.is_graph else f"{row.registers} registers",
                "" if row.is_graph else f"{memory(shared_bytes(row))} shared",
            ]
        ),
        [(fit, "plain")],
    ]
