"""Why the probe in a process cannot make its file, as far as /proc shows it."""

import contextlib
import os

from nvtop_py.collectors.probes import FOLDER_VARIABLE, SHARED_MEMORY
from nvtop_py.collectors.processes import proc_files

# A probe's file takes up to about this much.
MIN_FREE_BYTES = 2**20


def why_probe_cannot_write(pid: int) -> str | None:
    status = proc_files.read_status(pid)
    environment = proc_files.parse_environment(proc_files.read(pid, "environ")) or {}
    folder = environment.get(FOLDER_VARIABLE) or SHARED_MEMORY
    path = f"/proc/{pid}/root{folder}"
    # The job chooses the path, and another file system could hang.
    with contextlib.suppress(OSError):
        if status and folder.startswith(SHARED_MEMORY):
            facts, space = os.stat(path), os.statvfs(path)
            if status.uid not in (0, facts.st_uid) and not facts.st_mode & 0o002:
                return f"runs as user {status.uid}, who may not write to its folder: see docs/containers.md"
            if space.f_blocks and space.f_bavail * space.f_frsize < MIN_FREE_BYTES:
                return f"has no room for its file, since {SHARED_MEMORY} is full: free some"
    return None
