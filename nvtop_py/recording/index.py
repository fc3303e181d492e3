"""Where each chapter of a recording starts.

A chapter is a zstd frame that can be read alone. Before every chapter but the first stands a skippable
frame, which zstd passes over, that lists that chapter and the hour before it. Nothing is written at the
end, so the file of a killed recorder seeks like any other.
"""

import struct
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

CHAPTERS_LISTED = 61

_MAGIC = 0x184D2A5E
_HEADER = struct.Struct("<II")  # magic, length of the rest
_SIGNATURE = b"nvtop-py index 1"
_ENTRY = struct.Struct("<dQ")
_SEARCH_BYTES = 2**20

ReadAt = Callable[[int, int], bytes]  # offset, length


class Chapter(NamedTuple):
    at_s: float
    offset: int  # of its index frame


def index_frame(chapters: Sequence[Chapter]) -> bytes:
    body = _SIGNATURE + b"".join(_ENTRY.pack(*chapter) for chapter in chapters)
    return _HEADER.pack(_MAGIC, len(body)) + body


def indexed_chapters(read_at: ReadAt, size: int) -> list[Chapter]:
    """Every chapter but the first, in order. A day takes 24 small reads after the search for the last."""
    chapters = _last_index(read_at, size)
    while chapters and len(earlier := _index_at(read_at, chapters[0].offset)) > 1:
        chapters = earlier[:-1] + chapters
    return chapters


def _last_index(read_at: ReadAt, size: int) -> list[Chapter]:
    for start in reversed(range(0, size, _SEARCH_BYTES)):
        block = read_at(start, _SEARCH_BYTES + len(_SIGNATURE) - 1)
        found = len(block)
        while (found := block.rfind(_SIGNATURE, 0, found)) >= 0:
            if chapters := _index_at(read_at, max(start + found - _HEADER.size, 0)):
                return chapters
    return []


def _index_at(read_at: ReadAt, offset: int) -> list[Chapter]:
    """Empty unless a whole index stands there that names its own place."""
    first_entry = _HEADER.size + len(_SIGNATURE)
    data = read_at(offset, first_entry + CHAPTERS_LISTED * _ENTRY.size)
    if data[_HEADER.size : first_entry] != _SIGNATURE:
        return []
    magic, length = _HEADER.unpack_from(data)
    entries = data[first_entry : _HEADER.size + length]
    if magic != _MAGIC or len(entries) != length - len(_SIGNATURE) or len(entries) % _ENTRY.size:
        return []
    chapters = [Chapter(*entry) for entry in _ENTRY.iter_unpack(entries)]
    ordered = all(a.at_s < b.at_s and a.offset < b.offset for a, b in pairwise(chapters))
    return chapters if chapters and ordered and chapters[-1].offset == offset else []
