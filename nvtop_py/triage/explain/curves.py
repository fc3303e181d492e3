"""Time over message size as a log-log curve in Braille dots."""

import math
from itertools import pairwise

from nvtop_py.core.wording import duration
from nvtop_py.triage.explain.sweep import Sweep

COLUMNS, ROWS = 66, 8
_MARGIN = 9
# A Braille cell has two dots across and four down; these are their bits.
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))


def size_label(size_bytes: int) -> str:
    for unit, scale in (("G", 2**30), ("M", 2**20), ("K", 2**10)):
        if size_bytes and size_bytes % scale == 0:
            return f"{size_bytes // scale}{unit}"
    return str(size_bytes)


def curve(sweep: Sweep) -> list[str]:
    """Returns the lines of the plot, which is empty for fewer than two sizes."""
    timed = sweep.timed
    if len(timed) < 2:
        return []
    xs = [math.log(size) for size, _ in timed]
    ys = [math.log(time_us) for _, time_us in timed]
    # At least a decade, so that noise on a flat curve does not look like a mountain.
    low, span = min(ys), max(max(ys) - min(ys), math.log(10))
    points = [
        ((x - xs[0]) / (xs[-1] - xs[0] or 1) * (COLUMNS * 2 - 1), (1 - (y - low) / span) * (ROWS * 4 - 1))
        for x, y in zip(xs, ys, strict=True)
    ]
    cells = [[0] * COLUMNS for _ in range(ROWS)]
    for (x0, y0), (x1, y1) in pairwise(points):
        steps = math.ceil(max(abs(x1 - x0), abs(y1 - y0), 1))
        for step in range(steps + 1):
            x, y = round(x0 + (x1 - x0) * step / steps), round(y0 + (y1 - y0) * step / steps)
            cells[y // 4][x // 2] |= _DOTS[x % 2][y % 4]
    labels = {0: 1.0, ROWS // 2: 1 - (ROWS // 2 + 0.5) / ROWS, ROWS - 1: 0.0}
    lines = []
    for row, dots in enumerate(cells):
        axis = f"{duration(math.exp(low + span * labels[row]) / 1e6)} ┤" if row in labels else "│"
        lines.append(axis.rjust(_MARGIN + 2) + "".join(chr(0x2800 + d) if d else " " for d in dots).rstrip())
    ruler, sizes = ["─"] * COLUMNS, ""
    for (size, _), (dot_x, _) in zip(timed, points, strict=True):
        column = round(dot_x) // 2
        if not sizes or column > len(sizes) + 1:
            ruler[column], sizes = "┬", sizes.ljust(column) + size_label(size)
    return [*lines, f"{'':{_MARGIN}} └{''.join(ruler)}", f"{'bytes':>{_MARGIN}}  {sizes}"]
