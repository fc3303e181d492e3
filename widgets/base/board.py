"""The one Textual widget: it shows lines, and repaints only those that changed.

A widget for each pane would pay Textual's layout and style passes on every tick.
"""

from collections.abc import Callable

from rich.console import COLOR_SYSTEMS
from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from nvtop_py.core.settings import Theme
from nvtop_py.widgets.base.palette import Palette
from nvtop_py.widgets.base.text import Line


class Board(Widget):
    ALLOW_SELECT = False

    def __init__(self, look: Theme, color_system: str | None) -> None:
        """`color_system` is Rich's name for what the terminal can show."""
        super().__init__()
        self._colors = COLOR_SYSTEMS[color_system or "truecolor"]
        self.set_theme(look)

    def set_theme(self, look: Theme) -> None:
        self._palette = Palette(look, self._colors)
        self.ground = self._palette.styles["plain"]
        self._lines: list[Line] = []

    def show(self, lines: list[Line], write: Callable[[str], None] | None) -> None:
        """Takes a screenful of lines, each as wide as the screen.

        With `write`, the changes go straight to the terminal, so nothing may lie over the board.
        That saves a sixth of the screen's CPU time, which Textual's compositor would take.
        """
        before, self._lines = self._lines, lines
        changed = {y: line for y, line in enumerate(lines) if y >= len(before) or line != before[y]}
        if changed and write:
            write(self._palette.escaped(changed))
        elif changed:
            self.refresh()

    def render_lines(self, crop: Region) -> list[Strip]:
        lines = (self._lines[y] if y < len(self._lines) else [] for y in crop.line_range)
        strips = (Strip([Segment(*run) for run in self._palette.runs(line)]) for line in lines)
        return [strip.crop_extend(crop.x, crop.right, self.ground) for strip in strips]
