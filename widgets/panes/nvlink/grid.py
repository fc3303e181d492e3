"""GPUs by links as a heat map, with numbers where there is room."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from nvtop_py.core.wording import DASH
from nvtop_py.links.rows import LinkState
from nvtop_py.widgets.base.text import Line, Span, heat, level, selected

GLYPHS: dict[LinkState, Span] = {
    "idle": ("·", "warning"),
    "asleep": ("z", "dim"),
    "down": ("✕", "critical"),
    "unused": ("○", "border"),
    "unmeasured": (DASH, "dim"),
}


class Cell(Struct):
    state: LinkState
    values: Sequence[float]  # in the shown unit, one for each shown direction
    full: float  # the value that fills the cell


class Form(NamedTuple):
    """How much a cell says."""

    digits: int  # per value; 1 is a glyph
    values: int  # side by side

    @property
    def width(self) -> int:
        return self.digits * self.values + (self.values if self.digits > 1 else 1)


def figure(value: float, digits: int) -> str:
    """Words a value as precisely as the digits allow, and never as 0 if it is more."""
    if value != value:
        return DASH
    if digits >= 4 and value < 10 ** (digits - 2) - 0.05:
        return "<0.1" if 0 < value < 0.05 else f"{value:.1f}"
    return "<1" if 0 < value < 0.5 else f"{value:.0f}"


def best_form(columns: int, values: int, width: int, largest: float) -> Form:
    """Returns the form that says most and still fits."""
    digits = (4, 2) if largest < 99.5 else (4, 3)
    forms = [*(Form(n, values) for n in digits), Form(1, values), Form(1, 1)]
    return next((form for form in forms if form.width * columns <= width), forms[-1])


def heading(ids: Sequence[int], form: Form) -> Line:
    every = 2 if form.width == 2 and max(ids, default=0) > 9 else 1
    labels = (str(link) if index % every == 0 else "" for index, link in enumerate(ids))
    return [("".join(label.rjust(form.width) for label in labels), "heading")]


def _spans(cell: Cell | None, form: Form, room: int) -> Line:
    if cell is None:
        return [(" " * room, "plain")]
    if cell.state != "active":
        glyph, role = GLYPHS[cell.state]
        return [(glyph.rjust(room), role)]
    values, full, digits, separator = cell.values, cell.full, form.digits, ""
    spans: Line = []
    for value in values if len(values) == form.values else [max(values)]:
        share = value / full if value == value and full else 0
        text = level(share) if digits == 1 else separator + figure(value, digits)
        spans.append((text, heat(share)))
        room, separator = room - len(text), "/"
    return [(" " * room, "plain"), *spans] if room > 0 else spans


def row(cells: Sequence[Cell | None], form: Form, cursor: int | None) -> Line:
    line: Line = []
    room = form.width - 1
    for index, cell in enumerate(cells):
        spans = _spans(cell, form, room)
        line.append((" ", "plain"))
        line += selected(spans) if index == cursor else spans
    return line
