"""The last line: the keys, a notice, or a question."""

from collections.abc import Callable, Sequence

from nvtop_py.widgets.base.pane import Key
from nvtop_py.widgets.base.text import Line, fit, width_of, wrapped
from nvtop_py.widgets.panes.help import key_name

LONGEST_ANSWER = 200


def _hints(keys: Sequence[Key]) -> list[Line]:
    return [[(f" {key_name(key)}", "key"), (f" {key.label} ", "dim")] for key in keys if key.label]


class Footer:
    def __init__(self) -> None:
        self._notice = ""
        self._prompt: tuple[str, Callable[[str], object]] | None = None
        self._answer = ""
        self._question: tuple[str, Callable[[], object]] | None = None

    def notify(self, text: str) -> None:
        self._notice = text

    def ask(self, prompt: str, text: str, answered: Callable[[str], object]) -> None:
        self._prompt, self._answer = (prompt, answered), text

    def confirm(self, question: str, agreed: Callable[[], object]) -> None:
        self._question = question, agreed

    def press(self, key: str, character: str | None) -> bool:
        """Whether the key was an answer, and so is no command."""
        self._notice = ""
        if self._question:
            (_, agreed), self._question = self._question, None
            if character in ("y", "Y"):
                agreed()
            return True
        if not self._prompt:
            return False
        if key in ("enter", "escape"):
            (_, answered), self._prompt = self._prompt, None
            if key == "enter":
                answered(self._answer)
        elif key in ("backspace", "ctrl+u"):
            self._answer = self._answer[:-1] if key == "backspace" else ""
        elif character and character.isprintable():
            self._answer = (self._answer + character)[:LONGEST_ANSWER]
        return True

    def lines(self, keys: Sequence[Key], always: Sequence[Key], width: int) -> list[Line]:
        """The hints for `always`, after as many of `keys` as fit. A question is never cut."""
        if self._question:
            return wrapped(f"{self._question[0]} [y/N]", width, "warning", " ")
        if self._prompt:
            return [[(f" {self._prompt[0]}: ", "key"), (self._answer, "plain"), (" ", "selected")]]
        if self._notice:
            return wrapped(self._notice, width, "accent", " ")
        last = [span for hint in _hints(always) for span in hint]
        line: Line = []
        for hint in _hints(keys):
            if width_of(line + hint + last) <= width:
                line += hint
        return [fit(line + last, width)]
