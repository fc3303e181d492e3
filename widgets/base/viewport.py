"""The part of a long list that shows, and the scrollbar that tells where that is."""

from collections.abc import Callable

THUMB = "┃"


class Viewport:
    def __init__(self, move_cursor: Callable[[int], None] = lambda rows: None) -> None:
        """A cursor is moved by as many rows as are scrolled, so that the keys still act on one that shows."""
        self._move_cursor = move_cursor
        self.top = 0  # the first row that shows
        self.page = 1  # how many rows can show
        self.length = 0

    @property
    def last_top(self) -> int:
        return max(self.length - self.page, 0)

    def resize(self, page: int, length: int) -> None:
        self.page, self.length = max(page, 1), length
        self.top = min(self.top, self.last_top)

    def scroll(self, rows: int) -> None:
        self.top = max(min(self.top + rows, self.last_top), 0)
        self._move_cursor(rows)

    def reveal(self, row: int) -> None:
        """Scrolls no further than it takes to show that row."""
        self.top = min(max(self.top, row - self.page + 1), row)

    def thumb(self, track: int) -> range:
        """Returns the cells of a scrollbar that its thumb covers. It touches an end only at that end."""
        if not self.last_top or track < 2:
            return range(0)
        size = min(max(track * self.page // self.length, 1), track - 1)
        free = track - size
        start = free if self.top == self.last_top else min(-(-free * self.top // self.last_top), free - 1)
        return range(start, start + size)

    def drag(self, cell: int, track: int) -> None:
        """Scrolls so that the middle of the thumb comes to that cell of the scrollbar."""
        size = len(self.thumb(track))
        self.scroll(round((cell - size // 2) * self.last_top / max(track - size, 1)) - self.top)

    def extent(self) -> str:
        """Says which rows show, unless all do."""
        return f"{self.top + 1:,}-{self.top + self.page:,} of {self.length:,}" if self.last_top else ""
