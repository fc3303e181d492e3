"""GPUs by links as a heat map, with numbers where there is room."""

from collections.abc import Sequence
from typing import NamedTuple

from nvtop_py.core.wording import DASH
from nvtop_py.links.rows import LinkState
from nvtop_py.widgets.base.text import HEAT, LEVELS, Line, Span, selected

GLYPHS: dict[LinkState, Span] = {
    "idle": ("·", "warning"),
    "asleep": ("z", "dim"),
    "down": ("✕", "critical"),
    "unused": ("○", "border"),
    "unmeasured": (DASH, "dim"),
}


# A link's share of its scale is drawn as one of so many steps, each with its height and its colour.
STEPS = len(LEVELS) * len(HEAT)
_LOOKS = [(LEVELS[step // len(HEAT)], HEAT[step // len(LEVELS)]) for step in range(STEPS)]


class Form(NamedTuple):
    """How much a cell says."""

    digits: int  # per value; 1 is a glyph
    values: int  # side by side
    width: int  # with the space before it


def form_of(digits: int, values: int) -> Form:
    return Form(digits, values, digits * values + (values if digits > 1 else 1))


def figure(value: float, digits: int) -> str:
    """Words a value as precisely as the digits allow, and never as 0 if it is more."""
    if value != value:
        return DASH
    if digits >= 4 and value < 10 ** (digits - 2) - 0.05:
        return "<0.1" if 0 < value < 0.05 else f"{value:.1f}"
    return "<1" if 0 < value < 0.5 else str(round(value))


def best_form(columns: int, values: int, width: int, largest: float) -> Form:
    """Returns the form that says most and still fits."""
    digits = (4, 2) if largest < 99.5 else (4, 3)
    forms = [*(form_of(n, values) for n in (*digits, 1)), form_of(1, 1)]
    return next((form for form in forms if form.width * columns <= width), forms[-1])


def heading(ids: Sequence[int], form: Form) -> Line:
    every = 2 if form.width == 2 and max(ids, default=0) > 9 else 1
    labels = (str(link) if index % every == 0 else "" for index, link in enumerate(ids))
    return [("".join(label.rjust(form.width) for label in labels), "heading")]


def cell(state: LinkState, values: Sequence[float], steps: Sequence[int], form: Form) -> Line:
    """Draws a link with the space before it. It has a value and a step for each direction that shows."""
    digits, sides, width = form
    if state != "active":
        glyph, role = GLYPHS[state]
        return [(glyph.rjust(width), role)]
    if sides == 1:
        glyph, role = _LOOKS[max(steps)]
        return [((glyph if digits == 1 else figure(max(values), digits)).rjust(width), role)]
    (first, first_role), (second, second_role) = _LOOKS[steps[0]], _LOOKS[steps[1]]
    if digits > 1:
        first, second = figure(values[0], digits), "/" + figure(values[1], digits)
    return [(first.rjust(width - len(second)), first_role), (second, second_role)]


def with_cursor(spans: Line) -> Line:
    (first, role), *rest = spans
    return [(" ", "plain"), *selected([(first[1:], role), *rest])]
