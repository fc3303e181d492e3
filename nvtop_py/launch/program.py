"""Finds the user's program and executes it, with the errors and statuses of a shell."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
from collections.abc import Iterable, Mapping, Sequence

from nvtop_py.core.errors import UserError

TYPE_CHECKING = False  # `wrap` imports this in every rank, and `typing` and `signal` take milliseconds
if TYPE_CHECKING:
    from typing import NoReturn

# A shell's statuses for these two.
NOT_FOUND = 127
NOT_RUNNABLE = 126
_MISSING_INTERPRETER = "its interpreter is missing; check its first line, also for a Windows line ending"

# Python ignores these two from its start, and does not keep what they were before.
_IGNORED_BY_PYTHON = (_signal.SIGPIPE, _signal.SIGXFSZ)
# These pass on the signals that they ignore. Python, Node.js, Java and mpirun reset them for their children.
_SHELLS_AND_WRAPPERS = (
    "sh",
    "bash",
    "dash",
    "ksh",
    "zsh",
    "csh",
    "tcsh",
    "busybox",
    "time",
    "timeout",
    "xargs",
)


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


def check_interpreter(path: str) -> None:
    """Raises now what `exec_program` would raise for a script that cannot start."""
    first_line = _head(path).partition(b"\n")[0]
    words = first_line[2:].replace(b"\t", b" ").strip(b" ").split(b" ")
    if first_line.startswith(b"#!") and words[0] and not os.path.exists(words[0]):
        raise UserError(f"cannot run '{path}': {_MISSING_INTERPRETER}", NOT_RUNNABLE)


def ignored_by_caller() -> list[int]:
    """Which of SIGPIPE and SIGXFSZ were ignored before Python started, as far as our parent shows it."""
    parent = f"/proc/{os.getppid()}"
    try:
        if os.path.basename(os.readlink(f"{parent}/exe")) not in _SHELLS_AND_WRAPPERS:
            return []
        with open(f"{parent}/status", "rb") as file:
            ignored = next((int(line.split()[1], 16) for line in file if line.startswith(b"SigIgn:")), 0)
    except OSError:
        return []
    return [number for number in _IGNORED_BY_PYTHON if ignored & (1 << (number - 1))]


def exec_program(
    command: Sequence[str], environment: Mapping[str, str], ignored: Iterable[int] = ()
) -> NoReturn:
    """`ignored` are signals that the program must find ignored."""
    path = find_program(command[0], environment)
    for number in _IGNORED_BY_PYTHON:
        _signal.signal(number, _signal.SIG_DFL)
    for number in ignored:
        _signal.signal(number, _signal.SIG_IGN)
    try:
        try:
            os.execve(path, list(command), environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC or b"\0" in _head(path):
                raise
        os.execve("/bin/sh", ["sh", path, *command[1:]], environment)
    except OSError as error:
        cause = _MISSING_INTERPRETER if error.errno == errno.ENOENT else error.strerror
        raise UserError(f"cannot run '{path}': {cause}", NOT_RUNNABLE) from None


def shell_status(wait_status: int) -> int:
    """Returns the exit status, or 128 and the number of the signal."""
    code = os.waitstatus_to_exitcode(wait_status)
    return 128 - code if code < 0 else code


def _head(path: str) -> bytes:
    """As much as the kernel looks at. A program may be executable but not readable."""
    try:
        with open(path, "rb") as file:
            return file.read(256)
    except OSError:
        return b""
