"""Turns arrivals into the chapters of a recording. docs/format.md describes what it writes."""

from collections.abc import Iterable
from typing import Protocol

import msgspec
import zstandard

from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import Event, Hello, Layout, Message, Sample
from nvtop_py.transport.stream import Arrival

CHAPTER_S = 60.0
# Many nodes fill a chapter sooner, so that a seek never has much to read past.
CHAPTER_BYTES = 4 * 2**20


class Sink(Protocol):
    def begin_chapter(self, at_s: float) -> None: ...

    def append(self, data: bytes) -> None: ...


class Recorder:
    """Times are the arrivals' plus `offset_s`. No two arrivals share one, so a time names a place."""

    def __init__(self, sink: Sink, offset_s: float = 0.0) -> None:
        self._sink = sink
        self._offset_s = offset_s
        self._at_us = -1
        self._frame: zstandard.ZstdCompressionObj | None = None
        self._chapter_ends_s = 0.0
        self._room_bytes = 0
        self._hellos: dict[str, Hello] = {}
        self._layouts: dict[str, Layout] = {}
        self._silences: dict[str, Event] = {}

    @property
    def end_s(self) -> float:
        return self._at_us / 1e6

    def write(self, arrivals: Iterable[Arrival]) -> None:
        """When this returns, all of it has reached the sink in a form that can be decompressed."""
        lines: list[bytes] = []
        for node, message, viewer_s in arrivals:
            self._at_us = max(round((viewer_s + self._offset_s) * 1e6), self._at_us + 1)
            if self._frame is None or self.end_s >= self._chapter_ends_s or self._room_bytes < 0:
                self._flush(lines, zstandard.COMPRESSOBJ_FLUSH_FINISH)
                self._begin_chapter()
                lines = []
            self._remember(node, message)
            lines.append(self._line(node, message))
        if lines:
            self._flush(lines)

    def close(self) -> None:
        self._flush([b'{"type":"end","at_s":%.6f}\n' % self.end_s], zstandard.COMPRESSOBJ_FLUSH_FINISH)
        self._frame = None

    def _line(self, node: str, message: Message, more: bytes = b"") -> bytes:
        name = msgspec.json.encode(node)
        return b'%b,"node":%b,"at_s":%.6f%b}\n' % (encode(message)[:-2], name, self.end_s, more)

    def _remember(self, node: str, message: Message) -> None:
        if isinstance(message, Sample):
            self._silences.pop(node, None)
        elif isinstance(message, Layout):
            self._layouts[node] = self._layouts.get(node, Layout()).updated(message)
        elif isinstance(message, Hello):
            self._hellos[node] = message
        elif message.kind in ("lost", "ended"):
            self._silences[node] = message

    def _begin_chapter(self) -> None:
        # The window must reach back to the same node's last tables. A folder's reader holds one per file.
        settings = zstandard.ZstdCompressionParameters.from_level(
            3, window_log=19 if len(self._hellos) < 4 else 22, write_checksum=True
        )
        self._frame = zstandard.ZstdCompressor(compression_params=settings).compressobj()
        self._chapter_ends_s = self.end_s + CHAPTER_S
        self._sink.begin_chapter(self.end_s)
        restated: list[tuple[str, Message]] = [
            *self._hellos.items(),
            *self._layouts.items(),
            *self._silences.items(),
        ]
        opening_bytes = self._flush([self._line(*entry, b',"again":true') for entry in restated])
        self._room_bytes = max(CHAPTER_BYTES, 20 * opening_bytes)

    def _flush(self, lines: list[bytes], mode: int = zstandard.COMPRESSOBJ_FLUSH_BLOCK) -> int:
        if self._frame is None:
            return 0
        data = self._frame.compress(b"".join(lines)) + self._frame.flush(mode)
        self._sink.append(data)
        self._room_bytes -= len(data)
        return len(data)
