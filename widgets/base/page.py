"""Panes that are text to scroll through."""

from collections.abc import Sequence

from nvtop_py.core.columns import text_of
from nvtop_py.widgets.base.pane import Copy, Key, Pane, Scene, Shell, scrolling_keys
from nvtop_py.widgets.base.text import Line, fit, wrapped
from nvtop_py.widgets.base.viewport import Viewport

UNWRAPPED = 100_000  # a width that no line reaches


def unwrapped_text(lines: Sequence[Line]) -> str:
    return "\n".join(text_of(line).rstrip() for line in lines).strip("\n")


class Page(Pane):
    copies = True

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self.view = Viewport()

    def lines(self, width: int) -> list[Line]:
        raise NotImplementedError

    def update(self, scene: Scene) -> None:
        pass

    def draw(self, width: int, height: int) -> list[Line]:
        lines = self.lines(width)
        self.view.resize(height, len(lines))
        return lines[self.view.top : self.view.top + height]

    def viewport(self) -> Viewport:
        return self.view

    def copy(self) -> Copy | None:
        return Copy(f"the {self.name.lower()}", unwrapped_text(self.lines(UNWRAPPED)))

    def caption(self) -> str:
        return f"{self.view.extent()} lines" if self.zoomed and self.view.last_top else ""

    def keys(self) -> Sequence[Key]:
        return scrolling_keys(self.view, self.view.scroll)


class TextPage(Page):
    """Text that a pane has asked to show. It has no border, which a terminal's own selection would take."""

    def __init__(self, shell: Shell, name: str, text: str) -> None:
        super().__init__(shell)
        self.name = name
        self.text = text

    def lines(self, width: int) -> list[Line]:
        return [fit([(self.name, "strong")], width), [], *wrapped(self.text, width)]

    def copy(self) -> Copy:
        return Copy("this page", self.text)
