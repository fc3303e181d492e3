"""Runs a collector at its interval until it is told to stop."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable

from nvtop_py.collectors.collector import Collector
from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import Event, Message

# Rates need two samples, so the second comes early. GPM wants its samples over 100 ms apart.
SECOND_TICK_S = 0.15


def send_to_output(messages: list[Message], line_end: bytes = b"\n") -> None:
    sys.stdout.buffer.write(b"".join(map(encode, messages)).replace(b"\n", line_end))
    sys.stdout.buffer.flush()


def run_collector(
    collector: Collector,
    send: Callable[[list[Message]], object],
    lifeline: int | None = None,
    finished: Callable[[], bool] = lambda: False,
) -> None:
    """Tick until SIGTERM, SIGINT or SIGHUP, until `lifeline` reaches its end, or until `finished`.

    Each of those is followed by one last full sample, so that totals are exact.
    """
    woken, wake = os.pipe()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: os.write(wake, b"."))
    watched = [woken] if lifeline is None else [woken, lifeline]
    interval_s = collector.hello.interval_s
    try:
        send(collector.tick(time.monotonic(), time.time()))
        due_s = time.monotonic() + min(SECOND_TICK_S, interval_s)
        while _sleep_until(due_s, watched) and not finished():
            send(collector.tick(time.monotonic(), time.time()))
            due_s += interval_s
            if due_s < time.monotonic():  # after a stop or a slow tick, do not catch up in a burst
                due_s = time.monotonic() + interval_s
        send([*collector.tick(time.monotonic(), time.time(), last=True), Event("ended", time.time())])
    finally:
        collector.close()


def _sleep_until(due_s: float, watched: list[int]) -> bool:
    """False if the first descriptor was written to or another was closed. What the others say is dropped."""
    while ready := select.select(watched, [], [], max(due_s - time.monotonic(), 0))[0]:
        with contextlib.suppress(OSError):
            if watched[0] not in ready and os.read(ready[0], 4096):
                if time.monotonic() >= due_s:
                    break
                continue
        return False
    return True
