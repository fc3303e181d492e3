"""From a recording's bytes to its lines, in bounded memory whatever the bytes are."""

import codecs
from collections.abc import Iterable, Iterator

import zstandard

from nvtop_py.model.encoding import BadMessage, LineSplitter

# zstd's decompressor takes no limit on its output, but a kilobyte yields 32 MiB at most.
_FEED_BYTES = 1024
_PIECE_BYTES = 2**18
_MOST_BLANK_LINES = 10_000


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


def as_utf8(blocks: Iterable[bytes], head: bytes) -> Iterator[bytes]:
    """An uncompressed copy may have passed through an editor or PowerShell."""
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for text in codecs.iterdecode(blocks, "utf-16" if wide else "utf-8-sig", "replace"):
        yield text.encode()


def lines_of(pieces: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Each line that is not blank, and whether it ended in a newline."""
    splitter = LineSplitter()
    blank = 0
    for piece in pieces:
        for line in splitter.feed(piece):
            blank = blank + 1 if not line or line.isspace() else 0
            if blank > _MOST_BLANK_LINES:
                raise BadMessage(f"more than {_MOST_BLANK_LINES:,} blank lines in a row")
            if not blank:
                yield line, True
    if rest := splitter.feed(b"\n")[0].strip():
        yield rest, False
