"""Shares the screen out among the panes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nvtop_py.widgets.base.box import Shape, inner_width
from nvtop_py.widgets.base.pane import Pane

MIN_ROWS = 2  # a header and a row
MAX_ROWS_WHEN_EMPTY = 3
MIN_EXTRA_ROWS = 5


class Place(NamedTuple):
    pane: Pane
    x: int
    y: int
    width: int
    height: int
    shape: Shape


def _widths(band: Sequence[Pane], width: int) -> list[int]:
    left = max(width // 2, int(width * 0.56) if width >= 100 else 0)
    return [width] if len(band) == 1 else [left, width - left]


def _wanted(pane: Pane, width: int) -> int:
    if pane.empty:
        return min(len(pane.inside(width, MAX_ROWS_WHEN_EMPTY)), MAX_ROWS_WHEN_EMPTY)
    return max(pane.wanted_height(width), 1)


def _shared(wanted: Sequence[int], weights: Sequence[int], rows: int) -> list[int]:
    """Hands out rows one at a time, each to the band that has least for its weight and wants more."""
    given = [0] * len(wanted)
    for _ in range(min(rows, sum(wanted))):
        hungry = (band for band, want in enumerate(wanted) if given[band] < want)
        given[min(hungry, key=lambda band: (given[band] >= MIN_ROWS, given[band] / weights[band]))] += 1
    return given


def all_fit(panes: Iterable[Pane], width: int, height: int, padded: bool) -> bool:
    """Tells whether each pane gets the rows that it wants, one below the other."""
    return sum(_wanted(pane, inner_width(width, padded)) + 2 for pane in panes) <= height


def places(
    bands: Sequence[Sequence[Pane]], extras: Iterable[Pane], width: int, height: int, padded: bool
) -> list[Place]:
    """A band is one pane, or two side by side. `extras` are added while rows are left."""
    bands = bands[: height // 2]
    wanted = [
        max(
            _wanted(pane, inner_width(cells, padded))
            for pane, cells in zip(band, _widths(band, width), strict=True)
        )
        for band in bands
    ]
    weights = [max(pane.weight for pane in band) for band in bands]
    closed = (
        sum(min(want, 2 + 2 * weight) + 2 for want, weight in zip(wanted, weights, strict=True)) <= height
    )
    border = 2 if closed else 1
    heights = [rows + border for rows in _shared(wanted, weights, height - border * len(bands))]
    spare = height - sum(heights)
    more = iter(extras)
    while spare >= MIN_EXTRA_ROWS and (extra := next(more, None)):
        rows = min(_wanted(extra, inner_width(width, padded)) + border, spare)
        bands, heights, spare = [*bands, [extra]], [*heights, rows], spare - rows
    heights[max((n for n, band in enumerate(bands) if not band[0].empty), default=-1)] += spare
    placed, y = [], 0
    for band, rows in zip(bands, heights, strict=True):
        x = 0
        for pane, cells in zip(band, _widths(band, width), strict=True):
            placed.append(Place(pane, x, y, cells, rows, "closed" if closed else "next" if y else "first"))
            x += cells
        y += rows
    return placed
