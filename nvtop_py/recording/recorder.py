"""Writes arrivals as the chunks of a recording. docs/internals/format.md describes the format."""

import time
from collections.abc import Iterable
from typing import Protocol

import msgspec
import zstandard

from nvtop_py.core.intervals import interval_for
from nvtop_py.core.wording import duration
from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import Event, Hello, Layout, Message, Sample
from nvtop_py.recording.file import RecordingFile
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival, Received

CHUNK_S = 60.0
# Many nodes fill a chunk sooner, so that a seek never has much to read past.
CHUNK_BYTES = 4 * 2**20


class Sink(Protocol):
    def begin_chunk(self, at_s: float) -> None: ...

    def append(self, data: bytes) -> None: ...


class Recorder:
    """Times are the arrivals' plus `offset_s`. Each is unique, so a time identifies one arrival."""

    def __init__(self, sink: Sink, offset_s: float = 0.0, stall_s: float | None = None) -> None:
        self._sink = sink
        self._offset_s = offset_s
        self._stall_s = stall_s
        self._at_us = -1
        self._frame: zstandard.ZstdCompressionObj | None = None
        self._chunk_ends_s = 0.0
        self._bytes_left = 0
        self._hellos: dict[str, Hello] = {}
        self._layouts: dict[str, Layout] = {}
        self._stream_ends: dict[str, Event] = {}

    @property
    def end_s(self) -> float:
        return self._at_us / 1e6

    def write(self, arrivals: Iterable[Arrival]) -> None:
        """When this returns, all of it has reached the sink in a form that can be decompressed."""
        lines: list[bytes] = []
        for arrival in arrivals:
            node, message, viewer_s = arrival
            if self._stall_s and isinstance(message, Hello):
                message = msgspec.structs.replace(message, stall_s=self._stall_s)
            self._at_us = max(round((viewer_s + self._offset_s) * 1e6), self._at_us + 1)
            if self._frame is None or self.end_s >= self._chunk_ends_s or self._bytes_left < 0:
                self._flush(lines, zstandard.COMPRESSOBJ_FLUSH_FINISH)
                self._begin_chunk()
                lines = []
            self._remember(node, message)
            kept = arrival.line if isinstance(arrival, Received) and isinstance(message, Sample) else None
            lines.append(self._line(node, kept or encode(message)))
        if lines:
            self._flush(lines)

    def close(self) -> None:
        self._flush([b'{"type":"end","at_s":%.6f}\n' % self.end_s], zstandard.COMPRESSOBJ_FLUSH_FINISH)
        self._frame = None

    def _line(self, node: str, line: bytes, more: bytes = b"") -> bytes:
        name = msgspec.json.encode(node)
        return b'%b,"node":%b,"at_s":%.6f%b}\n' % (line.rstrip()[:-1], name, self.end_s, more)

    def _remember(self, node: str, message: Message) -> None:
        if isinstance(message, Sample):
            self._stream_ends.pop(node, None)
        elif isinstance(message, Layout):
            self._layouts[node] = self._layouts.get(node, Layout()).updated(message)
        elif isinstance(message, Hello):
            self._hellos[node] = message
        elif message.kind in ("lost", "ended"):
            self._stream_ends[node] = message

    def _begin_chunk(self) -> None:
        # The window must reach back to the same node's last tables. A folder's reader holds one per file.
        level, window_log = (1, 19) if len(self._hellos) < 4 else (3, 22)
        settings = zstandard.ZstdCompressionParameters.from_level(
            level, window_log=window_log, write_checksum=True
        )
        self._frame = zstandard.ZstdCompressor(compression_params=settings).compressobj()
        self._chunk_ends_s = self.end_s + CHUNK_S * interval_for(len(self._hellos))
        self._sink.begin_chunk(self.end_s)
        restated: list[tuple[str, Message]] = [
            *self._hellos.items(),
            *self._layouts.items(),
            *self._stream_ends.items(),
        ]
        # The layouts of thousands of nodes are hundreds of MB, so they are not all held at once.
        lines = (self._line(node, encode(message), b',"again":true') for node, message in restated)
        opening_bytes = self._flush(lines)
        self._bytes_left = max(CHUNK_BYTES, 20 * opening_bytes)

    def _flush(self, lines: Iterable[bytes], mode: int = zstandard.COMPRESSOBJ_FLUSH_BLOCK) -> int:
        if self._frame is None:
            return 0
        data = b"".join(map(self._frame.compress, lines)) + self._frame.flush(mode)
        self._sink.append(data)
        self._bytes_left -= len(data)
        return len(data)


