"""`nvtop_py.mark`. Each collector keeps a named pipe in its user's folder, and a mark is a write to each.

A job imports this file, so it imports only what Python has already loaded.
"""

import os
import stat
import time

MAX_CHARACTERS = 200  # so that a mark fits one atomic write
PIPE_FLAGS = os.O_NONBLOCK | os.O_NOFOLLOW


def mark(text: str) -> None:
    """Puts a named moment on the timeline of whoever is watching. It never waits and never fails."""
    try:
        paths = list_pipes()
    except OSError:
        return
    try:
        words = str(text)[:MAX_CHARACTERS]
    except Exception:  # a label must never end the job
        words = f"<{type(text).__name__[:100]}>"
    run = os.environ.get("NVTOP_PY_RUN", "")[:64]
    line = f"{time.time_ns() // 1000}\t{os.getpid()}\t{run}\t{words}"
    for path in paths:
        try:
            pipe = os.open(path, os.O_WRONLY | PIPE_FLAGS)
            try:
                os.write(pipe, line.replace("\n", " ").encode(errors="replace") + b"\n")
            finally:
                os.close(pipe)
        except OSError:  # its collector has ended, or the pipe is full
            continue


def pipe_folder() -> str:
    return f"/dev/shm/nvtop-marks-{os.geteuid()}"


def list_pipes() -> list[str]:
    """Raises `OSError` if there is no folder, or if another user has made it."""
    folder = pipe_folder()
    status = os.lstat(folder)
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(folder)
    return [f"{folder}/{name}" for name in os.listdir(folder) if name[0] != "."]
