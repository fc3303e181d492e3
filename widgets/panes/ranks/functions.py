"""The table of the MPI functions that a job calls."""

from typing import NamedTuple

from nvtop_py.core.wording import DASH, count, duration, memory, percent, volume
from nvtop_py.ranks.balance import mean_pct
from nvtop_py.ranks.history.job import JobView
from nvtop_py.ranks.history.tables import FunctionRow
from nvtop_py.ranks.rows import JobRow
from nvtop_py.widgets.base.table import Column
from nvtop_py.widgets.base.text import Line, bar, level

# Each cell of the size histogram is a factor of four, from nothing to 1 GiB and more.
SIZE_CELLS = 16


class Use(NamedTuple):
    function: FunctionRow
    share: float  # of the time in all functions
    time_pct: float | None  # of a rank's time, as in a report
    ranks: int


def function_uses(job: JobRow, history: JobView, recent: bool) -> list[Use]:
    functions = history.tables.functions(recent)
    total_s = sum(function.mean_s for function in functions) or 1
    mpi_pct = job.mpi_pct if recent else mean_pct(history.totals().shares().mpi)
    shares = [function.mean_s / total_s for function in functions]
    return [
        Use(function, share, None if mpi_pct is None else share * mpi_pct, len(job.ranks))
        for function, share in zip(functions, shares, strict=True)
    ]


def _usual_size(use: Use, _: int) -> str:
    sizes = use.function.sizes
    size_class = max(sizes, key=sizes.__getitem__, default=0)
    return _size(size_class) if use.function.bytes else DASH


def _size(size_class: int) -> str:
    if not 0 <= size_class <= 64:
        return DASH
    if not size_class:
        return "0 B"
    least, unit = memory(2 ** (size_class - 1)).split()
    return f"{float(least):.0f}-{2 * float(least):.0f} {unit}"


def sizes_of(use: Use, width: int) -> list[Line]:
    """One function's calls by message size, a line to each power of two."""
    sizes = {size_class: calls for size_class, calls in sorted(use.function.sizes.items()) if calls > 0}
    if not use.function.bytes or not sizes:
        return []
    total = sum(sizes.values())
    lines: list[Line] = [[(use.function.name, "strong"), (" by message size", "heading")]]
    for size_class, calls in sizes.items():
        figures = f"{_size(size_class):>12}  {count(calls):>6} calls  {percent(100 * calls / total):>5}  "
        lines.append([(figures, "plain"), *bar(calls / total, min(width - len(figures), 40), "transfer")])
    return lines


def _histogram(use: Use, _: int) -> Line:
    if not use.function.bytes or not use.function.sizes:
        return [(DASH, "dim")]
    cells = [0] * SIZE_CELLS
    for size_class, calls in use.function.sizes.items():
        cells[min(max(size_class - 1, 0) // 2, SIZE_CELLS - 1)] += calls
    return [(level(calls / max(cells)), "transfer") if calls else ("·", "border") for calls in cells]


def _each_s(use: Use) -> float:
    calls = max(use.function.calls, 1)  # none began, if one lasted throughout
    return use.function.mean_s * use.ranks / calls


FUNCTION_COLUMNS: tuple[Column[Use], ...] = (
    Column("function", "the MPI function, without its prefix", 14, lambda use, _: use.function.name,
           lambda use: use.function.name, left=True, grow=12),
    Column("", "", 6, lambda use, width: bar(use.share, width, "transfer"), grow=24, optional=5),
    Column("share", "the share of a rank's time that it takes", 5, lambda use, _: percent(use.time_pct),
           lambda use: use.share),
    Column("per rank", "a rank's time in it, averaged over the ranks", 8,
           lambda use, _: duration(use.function.mean_s), lambda use: use.function.mean_s),
    Column("calls", "its calls, summed over the ranks", 6, lambda use, _: count(use.function.calls),
           lambda use: use.function.calls),
    Column("each", "the mean time of a call", 7, lambda use, _: duration(_each_s(use)), _each_s, optional=4),
    Column("bytes", "the bytes of its messages, summed over the ranks", 8,
           lambda use, _: volume(use.function.bytes or None), lambda use: use.function.bytes, optional=1),
    Column("message size", "the range that most of its messages fall in", 12, _usual_size, optional=2),
    Column("1B   1K   1M  1G", "calls by message size; each cell is a factor of four", SIZE_CELLS, _histogram,
           left=True, optional=3),
)  # fmt: skip