class FileRecorder(Recorder):
    """While the disk is full it leaves samples out, which loses no total. Everything else waits for room."""

    def __init__(self, file: RecordingFile, offset_s: float = 0.0, stall_s: float | None = None) -> None:
        super().__init__(file, offset_s, stall_s)
        self._file = file
        self._gap_from_s: float | None = None

    def keep(self, arrivals: list[Arrival]) -> list[Arrival]:
        """Writes them. Returns a `fault` event for the user if a gap has just begun or ended."""
        if not arrivals or self._file.problem:
            return []
        node, _, now_s = arrivals[0]
        if self._gap_from_s is None:
            self.write(arrivals)
            if not (error := self._file.no_room):
                return []
            self._gap_from_s = arrivals[-1].viewer_s
            text = f"a full disk paused the recording to {self._file.path} ({error.strerror})"
            return [Arrival(node, Event("fault", time.time(), text), self._gap_from_s)]
        self._file.append(b"")
        if self._file.no_room:
            # They are dated to the gap's start, or a reader would take the gap for the nodes' silence.
            self.write(Arrival(a.node, a.message, 0.0) for a in arrivals if not isinstance(a.message, Sample))
            return []
        gap_s, self._gap_from_s = now_s - self._gap_from_s, None
        text = f"the recording has a gap of {duration(gap_s)}, in which the disk was full"
        gap = Arrival(node, Event("fault", time.time(), text), arrivals[-1].viewer_s)
        self.write([*arrivals, gap])
        return [gap]


_CLOSE_TIMEOUT_S = 1.0


class RecordedStream:
    """A live stream that records whatever is read from it."""

    def __init__(self, stream: LiveStream, file: RecordingFile, stall_s: float | None = None) -> None:
        self.expected, self.now_s, self.request = stream.expected, stream.now_s, stream.request
        self._stream = stream
        self._file = file
        self._recorder = FileRecorder(file, time.time() - stream.now_s(), stall_s)
        self._finished = False
        self.report = b""  # if it is set by then, `close` leaves it at the end of the file
        # An old file is replaced only once a node answers. Until then, this holds the latest events.
        self._held: dict[tuple[str, str], Arrival] | None = {} if file.replaces_old else None

    def poll(self, timeout_s: float) -> list[Arrival]:
        return self.keep(self._stream.poll(timeout_s))

    def fileno(self) -> int:
        return self._stream.fileno()

    def keep(self, arrivals: list[Arrival]) -> list[Arrival]:
        if self._held is not None:
            events = [((a.node, a.message.kind), a) for a in arrivals if isinstance(a.message, Event)]
            if len(events) == len(arrivals):
                self._held.update(events)
                return arrivals
            self._recorder.write(sorted(self._held.values(), key=lambda arrival: arrival.viewer_s))
            self._held = None
        return arrivals + self._recorder.keep(arrivals)

    def finish(self, timeout_s: float = 5.0) -> list[Arrival]:
        self._finished = True
        return self.keep(self._stream.finish(timeout_s))

    def close(self) -> None:
        """Takes the collectors' last samples first, which makes the totals exact."""
        if not self._finished:
            self.finish(_CLOSE_TIMEOUT_S)
        if self._held is not None:
            self._file.problem = f"no node answered, so {self._file.path} was left as it was"
        self._recorder.close()
        if self.report:
            self._file.add_report(self.report)
        self._file.close()
        self._stream.close()
