"""Finds what a process that stands still is waiting for: a pipe's other end, or the holder of a lock."""

import glob
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.connections import open_files
from nvtop_py.collectors.stacks.system_calls import SleepingCall, call_by_wchan, in_a_pipe, sleeping_call
from nvtop_py.model.programs import program_name
from nvtop_py.model.secrets import without_secrets
from nvtop_py.model.stacks import Awaited, Holder, Stack

MAX_HOLDERS = 3
# These libraries wait for a lock by trying and sleeping in turn, so no system call names the file.
_POLLS_FOR_A_LOCK = re.compile(r"/(file_baton\.py|filelock/|portalocker/|fasteners/)")


def awaited_by(pid: int, tid: int, python: Sequence[Stack], busy: Mapping[int, bool]) -> Awaited | None:
    """`busy` tells of each process whether it, or one below it, has used the CPU during the sampling."""

    def holders(pids: Iterator[int]) -> tuple[Holder, ...]:
        oldest_first = sorted(set(pids), key=lambda other: (other == pid, other))[:MAX_HOLDERS]
        return tuple(Holder(other, _program(other), busy.get(other, False)) for other in oldest_first)

    library = python[0].frames[0].file if python and python[0].frames else ""
    if _POLLS_FOR_A_LOCK.search(library):
        path = _build_lock(pid) if library.endswith("file_baton.py") else None
        # PyTorch's builder keeps the lock file open for as long as it builds.
        return Awaited("lock", path, holders(other for other, _ in all_open_files().get(path or "", ())))
    with suppress(OSError):
        call = _call(tid)
        if call and call.name in ("flock", "fcntl"):
            return Awaited("lock", call.file, holders(_lock_holders(pid)))
        if call and call.file and call.file != "pipe:" and (call.file.startswith("pipe:") or in_a_pipe(tid)):
            path = call.file if call.file.startswith(("pipe:", "/")) else _absolute(pid, call.file)
            wanted = stat.S_IRUSR if "write" in (call.name or "") else stat.S_IWUSR
            ends = all_open_files().get(path, ())
            return Awaited("pipe", call.file, holders(p for p, link in ends if _mode(link) & wanted))
    return None


def _call(tid: int) -> SleepingCall | None:
    try:
        return sleeping_call(tid)
    except PermissionError:
        return call_by_wchan(tid)


def _program(pid: int) -> str:
    return program_name(without_secrets(proc_files.read_command(pid)))[:80]


def _absolute(pid: int, path: str) -> str:
    return os.path.normpath(os.path.join(os.readlink(f"/proc/{pid}/cwd"), path))


def _mode(link: str) -> int:
    """The permissions of a descriptor's link tell whether it was opened to read or to write."""
    try:
        return os.lstat(link).st_mode
    except OSError:
        return 0


@cache
def all_open_files() -> dict[str, list[tuple[int, str]]]:
    """Gives, for each open file of the processes that we may inspect, their pids and descriptors' links."""
    found: dict[str, list[tuple[int, str]]] = {}
    for pid in proc_files.list_pids():
        for descriptor, name in open_files(pid).items():
            found.setdefault(name, []).append((pid, f"/proc/{pid}/fd/{descriptor}"))
    return found


def _lock_holders(pid: int) -> Iterator[int]:
    """/proc/locks lists each lock with its waiters after it, which have its number and an arrow."""
    rows = [line.split() for line in (proc_files.read(".", "locks") or b"").splitlines()]
    numbers = {row[0] for row in rows if row[1] == b"->" and row[5] == b"%d" % pid}
    return (int(row[4]) for row in rows if row[0] in numbers and row[1] != b"->" and int(row[4]) > 0)


def _build_lock(pid: int) -> str | None:
    """Gives the lock file in PyTorch's folder of extensions, if there is exactly one."""
    variables = proc_files.parse_environment(proc_files.read(pid, "environ")) or {}
    cache_home = variables.get("XDG_CACHE_HOME") or f"{variables.get('HOME', '')}/.cache"
    folder = variables.get("TORCH_EXTENSIONS_DIR") or f"{cache_home}/torch_extensions"
    root = f"/proc/{pid}/root"
    found = [
        path for depth in ("*", "*/*") for path in glob.glob(f"{root}{glob.escape(folder)}/{depth}/lock")
    ]
    return proc_files.text_of(os.fsencode(found[0].removeprefix(root))) if len(found) == 1 else None
