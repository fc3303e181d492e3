"""A live stream that one process owns and another reads, over a private socket.

Under `run` the recorder owns the collectors and the screen only reads. The owner sends one `_Nodes` line and
then one line for each arrival. The reader sends commands back. Both use the same monotonic clock.
"""

import contextlib
import math
import queue
import select
import socket
import threading
import time
from collections.abc import Iterator, Sequence

import msgspec

from nvtop_py.collectors.options import Options
from nvtop_py.core.errors import UserError
from nvtop_py.model.encoding import LineSplitter
from nvtop_py.model.messages import Event, Hello, Layout, Sample
from nvtop_py.model.requests import Request, request_name
from nvtop_py.transport.channel import READ_BYTES
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival

MAX_BACKLOG_BYTES = 16 * 2**20
OWNER_TIMEOUT_S = 10.0
# The socket holds less than one tick of a large cluster, so the reader waits briefly for the rest of a line.
_REST_OF_LINE_TIMEOUT_S = 0.01
_MAX_READS_PER_POLL = 32


class _Nodes(msgspec.Struct):
    expected: Sequence[str]
    local: frozenset[str]
    options: Options


class _Restart(msgspec.Struct, tag="restart"):
    options: Options


class _Forward(msgspec.Struct, tag="forward"):
    node: str
    request: Request


_encoder = msgspec.json.Encoder(enc_hook=list)  # for the arrays of a compact sample
_arrival_decoder = msgspec.json.Decoder(Arrival)
_command_decoder: msgspec.json.Decoder[_Restart | _Forward] = msgspec.json.Decoder(_Restart | _Forward)


class StreamOwner:
    """Never waits for the reader. One that falls far behind misses samples, but no change of state."""

    def __init__(self, stream: LiveStream, connection: socket.socket) -> None:
        self.connected = True
        self._stream = stream
        self._connection = connection
        self._commands = LineSplitter()
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued_bytes = self._sent_bytes = 0
        self._missed: dict[tuple[str, object], Arrival] = {}  # the latest of each node and kind, in order
        self._missed_from_s, self._excused_to_s = math.inf, -math.inf
        local = frozenset(filter(stream.is_local, stream.expected))
        self._queue([_Nodes(stream.expected, local, stream.options)])
        threading.Thread(target=self._send_queued, name="share the stream", daemon=True).start()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, arrivals: Sequence[Arrival]) -> None:
        if not self.connected:
            return
        if self._queued_bytes - self._sent_bytes > MAX_BACKLOG_BYTES:
            for arrival in arrivals:
                self._keep_for_later(arrival)
                self._missed_from_s = min(self._missed_from_s, arrival.viewer_s)
        elif self._missed or arrivals:
            self._queue([*self._missed.values(), *self._excuse(arrivals), *arrivals])
            self._missed.clear()

    def _excuse(self, arrivals: Sequence[Arrival]) -> Iterator[Arrival]:
        """A node whose sample the reader has missed seems silent until its next, and is not to blame."""
        if arrivals and self._missed_from_s < math.inf:
            node, _, now_s = arrivals[0]
            from_s = max(self._missed_from_s - self._stream.options.interval_s, self._excused_to_s)
            self._missed_from_s, self._excused_to_s = math.inf, now_s
            yield Arrival(node, Event("behind", time.time(), code=round(1000 * (now_s - from_s))), now_s)

    def take_commands(self) -> None:
        """Call it when the descriptor is readable."""
        try:
            data = self._connection.recv(READ_BYTES)
        except ConnectionError:
            data = b""
        self.connected = bool(data)
        for command in map(_command_decoder.decode, self._commands.feed(data)):
            if isinstance(command, _Restart):
                self._stream.restart(command.options)
            else:
                self._stream.request(command.node, command.request)

    def _keep_for_later(self, arrival: Arrival) -> None:
        node, message, _ = arrival
        if isinstance(message, Sample):
            return
        if isinstance(message, Hello):
            self._missed.pop((node, Layout), None)
        key = node, message.kind if isinstance(message, Event) else type(message)
        earlier = self._missed.pop(key, None)
        if earlier and isinstance(earlier.message, Layout) and isinstance(message, Layout):
            arrival = arrival._replace(message=earlier.message.updated(message))
        self._missed[key] = arrival

    def _queue(self, items: Sequence[object]) -> None:
        data = _encoder.encode_lines(items)
        self._queued_bytes += len(data)
        self._outbox.put(data)

    def _send_queued(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._outbox.get():
                self._connection.sendall(data, socket.MSG_NOSIGNAL)
                self._sent_bytes += len(data)


class SharedStream:
    """The reader's side: a `CollectorStream` whose collectors belong to a `StreamOwner`."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._partial = b""
        self._epoll = select.epoll()  # unlike the socket, it is not readable for ever once the owner has gone
        self._epoll.register(connection, select.EPOLLIN)
        self._lines: list[bytes] = []
        self._read_to_s: float | None = None
        self._requests: dict[str, Sequence[str]] = {}  # what each connected collector answers
        while not self._lines:
            if not self._epoll.poll(OWNER_TIMEOUT_S) or not self._receive():
                raise UserError("the process that records the job does not answer")
        nodes = msgspec.json.decode(self._lines.pop(0), type=_Nodes)
        self.expected, self.options, self._local = nodes.expected, nodes.options, nodes.local

    def is_local(self, node: str) -> bool:
        return node in self._local

    def now_s(self) -> float:
        """While more is waiting to be read, it is as late as what has been read."""
        return self._read_to_s or time.monotonic()

    def fileno(self) -> int:
        return self._epoll.fileno()

    def poll(self, timeout_s: float) -> list[Arrival]:
        lost: list[Arrival] = []
        read_to_s, self._read_to_s = self.now_s(), None
        wait_s = 0.0 if self._lines else timeout_s
        for _ in range(_MAX_READS_PER_POLL):
            if not self._epoll.poll(wait_s):
                break
            if not self._receive():
                self._epoll.unregister(self._connection)
                event = Event("lost", time.time(), "the process that records the job has ended")
                lost = [Arrival(node, event, self.now_s()) for node in self.expected]
                break
            wait_s = _REST_OF_LINE_TIMEOUT_S if self._partial else 0.0
        else:
            self._read_to_s = read_to_s
        lines, self._lines = self._lines, []
        arrivals = [*map(_arrival_decoder.decode, lines), *lost]
        if (self._read_to_s or self._partial) and arrivals and not lost:
            self._read_to_s = arrivals[-1].viewer_s
        for node, message, _ in arrivals:
            if isinstance(message, Hello):
                self._requests[node] = message.requests
            elif isinstance(message, Event) and message.kind in ("lost", "ended"):
                self._requests.pop(node, None)
        return arrivals

    def request(self, node: str, request: Request) -> bool:
        answered = request_name(type(request)) in self._requests.get(node, ())
        return answered and self._command(_Forward(node, request))

    def restart(self, options: Options) -> None:
        self.options = options
        self._command(_Restart(options))

    def close(self) -> None:
        self._epoll.close()
        self._connection.close()

    def _receive(self) -> bool:
        """Returns False once the owner has gone."""
        try:
            data = self._connection.recv(READ_BYTES)
        except ConnectionError:
            return False
        *lines, self._partial = (self._partial + data).split(b"\n")
        self._lines += lines
        return bool(data)

    def _command(self, command: _Restart | _Forward) -> bool:
        """Returns False if the owner has gone, or has left too many commands unread."""
        try:
            self._connection.send(_encoder.encode_lines([command]), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
        except OSError:
            return False
        return True
