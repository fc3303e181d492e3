"""Notes when and how each probed process ends, between a collector's ticks.

When one rank dies, its launcher kills the others within milliseconds, so a tick cannot tell which was first.
The kernel can, in two ways, and whichever comes first counts:

- inotify reports that the process's probe file was closed. That happens before the launcher sees its pipes
  close, but not while a forked child still has the file.
- A pidfd reports that the process is gone. That can be after the launcher has acted on the closed pipes.
"""

import contextlib
import ctypes
import fcntl
import os
import resource
import select
import struct
import threading
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass

from nvtop_py.collectors.probe_files import KEEP_S, pid_in_name
from nvtop_py.collectors.processes import proc_files
from nvtop_py.core.polling import readable

MAX_PROCESSES = 4096

_LIBC = ctypes.CDLL(None)
_IN_CLOSE_WRITE, _IN_CREATE = 0x8, 0x100
_INOTIFY_EVENT = struct.Struct("iIII")  # watch, mask, cookie, and the length of the name that follows
_PIDFD_OPEN = 434  # the system call: a Python that was built for old kernels has no os.pidfd_open
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 0x8
_PIDFD_INFO = struct.Struct("Q52xi")  # mask and exit_code


@dataclass
class _Process:
    pid: int
    pidfd: int | None
    followed_s: float
    ended_s: float | None = None
    wait_status: int | None = None


class ExitWatcher:
    """Processes go by the names of their probe files, which start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._processes: dict[str, _Process] = {}
        self._by_pidfd: dict[int, _Process] = {}
        self._last_end_s = 0.0
        self._lock = threading.Lock()
        self._epoll = select.epoll()  # it lists descriptors in the order in which they became ready
        self._inotify = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)  # -1 past the user's limit
        if self._inotify >= 0:
            self._epoll.register(self._inotify, select.EPOLLIN)
        self._stopped, self._stop = os.pipe()
        self._thread = threading.Thread(target=self._run, name="exits", daemon=True)
        self._thread.start()

    def watch_folder(self, folder: int) -> None:
        """Follow every process that makes a file there, so that one which dies before a tick is seen too."""
        _LIBC.inotify_add_watch(self._inotify, b"/proc/self/fd/%d" % folder, _IN_CREATE | _IN_CLOSE_WRITE)

    def follow(self, name: str, pid: int) -> None:
        """Follow a living process. Its pid is 0 if it is in a namespace that we cannot see."""
        with self._lock:
            self._follow(name, pid)

    def ending(self, name: str) -> tuple[float | None, int | None]:
        """Gives the monotonic time and wait status of a process that has ended, as far as they are known yet.

        No two processes get the same time, so the times also give the order.
        """
        with self._lock:
            self._read_events()
            process = self._processes.get(name)
            if process is None:
                return None, None
            _read_wait_status(process)
            return process.ended_s, process.wait_status

    def keep_only(self, names: Container[str]) -> None:
        """Forget the others, except for new ones, whose files a tick may not have found yet."""
        with self._lock:
            old_s = time.monotonic() - KEEP_S
            for name, process in list(self._processes.items()):
                if name not in names and process.followed_s < old_s:
                    self._close_pidfd(self._processes.pop(name))

    def close(self) -> None:
        if self._epoll.closed:
            return
        os.close(self._stop)
        self._thread.join()
        for process in self._processes.values():
            self._close_pidfd(process)
        self._epoll.close()
        os.close(self._stopped)
        if self._inotify >= 0:
            os.close(self._inotify)

    def _run(self) -> None:
        # Waits on the epoll itself, so that events are taken only under the lock.
        watched = [self._epoll.fileno(), self._stopped]
        while self._stopped not in readable(watched):
            with self._lock:
                self._read_events()

    def _read_events(self) -> None:
        ended: list[_Process] = []
        for descriptor, _ in self._epoll.poll(0):
            if descriptor != self._inotify:
                ended.append(self._by_pidfd[descriptor])
                continue
            for mask, name in _inotify_events(os.read(descriptor, 2**16)):
                if mask & _IN_CREATE and name.startswith(self._prefix):
                    self._follow(name, pid_in_name(name) or 0)
                elif mask & _IN_CLOSE_WRITE and name in self._processes:
                    ended.append(self._processes[name])
        for process in ended:
            if process.ended_s is None:
                process.ended_s = self._last_end_s = max(time.monotonic(), self._last_end_s + 2e-6)
        for process in ended:
            _read_wait_status(process)
            if process.wait_status is not None:
                self._close_pidfd(process)

    def _follow(self, name: str, pid: int) -> None:
        if name not in self._processes and len(self._processes) < MAX_PROCESSES:
            self._processes[name] = _Process(0, None, time.monotonic())
        process = self._processes.get(name)
        if process and pid and not process.pid:
            process.pid, process.pidfd = pid, _open_pidfd(pid)
            if process.pidfd is not None:
                self._by_pidfd[process.pidfd] = process
                self._epoll.register(process.pidfd, select.EPOLLIN | select.EPOLLONESHOT)

    def _close_pidfd(self, process: _Process) -> None:
        if process.pidfd is not None:
            self._epoll.unregister(process.pidfd)
            os.close(process.pidfd)
            del self._by_pidfd[process.pidfd]
            process.pidfd = None


def _inotify_events(data: bytes) -> Iterator[tuple[int, str]]:
    start = 0
    while start < len(data):
        _, mask, _, length = _INOTIFY_EVENT.unpack_from(data, start)
        start += _INOTIFY_EVENT.size + length
        yield mask, os.fsdecode(data[start - length : start].rstrip(b"\0"))


def _open_pidfd(pid: int) -> int | None:
    """None before Linux 5.3, and once half of our descriptors are in use: the probe files need the rest."""
    pidfd: int = _LIBC.syscall(ctypes.c_long(_PIDFD_OPEN), ctypes.c_long(pid), ctypes.c_long(0))
    if pidfd > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
        os.close(pidfd)
        return None
    return pidfd if pidfd >= 0 else None


def _read_wait_status(process: _Process) -> None:
    """/proc has it until the parent collects it. From Linux 6.15 on, a pidfd has it after that."""
    if process.wait_status is not None or not process.pid:
        return
    stat = proc_files.read_stat(process.pid, even_if_ended=True)
    if stat and stat.wait_status:
        process.wait_status = stat.wait_status
    elif process.pidfd is not None:
        with contextlib.suppress(OSError):
            answer = fcntl.ioctl(process.pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            mask, wait_status = _PIDFD_INFO.unpack(answer)
            if mask & _PIDFD_INFO_EXIT:
                process.wait_status = wait_status
