"""Where each chunk of a recording starts.

A chunk is a zstd frame that can be read alone. Before every chunk but the first is a skippable
frame, which zstd ignores, that lists that chunk and the hour before it. Nothing is written at the
end, so the file of a killed recorder seeks like any other.
"""

import struct
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

CHUNKS_PER_INDEX = 61

_MAGIC = 0x184D2A5E
_HEADER = struct.Struct("<II")  # magic, length of the rest
_SIGNATURE = b"nvtop-py index 1"
_ENTRY = struct.Struct("<dQ")
_SEARCH_BYTES = 2**20

ReadAt = Callable[[int, int], bytes]  # offset, length


class Chunk(NamedTuple):
    at_s: float
    offset: int  # of its index frame


def index_frame(chunks: Sequence[Chunk]) -> bytes:
    body = _SIGNATURE + b"".join(_ENTRY.pack(*chunk) for chunk in chunks)
    return _HEADER.pack(_MAGIC, len(body)) + body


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
