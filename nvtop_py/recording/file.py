"""The file that a recorder writes. `run` opens it before the job starts, so this imports nothing heavy."""

import contextlib
import errno
import fcntl
import os
import stat
from collections import deque

from nvtop_py.core.errors import UserError
from nvtop_py.core.files import open_private
from nvtop_py.recording.index import CHUNKS_PER_INDEX, Chunk, index_frame, report_frame

SUFFIX = ".jsonl.zst"
# How much may wait in memory for a full disk to have room again.
MAX_WAITING_BYTES = 16 * 2**20


def _open(path: str, overwrite: bool) -> int:
    """Gives a descriptor for writing. A pipe or device loses nothing by that, so it needs no `overwrite`."""
    special = os.path.exists(path) and not os.path.isfile(path)
    # Without O_NONBLOCK, a pipe that nobody reads would keep the job from starting.
    flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK
    try:
        descriptor = open_private(path, flags if overwrite or special else flags | os.O_EXCL)
    except FileExistsError:
        raise UserError(f"{path} exists; choose another name, or add --overwrite") from None
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; name a file in a folder of yours") from None
    os.set_blocking(descriptor, True)
    return descriptor


def _lock(path: str, descriptor: int) -> None:
    """The lock passes to a forked child, and ends when the last process closes the file or is killed."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UserError(f"another recorder is writing {path}; choose another name, or stop it") from None
    except OSError:
        pass  # Lustre and NFS can be mounted without locks


class RecordingFile:
    """Opening checks and locks the file. An old one is emptied only by the first `append`.

    What a full disk refuses waits for the next `append`. Any other failure ends the writing and sets
    `problem`. Nothing is raised, since the monitoring goes on.
    """

    def __init__(self, path: str, overwrite: bool = False) -> None:
        self.path = path
        self.problem: str | None = None
        self.size_bytes = 0
        self.no_room: OSError | None = None  # set while data waits for room
        self._waiting = bytearray()
        self._created = not os.path.lexists(path)
        self.descriptor = _open(path, overwrite)
        self._regular = stat.S_ISREG(os.fstat(self.descriptor).st_mode)
        if self._regular:
            _lock(path, self.descriptor)
        self.replaces_old = self._regular and os.fstat(self.descriptor).st_size > 0
        self._chunks: deque[Chunk] = deque(maxlen=CHUNKS_PER_INDEX)

    def begin_chunk(self, at_s: float) -> None:
        if offset := self.size_bytes + len(self._waiting):
            self._chunks.append(Chunk(at_s, offset))
            self.append(index_frame(self._chunks))

    def add_report(self, report: bytes) -> None:
        self.append(report_frame(report, self.size_bytes + len(self._waiting)))

    def append(self, data: bytes) -> None:
        if self.problem:
            return
        self._waiting += data
        try:
            if self._waiting and self._regular and not self.size_bytes:
                os.ftruncate(self.descriptor, 0)
            while self._waiting:
                written = os.write(self.descriptor, self._waiting)
                self.size_bytes += written
                del self._waiting[:written]
            self.no_room = None
        except OSError as error:
            may_pass = self._regular and error.errno in (errno.ENOSPC, errno.EDQUOT)
            if may_pass and len(self._waiting) <= MAX_WAITING_BYTES:
                self.no_room = error
            else:
                self._stop(error)

    def close(self) -> None:
        if self.no_room:
            self._stop(self.no_room)
        try:
            os.close(self.descriptor)  # NFS may report a full quota only now
        except OSError as error:
            self._stop(error)

    def discard(self) -> None:
        """Close a file that was not used after all, and remove it if it was created here."""
        if self._created and not self.size_bytes:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
        self.close()

    def _stop(self, error: OSError) -> None:
        self.no_room = None
        self.problem = self.problem or (
            f"stopped recording to {self.path}: {error.strerror}; what was written until then can be read"
        )
