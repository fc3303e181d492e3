"""The viewer's side of `nvtop-py serve`."""

import os
import select
import socket
import ssl
import threading
from collections.abc import Sequence

from nvtop_py.collectors.options import Options
from nvtop_py.core.errors import UserError
from nvtop_py.model.requests import Request, SendEvery, encode_request
from nvtop_py.transport.address import GREETING, REFUSAL, Address, is_socket_path, parse_address, read_token
from nvtop_py.transport.channel import READ_BYTES, Channel, Outcome, Route, Watch
from nvtop_py.transport.hosts import expand_ranges

CONNECT_TIMEOUT_S = 10.0


def server_routes(texts: Sequence[str], token_file: str | None, tls_ca: str | None) -> list[Route]:
    addresses = dict.fromkeys(address for text in texts for address in _addresses(text))
    token = read_token(token_file) or b""
    tls = _tls_context(tls_ca) if tls_ca or not all(address.private for address in addresses) else None

    def route(address: Address) -> Route:
        # Beyond loopback there is no way to go without TLS, so the token never travels in the clear.
        context = tls if address.port is not None and (tls_ca or not address.private) else None

        def open_channel(nodes: Sequence[str], _: Options, watch: Watch) -> Channel:
            return SocketChannel(nodes[0], address, token, context, watch)

        return Route((str(address),), open_channel, names_itself=True)

    return [route(address) for address in addresses]


def _addresses(text: str) -> list[Address]:
    return [
        parse_address(word) for word in ([text] if is_socket_path(text) else expand_ranges(text) or [text])
    ]


def _tls_context(tls_ca: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=tls_ca and os.path.expanduser(tls_ca))
    except ssl.SSLError:
        raise UserError(f"{tls_ca} holds no certificate; --tls-ca takes one in PEM form", 2) from None
    except OSError as error:
        raise UserError(f"cannot read the certificate {tls_ca}: {error.strerror}", 2) from None


def _dial(address: Address, token: bytes, tls: ssl.SSLContext | None) -> socket.socket:
    if address.port is None:
        connection = socket.socket(socket.AF_UNIX)
    else:
        connection = socket.create_connection((address.host, address.port), CONNECT_TIMEOUT_S)
    try:
        connection.settimeout(CONNECT_TIMEOUT_S)
        if address.port is None:
            connection.connect(address.host)
        if tls:
            connection = tls.wrap_socket(connection, server_hostname=address.host)
        connection.sendall(GREETING + token + b"\n")
        connection.setblocking(False)
    except OSError:
        connection.close()
        raise
    return connection


def _why_not(address: Address, error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); give the right one with --tls-ca"
    if isinstance(error, ssl.SSLError):
        return f"{address} does not speak TLS; start its server with --tls-cert, or leave out --tls-ca"
    if isinstance(error, ConnectionRefusedError | FileNotFoundError):
        return f"nothing listens at {address}; start 'nvtop-py serve' there"
    return f"cannot connect to {address}: {error.strerror or error}"


class SocketChannel:
    """A DNS lookup blocks, so a thread connects and then hands the socket over."""

    def __init__(
        self, node: str, address: Address, token: bytes, tls: ssl.SSLContext | None, watch: Watch
    ) -> None:
        self._node = node
        self._address = address
        self._watch = watch
        self._dialled: socket.socket | OSError | None = None
        self._outcome: Outcome | None = None
        self._start = b""  # the first bytes, which may be a refusal
        self._finishing = False
        self._last_sample_begun = False
        # Until the thread is done, this is one end of a pair whose other end it closes.
        self._socket, bell = socket.socketpair()
        self._dialling = True
        watch(self._socket.fileno(), select.EPOLLIN)

        def dial() -> None:
            with bell:
                try:
                    self._dialled = _dial(address, token, tls)
                except OSError as error:
                    self._dialled = error

        threading.Thread(target=dial, name=f"dial {address}", daemon=True).start()

    @property
    def failing(self) -> bool:
        return self._outcome is not None

    def receive(self, descriptor: int) -> list[tuple[str, bytes]]:
        if self._dialling:
            self._take_over()
            return []
        data = b""
        try:
            # TLS hands over one record at a time, and a sample may be several.
            while (
                not data.endswith(b"\n")
                and len(data) < READ_BYTES
                and (more := self._socket.recv(READ_BYTES))
            ):
                data += more
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            if not data:
                return []
        except OSError:
            pass
        if len(self._start) < 200:
            self._start += data[:200]
        if not data:
            self._stop(self._why_closed())
        elif self._finishing:
            # A server takes no commands, so its next sample has to do as the last.
            self._last_sample_begun |= b'{"type":"sample"' in data
            if self._last_sample_begun and data.endswith(b"\n"):
                self._stop(Outcome("", ended=True))
        return [(self._node, data)]

    def _take_over(self) -> None:
        if isinstance(self._dialled, socket.socket):
            self.close()
            self._socket, self._dialling = self._dialled, False
            self._watch(self._socket.fileno(), select.EPOLLIN)
        elif self._dialled:
            self._stop(Outcome(_why_not(self._address, self._dialled)))

    def _why_closed(self) -> Outcome:
        if self._start.startswith(REFUSAL):
            return Outcome(self._start.decode(errors="replace").strip())
        if b"{" not in self._start:
            return Outcome(f"{self._address} hung up without a stream; if it uses TLS, add --tls-ca")
        return Outcome("its server closed the connection")

    def _stop(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._watch(self._socket.fileno(), 0)

    def outcomes(self) -> dict[str, Outcome]:
        return {self._node: self._outcome} if self._outcome else {}

    def request(self, node: str, request: Request) -> bool:
        line = encode_request(request)
        try:
            return isinstance(request, SendEvery) and self._socket.send(line) == len(line)
        except OSError:
            return False

    def finish(self) -> None:
        self._finishing = True

    def close(self) -> None:
        self._watch(self._socket.fileno(), 0)
        self._socket.close()
