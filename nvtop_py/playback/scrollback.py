"""The live monitor's last hour, as a recording in memory."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from nvtop_py.recording.entries import arrivals_of, entries_of
from nvtop_py.recording.lines import CutOff, decompressed, lines_of
from nvtop_py.transport.stream import Arrival

MOST_CHAPTERS = 61
MOST_BYTES = 24 * 2**20


class _Chapter(NamedTuple):
    at_s: float
    blocks: list[bytes]


class Scrollback:
    def __init__(self, now_s: float) -> None:
        self.start_s = now_s
        self.size_bytes = 0
        self._chapters: deque[_Chapter] = deque()

    def begin_chapter(self, at_s: float) -> None:
        self._chapters.append(_Chapter(at_s, []))

    def append(self, data: bytes) -> None:
        self._chapters[-1].blocks.append(data)
        self.size_bytes += len(data)
        while len(self._chapters) > (1 if self.size_bytes > MOST_BYTES else MOST_CHAPTERS):
            self.size_bytes -= sum(map(len, self._chapters.popleft().blocks))
        self.start_s = self._chapters[0].at_s

    def read(self, from_s: float, samples_from_s: float | None = None) -> Iterator[Arrival]:
        """From the chapter that holds `from_s`. It ends at the newest block, or where memory was given up."""
        entries = entries_of(lines_of(decompressed(self._blocks(from_s))))
        with contextlib.suppress(CutOff):  # the newest frame is always open
            yield from arrivals_of(entries, from_s if samples_from_s is None else samples_from_s)

    def _blocks(self, from_s: float) -> Iterator[bytes]:
        begun = [chapter for chapter in self._chapters if chapter.at_s <= max(from_s, self.start_s)]
        chapter = begun[-1] if begun else None
        while chapter:
            yield from chapter.blocks
            if chapter.at_s < self.start_s:
                return
            chapter = next((later for later in self._chapters if later.at_s > chapter.at_s), None)
