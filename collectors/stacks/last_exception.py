"""Tells which exception ended a Python rank that now waits in MPI_Finalize.

The interpreter is gone by then, so only its traceback tells, and only if that went to a file.
"""

import os
import re
from contextlib import suppress

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.settings import open_file_of
from nvtop_py.model.stacks import Frame, Raised

TAIL_BYTES = 8192
MAX_LATER_CHARACTERS = 2000  # a traceback further back may be an earlier run's
# From the rank up to its launcher, which passes the rank's errors on to its own.
MAX_GENERATIONS = 4
# The innermost frame and the exception's type. Its message holds values, and is never taken.
_LAST_FRAME = re.compile(
    r'^  File "(?P<file>[^"\n]+)", line (?P<line>\d{1,9}), in (?P<function>\S+)\n(?:    .*\n)*'
    r"(?P<type>[A-Za-z_][\w.]{0,80})(?::|$)",
    re.MULTILINE,
)


def last_exception(pid: int, program: str) -> Raised | None:
    """It counts only if the traceback is near the end of the file, and names the rank's script."""
    status, writer = proc_files.read_status(pid), pid
    for _ in range(MAX_GENERATIONS):
        with suppress(OSError):
            path = os.readlink(f"/proc/{writer}/fd/2")
            if status and path.startswith("/") and (file := open_file_of(writer, status.uid, path)):
                with file:
                    file.seek(max(os.fstat(file.fileno()).st_size - TAIL_BYTES, 0))
                    text = proc_files.text_of(file.read(TAIL_BYTES)).rpartition("Traceback (most recent")[2]
                if not (found := _LAST_FRAME.search(text)) or f'{program}"' not in text:
                    return None
                if len(text) - found.end() > MAX_LATER_CHARACTERS:
                    return None
                return Raised(found["type"], Frame(found["function"], found["file"], int(found["line"])))
        writer = stat.parent if (stat := proc_files.read_stat(writer)) else 0
    return None
