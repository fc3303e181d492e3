"""One collector's stream for any number of viewers, none of which can hold up another."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Sequence

from msgspec import structs

from nvtop_py.model.encoding import LineSplitter, encode
from nvtop_py.model.messages import Event, Hello, Layout, Message, Sample
from nvtop_py.model.requests import MAX_NTH, SendEvery, decode_request, request_name
from nvtop_py.transport.address import GREETING, REFUSAL
from nvtop_py.transport.thinning import Thinner

# How long a client has for its token, and how much it may ever send.
GREETING_TIMEOUT_S = 5.0
MAX_CLIENT_BYTES = 2**13
# A viewer is dropped once it has this much unread, or has been behind for this long.
MAX_BACKLOG_BYTES = 2**23
MAX_BEHIND_S = 30.0


class Relay:
    def __init__(self, token: bytes | None) -> None:
        self._token = token
        self._viewers: dict[asyncio.StreamWriter, float] = {}  # when each last had nothing unread
        self._thinners: dict[asyncio.StreamWriter, Thinner] = {}  # of those that want fewer samples
        self._hello: Hello | None = None
        self._layout = Layout()
        self._sample = b""  # the latest, while it fits the layout
        self._sample_s = 0.0
        self._problem: Event | None = None
        self._findings = b""

    def send(self, messages: Sequence[Message]) -> None:
        # The collector takes requests from us, but none of a viewer's reaches it.
        taken = (request_name(SendEvery),)
        messages = [structs.replace(m, requests=taken) if isinstance(m, Hello) else m for m in messages]
        lines = [encode(message) for message in messages]
        now_s = time.monotonic()
        for message, line in zip(messages, lines, strict=True):
            if isinstance(message, Hello):
                self._hello, self._layout, self._problem = message, Layout(), None
            elif isinstance(message, Layout):
                self._layout, self._sample = self._layout.updated(message), b""
            elif isinstance(message, Sample):
                self._sample, self._sample_s = line, now_s
            elif message.kind == "lost":
                self._problem, self._sample = message, b""
            elif message.kind == "findings":
                self._findings = line
        data = b"".join(lines)
        for viewer, caught_up_s in list(self._viewers.items()):
            backlog = viewer.transport.get_write_buffer_size()
            if (
                viewer.is_closing()
                or backlog > MAX_BACKLOG_BYTES
                or (backlog and now_s - caught_up_s > MAX_BEHIND_S)
            ):
                self._drop(viewer)
            else:
                self._viewers[viewer] = caught_up_s if backlog else now_s
                thinner = self._thinners.get(viewer)
                viewer.write(b"".join(map(encode, thinner.thinned(messages))) if thinner else data)

    def _first_messages(self) -> bytes:
        """Returns what a new viewer needs to follow the stream from here."""
        if self._hello is None:
            return b""
        fresh = time.monotonic() - self._sample_s < 2 * self._hello.interval_s
        latest = encode(self._problem) if self._problem else self._sample if fresh else b""
        return encode(self._hello) + encode(self._layout) + self._findings + latest

    async def serve_viewer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            if self._token:
                line = await asyncio.wait_for(reader.readline(), GREETING_TIMEOUT_S)
                if not hmac.compare_digest(line.strip(), GREETING + self._token):
                    why = b"its token is missing or wrong; give it with --token-file or $NVTOP_PY_TOKEN"
                    writer.write(REFUSAL + why + b"\n")
                    writer.close()
                    return
            writer.write(self._first_messages())
            self._viewers[writer] = time.monotonic()
            received_bytes, lines = 0, LineSplitter()
            while received_bytes <= MAX_CLIENT_BYTES:
                if not (data := await reader.read(MAX_CLIENT_BYTES)):
                    return  # it may have closed only its own side; a write that fails will tell
                received_bytes += len(data)
                for request in map(decode_request, lines.feed(data)):
                    if isinstance(request, SendEvery) and self._hello and writer in self._viewers:
                        thinner = self._thinners.setdefault(writer, Thinner(self._hello.interval_s))
                        thinner.nth = min(max(request.nth, 1), MAX_NTH)
        self._drop(writer)

    def _drop(self, viewer: asyncio.StreamWriter) -> None:
        self._viewers.pop(viewer, None)
        self._thinners.pop(viewer, None)
        viewer.transport.abort()

    def close(self) -> None:
        for viewer in self._viewers:
            viewer.transport.abort()
