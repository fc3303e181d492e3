"""The last line: the keys, a notice, or a question."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from msgspec import Struct

from nvtop_py.widgets.base.pane import Key
from nvtop_py.widgets.base.text import Line, fit, width_of, wrapped
from nvtop_py.widgets.panes.help import key_name

Hints = tuple[tuple[str, str], ...]  # the name and the label of each key


class Prompt(Struct, frozen=True):
    """A line for the user to edit. The footer draws the label, and the app puts an input field after it."""

    label: str
    text: str
    answered: Callable[[str], object]


@lru_cache(16)
def _hint_line(keys: Hints, always: Hints, width: int) -> Line:
    def spans(hints: Hints) -> Line:
        return [span for name, label in hints for span in ((f" {name}", "key"), (f" {label} ", "dim"))]

    shown: Hints = ()
    for hint in keys:
        if width_of(spans((*shown, hint, *always))) <= width:
            shown += (hint,)
    return fit(spans(shown + always), width)


def _hints(keys: Sequence[Key]) -> Hints:
    return tuple((key_name(key), key.label) for key in keys if key.label)


class Footer:
    def __init__(self) -> None:
        self._notice = ""
        self.prompt: Prompt | None = None
        self._question: tuple[str, Callable[[], object]] | None = None

    def notify(self, text: str) -> None:
        self._notice = text

    def ask(self, prompt: str, text: str, answered: Callable[[str], object]) -> None:
        self.prompt = Prompt(f" {prompt}: ", text, answered)

    def answer(self, text: str | None) -> None:
        prompt, self.prompt = self.prompt, None
        if prompt and text is not None:
            prompt.answered(text)

    def confirm(self, question: str, agreed: Callable[[], object]) -> None:
        self._question = question, agreed

    def press(self, character: str | None) -> bool:
        """Returns whether the key was an answer, and so is no command."""
        self._notice = ""
        if self._question:
            (_, agreed), self._question = self._question, None
            if character in ("y", "Y"):
                agreed()
            return True
        return False

    def lines(self, keys: Sequence[Key], always: Sequence[Key], width: int) -> list[Line]:
        """Draws the hints for `always`, after as many of `keys` as fit. A question is never cut."""
        if self._question:
            return wrapped(f"{self._question[0]} [y/N]", width, "warning", " ")
        if self.prompt:
            return [[(self.prompt.label, "key")]]
        if self._notice:
            return wrapped(self._notice, width, "accent", " ")
        return [_hint_line(_hints(keys), _hints(always), width)]
