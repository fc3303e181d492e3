"""Finds the files of one kind of probe, here and inside containers. Their contents are untrusted."""

import contextlib
import fcntl
import os
import re
import stat
import struct
import time
from collections.abc import Callable, Iterator

from nvtop_py.collectors.host_name import this_host
from nvtop_py.collectors.probes import FOLDER_PREFIX, FOLDER_VARIABLE, SHARED_MEMORY
from nvtop_py.collectors.processes.job_evidence import RUN_VARIABLE, job_evidence, lone_job
from nvtop_py.collectors.processes.live_process import account
from nvtop_py.collectors.processes.proc_files import read, read_namespace, read_stat
from nvtop_py.collectors.source import Moment
from nvtop_py.model.programs import program_name
from nvtop_py.model.secrets import without_secrets

# As in probes/probe_file.h and probes/probe_file.c.
HEADER = struct.Struct("=QIIQQQ40s1024s256s2048s")
MAGIC = 0x7970706F74766E01
HEADER_VERSION = 1
HEADER_BYTES = 4096
KEEP_S = 60.0
ENDED_MODE = 0o400

MAX_FILES = 900  # each holds a descriptor

_FLOCK = struct.Struct("hhqqi4x")
_LOCK_QUERY = _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0)
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def _words(field: bytes) -> tuple[str, ...]:
    return tuple(field.rstrip(b"\0").decode(errors="replace").split("\0")) if field.strip(b"\0") else ()


def _writer(descriptor: int, name: str) -> int | None:
    """Returns the writer's pid in our PID namespace: 0 if it is not visible there, None if it has exited."""
    with contextlib.suppress(OSError):
        lock, _, _, _, holder = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, _LOCK_QUERY))
        if lock != fcntl.F_UNLCK:
            return max(int(holder), 0)
    # A program that closes descriptors it does not know has lost the lock.
    return pid_in_name(name)


def pid_in_name(name: str) -> int | None:
    """Returns the pid that a file is named after, if that process lives in our PID namespace."""
    identity = re.fullmatch(r"\w+-([0-9]{1,20})-([0-9]{1,20})-([0-9]{1,20})", name)
    if not identity or identity[1] != read_namespace("self", "pid"):
        return None
    process = read_stat(int(identity[2]))
    return int(identity[2]) if process and process.start_ticks == int(identity[3]) else None


class ProbeFile:
    """One process's file. It stays readable after the process has ended and the file has been removed."""

    def __init__(self, descriptor: int, name: str, header: bytes) -> None:
        self._descriptor, self.name = descriptor, name
        self.inner_pid: int
        self.start_ticks: int
        *_, self.inner_pid, namespace, self.start_ticks, _, command, launcher, variables = HEADER.unpack(
            header
        )
        self.start_ticks &= 2**62 - 1
        holder = _writer(descriptor, name)
        self.alive = holder is not None
        # In the collector's PID namespace; 0 if that cannot be known.
        self.pid: int = holder or (
            self.inner_pid % 2**31 if str(namespace) == read_namespace("self", "pid") else 0
        )
        self.command = without_secrets(_words(command))
        self.program = program_name(self.command)[:80] if self.command else ""
        self.user = account(os.fstat(descriptor).st_uid)[0]
        environment = self.job_variables = dict(word.partition("=")[::2] for word in _words(variables))
        self.run = environment.get(RUN_VARIABLE)
        host = this_host()
        self.evidence = job_evidence(environment, _words(launcher), host)
        self.job = self.evidence.job if self.evidence else lone_job(host, self.pid or self.inner_pid)

    def read(self, offset: int, size: int) -> bytes:
        """Returns bytes of the body, fewer if the file is too short. Not mapped: it could shrink under us."""
        try:
            return os.pread(self._descriptor, size, HEADER_BYTES + offset)
        except OSError:
            return b""

    def read_end(self, size: int) -> bytes:
        """Gives the last bytes of the file, where the process reports on itself."""
        return self.read(max(os.fstat(self._descriptor).st_size - HEADER_BYTES - size, 0), size)

    def write(self, offset: int, data: bytes) -> None:
        """Write into the body, if the file still allows it."""
        with contextlib.suppress(OSError), open(f"/proc/self/fd/{self._descriptor}", "r+b", 0) as file:
            os.pwrite(file.fileno(), data, HEADER_BYTES + offset)

    def check_writer(self) -> None:
        self.alive = self.alive and _writer(self._descriptor, self.name) is not None

    def close(self) -> None:
        os.close(self._descriptor)


