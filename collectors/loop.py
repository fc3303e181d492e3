"""Runs a collector at its interval until it is told to stop."""

import os
import signal
import sys
import time
from collections.abc import Callable

from nvtop_py.collectors.collector import Collector
from nvtop_py.core.polling import readable
from nvtop_py.model.encoding import BadMessage, LineSplitter, encode
from nvtop_py.model.messages import Event, Message
from nvtop_py.model.requests import Request, SampleNow, decode_request

# Rates need two samples, so the second comes early. GPM wants its samples over 100 ms apart.
SECOND_TICK_S = 0.15
MAX_REQUESTS_PER_TICK = 256


def send_to_output(messages: list[Message], line_end: bytes = b"\n") -> None:
    sys.stdout.buffer.write(b"".join(map(encode, messages)).replace(b"\n", line_end))
    sys.stdout.buffer.flush()


def run_collector(
    collector: Collector,
    send: Callable[[list[Message]], object],
    lifeline: int | None = None,
    finished: Callable[[], bool] = lambda: False,
) -> None:
    """Ticks until SIGTERM, SIGINT or SIGHUP, until `lifeline` reaches its end, or until `finished`.

    Each of those is followed by one last full sample, so that totals are exact.
    Requests are read from `lifeline`, so only whoever started the collector can make them.
    """
    inbox = _Inbox(lifeline)
    interval_s = collector.hello.interval_s
    try:
        send(collector.tick(time.monotonic(), time.time()))
        due_s = time.monotonic() + min(SECOND_TICK_S, interval_s)
        while (requests := inbox.wait_until(due_s)) is not None and not finished():
            # A requested tick comes on top of the regular ones, unless the next of those is about due.
            regular = time.monotonic() > due_s - SECOND_TICK_S
            send(collector.tick(time.monotonic(), time.time(), requests=requests))
            if regular:
                due_s += interval_s
            if due_s < time.monotonic():  # after a stop or a slow tick, do not catch up in a burst
                due_s = time.monotonic() + interval_s
        send([*collector.tick(time.monotonic(), time.time(), last=True), Event("ended", time.time())])
    finally:
        collector.close()


class _Inbox:
    """What reaches a collector between its ticks: requests, signals, and the end of its input."""

    def __init__(self, lifeline: int | None) -> None:
        self._signalled, wake = os.pipe()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: os.write(wake, b"."))
        self._watched = [self._signalled] if lifeline is None else [self._signalled, lifeline]
        self._lines = LineSplitter()

    def wait_until(self, due_s: float) -> list[Request] | None:
        """Returns the next tick's requests, or None if it is time to end. `SampleNow` cuts this short."""
        earliest_s = time.monotonic() + SECOND_TICK_S
        requests: list[Request] = []
        while ready := readable(self._watched, due_s - time.monotonic()):
            if self._signalled in ready or (received := self._read(ready[0])) is None:
                return None
            requests = [*requests, *received][:MAX_REQUESTS_PER_TICK]
            if any(isinstance(request, SampleNow) for request in received):
                due_s = min(due_s, earliest_s)
            if time.monotonic() >= due_s:
                break
        return requests

    def _read(self, lifeline: int) -> list[Request] | None:
        """Returns None at the end of the input. A line that is no request for this node is dropped."""
        try:
            if not (data := os.read(lifeline, 2**16)):
                return None
            requests = filter(None, map(decode_request, self._lines.feed(data)))
        except BadMessage:
            return []
        except OSError:
            return None
        here = (None, os.environ.get("SLURMD_NODENAME"))
        return [request for request in requests if request.slurm_node in here]
