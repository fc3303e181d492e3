"""Parses the lines that NCCL logs under NCCL_DEBUG, for the collector and for `explain`.

The formats are those of NCCL 2.4 to 2.30 (`src/debug.cc` and `src/transport/`).
"""

import re
from typing import NamedTuple

from nvtop_py.model.ranks import Via

# A warning has its source file and line between the CUDA device and the level.
_LINE = re.compile(
    r"(?:(?P<host>\w[\w.-]{0,63}):(?P<pid>\d{1,9}):\d+ \[-?\d+\] (?:\S+:\d+ (?:\(\S+\) )?)?)?"
    r"NCCL (?P<level>INFO|WARN) (?P<text>.*)"
)
_CONNECTION = re.compile(
    r"(?:Channel|Ring) \d+(?:/\d+)? ?: (\d{1,9})(?:\[(\w{1,16})\])? -> (\d{1,9})(?:\[(\w{1,16})\])?"
    r"(?: \[(send|receive)\])? via (P2P/(?:direct pointer|\S+)|SHM\S*|direct shared memory|NET/\S+)"
)
_MAX_GPU_INDEX = 31


class LogLine(NamedTuple):
    host: str | None  # up to the first dot; None, like the pid, if the start of the line was cut off
    pid: int | None
    level: str  # "INFO" or "WARN"
    text: str


class Connection(NamedTuple):
    """How a rank reaches a peer. Ranks count within a communicator, and the log does not say which."""

    host: str | None
    pid: int | None
    rank: int  # of the process that wrote the line, whether it sends or receives
    peer: int
    gpu: int | None  # as nvidia-smi numbers them inside the job; None from NCCL 2.5 to 2.18.1
    peer_gpu: int | None  # on the peer's host, which for "net" and multi-node NVLink is another one
    via: Via  # "p2p" may be NVLink or PCIe
    transport: str  # in NCCL's words, such as "P2P/CUMEM/read" or "NET/IB/0/GDRDMA"


def parse_line(line: str) -> LogLine | None:
    """Returns None for a line that is not NCCL's. A launcher's prefix or a time stamp may come first."""
    match = _LINE.search(line) if "NCCL " in line else None
    if not match:
        return None
    pid = int(match["pid"]) if match["pid"] else None
    return LogLine(match["host"], pid, match["level"], match["text"].strip())


def parse_connection(line: LogLine) -> Connection | None:
    """Returns None unless the line is like 'Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM'."""
    match = _CONNECTION.match(line.text)
    if not match:
        return None
    rank, gpu, peer, peer_gpu, direction, transport = match.groups()
    if direction == "receive":
        rank, gpu, peer, peer_gpu = peer, peer_gpu, rank, gpu
    via: Via = "p2p" if transport.startswith("P2P") else "net" if transport.startswith("NET") else "shm"
    return Connection(
        line.host, line.pid, int(rank), int(peer), _index(gpu), _index(peer_gpu), via, transport
    )


def _index(device: str | None) -> int | None:
    """A PCI address, such as 7000 or 1b0, is hexadecimal and larger than any GPU index."""
    return int(device) if device and device.isdecimal() and int(device) <= _MAX_GPU_INDEX else None
