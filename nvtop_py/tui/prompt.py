"""The field in which the user types a filter or a signal. It lies over the footer."""

from collections.abc import Callable

from rich.cells import cell_len
from rich.style import Style
from textual.binding import Binding
from textual.color import Color
from textual.events import Key
from textual.screen import Screen
from textual.widgets import Input

from nvtop_py.widgets.footer import Prompt

MAX_ANSWER = 200
_EDITING = {binding.key: binding.action for binding in Binding.make_bindings(Input.BINDINGS)}


class PromptInput(Input):
    def __init__(self, prompt: Prompt, ground: Style, answered: Callable[[str | None], None]) -> None:
        super().__init__(prompt.text, max_length=MAX_ANSWER, select_on_focus=False, compact=True)
        self._answered = answered
        self.cursor_blink = False
        self.styles.layer = "prompt"  # so that the board keeps its last line, which has the label
        self.styles.dock = "bottom"
        self.styles.margin = (0, 0, 0, cell_len(prompt.label))
        if ground.bgcolor:
            self.styles.background = Color.from_rich_color(ground.bgcolor)

    def open(self, screen: Screen[object]) -> None:
        self._mounting = screen.mount(self)
        screen.set_focus(self)

    async def press(self, key: Key) -> None:
        await self._mounting
        if key.key in ("enter", "escape"):
            self._close(self.value if key.key == "enter" else None)
        elif key.is_printable and key.character:
            self.insert_text_at_cursor(key.character)
        elif key.key in _EDITING:
            await self.run_action(_EDITING[key.key])

    def _close(self, text: str | None) -> None:
        self.screen.set_focus(None)
        self.remove()
        self._answered(text)
