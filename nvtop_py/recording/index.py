"""Where each chunk of a recording starts, and the report that may follow the last.

A chunk is a zstd frame that can be read alone. Before every chunk but the first is a skippable
frame, which zstd ignores, that lists that chunk and the hour before it. Nothing that a seek needs is
written at the end, so the file of a killed recorder seeks like any other.
"""

import struct
import zlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

CHUNKS_PER_INDEX = 61

_MAGIC = 0x184D2A5E
_HEADER = struct.Struct("<II")  # magic, length of the rest
_SIGNATURE = b"nvtop-py index 1"
_ENTRY = struct.Struct("<dQ")
_SEARCH_BYTES = 2**20
_REPORT_SIGNATURE = b"nvtop-py report 1"
_REPORT_END = struct.Struct(f"<Q{len(_REPORT_SIGNATURE)}s")  # the offset of its frame, and the signature
_MAX_REPORT_BYTES = 64 * 2**20

ReadAt = Callable[[int, int], bytes]  # offset, length


class Chunk(NamedTuple):
    at_s: float
    offset: int  # of its index frame


def index_frame(chunks: Sequence[Chunk]) -> bytes:
    return _skippable(_SIGNATURE + b"".join(_ENTRY.pack(*chunk) for chunk in chunks))


def report_frame(report: bytes, offset: int) -> bytes:
    return _skippable(zlib.compress(report) + _REPORT_END.pack(offset, _REPORT_SIGNATURE))


def _skippable(body: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, len(body)) + body


def report_at_end(read_at: ReadAt, size: int) -> bytes:
    """It is empty unless a sound one lies where it was written, and so in files that were joined."""
    last = read_at(max(size - _REPORT_END.size, 0), _REPORT_END.size)
    offset = _REPORT_END.unpack(last.rjust(_REPORT_END.size))[0]
    if not (last.endswith(_REPORT_SIGNATURE) and 0 < size - offset <= _MAX_REPORT_BYTES):
        return b""
    frame, packed = read_at(offset, size - offset), zlib.decompressobj()
    if frame != _skippable(body := frame[_HEADER.size :]):
        return b""
    try:
        report = packed.decompress(body, _MAX_REPORT_BYTES)
    except zlib.error:
        return b""
    return report if packed.eof else b""


def indexed_chunks(read_at: ReadAt, size: int) -> list[Chunk]:
    """Gives every chunk but the first, in order. A day takes 24 small reads after the search for the last."""
    chunks = _last_index(read_at, size)
    while chunks and len(earlier := _index_at(read_at, chunks[0].offset)) > 1:
        chunks = earlier[:-1] + chunks
    return chunks


def _last_index(read_at: ReadAt, size: int) -> list[Chunk]:
    for start in reversed(range(0, size, _SEARCH_BYTES)):
        block = read_at(start, _SEARCH_BYTES + len(_SIGNATURE) - 1)
        found = len(block)
        while (found := block.rfind(_SIGNATURE, 0, found)) >= 0:
            if chunks := _index_at(read_at, max(start + found - _HEADER.size, 0)):
                return chunks
    return []


def _index_at(read_at: ReadAt, offset: int) -> list[Chunk]:
    """Empty unless there is a complete index at `offset` whose last entry is `offset`."""
    first_entry = _HEADER.size + len(_SIGNATURE)
    data = read_at(offset, first_entry + CHUNKS_PER_INDEX * _ENTRY.size)
    if data[_HEADER.size : first_entry] != _SIGNATURE:
        return []
    magic, length = _HEADER.unpack_from(data)
    entries = data[first_entry : _HEADER.size + length]
    if magic != _MAGIC or len(entries) != length - len(_SIGNATURE) or len(entries) % _ENTRY.size:
        return []
    chunks = [Chunk(*entry) for entry in _ENTRY.iter_unpack(entries)]
    ordered = all(a.at_s < b.at_s and a.offset < b.offset for a, b in pairwise(chunks))
    return chunks if chunks and ordered and chunks[-1].offset == offset else []
