"""Lines of styled text. A role says what text means; the palette decides how that looks."""

import re
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np
from rich.cells import cell_len, set_cell_size

from nvtop_py.core.arrays import Floats
from nvtop_py.core.columns import Line as Line
from nvtop_py.core.columns import Role as Role
from nvtop_py.core.columns import Span as Span
from nvtop_py.core.wording import DASH, capitalised, known, printable

HEAT: tuple[Role, ...] = ("heat0", "heat1", "heat2", "heat3", "heat4")
LEVELS = "▁▂▃▄▅▆▇█"
_COLUMN_GLYPHS = np.array([" ", *LEVELS])
_EIGHTHS = " ▏▎▍▌▋▊▉"
_DRAWN = LEVELS + _EIGHTHS + "░▒▓·"
SEPARATOR = " · "
# Printable characters of one cell, which most lines consist of. This is many times faster than `cell_len`.
is_narrow = re.compile("[ -~°µ·×–…←-↓≤≥─-◆◇○●✕]*").fullmatch
_UNBROKEN_SPACE = r"(?<=\d) (?=%|(?:[µmn]?s|min|[kMGT]?i?B|W|SMs|°C)\b)| (?=· )"


def line_of(content: str | Line, role: Role = "plain") -> Line:
    return [(content, role)] if isinstance(content, str) else content


def width_of(line: Line) -> int:
    whole = "".join([text for text, _ in line])
    return len(whole) if is_narrow(whole) else cell_len(printable(whole))


def fit(content: str | Line, width: int, right: bool = False) -> Line:
    """Pads or cuts a line to exactly `width` cells. Control characters are spelled out."""
    spans = line_of(content)
    whole = spans[0][0] if len(spans) == 1 else "".join([text for text, _ in spans])
    if is_narrow(whole):
        spare = width - len(whole)
    elif whole.isprintable():
        spare = width - cell_len(whole)
    else:
        return fit([(printable(text), role) for text, role in spans], width, right)
    if spare >= 0:
        padding: Line = [(" " * spare, "plain")] if spare else []
        return padding + spans if right else spans + padding
    cut: Line = []
    room = width - 1
    for text, role in spans:
        if cell_len(text) > room:
            return [*cut, (set_cell_size(text, room) + "…", role)] if width > 0 else []
        cut.append((text, role))
        room -= cell_len(text)
    return cut


def beside(left: Line, right: Line, width: int) -> Line:
    """`right` against the right edge, and as much of `left` as there is room for."""
    cells = min(width_of(right), width)
    return fit(left, width - cells) + fit(right, cells)


def joined(parts: Iterable[str | Line], separator: str = SEPARATOR) -> Line:
    line: Line = []
    for part in filter(None, parts):
        if line:
            line.append((separator, "dim"))
        line += line_of(part)
    return line


def whole_parts(line: Line, width: int) -> Line:
    """Keeps as many of a joined line's parts as fit. Only the first is ever cut."""
    while (cells := width_of(line)) > width:
        ends = [index for index, (text, _) in enumerate(line) if text == SEPARATOR]
        if not ends:
            break
        line = line[: ends[-1]]
    return fit(line, min(cells, width))


def sentence(clause: str) -> str:
    """A first word that may be a name or a path keeps its case."""
    text = capitalised(clause) if clause.partition(" ")[0].isalpha() else clause
    return f"{text.removesuffix('.')}."


def wrapped(text: str, width: int, role: Role = "plain", indent: str = "", hang: int = 0) -> list[Line]:
    """Later lines are indented by `hang` more. A number stays with its unit, and no line starts with "·"."""
    if text.isprintable() and 0 < len(text) <= width - len(indent):
        return [[(indent + text, role)]]
    return [
        [(piece.replace("\0", " "), role)]
        for paragraph in text.split("\n")
        for piece in textwrap.wrap(
            re.sub(_UNBROKEN_SPACE, "\0", printable(paragraph)), max(width, len(indent) + hang + 1),
            initial_indent=indent, subsequent_indent=indent + " " * hang, break_on_hyphens=False,
        ) or [""]
    ]  # fmt: skip


def selected(line: Line) -> Line:
    return [(text, "selected") for text, _ in line]


def selected_row(line: Line) -> Line:
    """Bars and graphs keep their look: their colours carry meaning, and reverse video would invert them."""
    return [
        (text, role if not text.strip(_DRAWN) and not text.isspace() and text != SEPARATOR else "selected")
        for text, role in line
    ]


def level(share: float) -> str:
    return LEVELS[-1] if share >= 1 else LEVELS[int(share * len(LEVELS))] if share > 0 else LEVELS[0]


def bar(share: float | None, width: int, role: Role = "accent") -> Line:
    """Draws a share from 0 to 1, to an eighth of a cell. Anything above nothing shows."""
    if share is None or known(share) is None:
        return fit([(DASH, "dim")], width)
    eighths = min(max(round(share * width * 8), share > 0), width * 8)
    filled = "█" * (eighths // 8) + _EIGHTHS[eighths % 8].strip()
    return [(filled, role), ("·" * (width - len(filled)), "border")]


def sparkline(shares: Sequence[float], width: int, role: Role = "accent") -> Line:
    """Draws the newest shares, one to a cell, against the right edge. Unknown is a gap.

    It stops short of the cell's top, so that the rows of a table do not run together.
    """
    shown = shares[max(len(shares) - width, 0) :]
    glyphs = [
        LEVELS[int(share * 6.96)] if 0 <= share < 1 else " " if share != share else LEVELS[6 * (share > 0)]
        for share in shown
    ]
    return [("".join(glyphs).rjust(width), role)]


def graph(shares: Floats, width: int, height: int, role: Role = "accent") -> list[Line]:
    """Draws a sparkline several lines tall. A floor shows the extent that history has not yet filled."""
    if width < 1:
        return [[]] * height
    shown, most = shares[max(len(shares) - width, 0) :], height * len(LEVELS)
    eighths = np.zeros(width, int)
    eighths[width - len(shown) :] = np.fmin(np.fmax(shown * most + 1, shown == shown), most)  # unknown is 0
    below = np.arange(most - len(LEVELS), -1, -len(LEVELS))[:, None]  # the eighths under each line
    *rows, lowest = _COLUMN_GLYPHS.take(eighths - below, mode="clip").view(f"U{width}").ravel().tolist()
    lowest = lowest.lstrip()
    floor: Line = [("·" * (width - len(lowest)), "border"), (lowest, role)]
    return [*([(row, role)] for row in rows), floor]
