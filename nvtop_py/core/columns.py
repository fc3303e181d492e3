"""A table is a list of columns, which the screen, the text and the HTML page all draw.

A cell says what its content means, and each of the three decides how that looks.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from nvtop_py.core.wording import DASH, capitalised, duration, number, percent

Row = TypeVar("Row")
Part = TypeVar("Part")
Role = Literal[
    "plain", "dim", "strong", "heading", "accent", "good", "warning", "critical", "simulated",
    "border", "focus", "key", "selected", "work", "wait", "transfer",
    "heat0", "heat1", "heat2", "heat3", "heat4",
]  # fmt: skip
Span = tuple[str, Role]
Line = list[Span]
GAP = 2


class BarPart(Struct, frozen=True):
    """One stretch of a bar."""

    share: float | None  # of the whole bar, from 0 to 1
    role: Role = "accent"
    glyph: str = ""  # tells the parts of one bar apart on a screen without colours


class Bar(Struct, frozen=True):
    """A cell that is a picture of shares. Plain text leaves its column out."""

    parts: Sequence[BarPart]


Cell = str | Line | Bar


class Column(Struct, Generic[Row], frozen=True, eq=False):
    title: str
    help: str
    width: int
    cell: Callable[[Row, int], Cell]  # from the row and the width that the column got
    order: Callable[[Row], float | str | None] | None = None  # numbers sort largest first, unknown last
    left: bool = False
    grow: int = 0  # how many cells it can use beyond its width
    optional: int = 0  # when room is short the highest go first; 0 always stays
    precise: Callable[[Row], Cell] | None = None  # the cell with more digits, for a report


def seconds(value_s: float | None) -> str:
    """Three figures or more, since these get compared with a job's own timers."""
    if value_s is None or value_s < 0.1:
        return duration(value_s)
    return number(value_s, 3 if value_s < 1 else 2 if value_s < 100 else 1 if value_s < 1000 else 0, " s")


def share(value_pct: float | None) -> str:
    return number(value_pct, 1, "%")


_MORE_DIGITS: dict[object, Callable[[float | None], str]] = {percent: share, duration: seconds}


def figure(
    title: str,
    help: str,
    width: int,
    value: Callable[[Row], float | None],
    worded: Callable[[float | None], str],
    optional: int = 0,
) -> Column[Row]:
    """Returns a column that shows one number of each row, and sorts by it."""
    precisely = _MORE_DIGITS.get(worded, worded)
    return Column(
        title,
        help,
        width,
        lambda row, _: worded(value(row)),
        value,
        optional=optional,
        precise=lambda row: precisely(value(row)),
    )


def for_report(*columns: Column[Row]) -> list[Column[Row]]:
    """Returns the same columns with all their digits, and with a capital in the first title."""

    def precise(column: Column[Row]) -> Column[Row]:
        cell = column.precise
        return replace(column, cell=lambda row, _: cell(row)) if cell else column

    first, *rest = map(precise, columns)
    return [replace(first, title=capitalised(first.title)), *rest]


def through(column: Column[Part], part_of: Callable[[Row], Part], **changes: Any) -> Column[Row]:
    """Returns a column for rows that hold the row that it was written for."""
    cell, order = column.cell, column.order
    lifted: Column[Row] = Column(
        column.title,
        column.help,
        column.width,
        lambda row, width: cell(part_of(row), width),
        (lambda row: order(part_of(row))) if order else None,
        column.left,
        column.grow,
        column.optional,
    )
    return replace(lifted, **changes)


def bar_of(
    value_pct: Callable[[Row], float | None],
    width: int,
    role: Role = "accent",
    grow: int = 0,
    optional: int = 0,
) -> Column[Row]:
    """Returns a column without a title that draws a share of each row as a bar."""

    def cell(row: Row, _: int) -> Bar:
        pct = value_pct(row)
        return Bar([BarPart(None if pct is None else pct / 100, role)])

    return Column("", "", width, cell, left=True, grow=grow, optional=optional)


def text_of(cell: Cell) -> str:
    if isinstance(cell, Bar):
        return ""
    return cell if isinstance(cell, str) else "".join([text for text, _ in cell])


def telling(columns: Sequence[Column[Row]], rows: Sequence[Row]) -> list[Column[Row]]:
    """Leaves out the optional columns in which no row has anything to say."""

    def says_something(column: Column[Row], row: Row) -> bool:
        cell = column.cell(row, column.width + column.grow)
        if isinstance(cell, Bar):
            return any(part.share is not None for part in cell.parts)
        return text_of(cell).strip() not in ("", DASH)

    return [c for c in columns if not c.optional or any(says_something(c, row) for row in rows)]
