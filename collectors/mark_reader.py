"""Receives the marks that this user's programs set with `nvtop_py.mark`."""

import contextlib
import errno
import os
import select
from collections.abc import Iterable

from msgspec import structs

from nvtop_py.collectors.processes.live_process import account
from nvtop_py.core.marks import MAX_CHARACTERS, PIPE_FLAGS, list_pipes, pipe_folder
from nvtop_py.model.messages import Event, mark_form
from nvtop_py.model.processes import ProcessInfo

MAX_PER_TICK = 32
MAX_COUNTED = 4096  # forms of mark, over all processes; the oldest are forgotten
_PIPE_BYTES = 2**16  # what Linux gives a pipe


class MarkReader:
    """Where it cannot have a pipe, it gets no marks."""

    def __init__(self) -> None:
        self._pipe: int | None = None
        self._counts: dict[tuple[int, str], int] = {}
        name = os.urandom(8).hex()
        self._path, hidden = f"{pipe_folder()}/{name}", f"{pipe_folder()}/.{name}"
        with contextlib.suppress(OSError):
            os.makedirs(pipe_folder(), 0o700, exist_ok=True)
            for path in list_pipes():
                _remove_if_unread(path)
            # It gets its name only once it has a reader, or another collector might remove it.
            os.mkfifo(hidden, 0o600)
            self._pipe = os.open(hidden, os.O_RDWR | PIPE_FLAGS)
            os.rename(hidden, self._path)

    def read(self, processes: Iterable[ProcessInfo]) -> list[Event]:
        """Of a job's equal marks, keeps that of the lowest pid: a step needs the counts of one process."""
        try:
            data = b"" if self._pipe is None else os.read(self._pipe, _PIPE_BYTES)
        except OSError:  # the pipe is empty
            return []
        marks: dict[tuple[str, str | int | None, str], Event] = {}
        user = account(os.geteuid())[0]
        jobs = {process.pid: process.job or process.pid for process in processes}
        for line in data.decode(errors="replace").split("\n"):
            with contextlib.suppress(ValueError):
                wall_us, digits, run, text = line.split("\t", 3)
                wall_s, pid = abs(int(wall_us[:16])) / 1e6, int(digits[:9])
                run, text = run[:64], text[:MAX_CHARACTERS]
                counter, key = (pid, mark_form(text)), (run, jobs.get(pid), text)
                count = self._counts[counter] = self._counts.pop(counter, 0) + 1
                if key not in marks or pid < (marks[key].code or 0):
                    marks[key] = Event(
                        "mark", wall_s, text, code=pid, run=run or None, user=user, count=count
                    )
        if len(self._counts) > MAX_COUNTED:
            self._counts = dict(list(self._counts.items())[-MAX_COUNTED:])
        kept = list(marks.values())
        kept, dropped = kept[:MAX_PER_TICK], kept[MAX_PER_TICK:]
        if dropped:
            # Marks that met a full pipe never came, so nobody can count them.
            at_least = "at least " if len(data) > _PIPE_BYTES - 4 * select.PIPE_BUF else ""
            text = f"({at_least}{len(dropped):,} more, past the limit of {MAX_PER_TICK} marks in a sample)"
            kept.append(structs.replace(dropped[0], text=text, count=None))
        return kept

    def close(self) -> None:
        if self._pipe is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            os.close(self._pipe)
            self._pipe = None


def _remove_if_unread(path: str) -> None:
    """A collector that was killed leaves its pipe."""
    try:
        os.close(os.open(path, os.O_WRONLY | PIPE_FLAGS))
    except OSError as error:
        if error.errno == errno.ENXIO:
            with contextlib.suppress(OSError):
                os.unlink(path)
