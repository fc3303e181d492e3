"""As much HTTP as a Prometheus scrape needs, on the relay's loop and under the relay's limits."""

import asyncio
import contextlib
import hmac
from collections.abc import Callable

from nvtop_py.transport.relay import GREETING_TIMEOUT_S

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


async def answer_scrape(
    metrics: Callable[[], bytes],
    token: bytes | None,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    gone = (OSError, asyncio.TimeoutError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
    with contextlib.suppress(*gone):
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), GREETING_TIMEOUT_S)
        writer.write(_response(head, metrics, token))
        writer.close()
        await asyncio.wait_for(writer.wait_closed(), GREETING_TIMEOUT_S)
        return
    writer.transport.abort()


def _response(head: bytes, metrics: Callable[[], bytes], token: bytes | None) -> bytes:
    request, *lines = head.split(b"\r\n")
    method, target, *_ = [*request.split(b" "), b""]
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
    extra = ""
    if token and not (scheme.lower() == b"bearer" and hmac.compare_digest(offered, token)):
        status, body = "401 Unauthorized", b"Send the token as a bearer token.\n"
        extra = "WWW-Authenticate: Bearer\r\n"
    elif method not in (b"GET", b"HEAD"):
        status, body, extra = "405 Method Not Allowed", b"Use GET.\n", "Allow: GET, HEAD\r\n"
    elif target.partition(b"?")[0] != b"/metrics":
        status, body = "404 Not Found", b"The metrics are at /metrics.\n"
    else:
        status, body = "200 OK", metrics()
    fields = f"Content-Type: {_TEXT_FORMAT}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n{extra}"
    return f"HTTP/1.1 {status}\r\n{fields}\r\n".encode() + (b"" if method == b"HEAD" else body)
