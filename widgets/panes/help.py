"""The help: every key and column in one line each, from the tables that define them."""

from collections.abc import Sequence

from nvtop_py.widgets.base.page import Page
from nvtop_py.widgets.base.pane import Key, Pane, Shell
from nvtop_py.widgets.base.text import Line, fit, wrapped

TERM_WIDTH = 14
_KEY_NAMES = {"up": "↑", "down": "↓", "left": "←", "right": "→", "escape": "esc"}
_APP_KEYS = [
    ("mouse", "a click zooms, selects or sorts; the wheel and the scrollbars scroll"),
    ("ctrl+p", "the command palette, which also has the saved settings"),
    ("ctrl+c", "quit; under `run`, interrupt the job"),
    ("ctrl+z", "suspend"),
]


def key_name(key: Key) -> str:
    first = key.keys.split()[0]
    return _KEY_NAMES.get(first, first)


def _entries(entries: Sequence[tuple[str, str]], width: int, keys: bool) -> list[Line]:
    return [
        [*fit([("" if more else f"  {term}", "key" if keys else "heading")], TERM_WIDTH + 3), *line]
        for term, meaning in entries
        for more, line in enumerate(wrapped(meaning, width - TERM_WIDTH - 3))
    ]


def _key_entries(keys: Sequence[Key]) -> list[tuple[str, str]]:
    return [(key_name(key), key.help) for key in keys]


class HelpPage(Page):
    name = "Help"
    hotkey = "?"
    copies = False

    def __init__(self, shell: Shell, keys: Sequence[Key], panes: Sequence[Pane], first: Pane | None) -> None:
        """`first` is the pane that was zoomed: what it has comes before all else."""
        super().__init__(shell)
        sections = [("Everywhere", _key_entries(keys) + _APP_KEYS, list[tuple[str, str]]())]
        for pane in panes:
            if pane.terms():
                section = (f"{pane.name} ({pane.hotkey})", _key_entries(pane.keys()), list(pane.terms()))
                sections.insert(0 if pane is first else len(sections), section)
        self._sections = sections
        self._search = ""

    def lines(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for heading, keys, terms in self._sections:
            found = _entries(self._matching(terms), width, False) + _entries(
                self._matching(keys), width, True
            )
            if found:
                lines += [[], [(heading, "strong")], *found]
        if not lines:
            return wrapped(f"Nothing in the help has '{self._search}'.", width, "dim")
        return (
            wrapped("A dash is unknown, never zero. Live figures are means over 5 s.", width, "dim") + lines
        )

    def _matching(self, entries: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        return [entry for entry in entries if self._search.lower() in " ".join(entry).lower()]

    def title(self) -> str:
        return f"search: {self._search}" if self._search else ""

    def keys(self) -> Sequence[Key]:
        return [
            Key("/ f3", "search", "show only the lines with some text", self._ask_search),
            *super().keys(),
        ]

    def _ask_search(self) -> None:
        def answered(text: str) -> None:
            self._search, self.view.top = text.strip(), 0

        self.shell.ask("search", "", answered)
