"""A table on the screen, with a cursor, a sort order and a filter."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Generic

from nvtop_py.core.columns import GAP, Bar, Cell, Column, Row
from nvtop_py.core.wording import known
from nvtop_py.widgets.base.pane import Key, Shell, scrolling_keys
from nvtop_py.widgets.base.text import Line, bar, fit, is_narrow, joined, selected_row
from nvtop_py.widgets.base.viewport import Viewport

Placed = tuple[tuple[Column[Any], int], ...]  # columns, each with its width
_GAP = " " * GAP


def drawn(cell: Cell, width: int) -> str | Line:
    """Returns a cell as the screen shows it."""
    if not isinstance(cell, Bar):
        return cell
    if len(cell.parts) == 1:
        return bar(cell.parts[0].share, width, cell.parts[0].role)
    ends = [round(end * width) for end in accumulate((part.share or 0 for part in cell.parts), initial=0.0)]
    return [(part.glyph * (ends[n + 1] - ends[n]), part.role) for n, part in enumerate(cell.parts)]


@lru_cache(32)
def arrange(columns: tuple[Column[Any], ...], width: int) -> Placed:
    """Returns the columns that fit, each with its width."""
    kept: list[Column[Any]] = []
    spare = width + GAP
    # A name or a bar that is cut to nothing is worse than a missing detail.
    reserved = min(sum(column.grow for column in columns if not column.optional), max(width - 50, 0) // 4)
    for column in sorted(columns, key=lambda column: column.optional):
        if column.width + GAP <= spare - reserved or not column.optional:
            kept.append(column)
            spare -= column.width + GAP
    wanted = sum(column.grow for column in kept)
    share = min(max(spare, 0) / wanted, 1) if wanted else 0
    return tuple((column, column.width + int(column.grow * share)) for column in columns if column in kept)


@lru_cache(32)
def _header(placed: Placed, sorted_by: Column[Any] | None) -> Line:
    return joined(
        (
            fit([(column.title, "focus" if column is sorted_by else "heading")], cells, not column.left)
            for column, cells in placed
        ),
        _GAP,
    )


def _row_line(placed: Placed, row: object) -> Line:
    """Most cells are a few plain characters, and neighbours of that kind make one span."""
    line: Line = []
    plain = ""
    for column, cells in placed:
        cell = column.cell(row, cells)
        if isinstance(cell, str) and len(cell) <= cells and is_narrow(cell):
            plain += (cell.ljust(cells) if column.left else cell.rjust(cells)) + _GAP
        else:
            line += [(plain, "plain"), *fit(drawn(cell, cells), cells, not column.left)]
            plain = _GAP
    return [*line, (plain[:-GAP], "plain")]


class ScrolledTable(Viewport, Generic[Row]):
    def __init__(
        self,
        shell: Shell,
        columns: Sequence[Column[Row]],
        identity: Callable[[Row], Hashable],
        searchable: Callable[[Row], str] | None = None,
    ) -> None:
        super().__init__(lambda rows: self.move(rows) if self._shows_cursor else None)
        self.columns = columns
        self.rows: Sequence[Row] = ()  # filtered and sorted
        self.sorted_by: Column[Row] | None = None  # None keeps the order that the rows came in
        self.filter = ""
        self._shell = shell
        self._identity = identity
        self._searchable = searchable
        self._given: Sequence[Row] = ()
        self._inverted = False
        self._cursor = 0
        self._followed: Hashable | None = None
        self._shows_cursor = False
        self._placed: Placed = ()

    @property
    def current(self) -> Row | None:
        return self.rows[self._cursor] if self.rows else None

    def fill(self, rows: Sequence[Row]) -> None:
        """Take new rows. A cursor that has been moved stays on its row."""
        self._given = rows
        if self.filter and self._searchable:
            rows = [row for row in rows if self.filter.lower() in self._searchable(row).lower()]
        if self.sorted_by and (order := self.sorted_by.order):
            rows = sorted(rows, key=lambda row: _sort_key(order(row)))
        self.rows = rows[::-1] if self._inverted else rows
        self.resize(self.page, len(self.rows))
        if self._followed is not None:
            indices = (index for index, row in enumerate(self.rows) if self._identity(row) == self._followed)
            self._cursor = next(indices, self._cursor)
        self._cursor = max(min(self._cursor, len(self.rows) - 1), 0)

    def draw(self, width: int, height: int, cursor: bool) -> list[Line]:
        """Returns the header and the rows that fit."""
        self._placed = arrange(tuple(self.columns), width)
        self.resize(height - 1, len(self.rows))
        if cursor:
            self.reveal(self._cursor)
        elif self._shows_cursor:  # back on the overview, the first rows are those that matter
            self.top = 0
        self._shows_cursor = cursor
        lines = [_header(self._placed, self.sorted_by)]
        for index, row in enumerate(self.rows[self.top : self.top + self.page], self.top):
            line = _row_line(self._placed, row)
            lines.append(selected_row(fit(line, width)) if cursor and index == self._cursor else line)
        return lines

    def remark(self) -> str:
        """For a caption: the filter, and which rows show if not all do."""
        return " · ".join(filter(None, [f"filter: {self.filter}" if self.filter else "", self.extent()]))

    def terms(self) -> list[tuple[str, str]]:
        return [(column.title, column.help) for column in self.columns if column.title]

    def keys(self) -> list[Key]:
        keys = scrolling_keys(self, self.move)
        if any(column.order for column in self.columns):
            keys += [
                Key("> f6", "sort", "sort by the next column", lambda: self._sort_next(1)),
                Key("<", "", "sort by the column before", lambda: self._sort_next(-1)),
                Key("I", "", "invert the order", self._invert),
            ]
        if self._searchable:
            keys.append(Key("/ f4 f3 \\", "filter", "show only the rows with some text", self._ask_filter))
        return keys

    def click(self, x: int, y: int) -> None:
        """A title sorts, and a row takes the cursor."""
        if y > 0:
            self.move(self.top + y - 1 - self._cursor)
            return
        for column, cells in self._placed:
            x -= cells + GAP
            if x < 0:
                if column.order:
                    self.sort(column)
                return

    def move(self, rows: int) -> None:
        if self.rows:
            self._cursor = max(min(self._cursor + rows, len(self.rows) - 1), 0)
            self._followed = self._identity(self.rows[self._cursor])

    def sort(self, column: Column[Row] | None) -> None:
        """Sort by a column; a second time inverts the order."""
        self._inverted = column is not None and column is self.sorted_by and not self._inverted
        self.sorted_by = column
        self.fill(self._given)

    def _sort_next(self, step: int) -> None:
        choices = [None, *(column for column, _ in self._placed if column.order)]
        index = choices.index(self.sorted_by) if self.sorted_by in choices else 0
        self.sort(choices[(index + step) % len(choices)])

    def _invert(self) -> None:
        self._inverted = not self._inverted
        self.fill(self._given)

    def _ask_filter(self) -> None:
        def answered(text: str) -> None:
            self.filter = text
            self.fill(self._given)

        self._shell.ask("filter", self.filter, answered)


def _sort_key(value: float | str | None) -> tuple[int, Any]:
    if isinstance(value, str):
        return 0, value.lower()
    return (2, 0) if value is None or known(value) is None else (1, -value)
