"""Follows the files that NCCL logs to, for the path between each pair of ranks and for warnings."""

import contextlib
import os
import re
from collections import ChainMap
from collections.abc import Sequence
from typing import BinaryIO

from nvtop_py.collectors.processes.settings import open_file_of
from nvtop_py.collectors.ranks.probed_ranks import LINGER_S
from nvtop_py.collectors.source import Moment
from nvtop_py.model.gpus import GpuInfo
from nvtop_py.model.nccl_log import Connection, parse_connection, parse_line
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.model.ranks import NcclLog, RankInfo, Transport

BYTES_PER_TICK = 2**20
MAX_CONNECTIONS = 256
MAX_WARNINGS = 5
MAX_WARNING_CHARACTERS = 300
_MAX_LINE_BYTES = 4096
_COMMUNICATOR = re.compile(r"\bcomm \w+ rank (\d{1,9}) n[Rr]anks (\d{1,9})")
_DEVICE = re.compile(r" nvmlDev (\d{1,2}) busId ([0-9a-f]{1,16})\b")
_OF_USE = re.compile(rb" via |WARN|anks ")


def log_path(process: ProcessInfo) -> str | None:
    """Returns NCCL_DEBUG_FILE with %h and %p filled in. The environment comes before NCCL's files."""
    pattern = ChainMap(process.tuning or {}, *process.nccl_files.values()).get("NCCL_DEBUG_FILE")
    if not pattern:
        return None
    host = (process.host_name or os.uname().nodename).partition(".")[0]
    values = {"%%": "%", "%h": host, "%p": str(process.inner_pid or process.pid)}
    return re.sub("%[%hp]", lambda found: values[found[0]], pattern)


class _Log:
    """One process's lines. NCCL connects ranks when they first need it, so there may always be more."""

    def __init__(self, process: ProcessInfo, path: str) -> None:
        self.process, self._path = process, path
        self.rank, self.size = process.rank, process.size
        self.seen_s = 0.0
        self.logged_gpus: set[int] = set()  # as the process numbers them
        self._bus_ids: dict[int | None, int] = {}  # by those numbers
        self.connections: dict[tuple[int, int, str, int | None], Connection] = {}
        self.warnings: dict[str, None] = {}
        self._communicators: set[tuple[int, int]] = set()  # its rank in each, and the size
        self._file: BinaryIO | None = None
        self._unfinished_line = b""

    def read(self) -> None:
        with contextlib.suppress(OSError):
            pid = self.process.pid
            self._file = self._file or open_file_of(pid, os.stat(f"/proc/{pid}").st_uid, self._path)
            if not self._file:
                return
            # NCCL empties an older file of the same name.
            if os.fstat(self._file.fileno()).st_size < self._file.tell():
                self._file.seek(0)
                self._unfinished_line = b""
            *lines, rest = (self._unfinished_line + self._file.read(BYTES_PER_TICK)).split(b"\n")
            self._unfinished_line = rest[-_MAX_LINE_BYTES:]
            for line in filter(_OF_USE.search, lines):
                self._add_line(line[-_MAX_LINE_BYTES:].decode(errors="replace"))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _add_line(self, text: str) -> None:
        """Takes only this process's lines, since several processes may share one file."""
        line = parse_line(text)
        if not line or line.pid != (self.process.inner_pid or self.process.pid):
            return
        if line.level == "WARN":
            if len(self.warnings) < MAX_WARNINGS:
                self.warnings[line.text[:MAX_WARNING_CHARACTERS]] = None
        elif found := _COMMUNICATOR.search(line.text):
            if len(self._communicators) < MAX_CONNECTIONS:
                self._communicators.add((int(found[1]), int(found[2])))
            if device := _DEVICE.search(line.text):
                self._bus_ids[int(device[1])] = int(device[2], 16)
        elif (connection := parse_connection(line)) and len(self.connections) < MAX_CONNECTIONS:
            self.connections[connection.rank, connection.peer, connection.via, connection.peer_gpu] = (
                connection
            )
            if connection.gpu is not None:
                self.logged_gpus.add(connection.gpu)

    def real_gpu(self, logged: int | None, gpus: Sequence[GpuInfo]) -> int | None:
        """Returns this node's index of a GPU in the log, which a container or Slurm may have renumbered."""
        if bus_id := self._bus_ids.get(logged):
            found = [gpu for gpu in gpus if re.sub("[:.]", "", gpu.pci).lower().lstrip("0") == f"{bus_id:x}"]
        else:
            found = [gpu for gpu in gpus if gpu.uuid in self.process.gpus_held]
        return found[0].index if len(found) == 1 else None

    def is_in_world(self, connection: Connection) -> bool:
        """Tells whether only a communicator of the whole job fits the line, which does not name its own."""
        sizes = {
            size for rank, size in self._communicators if rank == connection.rank and size > connection.peer
        }
        return connection.rank == self.rank and sizes == {self.size}


class NcclLogs:
    def __init__(self) -> None:
        self._logs: dict[tuple[int, int], _Log] = {}

    def read(self, probed: Sequence[RankInfo], tick: Moment) -> tuple[NcclLog, ...]:
        """A log is read for a moment after its process has ended, since the last lines may say why."""
        for process in tick.layout.processes.processes if tick.layout.processes else ():
            key = process.pid, process.start_ticks
            if key not in self._logs and (path := log_path(process)):
                self._logs[key] = _Log(process, path)
            if log := self._logs.get(key):
                log.seen_s = tick.mono_s
                log.process, log.rank, log.size = process, process.rank, process.size
        for info in probed:
            if log := self._logs.get((info.pid, info.start_ticks)):
                log.rank, log.size = info.rank, info.size
        jobs: dict[str, list[_Log]] = {}
        for key, log in list(self._logs.items()):
            if tick.mono_s - log.seen_s > LINGER_S:
                self._logs.pop(key).close()
                continue
            log.read()
            if log.connections or log.warnings:
                jobs.setdefault(log.process.job or "", []).append(log)
        gpus = tick.layout.gpus.gpus if tick.layout.gpus else ()
        return tuple(_entry(job, log, logs, gpus) for job, logs in jobs.items() for log in logs)

    def close(self) -> None:
        for log in self._logs.values():
            log.close()


def _entry(job: str, log: _Log, logs: list[_Log], gpus: Sequence[GpuInfo]) -> NcclLog:
    transports = dict.fromkeys(_transport(log, each, logs, gpus) for each in log.connections.values())
    return NcclLog(job, log.process.pid, log.rank, tuple(transports), tuple(log.warnings))


def _transport(log: _Log, connection: Connection, logs: list[_Log], gpus: Sequence[GpuInfo]) -> Transport:
    """The log counts ranks within their communicator, so on this node the GPU tells which rank is meant."""
    peer = connection.peer if log.is_in_world(connection) else None
    if peer is not None:
        writers = [each for each in logs if each.rank == peer]
    elif connection.via == "net" or "MNNVL" in connection.transport:
        writers = []
    else:
        writers = [each for each in logs if connection.peer_gpu in each.logged_gpus]
        # Under Slurm's --gpus-per-task, every rank calls its own GPU 0.
        writers = [each for each in writers if each is not log] or writers
    own_gpu = log.real_gpu(connection.gpu, gpus)
    if len(writers) != 1:
        return Transport(connection.via, peer, own_gpu)
    return Transport(connection.via, writers[0].rank, own_gpu, writers[0].real_gpu(connection.peer_gpu, gpus))
