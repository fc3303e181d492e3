"""The job's output that has not reached the terminal yet."""

import os
import tempfile

# Past this the screen closes: the temporary folder may be in memory, and all of it is printed in the end.
MAX_BYTES = 256 * 2**20
_MAX_SHOWN_BYTES = 128 * 1024


class Spool:
    """A file without a name, so nothing is left behind however `run` ends. The screen follows its end."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="nvtop-py-", buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self.problem: str | None = None  # why it can take no more
        self._written = self._delivered = self._shown = 0
        self._overflow = b""  # what comes after the file

    def __len__(self) -> int:
        return self._written - self._delivered + len(self._overflow)

    def keep(self, data: bytes) -> None:
        try:
            while data and not self.problem:
                count = os.pwrite(self.descriptor, data, self._written)
                self._written, data = self._written + count, data[count:]
        except OSError as error:
            self.problem = f"the job's output cannot be kept in {tempfile.gettempdir()} ({error.strerror})"
        if self._written > MAX_BYTES:
            self.problem = f"the job has printed over {MAX_BYTES >> 20} MiB"
        self.hold(data)

    def hold(self, data: bytes) -> None:
        """In memory only, for output that is on its way."""
        self._overflow += data

    def read_new(self) -> bytes:
        """For the screen's process: what was added since the last call, or only the end of a flood."""
        start = max(self._shown, os.fstat(self.descriptor).st_size - _MAX_SHOWN_BYTES)
        data = os.pread(self.descriptor, _MAX_SHOWN_BYTES, start)
        self._shown = start + len(data)
        return data

    def peek(self, max_bytes: int) -> bytes:
        if self._delivered < self._written:
            return os.pread(self.descriptor, min(max_bytes, self._written - self._delivered), self._delivered)
        return self._overflow[:max_bytes]

    def drop(self, count: int) -> None:
        from_file = min(count, self._written - self._delivered)
        self._delivered += from_file
        self._overflow = self._overflow[count - from_file :]
        if from_file and self._delivered == self._written:
            self._file.truncate(0)
