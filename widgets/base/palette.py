"""How each role looks, and what stands in for each glyph where only ASCII will do."""

from collections.abc import Mapping
from typing import TypeVar

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.style import Style

from nvtop_py.core.settings import Theme
from nvtop_py.core.wording import ASCII_GLYPHS
from nvtop_py.widgets.base.text import Line, Role
from nvtop_py.widgets.base.viewport import THUMB

# Per role: dark, light, colour-blind dark, colour-blind light, 16 colours, no colour.
# The colour-blind columns tell things apart by blue against orange, and by brightness.
_STYLES: dict[Role, tuple[str, str, str, str, str, str]] = {
    "plain": ("#d5dae2", "#24292f", "#d5dae2", "#24292f", "default", ""),
    "dim": ("#838c9b", "#667080", "#838c9b", "#667080", "dim", "dim"),
    "strong": ("bold #ffffff", "bold #000000", "bold #ffffff", "bold #000000", "bold", "bold"),
    "heading": ("#9fb0c8", "#46566e", "#9fb0c8", "#46566e", "bold", "bold"),
    "accent": ("#5cb8f0", "#0b6bcb", "#56b4e9", "#0072b2", "cyan", ""),
    "good": ("#76c76a", "#22803a", "#56b4e9", "#0072b2", "green", ""),
    "warning": ("#f0b849", "#a06200", "#f0e442", "#946300", "yellow", "bold"),
    "critical": ("bold #ff6b6b", "bold #c9202e", "bold #ff8a3d", "bold #c24a00", "bold red", "bold"),
    "simulated": ("bold #d79bf5", "bold #8a3fc4", "bold #e59cc6", "bold #a0457a", "bold magenta", "bold"),
    "border": ("#3d4553", "#b9c0ca", "#3d4553", "#b9c0ca", "dim", "dim"),
    "focus": ("bold #5cb8f0", "bold #0b6bcb", "bold #56b4e9", "bold #0072b2", "bold cyan", "bold underline"),
    "key": ("bold #5cb8f0", "bold #0b6bcb", "bold #56b4e9", "bold #0072b2", "bold cyan", "bold"),
    "selected": (
        "#ffffff on #2d4a6b", "#000000 on #c8defa", "#ffffff on #2d4a6b", "#000000 on #c8defa",
        "reverse", "reverse",
    ),
    "work": ("#76c76a", "#2f9447", "#56b4e9", "#0072b2", "green", ""),
    "wait": ("#f0b849", "#c47c00", "#e69f00", "#c47c00", "yellow", ""),
    "transfer": ("#5cb8f0", "#0b6bcb", "#e59cc6", "#a0457a", "blue", ""),
    "heat0": ("#5686c4", "#6f93c4", "#5f7fb8", "#9c8b3c", "blue", ""),
    "heat1": ("#45a9c7", "#2a8aa8", "#8795b0", "#7f7a5e", "cyan", ""),
    "heat2": ("#4fc39a", "#1c8a62", "#b0ab98", "#5c6577", "green", ""),
    "heat3": ("#9ad65c", "#5c7f0c", "#d8c573", "#34497a", "yellow", ""),
    "heat4": ("#f5e04a", "#a05a00", "#fde737", "#00224e", "bold yellow", "bold"),
}  # fmt: skip
Mark = TypeVar("Mark", str, Style)
_MARKING = frozenset(("selected", "focus"))  # these show on a space too
_ASCII = ASCII_GLYPHS | {ord(THUMB): "#"}  # unlike the border that it lies on
_RESET = "\x1b[0m"
_BACKGROUNDS = {"dark": "#14171c", "light": "#fbfbfc"}


def in_ascii(text: str) -> str:
    """Replaces all that is beyond ASCII, and keeps the number of cells."""
    if text.isascii():
        return text
    return "".join(c if c.isascii() else "?" * cell_len(c) for c in text.translate(_ASCII))


class Palette:
    def __init__(self, look: Theme, colors: ColorSystem = ColorSystem.TRUECOLOR) -> None:
        """`colors` is what the terminal can show."""
        if look.colors in ("16", "none"):  # the terminal's own background shows
            column, ground = (4 if look.colors == "16" else 5), Style()
        else:
            column = (look.colors == "colorblind") * 2 + (look.theme == "light")
            ground = Style(bgcolor=_BACKGROUNDS[look.theme])
        self.styles = {role: ground + Style.parse(row[column] or "none") for role, row in _STYLES.items()}
        # `Style.render` remembers its codes, and Textual may then choose another system.
        self._escapes = {
            role: _RESET + style.copy().render(" ", color_system=colors).partition(" ")[0]
            for role, style in self.styles.items()
        }
        self._ascii = look.glyphs == "ascii"

    def runs(self, line: Line) -> list[tuple[str, Style]]:
        runs, style = [], self.styles["plain"]
        for piece in _marked(line, self.styles):
            if isinstance(piece, Style):
                style = piece
            elif piece:
                runs.append((in_ascii(piece) if self._ascii else piece, style))
        return runs

    def escaped(self, rows: Mapping[int, Line]) -> str:
        """Returns what a terminal must be sent to show these lines, each at its row."""
        output = "".join(
            [f"\x1b[{y + 1}H{''.join(_marked(line, self._escapes))}" for y, line in rows.items()]
        )
        return f"{in_ascii(output) if self._ascii else output}{_RESET}\x1b[H"


def _marked(line: Line, marks: Mapping[Role, Mark]) -> list[str | Mark]:
    """Returns the texts, with a role's mark wherever the look changes. Spaces mostly look alike."""
    pieces: list[str | Mark] = []
    last = None
    for text, role in line:
        if role != last and text and not (last and text.isspace() and _MARKING.isdisjoint((role, last))):
            pieces.append(marks[last := role])
        pieces.append(text)
    return pieces
