"""The system call that a thread sleeps in, and its file, from /proc. The thread is not disturbed."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.connections import open_files
from nvtop_py.collectors.ranks.perf_events import MACHINE
from nvtop_py.model.stacks import Activity

_DESCRIPTOR, _PATH, _SECOND_PATH = range(3)
# Name: its number on x86-64 and on aarch64, and how its arguments name a file.
_CALLS = {
    "read": (0, 63, _DESCRIPTOR), "write": (1, 64, _DESCRIPTOR), "close": (3, 57, _DESCRIPTOR),
    "pread": (17, 67, _DESCRIPTOR), "pwrite": (18, 68, _DESCRIPTOR),
    "readv": (19, 65, _DESCRIPTOR), "writev": (20, 66, _DESCRIPTOR),
    "fsync": (74, 82, _DESCRIPTOR), "fdatasync": (75, 83, _DESCRIPTOR), "getdents": (217, 61, _DESCRIPTOR),
    "flock": (73, 32, _DESCRIPTOR), "fcntl": (72, 25, _DESCRIPTOR), "ioctl": (16, 29, _DESCRIPTOR),
    "open": (2, None, _PATH), "stat": (4, None, _PATH), "rename": (82, None, _PATH),
    "unlink": (87, None, _PATH), "mkdir": (83, None, _PATH),
    "openat": (257, 56, _SECOND_PATH), "fstatat": (262, 79, _SECOND_PATH), "statx": (332, 291, _SECOND_PATH),
    "poll": (7, None, None), "ppoll": (271, 73, None), "select": (23, None, None), "pselect": (270, 72, None),
    "epoll_wait": (232, None, None), "epoll_pwait": (281, 22, None),
    "accept": (43, 202, None), "accept4": (288, 242, None),
    "recvfrom": (45, 207, None), "recvmsg": (47, 212, None),
    "futex": (202, 98, None), "nanosleep": (35, 101, None), "clock_nanosleep": (230, 115, None),
    "wait4": (61, 260, None), "waitid": (247, 95, None), "pause": (34, None, None),
}  # fmt: skip
_BY_NUMBER = {row[0 if MACHINE == "x86_64" else 1]: (name, row[2]) for name, row in _CALLS.items()}
_AWAITS_INPUT = re.compile(r"p?poll|p?select|epoll|accept|recv")
_INPUT_FILE = re.compile(r"socket:|/dev/(pts|tty)")
# A named pipe has a path like any file. Only the kernel function that it sleeps in gives it away.
_IN_A_PIPE = re.compile(rb"pipe|fifo|wait_for_partner")
_WCHANS = (
    ("pipe_write", "write"), ("pipe_read|pipe_wait", "read"), ("wait_for_partner|fifo_open", "open"),
    ("locks_|flock|fcntl_setlk", "flock"), ("futex", "futex"), ("nanosleep", "nanosleep"),
    ("poll|select", "poll"), ("^do_wait$", "wait4"),
)  # fmt: skip
MAX_PATH_BYTES = 512


class SleepingCall(NamedTuple):
    name: str | None  # None: a call that the table lacks, or no call, as in a page fault
    file: str | None
    stack_pointer: int
    address: int


def sleeping_call(pid: int) -> SleepingCall | None:
    """Returns None while the thread is awake. Raises OSError if it is gone, or if we may not debug it."""
    with open(f"/proc/{pid}/syscall", "rb", buffering=0) as file:
        words = file.read(256).split()
    if len(words) < 3:
        return None
    name, kind = _BY_NUMBER.get(int(words[0]), (None, None))
    *arguments, stack_pointer, address = (int(word, 16) for word in words[1:])
    path = None
    with suppress(OSError, OverflowError):
        if kind == _DESCRIPTOR:
            path = os.readlink(f"/proc/{pid}/fd/{arguments[0]}".encode())
        elif kind is not None:
            path = _string_at(pid, arguments[0 if kind == _PATH else 1])
    return SleepingCall(
        name, proc_files.text_of(path[:MAX_PATH_BYTES]) if path else None, stack_pointer, address
    )


def call_by_wchan(tid: int) -> SleepingCall | None:
    """Where we may not debug a thread, the kernel function that it sleeps in still tells the kind of call."""
    function = proc_files.text_of(proc_files.read(tid, "wchan", 128) or b"")
    if (name := next((name for pattern, name in _WCHANS if re.search(pattern, function)), None)) is None:
        return None
    # Its standard streams aside, a process with one pipe can only be waiting on that one.
    files = {file for descriptor, file in open_files(tid).items() if int(descriptor) > 2}
    pipes = [file for file in files if file.startswith("pipe:")]
    if name not in ("read", "write", "open"):
        return SleepingCall(name, None, 0, 0)
    anonymous = name != "open" and len(pipes) == 1 and not any(file.startswith("/") for file in files)
    return SleepingCall(name, pipes[0] if anonymous else "pipe:", 0, 0)


def _string_at(pid: int, address: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), MAX_PATH_BYTES, address).partition(b"\0")[0]


def activity_of(call: SleepingCall, pid: int) -> Activity:
    """The file itself is never touched: on a file system that hangs, we would hang too."""
    if _AWAITS_INPUT.match(call.name or "") or (call.name == "read" and _INPUT_FILE.match(call.file or "")):
        return "input"
    if not call.file or call.name in ("flock", "fcntl") or re.match(r"\w+:|/dev/", call.file):
        return "blocked"
    return "blocked" if in_a_pipe(pid) else "file-io"


def in_a_pipe(tid: int) -> bool:
    return bool(_IN_A_PIPE.search(proc_files.read(tid, "wchan", 128) or b""))
