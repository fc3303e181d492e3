"""Panes that are text to scroll through."""

from collections.abc import Sequence

from nvtop_py.widgets.base.pane import Key, Pane, Scene, Shell
from nvtop_py.widgets.base.text import Line, fit, wrapped


class Page(Pane):
    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self.top = 0
        self._height = self._length = 1

    def lines(self, width: int) -> list[Line]:
        raise NotImplementedError

    def update(self, scene: Scene) -> None:
        pass

    def wanted_height(self, width: int) -> int:
        return len(self.lines(width))

    def draw(self, width: int, height: int) -> list[Line]:
        lines = self.lines(width)
        self._height, self._length = height, len(lines)
        self.top = min(self.top, self._last_top)
        return lines[self.top : self.top + height]

    @property
    def _last_top(self) -> int:
        return max(self._length - self._height, 0)

    def scroll(self, lines: int) -> None:
        self.top = max(min(self.top + lines, self._last_top), 0)

    def caption(self) -> str:
        shown = f"{self.top + 1}-{min(self.top + self._height, self._length)} of {self._length:,} lines"
        return shown if self.zoomed and self._length > self._height else ""

    def keys(self) -> Sequence[Key]:
        return (
            Key("up", "", "a line up", lambda: self.scroll(-1)),
            Key("down", "scroll", "a line down", lambda: self.scroll(1)),
            Key("pageup", "", "a page up", lambda: self.scroll(-self._height)),
            Key("pagedown", "", "a page down", lambda: self.scroll(self._height)),
            Key("home", "", "the top", lambda: self.scroll(-self._length)),
            Key("end", "", "the end", lambda: self.scroll(self._length)),
        )


class TextPage(Page):
    """Text that a pane has asked to show. It is drawn without a border, so that it can be copied."""

    def __init__(self, shell: Shell, name: str, text: str) -> None:
        super().__init__(shell)
        self.name = name
        self.text = text

    def lines(self, width: int) -> list[Line]:
        return [fit([(self.name, "strong")], width), [], *wrapped(self.text, width)]
