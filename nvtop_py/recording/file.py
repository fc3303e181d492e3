"""The file that a recorder writes. `run` opens it before the job starts, so this imports nothing heavy."""

import os
import stat
from collections import deque

from nvtop_py.errors import UserError
from nvtop_py.recording.index import CHUNKS_PER_INDEX, Chunk, index_frame

SUFFIX = ".jsonl.zst"


def _create(path: str, overwrite: bool) -> int:
    """A descriptor for writing. A pipe or device loses nothing by that, so it needs no `overwrite`."""
    try:
        kind = stat.S_IFMT(os.stat(path).st_mode)
    except OSError:
        kind = stat.S_IFREG
    fresh = kind == stat.S_IFREG and not overwrite
    try:
        # Without O_NONBLOCK, a pipe that nobody reads would keep the job from starting.
        file = os.open(
            path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | (os.O_EXCL if fresh else os.O_TRUNC), 0o666
        )
    except FileExistsError:
        raise UserError(f"{path} exists; choose another name, or add --overwrite") from None
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; name a file in a folder of yours") from None
    os.set_blocking(file, True)
    return file


class RecordingFile:
    """A full disk ends the writing and sets `problem`. It raises nothing, since the watching goes on."""

    def __init__(self, path: str, overwrite: bool = False) -> None:
        self.path = path
        self.problem: str | None = None
        self.size_bytes = 0
        self.descriptor = _create(path, overwrite)
        self._chunks: deque[Chunk] = deque(maxlen=CHUNKS_PER_INDEX)

    def begin_chunk(self, at_s: float) -> None:
        if self.size_bytes:
            self._chunks.append(Chunk(at_s, self.size_bytes))
            self.append(index_frame(self._chunks))

    def append(self, data: bytes) -> None:
        try:
            while data and not self.problem:
                written = os.write(self.descriptor, data)
                self.size_bytes += written
                data = data[written:]
        except OSError as error:
            self._stop(error)

    def close(self) -> None:
        try:
            os.close(self.descriptor)  # NFS may report a full quota only now
        except OSError as error:
            self._stop(error)

    def _stop(self, error: OSError) -> None:
        self.problem = self.problem or (
            f"stopped recording to {self.path}: {error.strerror}; what was written until then can be read"
        )
