"""Finds the user's program and executes it, with the errors and statuses of a shell."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
from collections.abc import Mapping, Sequence

from nvtop_py.errors import UserError

TYPE_CHECKING = False  # `wrap` imports this in every rank, and `typing` and `signal` take milliseconds
if TYPE_CHECKING:
    from typing import NoReturn

# A shell's statuses for these two.
NOT_FOUND = 127
NOT_RUNNABLE = 126


def find_program(name: str, environment: Mapping[str, str]) -> str:
    paths = (
        [name] if "/" in name else [os.path.join(path or ".", name) for path in os.get_exec_path(environment)]
    )
    for path in paths:
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    if found := next(filter(os.path.exists, paths), None):
        cause = "it is a folder" if os.path.isdir(found) else "it is not executable; try chmod +x"
        raise UserError(f"cannot run '{found}': {cause}", NOT_RUNNABLE)
    if " " in name:
        cause = "no such program; give its arguments as words of their own, or use sh -c '...'"
    elif "=" in name:
        cause = "no such program; set variables before nvtop-py, or put 'env' in front"
    elif "/" not in name:
        cause = f"it is not on PATH; try ./{name}" if os.path.isfile(name) else "it is not on PATH"
    else:
        cause = "no such file"
    raise UserError(f"cannot run '{name}': {cause}", NOT_FOUND)


def exec_program(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    path = find_program(command[0], environment)
    # Python ignores these two for its own sake, and an ignored signal stays so across exec.
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
    try:
        try:
            os.execve(path, list(command), environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC or _is_binary(path):
                raise
        os.execve("/bin/sh", ["sh", path, *command[1:]], environment)
    except OSError as error:
        cause = error.strerror
        if error.errno == errno.ENOENT:
            cause = "its interpreter is missing; check its first line, also for a Windows line ending"
        raise UserError(f"cannot run '{path}': {cause}", NOT_RUNNABLE) from None


def shell_status(wait_status: int) -> int:
    """The exit status, or 128 and the number of the signal."""
    code = os.waitstatus_to_exitcode(wait_status)
    return 128 - code if code < 0 else code


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(128)
