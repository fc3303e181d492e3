"""The border around a pane, with its title and caption."""

from typing import Literal

from nvtop_py.widgets.base.pane import Pane
from nvtop_py.widgets.base.text import Line, fit, joined, line_of, whole_parts, width_of

# `closed` has both borders. The others have none below, to save a line: they begin or continue a stack.
Shape = Literal["closed", "first", "next"]
PADDED_FROM_WIDTH = 100


def inner_width(width: int, padded: bool) -> int:
    return width - (4 if padded else 2)


def _edge(corners: str, left: Line, right: Line, width: int) -> Line:
    """`left` is cut to fit. `right` is too if it is alone, and else left out."""
    room = width - 6
    if left and width_of(left) + width_of(right) + 3 > room:
        right = []
    left, right = (
        [(" ", "plain"), *whole_parts(text, room), (" ", "plain")] if text else [] for text in (left, right)
    )
    rule = "─" * (width - 4 - width_of(left) - width_of(right))
    return [(corners[0] + "─", "border"), *left, (rule, "border"), *right, ("─" + corners[1], "border")]


def boxed(pane: Pane, width: int, height: int, padded: bool, shape: Shape, label: str) -> list[Line]:
    """`label` is the word that marks the pane's data as simulated or stale, if it is."""
    inner = inner_width(width, padded)
    rows = height - (2 if shape == "closed" else 1)
    lines = pane.inside(inner, rows)[:rows]
    name: Line = [(f"{pane.hotkey} " if pane.hotkey else "", "key"), (pane.name, "strong")]
    about = [] if pane.empty else line_of(pane.title(), "heading")
    title = joined([name, [(label, "simulated")] if label else "", about if width_of(about) else ""])
    caption = [] if pane.empty else line_of(pane.caption(), "dim")
    caption = caption if width_of(caption) else []
    left, right = ("│ ", " │") if padded else ("│", "│")
    body: list[Line] = [
        [(left, "border"), *fit(line, inner), (right, "border")]
        for line in lines + [[]] * (rows - len(lines))
    ]
    if shape == "closed":
        return [_edge("╭╮", title, [], width), *body, _edge("╰╯", [], caption, width)]
    return [_edge("╭╮" if shape == "first" else "├┤", title, caption, width), *body]
