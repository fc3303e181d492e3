"""What every source of messages offers the viewer."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nvtop_py.collectors.options import Options
from nvtop_py.model.compact import compact
from nvtop_py.model.messages import Message
from nvtop_py.model.requests import Request


class Arrival(NamedTuple):
    node: str
    message: Message
    viewer_s: float


class Received(Arrival):
    """An arrival from a live node. It has passed validation, and its line is kept for recording."""

    line = b""

    @classmethod
    def of(cls, node: str, message: Message, viewer_s: float, line: bytes) -> "Received":
        received = cls(node, compact(message), viewer_s)
        received.line = line
        return received


class Stream(Protocol):
    @property
    def expected(self) -> Sequence[str]:
        """Returns the names of the nodes, known before any has sent a message."""

    def now_s(self) -> float:
        """Returns the clock of `Arrival.viewer_s`."""

    def poll(self, timeout_s: float) -> list[Arrival]:
        """What has arrived, waiting at most so long for the first of it. Call it at least once a second."""

    def request(self, node: str, request: Request) -> bool:
        """Ask a node's collector. False if it is not connected, is too old for that, or is behind `serve`."""


class ShownStream(Stream, Protocol):
    """A stream that wakes the screen."""

    def fileno(self) -> int | None:
        """Gives a descriptor that turns readable when `poll` has something; None if only time brings more."""


class CollectorStream(Stream, Protocol):
    """A stream from collectors that are running now."""

    options: Options

    def is_local(self, node: str) -> bool:
        """Tells whether that node's pids are this machine's."""

    def restart(self, options: Options) -> None:
        """Start every collector again with other options. One behind `serve` keeps its own."""
