"""What the job of `run` prints."""

from collections import deque

from nvtop_py.core.wording import visible_line
from nvtop_py.widgets.base.page import Page
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.base.text import Line, line_of, wrapped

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
        """It follows the end until the user scrolls away from there. The overview cuts long lines."""
        view = self.view
        following = view.top == view.last_top
        rows = self.lines(width) if self.zoomed else self._texts()
        view.resize(height, len(rows))
        view.scroll(len(rows) * following)
        return [line_of(row) for row in rows[view.top : view.top + height]]
