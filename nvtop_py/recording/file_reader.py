"""One file of a recording, opened for reading."""

import contextlib
import os
import shlex
import stat
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path

from nvtop_py import __version__
from nvtop_py.core.errors import UserError
from nvtop_py.core.files import decoded_blocks
from nvtop_py.model.encoding import BadMessage
from nvtop_py.model.messages import FORMAT
from nvtop_py.recording.index import Chunk, indexed_chunks, report_at_end
from nvtop_py.recording.parsing import (
    CutOff,
    NewerFormat,
    Record,
    arrivals_of,
    decompressed,
    is_compressed,
    lines_of,
    records_of,
)
from nvtop_py.transport.stream import Arrival

# A hello packs into one byte, and each node costs the viewer tens of kilobytes.
MAX_NODES = 8192
MAX_NAME_CHARACTERS = 1024

_BLOCK_BYTES = 2**16
_MAKE_ONE = "'nvtop-py record FILE' makes one"


class NoRecording(UserError):
    """The file is empty, or something else. In a folder, such a file is skipped."""


class FileReader:
    """Opening reads the first sample and the last chunk. Times are the file's own.

    `nodes` gathers the names that have been read. The files of a folder share it, and so share the limit.
    """

    def __init__(self, path: Path, nodes: set[str]) -> None:
        self.path = path
        self._nodes = nodes
        self._size = self._regular_size()
        self._head = self._read_at(0, 4)
        self._chunks = [Chunk(0.0, 0)]
        self._reached_s = 0.0
        self.start_s, self.node = self._read_start()
        if is_compressed(self._head):
            self._chunks += indexed_chunks(self._read_at, self._size)
        self.end_s, self.cut = self._read_end()

    def read(self, from_s: float, origin_s: float) -> Iterator[Arrival]:
        """From the chunk that holds `from_s`, without the samples before. Times count from `origin_s`."""
        with self._as_user_error(), contextlib.suppress(CutOff):
            yield from arrivals_of(self._records(self._chunk_at(from_s + origin_s)), from_s, origin_s)

    def saved_report(self) -> bytes:
        return report_at_end(self._read_at, self._size)

    def verify(self) -> None:
        """Check the frames' checksums, which come only after a minute of data that may already be wrong."""
        for chunk, following in zip(self._chunks, self._chunks[1:], strict=False):
            self._reached_s = chunk.at_s
            with self._as_user_error():
                try:
                    for _ in decompressed(self._blocks(chunk.offset, following.offset)):
                        pass
                except CutOff:
                    raise BadMessage("a frame does not end") from None

    def _read_start(self) -> tuple[float, str]:
        start_s = 0.0
        recognised = False
        with self._as_user_error(), contextlib.suppress(CutOff):
            try:
                for record in self._records(self._chunks[0]):
                    start_s, recognised = start_s or record.at_s, True
                    if record.type == "sample":
                        return start_s, record.node
            except BadMessage as error:
                if recognised:
                    raise
                verdict = "is damaged, or is" if is_compressed(self._head) else "is"
                raise NoRecording(
                    f"{self.path} {verdict} no nvtop-py recording ({error}); {_MAKE_ONE}"
                ) from None
        state = "ends before its first sample" if self._size else "is empty"
        raise NoRecording(f"{self.path} {state}; record for longer, and see that the disk has room")

    def _read_end(self) -> tuple[float, bool]:
        end_s, closed = max(self.start_s, self._chunks[-1].at_s), False
        with self._as_user_error():
            try:
                for record in self._records(self._chunks[-1]):
                    end_s, closed = record.at_s, record.type == "end"
            except CutOff:
                closed = False
        return end_s, not closed

    def _chunk_at(self, at_s: float) -> Chunk:
        return self._chunks[max(bisect_right(self._chunks, at_s, key=lambda chunk: chunk.at_s) - 1, 0)]

    def _records(self, chunk: Chunk) -> Iterator[Record]:
        self._reached_s = chunk.at_s
        blocks = self._blocks(chunk.offset, self._size)
        # An uncompressed copy may have passed through an editor or PowerShell.
        compressed = is_compressed(self._head)
        pieces = decompressed(blocks) if compressed else map(str.encode, decoded_blocks(blocks))
        for number, record in enumerate(records_of(lines_of(pieces))):
            # An index has no checksum, and a wrong time in it would skip a chunk unnoticed.
            if number == 0 and chunk.offset and abs(record.at_s - chunk.at_s) > 0.001:
                raise BadMessage("its index has a wrong time")
            self._reached_s = record.at_s
            if record.node not in self._nodes:
                self._add_node(record.node)
            yield record

    def _add_node(self, name: str) -> None:
        if len(name) > MAX_NAME_CHARACTERS:
            raise BadMessage(f"a node's name is longer than the limit of {MAX_NAME_CHARACTERS:,} characters")
        if len(self._nodes) >= MAX_NODES:
            raise UserError(f"{self.path} passes the limit of {MAX_NODES:,} nodes in one recording")
        self._nodes.add(name)

    def _blocks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, _BLOCK_BYTES):
            yield self._read_at(offset, min(_BLOCK_BYTES, end - offset))

    def _read_at(self, offset: int, length: int) -> bytes:
        # No descriptor is kept: a folder may hold more files than a process may have open.
        with self._as_user_error(), self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)

    def _regular_size(self) -> int:
        with self._as_user_error():
            status = self.path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise NoRecording(
                f"{self.path} is a pipe or a device, which cannot seek; save it to a file first"
            )
        return status.st_size

    @contextlib.contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        except NewerFormat as newer:
            raise UserError(
                f"{self.path} has the newer format version {newer}, and nvtop-py {__version__} reads"
                f" up to {FORMAT}; upgrade nvtop-py"
            ) from None
        except BadMessage as error:
            good_bytes = self._chunk_at(self._reached_s).offset
            remedy = (
                f"`head -c {good_bytes} {shlex.quote(str(self.path))} > part.zst` saves the minutes before"
                if good_bytes
                else "copy it again from where it was recorded"
            )
            raise UserError(f"{self.path} is damaged ({error}); {remedy}") from None
