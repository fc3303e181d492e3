"""The field in which the user types a filter or a signal. It lies over the footer."""

from collections.abc import Callable
from typing import ClassVar

from rich.cells import cell_len
from rich.style import Style
from textual.binding import Binding, BindingType
from textual.color import Color
from textual.widgets import Input

from nvtop_py.widgets.footer import Prompt

MAX_ANSWER = 200


class PromptInput(Input):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "cancel")]

    def __init__(self, prompt: Prompt, ground: Style, answered: Callable[[str | None], None]) -> None:
        super().__init__(prompt.text, max_length=MAX_ANSWER, select_on_focus=False, compact=True)
        self._answered = answered
        self.cursor_blink = False
        self.styles.dock = "bottom"
        self.styles.margin = (0, 0, 0, cell_len(prompt.label))
        if ground.bgcolor:
            self.styles.background = Color.from_rich_color(ground.bgcolor)

    async def action_submit(self) -> None:
        self._close(self.value)

    def action_cancel(self) -> None:
        self._close(None)

    def _close(self, text: str | None) -> None:
        self.screen.set_focus(None)
        self.remove()
        self._answered(text)
