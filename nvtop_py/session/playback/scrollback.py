"""The live monitor's last hour, as a recording in memory."""

import contextlib
from collections import deque
from collections.abc import Iterator

from msgspec import Struct

from nvtop_py.transport.stream import Arrival

MAX_CHUNKS = 61
MAX_BYTES = 24 * 2**20


class _Chunk(Struct, frozen=True):
    at_s: float
    blocks: list[bytes]


class Scrollback:
    def __init__(self, now_s: float) -> None:
        self.start_s = now_s
        self.size_bytes = 0
        self._chunks: deque[_Chunk] = deque()

    def begin_chunk(self, at_s: float) -> None:
        self._chunks.append(_Chunk(at_s, []))

    def append(self, data: bytes) -> None:
        self._chunks[-1].blocks.append(data)
        self.size_bytes += len(data)
        while len(self._chunks) > (1 if self.size_bytes > MAX_BYTES else MAX_CHUNKS):
            self.size_bytes -= sum(map(len, self._chunks.popleft().blocks))
        self.start_s = self._chunks[0].at_s

    def read(self, from_s: float) -> Iterator[Arrival]:
        """Reads from the chunk that holds `from_s` to the newest block, or to where memory was given up."""
        from nvtop_py.recording.parsing import CutOff, arrivals_of, decompressed, lines_of, records_of

        entries = records_of(lines_of(decompressed(self._blocks(from_s))))
        with contextlib.suppress(CutOff):  # the newest frame is always open
            yield from arrivals_of(entries, from_s)

    def _blocks(self, from_s: float) -> Iterator[bytes]:
        begun = [chunk for chunk in self._chunks if chunk.at_s <= max(from_s, self.start_s)]
        chunk = begun[-1] if begun else None
        while chunk:
            yield from chunk.blocks
            if chunk.at_s < self.start_s:
                return
            chunk = next((later for later in self._chunks if later.at_s > chunk.at_s), None)
