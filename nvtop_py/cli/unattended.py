"""What `record` and `serve` share, since they run with nobody looking at a screen."""

import contextlib
import signal
import sys
from collections.abc import Iterable

from nvtop_py.core.wording import printable
from nvtop_py.model.messages import Event, Sample
from nvtop_py.transport.stream import Arrival


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # these commands outlive the terminal that they were started in
        print(f"nvtop-py: {printable(text)}", file=sys.stderr, flush=True)


def ending_signals() -> list[int]:
    """SIGHUP is left out where it is ignored, as under nohup."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


class NodeTally:
    """Counts samples, and says when a node falls silent or one of its sources fails."""

    def __init__(self) -> None:
        self.samples = 0
        self.first_s = float("inf")  # when the first node answered or failed
        self.ended: set[str] = set()
        self._lost: set[str] = set()

    def note(self, arrivals: Iterable[Arrival]) -> None:
        for node, message, viewer_s in arrivals:
            if isinstance(message, Sample):
                self.samples += 1
                self.first_s = min(self.first_s, viewer_s)
                self._lost.discard(node)
            elif not isinstance(message, Event):
                continue
            elif message.kind == "ended":
                self.ended.add(node)
            elif message.kind == "fault":
                say(f"{node}: {message.text}")
            elif message.kind == "lost" and node not in self._lost:
                self._lost.add(node)
                self.first_s = min(self.first_s, viewer_s)
                say(f"{node}: {message.text}; trying again")
