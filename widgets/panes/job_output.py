"""What the job of `run` prints."""

from collections import deque

from nvtop_py.core.wording import visible_line
from nvtop_py.widgets.base.page import Page
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.base.text import Line, fit, line_of, wrapped

KEPT_LINES = 1000
KEPT_LINE_BYTES = 2000
MAX_OVERVIEW_LINES = 20


class JobOutputPane(Page):
    name = "Output"
    hotkey = "o"
    weight = 1

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self.empty = "The job has printed nothing yet."
        self._finished: deque[str] = deque(maxlen=KEPT_LINES)
        self._unfinished = b""
        self._following = True

    def take(self, data: bytes) -> None:
        if data:
            *lines, rest = (self._unfinished + data).split(b"\n")
            self._finished.extend(visible_line(line[-KEPT_LINE_BYTES:]) for line in lines[-KEPT_LINES:])
            self._unfinished = rest[-KEPT_LINE_BYTES:]
            self.empty = None

    def _texts(self) -> list[str]:
        return [*self._finished, *filter(None, [visible_line(self._unfinished)])]

    def wanted_height(self, width: int) -> int:
        return min(len(self._finished) + 1, MAX_OVERVIEW_LINES)

    def lines(self, width: int) -> list[Line]:
        return [
            line
            for text in self._texts()
            for line in (wrapped(text, width) if len(text) > width else [line_of(text)])
        ]

    def draw(self, width: int, height: int) -> list[Line]:
        if not self.zoomed:
            return [fit(text, width) for text in self._texts()[-height:]]
        if self._following:
            self.top = KEPT_LINES * KEPT_LINE_BYTES
        return super().draw(width, height)

    def scroll(self, lines: int) -> None:
        super().scroll(lines)
        self._following = self.top == self._last_top
