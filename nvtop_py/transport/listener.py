"""Listens and accepts clients: privately by default, and beyond loopback only with a token and TLS."""

import asyncio
import contextlib
import errno
import os
import resource
import socket
import ssl
import stat
import time
from collections.abc import Awaitable, Callable, Iterator

from nvtop_py.core.errors import UserError
from nvtop_py.transport.address import TOKEN_VARIABLE, Address
from nvtop_py.transport.relay import GREETING_TIMEOUT_S, MAX_CLIENT_BYTES

ClientHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

_BACKLOG = 1024
_WARN_EVERY_S = 60.0


def server_tls(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise UserError("--tls-key needs --tls-cert", 2)
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = " and ".join(filter(None, (certificate, key)))
    try:
        context.load_cert_chain(certificate, key, password=b"")
    except ssl.SSLError:
        raise UserError(f"{files}: TLS needs a certificate and its unencrypted key, in PEM form", 2) from None
    except OSError as error:
        raise UserError(f"cannot read {files}: {error.strerror}", 2) from None
    return context


def check_guarded(address: Address, token: bytes | None, tls: ssl.SSLContext | None) -> None:
    lacking = [
        *([] if token else [f"a token (--token-file or ${TOKEN_VARIABLE})"]),
        *([] if tls else ["TLS (--tls-cert and --tls-key)"]),
    ]
    if lacking and not address.private:
        raise UserError(f"{address} is not loopback, so listening there needs {' and '.join(lacking)}", 2)


@contextlib.contextmanager
def listening(address: Address) -> Iterator[tuple[socket.socket, Address]]:
    """Yields the socket and its address, with the port that the system chose if 0 was asked for."""
    try:
        if address.port is None:
            listener = _unix_listener(address.host)
        else:
            host = "127.0.0.1" if address.host == "localhost" else address.host
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, address.port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UserError(f"cannot listen on {address}: {reason}; choose another address") from None
    with listener:
        try:
            yield (
                listener,
                address if address.port is None else Address(address.host, listener.getsockname()[1]),
            )
        finally:
            if address.port is None:
                with contextlib.suppress(OSError):
                    os.unlink(address.host)


def _unix_listener(path: str) -> socket.socket:
    if os.path.lexists(path):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError(errno.EEXIST, "")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            if probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)  # left by a server that was killed
    # The stream names processes and their command lines, so the socket starts as its owner's alone.
    mask = os.umask(0o177)
    try:
        return socket.create_server(path, family=socket.AF_UNIX)
    finally:
        os.umask(mask)


async def accept_clients(
    listener: socket.socket,
    handle: ClientHandler,
    tls: ssl.SSLContext | None,
    descriptor_share: float,
    warn: Callable[[str], None],
) -> None:
    """Until cancelled. Clients get only a share of the descriptors, so that the collector can restart.

    asyncio's own server would use them all, and then print a traceback for every attempt to accept.
    """
    loop = asyncio.get_running_loop()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    tls = None if listener.family == socket.AF_UNIX else tls
    clients: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
    warn_from_s = 0.0
    listener.setblocking(False)
    listener.listen(_BACKLOG)
    while True:
        try:
            connection, _ = await loop.sock_accept(listener)
            if connection.fileno() >= limit * descriptor_share:  # a new descriptor is the lowest free one
                connection.close()
                raise OSError(errno.EMFILE, f"too many clients for {limit} open files; raise `ulimit -n`")
        except OSError as error:
            if time.monotonic() >= warn_from_s:
                warn_from_s = time.monotonic() + _WARN_EVERY_S
                warn(f"turning clients away: {error.strerror}")
            await asyncio.sleep(0.01)
            continue
        client = asyncio.create_task(_serve_client(connection, handle, tls))
        clients.add(client)
        client.add_done_callback(clients.discard)
        await asyncio.sleep(0)  # `sock_accept` does not yield while connections are waiting


async def _serve_client(connection: socket.socket, handle: ClientHandler, tls: ssl.SSLContext | None) -> None:
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader(MAX_CLIENT_BYTES)
    try:
        transport, protocol = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader),
            connection,
            ssl=tls,
            ssl_handshake_timeout=GREETING_TIMEOUT_S if tls else None,
        )
    except OSError:  # it failed the TLS handshake
        return
    await handle(reader, asyncio.StreamWriter(transport, protocol, reader, loop))
