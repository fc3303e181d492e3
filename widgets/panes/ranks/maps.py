"""A job's ranks against time, and against each other. Neighbours share a cell when room is short."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from nvtop_py.core.arrays import Floats, Ints
from nvtop_py.core.wording import duration, percent, volume
from nvtop_py.ranks.columns import BLAMED
from nvtop_py.ranks.history.job import JobView
from nvtop_py.ranks.history.roles import COLLECTIVE
from nvtop_py.ranks.history.tables import FunctionRow
from nvtop_py.ranks.rows import JobRow
from nvtop_py.widgets.base.text import HEAT, LEVELS, Line, Role, beside, fit

# Heights, because the bars beside them use ░ and ▒ for waiting and transfer.
EIGHTHS = (0, 2, 5, 6, 8)
# Ranks that differ by less than this would otherwise use up the whole scale on noise.
MIN_SPAN = 0.25
DECADES = 3  # of bytes that the traffic matrix's shades span
NUMBER_CELLS = 9
WIDEST_TICK = 4
TALLEST_ROW = 3
_BLANK: tuple[str, Role] = (" ", "plain")


def _glyph(eighths: int, line: int, tall: int) -> str:
    """Returns one line, counted from the bottom, of a column that is `tall` lines high."""
    filled = min(eighths * tall - line * len(LEVELS), len(LEVELS))
    if filled > 0:
        return LEVELS[filled - 1]
    return " " if line else "·"


def _shaded(levels: Ints, cells: int = 1, line: int = 0, tall: int = 1) -> Line:
    """-1 is blank."""
    looks = [*zip((_glyph(eighths, line, tall) for eighths in EIGHTHS), HEAT, strict=True), _BLANK]
    return [
        (looks[level][0] * cells * len(list(run)), looks[level][1]) for level, run in groupby(levels.tolist())
    ]


def _levels(shares: Floats) -> Ints:
    levels = np.clip(np.nan_to_num(shares) * len(EIGHTHS), 0, len(EIGHTHS) - 1)
    return np.where(np.isnan(shares), -1, levels).astype(np.int64)


def _scale(low: str, high: str) -> Line:
    return [(f"{low} ", "dim"), *_shaded(np.arange(len(EIGHTHS))), (f" {high}", "dim")]


def _starts(ranks: int, room: int) -> Ints:
    """Returns where each cell's ranks begin. Powers of two line up with nodes."""
    return np.arange(0, ranks, 1 << ((ranks - 1) // max(room, 1)).bit_length())


def _labels(ranks: Ints, starts: Ints) -> list[str]:
    ends = ranks[np.append(starts[1:], len(ranks)) - 1]
    return [
        str(first) if first == last else f"{first}-{last}"
        for first, last in zip(ranks[starts], ends, strict=True)
    ]


def heat_map(
    job: JobRow, work: Floats, interval_s: float, busiest: bool, width: int, height: int
) -> list[Line]:
    """`work` is ticks by ranks. A shared cell shows its extreme rank, which a mean would hide."""
    starts = _starts(len(job.ranks), height - 1)
    labels = _labels(job.ranks, starts)
    marks = {}
    if (slow := job.blamed.slow_node) is not None:
        marks[int(starts.searchsorted(slow, "right")) - 1] = f" {BLAMED} {job.slow_node}"
    if (index := job.blamed.straggler) is not None:
        marks[int(starts.searchsorted(index, "right")) - 1] = f" {BLAMED} {job.straggler}"
    left = max(4, *map(len, labels))
    room = max(width - left - 2 - max([8, *map(len, marks.values())]), 1)
    cells = min(-(-room // max(len(work), 1)), WIDEST_TICK, room)
    shown = (np.fmax if busiest else np.fmin).reduceat(work[-(room // cells) :], starts, axis=1)
    values = shown[~np.isnan(shown)]
    # Tenths keep the scale from shifting with every tick.
    high = max(np.ceil(values.max(initial=0) * 10) / 10, MIN_SPAN)
    low = min(np.floor(values.min(initial=high) * 10) / 10, high - MIN_SPAN)
    levels = _levels((shown - low) / (high - low))
    what = f"time outside {job.library}"
    if len(starts) < len(job.ranks):
        what = f"{'most' if busiest else 'least'} {what}"
    scale = _scale(f"{what} {percent(100 * low)}", percent(100 * high))
    span: Line = [(f"last {duration(len(shown) * interval_s)}", "dim")]
    lines: list[Line] = [[("rank".rjust(left) + "  ", "heading"), *beside(scale, span, room)]]
    tall = min(max((height - 1) // len(labels), 1), TALLEST_ROW)
    for row, label in enumerate(labels):
        for line in reversed(range(tall)):
            strip = fit(_shaded(levels[:, row], cells, line, tall), room, right=True)
            name, mark = ("", "") if line else (label, marks.get(row, ""))
            lines.append([(name.rjust(left) + "  ", "plain"), *strip, (mark, "warning")])
    return lines


def collective_traffic(functions: Sequence[FunctionRow]) -> list[Line]:
    """The matrix cannot show these, since only MPI knows which rank sends a collective's data to which."""
    rows = [row for row in functions if row.bytes and COLLECTIVE.search(row.name)]
    if not rows:
        return []
    most = max(rows, key=lambda row: row.bytes or 0).name
    total = volume(sum(row.bytes or 0 for row in rows))
    return [[(f"{total} in collectives, most in {most}", "plain"), (": not in the matrix", "dim")]]


def traffic_matrix(history: JobView, traffic: tuple[Ints, Ints, Ints], width: int, height: int) -> list[Line]:
    """Point-to-point bytes of the whole run, from the rank of a row to the rank of a column."""
    senders, receivers, sent_bytes = traffic
    total, on_node = (float(np.nansum(history.usage(name))) for name in ("sent_bytes", "sent_on_node_bytes"))
    if not total or not len(senders):
        return [[("No point-to-point message has been sent.", "dim")]]
    # Ranks on nodes that are not watched still receive.
    ranks = np.union1d(history.members.ranks, receivers)
    rows = _starts(len(ranks), height - 2)
    labels = _labels(ranks, rows)
    left = max(7, *map(len, labels))
    room = max(width - left - 2, 1)
    columns = _starts(len(ranks), room)
    cells = min(room // len(columns), NUMBER_CELLS)
    matrix = np.zeros((len(rows), len(columns)))
    np.add.at(
        matrix,
        (ranks[rows].searchsorted(senders, "right") - 1, ranks[columns].searchsorted(receivers, "right") - 1),
        sent_bytes,
    )
    most = max(matrix.max(), 1)
    levels = _levels(1 + np.log10(np.where(matrix > 0, matrix, np.nan) / most) / DECADES)
    numbers = cells >= NUMBER_CELLS - 1
    summary: Line = [
        (f"{volume(total)} sent point to point, ", "plain"),
        (percent(100 * on_node / total), "strong"),
        (" inside a node", "plain"),
    ]
    every = 1 if numbers else 1 << (len(str(ranks[-1])) // cells).bit_length()
    align = str.rjust if numbers else str.ljust
    heading = "".join(align(str(rank), cells * every) for rank in ranks[columns[::every]])
    lines = [
        summary if numbers else beside(summary, _scale(volume(most / 10**DECADES), volume(most)), width),
        fit([("from→to".rjust(left) + "  " + heading.rstrip(), "heading")], width),
    ]
    for label, sent, shades in zip(labels, matrix, levels, strict=True):
        figures: Line = [
            (volume(value).rjust(cells), HEAT[level]) if value else ("·".rjust(cells), "border")
            for value, level in (zip(sent, shades, strict=True) if numbers else ())
        ]
        lines.append([(label.rjust(left) + "  ", "plain"), *(figures or _shaded(shades, cells))])
    return lines
