"""What the Ranks pane draws beside a job's calls: their sizes, and NCCL's paths between the ranks."""

from collections.abc import Sequence

from nvtop_py.core.columns import Column, Line
from nvtop_py.core.wording import DASH, count, percent
from nvtop_py.nccl.transports import PATHS, TransportRow, pairs_by_path
from nvtop_py.ranks.columns import size_range
from nvtop_py.ranks.history.tables import FunctionRow
from nvtop_py.widgets.base.text import bar, fit, level, wrapped

NO_LOG = "For the path between each pair of GPUs, start the job with --nccl-log."
# Each cell of the size histogram is a factor of four, from nothing to 1 GiB and more.
SIZE_CELLS = 16


def sizes_of(row: FunctionRow, width: int) -> list[Line]:
    """Returns one function's calls by message size, a line to each power of two."""
    if not row.bytes or not (total := sum(row.sizes)):
        return []
    lines: list[Line] = [[(row.name, "strong"), (" by message size", "heading")]]
    for size_class, calls in enumerate(row.sizes):
        if calls:
            figures = (
                f"{size_range(size_class):>12}  {count(calls):>6} calls  {percent(100 * calls / total):>5}  "
            )
            lines.append([(figures, "plain"), *bar(calls / total, min(width - len(figures), 40), "transfer")])
    return lines


def _histogram(row: FunctionRow, _: int) -> Line:
    if not row.bytes or not row.sizes:
        return [(DASH, "dim")]
    cells = [0] * SIZE_CELLS
    for size_class, calls in enumerate(row.sizes):
        cells[min(max(size_class - 1, 0) // 2, SIZE_CELLS - 1)] += calls
    return [(level(calls / max(cells)), "transfer") if calls else ("·", "border") for calls in cells]


HISTOGRAM = Column(
    "1B   1K   1M  1G",
    "calls by message size; each cell is a factor of four",
    SIZE_CELLS,
    _histogram,
    left=True,
    optional=3,
)


def transport_lines(transports: Sequence[TransportRow], width: int) -> list[Line]:
    if not transports:
        return wrapped(NO_LOG, width, "dim")
    return [
        [("Paths between ranks, from NCCL's log", "heading")],
        *(
            fit(
                [(f"{words:>11}  ", "warning" if words == PATHS["shm"] else "strong"), (pairs, "plain")],
                width,
            )
            for words, pairs in pairs_by_path(transports).items()
        ),
    ]
