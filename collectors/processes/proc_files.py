"""Readers of /proc/PID. Each returns None if the process has exited or the file is another user's."""

import os
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from nvtop_py.model import UNKNOWN

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
MAX_COMMAND_BYTES = 4096
_PAGE_BYTES = 4096

_LIBRARIES = {
    "mpi": re.compile(r"/libmpi(?:ch)?[._-]"),
    "nccl": re.compile(r"/libnccl[._-]"),
    "nvshmem": re.compile(r"/libnvshmem"),
    "uct_cuda": re.compile(r"/libuct_cuda"),
    "smcuda": re.compile(r"btl_smcuda"),
    "cuda": re.compile(r"/libcuda\.so|/dev/nvidia\d"),
    "ucx": re.compile(r"/libucp[.-]"),
    "torch": re.compile(r"/libtorch_cuda"),  # some builds have NCCL inside
    "c10d": re.compile(r"/libtorch_cpu"),  # torch.distributed and gloo
    # Which MPI it is, where a file or folder says so.
    "openmpi": re.compile(r"/libopen-pal[.-]"),
    "cray_mpi": re.compile(r"/libmpi_(?:cray|gnu|intel|nvidia|aocc|amd)"),
    "cray_gtl": re.compile(r"/libmpi_gtl_cuda"),
    "mvapich": re.compile(r"/(?:mvapich|MVAPICH)"),
}
_MAPPING = re.compile(r"^(\w+)-(\w+) ..(.). (\w+) \S+ (\d+) *(.*)$", re.MULTILINE)
_STATUS = (b"\nThreads:", b"\nVmRSS:", b"\nVmHWM:", b"\nVmSize:", b"\nVmPeak:")


class Stat(NamedTuple):
    name: str
    state: str  # the letter that `ps` shows
    parent: int
    cpu_ms: int
    start_ticks: int
    image: bytes  # changes with each exec: where the code and the stack were put
    loaded: bool  # its code has an address, which is the last step of an exec
    reaped_cpu_ms: int  # of the children that it has waited for
    threads: int
    core: int  # where it ran last
    wait_status: int  # of one that has ended; also 0 if we may not inspect it
    has_memory: bool

    @property
    def stopped(self) -> bool:
        return self.state == "T"


class Mapping(NamedTuple):
    """A line of /proc/PID/maps."""

    start: int
    end: int
    executable: bool
    offset: int
    inode: int
    path: str  # empty for anonymous memory


class ProcStatus(NamedTuple):
    uid: int
    gid: int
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


def read_stat(pid: int | str, even_if_ended: bool = False) -> Stat | None:
    """A process has ended once it gives up its memory: it is a zombie, or is still freeing its GPU."""
    # The name is the process's own choice, and may hold spaces and brackets.
    head, _, tail = (read(pid, "stat", _PAGE_BYTES) or b"").rpartition(b") ")
    fields = tail.split()
    if len(fields) < 50 or (fields[20] == b"0" and not even_if_ended):
        return None
    name = head.partition(b"(")[2]
    # Another user's addresses read as 0. The name must do then, though a process can also change it itself.
    image = name if fields[25] == b"0" else b" ".join(fields[23:26])
    return Stat(
        name=text_of(name),
        state=text_of(fields[0]),
        parent=int(fields[1]),
        cpu_ms=(int(fields[11]) + int(fields[12])) * 1000 // TICKS_PER_S,
        start_ticks=int(fields[19]),
        image=image,
        loaded=fields[23] != b"0",
        reaped_cpu_ms=(int(fields[13]) + int(fields[14])) * 1000 // TICKS_PER_S,
        threads=int(fields[17]),
        core=int(fields[36]),
        wait_status=int(fields[49]),
        has_memory=fields[20] != b"0",
    )


def read_all_stats() -> dict[int, Stat]:
    """Reads every process of the machine, by pid."""
    return {pid: stat for pid in list_pids() if (stat := read_stat(pid, even_if_ended=True))}


def list_threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def read_thread_stats(pid: int) -> dict[int, Stat]:
    """Reads each thread's own name, state and CPU time, by thread id."""
    return {tid: stat for tid in list_threads(pid) if (stat := read_stat(f"{pid}/task/{tid}"))}


def has_exited(pid: int, in_container: bool) -> bool:
    """Whether a pid that the driver names has ended. In a container, an absent pid may be the host's."""
    if stat := read_stat(pid, even_if_ended=True):
        return not stat.has_memory
    return not in_container and read_cpu_ms(pid) is None  # the clock also answers where /proc hides it


def read_cpu_ms(pid: int) -> int | None:
    return None if (cpu_ns := read_cpu_ns(pid)) is None else cpu_ns // 1_000_000


def read_cpu_ns(pid: int) -> int | None:
    """From its CPU clock, which anyone may read, at a tenth of the cost of its stat file."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # the id that clock_getcpuclockid gives
    except (OSError, OverflowError):
        return None


def read_status(pid: int) -> ProcStatus | None:
    status = read(pid, "status")
    if not status:
        return None
    threads, *memory_kib = (_number_after(status, label) for label in _STATUS)
    pids = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return ProcStatus(
        _number_after(status, b"\nUid:"),
        _number_after(status, b"\nGid:"),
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


def is_overwritten(environment: bytes | None) -> bool:
    """A process that gives itself a title, as vLLM's workers do, writes it over its environment."""
    return environment is not None and environment != b"" and b"=" not in environment


def parse_environment(data: bytes | None) -> dict[str, str] | None:
    if data is None or is_overwritten(data):
        return None
    entries = (entry.partition("=") for entry in reversed(text_of(data).split("\0")))
    return {name: value for name, equals, value in entries if equals}


def read_mappings(pid: int | str) -> list[Mapping]:
    """Lists what a process has mapped, by address. The list is empty if it may not be read."""
    return [
        Mapping(int(start, 16), int(end, 16), executable == "x", int(offset, 16), int(inode), path)
        for start, end, executable, offset, inode, path in _mapping_rows(pid)
    ]


def read_mapped_paths(pid: int | str) -> list[str]:
    """Lists each mapped file once. That takes half the time of `read_mappings`."""
    return list(dict.fromkeys(row[-1] for row in _mapping_rows(pid)))


def _mapping_rows(pid: int | str) -> list[tuple[str, ...]]:
    return _MAPPING.findall(os.fsdecode(read(pid, "maps") or b""))


def read_libraries(pid: int) -> tuple[str, ...] | None:
    """A library that is mapped only to be read, as by our stack sampler or a debugger, does not count."""
    rows = _mapping_rows(pid)
    used = {path for _, _, executable, _, _, path in rows if executable == "x" or path.startswith("/dev/")}
    return libraries_among(used) if rows else None


def libraries_among(paths: Iterable[str]) -> tuple[str, ...]:
    text = "\n".join(paths)
    return tuple(name for name, pattern in _LIBRARIES.items() if pattern.search(text))


def read_library_folder(pid: int, name: bytes) -> str | None:
    found = (os.path.split(path) for path in read_mapped_paths(pid))
    return next((folder for folder, file in found if file.startswith(os.fsdecode(name))), None)


def read_namespace(pid: int | str, kind: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/{kind}").partition("[")[2].rstrip("]")
    except OSError:
        return None


def _number_after(data: bytes, label: bytes) -> int:
    start = data.find(label)
    return UNKNOWN if start < 0 else int(data[start + len(label) : start + len(label) + 32].split(None, 1)[0])
