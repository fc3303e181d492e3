"""Under Yama only the collector of a `run` may read its job. Other collectors of the same user ask that one.

Its socket is named after the NVTOP_PY_TRACER in the job's environment, and each end checks the other's user.
"""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable

import msgspec

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.stacks import refusals
from nvtop_py.model.requests import TakeStacks

TIMEOUT_S = 55.0
_MAX_REQUEST_BYTES = 2**13
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid


def _address(tracer: str) -> str:
    return f"\0nvtop-py-stacks-{os.getuid()}-{tracer[:40]}"


def _is_own_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.getuid())


def _yama_allows_only_tracers() -> bool:
    return refusals.ptrace_scope() == 1 and os.geteuid() != 0


def offer_stacks(take: Callable[[TakeStacks], bytes]) -> None:
    """If this is the collector of a `run`, it answers requests from now on, one at a time."""
    parent = proc_files.read_stat(os.getppid())
    if _yama_allows_only_tracers() and parent and parent.name == "nvtop-recorder":
        address = _address(f"{os.getppid()}:{parent.start_ticks}")
        threading.Thread(target=_serve, args=(address, take), name="stacks", daemon=True).start()


def _serve(address: str, take: Callable[[TakeStacks], bytes]) -> None:
    while True:
        with contextlib.suppress(OSError), socket.create_server(address, family=socket.AF_UNIX) as listener:
            while True:
                with listener.accept()[0] as connection, contextlib.suppress(OSError, msgspec.MsgspecError):
                    connection.settimeout(5)
                    if _is_own_user(connection):
                        request = msgspec.json.decode(connection.recv(_MAX_REQUEST_BYTES), type=TakeStacks)
                        connection.sendall(take(request))
        time.sleep(1)  # the collector that this one replaces still holds the address


def other_run_of(pid: int) -> str | None:
    """Names the `run` whose collector may read a process, if we may not."""
    if not _yama_allows_only_tracers():
        return None
    tracer = (proc_files.parse_environment(proc_files.read(pid, "environ")) or {}).get("NVTOP_PY_TRACER")
    return None if not tracer or tracer.startswith(f"{os.getppid()}:") else tracer


class AskedOfRun:
    """A request that another `run` is answering. Making one raises OSError if that has ended."""

    def __init__(self, request: TakeStacks, tracer: str) -> None:
        self.request = request
        self._deadline_s = time.monotonic() + TIMEOUT_S
        self._answer = b""
        with contextlib.ExitStack() as on_failure:
            self._connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            self._connection.setblocking(False)
            self._connection.connect(_address(tracer))
            if not _is_own_user(self._connection):
                raise PermissionError("another user holds the address")
            self._connection.sendall(msgspec.json.encode(request))
            on_failure.pop_all()

    @property
    def done(self) -> bool:
        try:
            while data := self._connection.recv(2**16):
                self._answer += data
        except BlockingIOError:
            return time.monotonic() > self._deadline_s
        except OSError:
            pass
        return True

    def end(self) -> bytes:
        self._connection.close()
        return self._answer
