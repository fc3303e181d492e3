"""From a recording's bytes to its messages, in bounded memory whatever the bytes are."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec
import zstandard
from msgspec import structs

from nvtop_py.model.encoding import BadMessage, LineSplitter, decode
from nvtop_py.model.messages import FORMAT, Event, Layout, Message
from nvtop_py.model.secrets import without_secrets
from nvtop_py.model.times import MAX_TIME_S
from nvtop_py.transport.stream import Arrival

# zstd's decompressor takes no limit on its output, but a kilobyte yields 32 MiB at most.
_FEED_BYTES = 1024
_PIECE_BYTES = 2**18
_MAX_BLANK_LINES = 10_000
_SAMPLE = b'{"type":"sample"'
_STAMP_BYTES = 200


class CutOff(Exception):
    """The data ends inside a frame."""


def is_compressed(head: bytes) -> bool:
    """Either kind of zstd frame may come first: pzstd begins with a skippable one."""
    return head.startswith(zstandard.FRAME_HEADER) or head[1:4] == b"\x2a\x4d\x18"


def decompressed(blocks: Iterable[bytes]) -> Iterator[bytes]:
    decompressor = zstandard.ZstdDecompressor()
    frame = None
    for block in blocks:
        for start in range(0, len(block), _FEED_BYTES):
            data = block[start : start + _FEED_BYTES]
            while data:
                frame = frame or decompressor.decompressobj()
                try:
                    text = frame.decompress(data)
                except zstandard.ZstdError as error:
                    raise BadMessage(str(error).rpartition(": ")[2].lower()) from None
                for piece in range(0, len(text), _PIECE_BYTES):
                    yield text[piece : piece + _PIECE_BYTES]
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise CutOff


def lines_of(pieces: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Yields each line that is not blank, and whether it ended in a newline."""
    splitter = LineSplitter()
    blank = 0
    for piece in pieces:
        for line in splitter.feed(piece):
            blank = blank + 1 if not line or line.isspace() else 0
            if blank > _MAX_BLANK_LINES:
                raise BadMessage(f"more than {_MAX_BLANK_LINES:,} blank lines in a row")
            if not blank:
                yield line, True
    if rest := splitter.feed(b"\n")[0].strip():
        yield rest, False


_MESSAGE_TYPES = ("hello", "layout", "sample", "event")
_EVENT_KINDS = get_args(get_type_hints(Event)["kind"])


class NewerFormat(Exception):
    """The argument is the format's number."""


class _Envelope(msgspec.Struct):
    """The fields of a line that decide whether the rest is decoded."""

    type: str
    node: str | None = None
    at_s: float | None = None
    again: bool = False
    format: Any = None
    kind: Any = None
    wall_s: Any = None


_envelopes = msgspec.json.Decoder(_Envelope)


def _envelope_of(line: bytes) -> _Envelope:
    """A recorder's stamps end the line, so a sample's numbers need not be read twice."""
    if line.startswith(_SAMPLE) and (stamps := line.rfind(b',"node":"', -_STAMP_BYTES)) > 0:
        with contextlib.suppress(msgspec.MsgspecError):
            if (envelope := _envelopes.decode(_SAMPLE + line[stamps:])).at_s is not None:
                return envelope
    return _envelopes.decode(line)


class Record(NamedTuple):
    type: str
    node: str
    at_s: float  # 0 before the first time that is known
    again: bool  # a repeat, for a reader that starts at this chunk
    line: bytes


def records_of(lines: Iterable[tuple[bytes, bool]]) -> Iterator[Record]:
    """Yields the messages that this version knows, and an `end` wherever the recording may validly stop.

    The output of `collect` has no stamps, so there the host's name and the wall clock stand in.
    """
    node: str | None = None
    at_s = 0.0
    for line, whole in lines:
        try:
            envelope = _envelope_of(line)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            if not whole and line.startswith(b"{") and node is not None:
                raise CutOff from None
            raise BadMessage(str(error)) from None
        if envelope.type == "hello" and isinstance(envelope.format, int) and envelope.format > FORMAT:
            raise NewerFormat(envelope.format)
        if envelope.node is not None:
            node = envelope.node
        elif envelope.type == "hello":
            node = getattr(decode(line), "host", "")
        if node is None:
            raise BadMessage("it does not begin with a hello")
        time_s = envelope.wall_s if envelope.at_s is None else envelope.at_s
        if isinstance(time_s, int | float):
            if abs(time_s) > MAX_TIME_S:
                raise BadMessage("a time is out of range")
            at_s = max(at_s, time_s)
        if envelope.type in _MESSAGE_TYPES and (envelope.type != "event" or envelope.kind in _EVENT_KINDS):
            yield Record(envelope.type, node, at_s, envelope.again, line)
        if envelope.type == "end" or (envelope.node is None and envelope.kind == "ended"):
            yield Record("end", node, at_s, False, line)


def arrivals_of(records: Iterable[Record], samples_from_s: float, origin_s: float = 0.0) -> Iterator[Arrival]:
    """Decode records, with times counted from `origin_s`. Early samples are skipped without being decoded."""
    opening = True
    for record in records:
        opening = opening and record.again
        viewer_s = max(record.at_s - origin_s, 0.0)
        wanted = viewer_s >= samples_from_s if record.type == "sample" else opening or not record.again
        if wanted and record.type != "end":
            yield Arrival(record.node, _masked(decode(record.line)), viewer_s)


def _masked(message: Message) -> Message:
    """An older recorder masked less, and a report is made to be shared."""
    if isinstance(message, Event) and message.kind == "start":
        return structs.replace(message, text=without_secrets([message.text])[0])
    if isinstance(message, Layout) and message.processes:
        processes = tuple(
            structs.replace(process, command=without_secrets(process.command))
            for process in message.processes.processes
        )
        return structs.replace(message, processes=structs.replace(message.processes, processes=processes))
    return message
