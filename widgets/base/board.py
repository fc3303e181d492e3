"""The one Textual widget: it shows lines, and repaints only those that changed.

A widget for each pane would pay Textual's layout and style passes on every tick.
"""

from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from nvtop_py.settings import Theme
from nvtop_py.widgets.base.palette import Palette
from nvtop_py.widgets.base.text import Line


class Board(Widget):
    ALLOW_SELECT = False

    def __init__(self, look: Theme) -> None:
        super().__init__()
        self.set_theme(look)

    def set_theme(self, look: Theme) -> None:
        self._palette = Palette(look)
        self.ground = self._palette.styles["plain"]
        self._lines: list[Line] = []
        self._strips: list[Strip] = []

    def show(self, lines: list[Line], width: int) -> None:
        """Take a screenful of lines, each of that width."""
        if len(lines) != len(self._lines):
            self._lines, self._strips = [[] for _ in lines], [Strip.blank(0)] * len(lines)
        changed = []
        for y, line in enumerate(lines):
            if line != self._lines[y]:
                changed.append(Region(0, y, width, 1))
                self._strips[y] = Strip([Segment(*run) for run in self._palette.runs(line)], width)
        self._lines = lines
        if changed:
            self.refresh(*changed)

    def render_lines(self, crop: Region) -> list[Strip]:
        return [
            self._strips[y].crop_extend(crop.x, crop.right, self.ground)
            if y < len(self._strips)
            else Strip.blank(crop.width, self.ground)
            for y in crop.line_range
        ]
