"""How a live stream reaches its nodes. Nothing here may block: one thread serves all of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from nvtop_py.collectors.options import Options
from nvtop_py.model.requests import Request

READ_BYTES = 2**18

# Sets the poll events that a descriptor is watched for; 0 takes it off the list.
Watch = Callable[[int, int], None]


class Outcome(NamedTuple):
    """Why a node stopped sending."""

    reason: str
    ended: bool = False  # its job is over, so there is nothing to reconnect to
    refused: bool = False  # a login was refused; quick retries would get the user locked out


class Channel(Protocol):
    """One connection to the collectors of one or more nodes."""

    def receive(self, descriptor: int) -> list[tuple[str, bytes]]:
        """Returns the bytes that have come, by node."""

    def outcomes(self) -> dict[str, Outcome]:
        """Returns the nodes that have stopped on this channel. Asked at every poll while it is `failing`."""

    @property
    def failing(self) -> bool:
        """Tells whether a node has stopped, though the reason may not be known yet."""

    def request(self, node: str, request: Request) -> bool:
        """Pass a request on to that node's collector. False if it cannot be sent."""

    def finish(self) -> None:
        """Ask for a last sample, and an end."""

    def close(self) -> None: ...


class Route(NamedTuple):
    """How to open a channel to some nodes."""

    nodes: tuple[str, ...]  # tried together at first, and each alone after a fault
    open: Callable[[Sequence[str], Options, Watch], Channel]  # may raise OSError
    local: tuple[str, ...] = ()  # the nodes whose pids are this machine's
    names_itself: bool = False  # its one node is known only by an address until it has said hello
