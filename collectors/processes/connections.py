"""Reads which TCP sockets a process holds, and where they lead."""

import os
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from nvtop_py.collectors.processes import proc_files

_ESTABLISHED, _LISTENING = b"01", b"0A"
_IPV4_IN_IPV6 = b"0000000000000000FFFF0000"


class SocketAddress(NamedTuple):
    host: bytes  # as the kernel prints it; only compared
    port: int


class Socket(NamedTuple):
    local: SocketAddress
    remote: SocketAddress | None  # None while it listens


def open_files(pid: int) -> dict[str, str]:
    """Gives what each descriptor names, such as a path or `pipe:[812]`, without touching any file."""
    found = {}
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found[descriptor] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return found


def socket_inodes(pid: int) -> frozenset[int]:
    return frozenset(int(name[8:-1]) for name in open_files(pid).values() if name.startswith("socket:["))


def tcp_sockets(pid: int, inodes: Container[int]) -> dict[int, Socket]:
    """Looks up these inodes in the process's network namespace. The kernel walks its whole table for that."""
    found = {}
    for table in ("net/tcp", "net/tcp6"):
        for line in (proc_files.read(pid, table) or b"").splitlines()[1:]:
            words = line.split(None, 10)
            if len(words) > 9 and int(words[9]) in inodes and words[3] in (_ESTABLISHED, _LISTENING):
                remote = _address(words[2]) if words[3] == _ESTABLISHED else None
                found[int(words[9])] = Socket(_address(words[1]), remote)
    return found


def _address(text: bytes) -> SocketAddress:
    host, _, port = text.partition(b":")
    return SocketAddress(host.removeprefix(_IPV4_IN_IPV6), int(port, 16))
