"""The node's cores and load, as htop has them above its processes."""

from collections.abc import Sequence
from itertools import chain

from nvtop_py.core.wording import DASH
from nvtop_py.widgets.base.text import Line, Span, bar, level

BAR_CELLS = 10
GROUP = 8  # cores between two gaps
_LABEL_CELLS = 5


def load_text(load: Sequence[float]) -> str:
    return "load " + " ".join(f"{average:.2f}" for average in load) if load else ""


def core_lines(tenths: str, width: int, height: int) -> list[Line]:
    """Returns a bar for each core if all fit, or else a cell for each. Nothing if even those do not fit."""
    shares = [int(digit) / 9 if digit.isdigit() else None for digit in tenths]
    bars: list[Line] = [
        [(f"{core:>{_LABEL_CELLS - 1}} ", "dim"), *bar(share, BAR_CELLS, "good")]
        for core, share in enumerate(shares)
    ]
    groups: list[Line] = [
        [(f"{first:>{_LABEL_CELLS - 1}} ", "dim"), *map(_cell, shares[first : first + GROUP])]
        for first in range(0, len(shares), GROUP)
    ]
    for parts, cells in ((bars, BAR_CELLS), (groups, GROUP)):
        lines = _rows(parts, max((width - len("cores")) // (_LABEL_CELLS + cells), 1))
        if len(lines) <= height:
            return lines
    return []


def _cell(share: float | None) -> Span:
    if share is None:
        return DASH, "dim"
    return (level(share * 0.87), "good") if share else ("·", "border")


def _rows(parts: Sequence[Line], across: int) -> list[Line]:
    return [
        [("     " if first else "cores", "heading"), *chain.from_iterable(parts[first : first + across])]
        for first in range(0, len(parts), across)
    ]