class ProbeFiles:
    """`kind` and `body_version` are those that the probe gave to `probe_file_create`; None is any.

    `on_folder` is called with the descriptor of each folder, before every listing.
    """

    def __init__(
        self, kind: str, body_version: int | None, on_folder: Callable[[int], None] | None = None
    ) -> None:
        self._on_folder = on_folder
        self.note: str | None = None  # why some file is not read
        self._name = re.compile(rf"{kind}(-[0-9]{{1,20}}){{3}}")
        self._body_version = body_version
        self._chosen = os.environ.get(FOLDER_VARIABLE) or None
        self._files: dict[str, ProbeFile] = {}
        self._skipped: set[str] = set()  # released, or never to be read
        self._processes: object = None
        self._containers: list[int] = []
        self._boot = (read(".", "sys/kernel/random/boot_id") or b"").strip()

    def scan(self, tick: Moment) -> list[ProbeFile]:
        """Every file not yet released, oldest first. What is read after `alive` turned False is final."""
        for file in self._files.values():
            file.check_writer()
        listed = set()
        for folder in self._folders(tick):
            try:
                if self._on_folder:
                    self._on_folder(folder)
                for name in filter(self._name.fullmatch, os.listdir(folder)):
                    listed.add(name)
                    known = self._files.get(name)
                    if not known and name not in self._skipped:
                        self._adopt(folder, name, tick.users)
                    if tick.tables and not (known and known.alive):
                        _sweep(folder, name)
            except OSError:
                continue
            finally:
                os.close(folder)
        self._skipped &= listed
        if not self._skipped and len(self._files) < MAX_FILES:
            self.note = None
        return list(self._files.values())

    def release(self, file: ProbeFile) -> None:
        """Stop listing a file, because its last reading has been sent or its body is invalid."""
        self._files.pop(file.name).close()
        self._skipped.add(file.name)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _adopt(self, folder: int, name: str, users: tuple[str, ...]) -> None:
        if len(self._files) >= MAX_FILES:
            self.note = f"only the first {MAX_FILES} probed processes of this node are read"
            return
        with _opened(folder, name) as (descriptor, status):
            if status is None or status.st_uid not in (os.fstat(folder).st_uid, os.geteuid()):
                return
            if users and account(status.st_uid)[0] not in users:
                self._skipped.add(name)
                return
            header = os.pread(descriptor, HEADER.size, 0)
            if len(header) < HEADER.size or HEADER.unpack(header)[0] != MAGIC:
                return  # perhaps still being written
            _, header_version, body_version, _, _, _, boot, *_ = HEADER.unpack(header)
            if header_version != HEADER_VERSION or self._body_version not in (None, body_version):
                self.note = (
                    "a job runs under the probe of another version of nvtop-py; watch it with that one"
                )
                self._skipped.add(name)
            elif boot.rstrip(b"\0") not in (self._boot, b""):  # another node's, in a folder that they share
                self._skipped.add(name)
            else:
                self._files[name] = ProbeFile(os.dup(descriptor), name, header)

    def _folders(self, tick: Moment) -> Iterator[int]:
        with contextlib.suppress(OSError):
            yield from [os.open(self._chosen, _FOLDER)] if self._chosen else _users_folders(SHARED_MEMORY)
        for pid in self._in_containers(tick):
            with contextlib.suppress(OSError):
                if self._chosen:
                    yield _open_below(f"/proc/{pid}/root", os.path.abspath(self._chosen))
            with contextlib.suppress(OSError):
                theirs = os.stat(f"/proc/{pid}/root{SHARED_MEMORY}")
                if not (os.path.isdir(SHARED_MEMORY) and os.path.samestat(theirs, os.stat(SHARED_MEMORY))):
                    yield from _users_folders(f"/proc/{pid}/root", SHARED_MEMORY)

    def _in_containers(self, tick: Moment) -> list[int]:
        """Returns one process of each mount namespace other than ours."""
        layout = tick.layout.processes
        if layout is not self._processes or tick.tables:
            self._processes = layout
            pids = [process.pid for process in layout.processes if process.resolved] if layout else []
            by_namespace = {read_namespace(pid, "mnt"): pid for pid in pids}
            ours = (None, read_namespace("self", "mnt"))
            self._containers = [pid for namespace, pid in by_namespace.items() if namespace not in ours]
        return self._containers


def _open_below(root: str, path: str) -> int:
    """A link inside a container would be resolved against our own root, so none is followed."""
    folder = os.open(root, _FOLDER)
    for part in filter(None, path.split("/")):
        try:
            below = os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
        finally:
            os.close(folder)
        folder = below
    return folder


def _users_folders(root: str, path: str = "") -> Iterator[int]:
    shared = _open_below(root, path)
    try:
        for name in os.listdir(shared):
            if name.startswith(FOLDER_PREFIX):
                with contextlib.suppress(OSError):
                    yield os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=shared)
    finally:
        os.close(shared)


@contextlib.contextmanager
def _opened(folder: int, name: str) -> Iterator[tuple[int, os.stat_result | None]]:
    """The status is None for anything but a plain file with one name."""
    descriptor, status = -1, None
    with contextlib.ExitStack() as opened:
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
                opened.callback(os.close, descriptor := os.open(name, _FILE, dir_fd=folder))
                status = os.fstat(descriptor)
        yield descriptor, status if status and stat.S_ISREG(status.st_mode) and status.st_nlink == 1 else None


def _sweep(folder: int, name: str) -> None:
    """Mark the file of a writer that has exited, and remove a file that was marked a minute ago."""
    with _opened(folder, name) as (descriptor, status), contextlib.suppress(OSError):
        if status is None or status.st_uid != os.geteuid() or _writer(descriptor, name) is not None:
            return
        if stat.S_IMODE(status.st_mode) != ENDED_MODE:
            os.utime(descriptor)
            os.fchmod(descriptor, ENDED_MODE)
        elif time.time() - status.st_mtime >= KEEP_S:
            os.unlink(name, dir_fd=folder)
