"""Readers of /proc/PID. Each returns None if the process has exited or the file is another user's."""

import os
import re
import time
from typing import NamedTuple

from nvtop_py.model import UNKNOWN

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
MAX_COMMAND_BYTES = 4096
_PAGE_BYTES = 4096

_LIBRARIES = {
    "mpi": re.compile(rb"/libmpi(?:ch)?[._-]"),
    "nccl": re.compile(rb"/libnccl[._-]"),
    "nvshmem": re.compile(rb"/libnvshmem"),
    "uct_cuda": re.compile(rb"/libuct_cuda"),
    "smcuda": re.compile(rb"btl_smcuda"),
    "cuda": re.compile(rb"/libcuda\.so|/dev/nvidia\d"),
    "ucx": re.compile(rb"/libucp[.-]"),
    "torch": re.compile(rb"/libtorch_cuda"),  # some builds have NCCL inside
    # Which MPI it is, where a file or folder says so.
    "openmpi": re.compile(rb"/libopen-pal[.-]"),
    "cray_mpi": re.compile(rb"/libmpi_(?:cray|gnu|intel|nvidia|aocc|amd)"),
    "cray_gtl": re.compile(rb"/libmpi_gtl_cuda"),
    "mvapich": re.compile(rb"/(?:mvapich|MVAPICH)"),
}
_STATUS = (b"\nThreads:", b"\nVmRSS:", b"\nVmHWM:", b"\nVmSize:", b"\nVmPeak:")


class Stat(NamedTuple):
    name: str
    state: str  # the letter that `ps` shows
    parent: int
    cpu_ms: int
    start_ticks: int
    image: bytes  # changes with each exec: where the code and the stack were put
    loaded: bool  # its code has an address, which is the last step of an exec

    @property
    def stopped(self) -> bool:
        return self.state == "T"


class Status(NamedTuple):
    uid: int
    inner_pid: int | None
    library_kib: int  # it changes whenever a library is loaded
    usage: tuple[int, ...]  # the first entries of the model's USAGE


def text_of(data: bytes) -> str:
    """Names may hold any bytes, and JSON takes only valid UTF-8."""
    return data.decode(errors="backslashreplace")


def list_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def read(pid: int | str, name: str, max_bytes: int = 2**24) -> bytes | None:
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    except OSError:
        return None
    try:
        if max_bytes <= _PAGE_BYTES:  # the kernel gives that much in one go
            return os.read(descriptor, max_bytes)
        chunks = []
        while max_bytes > 0 and (chunk := os.read(descriptor, min(max_bytes, 65536))):
            chunks.append(chunk)
            max_bytes -= len(chunk)
        return b"".join(chunks)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def read_stat(pid: int) -> Stat | None:
    """None also for one that has given up its memory: a zombie, or one that is still freeing its GPU."""
    # The name is the process's own choice, and may hold spaces and brackets.
    head, _, tail = (read(pid, "stat", _PAGE_BYTES) or b"").rpartition(b") ")
    fields = tail.split(b" ", 26)
    if len(fields) < 26 or fields[20] == b"0":
        return None
    name = head.partition(b"(")[2]
    cpu_ms = (int(fields[11]) + int(fields[12])) * 1000 // TICKS_PER_S
    # Another user's addresses read as 0. The name must do then, though a process can also change it itself.
    image = name if fields[25] == b"0" else b" ".join(fields[23:26])
    return Stat(
        name=text_of(name),
        state=text_of(fields[0]),
        parent=int(fields[1]),
        cpu_ms=cpu_ms,
        start_ticks=int(fields[19]),
        image=image,
        loaded=fields[23] != b"0",
    )


def has_exited(pid: int, in_container: bool) -> bool:
    """Whether a pid that the driver names has ended. In a container, an absent pid may be the host's."""
    if read(pid, "stat", _PAGE_BYTES):
        return read_stat(pid) is None
    return not in_container and read_cpu_ms(pid) is None  # the clock also answers where /proc hides it


def read_cpu_ms(pid: int) -> int | None:
    """From its CPU clock, which anyone may read, at a tenth of the cost of its stat file."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2) // 1_000_000  # the id that clock_getcpuclockid gives
    except (OSError, OverflowError):
        return None


def read_status(pid: int) -> Status | None:
    status = read(pid, "status")
    if not status:
        return None
    threads, *memory_kib = (_number_after(status, label) for label in _STATUS)
    pids = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return Status(
        _number_after(status, b"\nUid:"),
        int(pids[-1]) if len(pids) > 1 else None,
        _number_after(status, b"\nVmLib:"),
        (threads, *(UNKNOWN if kib < 0 else kib * 1024 for kib in memory_kib)),
    )


def read_io_bytes(pid: int) -> tuple[int, int]:
    counters = read(pid, "io", _PAGE_BYTES) or b""
    return _number_after(counters, b"rchar:"), _number_after(counters, b"wchar:")


def read_command(pid: int) -> tuple[str, ...]:
    line = (read(pid, "cmdline", MAX_COMMAND_BYTES) or b"").rstrip(b"\0")
    return tuple(text_of(line).split("\0")) if line else ()


def parse_environment(data: bytes | None) -> dict[str, str] | None:
    """None also where a process has written its title over its environment, as vLLM and Ray do."""
    if data is None or (data and b"=" not in data):
        return None
    entries = (entry.partition("=") for entry in reversed(text_of(data).split("\0")))
    return {name: value for name, equals, value in entries if equals}


def read_libraries(pid: int) -> tuple[str, ...] | None:
    maps = read(pid, "maps")
    return tuple(name for name, pattern in _LIBRARIES.items() if pattern.search(maps)) if maps else None


def read_library_folder(pid: int, name: bytes) -> str | None:
    found = re.search(rb" (/.*)/" + re.escape(name), read(pid, "maps") or b"")
    return os.fsdecode(found[1]) if found else None


def read_namespace(pid: int | str, kind: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/{kind}").partition("[")[2].rstrip("]")
    except OSError:
        return None


def _number_after(data: bytes, label: bytes) -> int:
    start = data.find(label)
    return UNKNOWN if start < 0 else int(data[start + len(label) : start + len(label) + 32].split(None, 1)[0])
