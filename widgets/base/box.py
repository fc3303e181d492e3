"""The border around a pane, with its title and caption."""

import re
from functools import lru_cache
from typing import Literal

from nvtop_py.core.columns import text_of
from nvtop_py.widgets.base.pane import Pane
from nvtop_py.widgets.base.text import Line, Span, fit, joined, line_of, whole_parts, width_of
from nvtop_py.widgets.base.viewport import THUMB

# `closed` has both borders. `first` and `next` have none below, to save a line: they begin or continue a
# stack. `bare` has only a scrollbar, and `line` is one line that says why the pane is empty.
Shape = Literal["closed", "first", "next", "bare", "line"]
PADDED_FROM_WIDTH = 100


def inner_width(width: int, padded: bool) -> int:
    return width - (4 if padded else 2)


def inner_rows(height: int, shape: Shape) -> range:
    """Returns the rows of a box that lie between its borders."""
    return range(shape != "bare", height - (shape == "closed"))


@lru_cache(32)
def _edge(corners: str, title: tuple[Span, ...], caption: tuple[Span, ...], width: int) -> Line:
    """The title is cut to fit. The caption is too if it is alone, and else left out."""
    left, right, room = [*title], [*caption], width - 6
    if left and width_of(left) + width_of(right) + 3 > room:
        right = []
    left, right = (
        [(" ", "plain"), *whole_parts(text, room), (" ", "plain")] if text else [] for text in (left, right)
    )
    rule = "─" * (width - 4 - width_of(left) - width_of(right))
    return [(corners[0] + "─", "border"), *left, (rule, "border"), *right, ("─" + corners[1], "border")]


def _reason_line(pane: Pane, label: str, width: int) -> Line:
    """A reason that is too long loses whole clauses, and names the key that shows it all."""
    name: Line = [(f"   {pane.hotkey} ", "key"), (pane.name, "heading")]
    start, reason = joined([name, [(label, "simulated")] if label else ""]), f" · {pane.empty}"
    room, more = width - width_of(start), f" (press {pane.hotkey})"
    if len(reason) > room and (clauses := re.match(r".*(?=[.;] )", reason[: room - len(more) + 2])):
        reason = clauses[0] + more
    return fit([*start, (reason, "dim")], width)


def boxed(pane: Pane, width: int, height: int, padded: bool, shape: Shape, label: str) -> list[Line]:
    """`label` is the word that marks the pane's data as simulated or stale, if it is."""
    if shape == "line":
        return [_reason_line(pane, label, width)]
    left, right = ("", " ") if shape == "bare" else ("│ ", " │") if padded else ("│", "│")
    inner, rows = width - len(left + right), len(inner_rows(height, shape))
    lines = pane.inside(inner, rows)[:rows]
    viewport = None if pane.empty else pane.viewport()
    thumb = viewport.thumb(rows) if viewport else ()
    ends: tuple[Span, Span] = (right, "border"), (right[:-1] + THUMB, "accent")
    body: list[Line] = [
        [(left, "border"), *fit(line, inner), ends[row in thumb]]
        for row, line in enumerate(lines + [[]] * (rows - len(lines)))
    ]
    if shape == "bare":
        return body
    name: Line = [(f"{pane.hotkey} " if pane.hotkey else "", "key"), (pane.name, "strong")]
    about, remark = ("", "") if pane.empty else (pane.title(), pane.caption())
    title = tuple(
        joined([name, [(label, "simulated")] if label else "", about and line_of(about, "heading")])
    )
    caption = tuple(line_of(remark, "dim") if text_of(remark) else ())
    if shape == "closed":
        return [_edge("╭╮", title, (), width), *body, _edge("╰╯", (), caption, width)]
    return [_edge("╭╮" if shape == "first" else "├┤", title, caption, width), *body]
