"""Shares the screen out among the panes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nvtop_py.widgets.base.box import Shape, inner_rows, inner_width
from nvtop_py.widgets.base.pane import Pane

MIN_ROWS = 2  # a header and a row
MIN_EXTRA_ROWS = 5


class Place(NamedTuple):
    pane: Pane
    x: int
    y: int
    width: int
    height: int
    shape: Shape

    def holds(self, x: int, y: int) -> bool:
        return self.x <= x < self.x + self.width and self.y <= y < self.y + self.height

    @property
    def rows(self) -> range:
        """These are the screen's rows inside its borders."""
        inner = inner_rows(self.height, self.shape)
        return range(self.y + inner.start, self.y + inner.stop)


def _widths(band: Sequence[Pane], width: int) -> list[int]:
    left = max(width // 2, int(width * 0.56) if width >= 100 else 0)
    return [width] if len(band) == 1 else [left, width - left]


def _wanted(pane: Pane, width: int) -> int:
    return 1 if pane.empty else max(pane.wanted_height(width), 1)


def _shared(wanted: Sequence[int], weights: Sequence[int], rows: int) -> list[int]:
    """Hands out rows one at a time, each to the band that has least for its weight and wants more."""
    if rows >= sum(wanted):
        return list(wanted)
    given = [0] * len(wanted)
    for _ in range(rows):
        hungry = (band for band, want in enumerate(wanted) if given[band] < want)
        given[min(hungry, key=lambda band: (given[band] >= MIN_ROWS, given[band] / weights[band]))] += 1
    return given


def all_fit(panes: Iterable[Pane], width: int, height: int, padded: bool) -> bool:
    """Tells whether each pane gets the rows that it wants, one below the other."""
    return sum(_wanted(pane, inner_width(width, padded)) + 2 * (not pane.empty) for pane in panes) <= height


def places(
    bands: Sequence[Sequence[Pane]], extras: Iterable[Pane], area: tuple[int, int, int], padded: bool
) -> list[Place]:
    """A band is one pane, or two side by side. `extras` are added while rows are left.

    `area` is the first row, the width and the height. Each empty pane gets a line at its end.
    """
    y, width, height = area
    # One pane is enough to give a reason that several share.
    silent = list({band[0].empty: band[0] for band in reversed(bands) if band[0].empty}.values())[::-1]
    bands = [band for band in bands if not band[0].empty][: height // 2]
    silent = silent[: max(height - (MIN_ROWS + 1) * len(bands), 0)]
    height -= len(silent)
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
    while spare >= MIN_ROWS + border and (extra := next(more, None)):
        if extra.empty:
            silent, spare = [*silent, extra], spare - 1
        elif (
            rows := _wanted(extra, inner_width(width, padded)) + border
        ) <= spare or spare >= MIN_EXTRA_ROWS:
            bands, heights, spare = [*bands, [extra]], [*heights, min(rows, spare)], max(spare - rows, 0)
    if not bands:  # the reason is all there is to show, so it may have the room to be read in full
        bands, heights, silent = [silent[:1]], [1], silent[1:]
    heights[-1] += spare
    placed: list[Place] = []
    for band, rows in zip(bands, heights, strict=True):
        x = 0
        shape: Shape = "closed" if closed else "next" if placed else "first"
        for pane, cells in zip(band, _widths(band, width), strict=True):
            placed.append(Place(pane, x, y, cells, rows, shape))
            x += cells
        y += rows
    return placed + [Place(pane, 0, row, width, 1, "line") for row, pane in enumerate(silent, y)]
