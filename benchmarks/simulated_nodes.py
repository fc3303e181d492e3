"""Many simulated nodes on loopback sockets, cheap enough to leave the viewer its core."""

import contextlib
import socket
import time

from msgspec import structs

from nvtop_py.collectors.options import Options
from nvtop_py.collectors.simulated.scenarios import SCENARIOS, Scenario
from nvtop_py.collectors.sources import simulated_collector
from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import Message, Sample
from nvtop_py.model.requests import SendEvery, encode_request, request_name
from nvtop_py.transport.thinning import Thinner

RANKS_PER_NODE = 32
# Samples name nothing, so nodes can share them. The layouts, which do, are each node's own.
DISTINCT_NODES = 4
# A node sends its tables every fifth tick, and real nodes do not all start in the same second.
STAGGER = 5


def _scenario(node: int, nodes: int) -> Scenario:
    return structs.replace(SCENARIOS["healthy"], ranks=RANKS_PER_NODE, nodes=nodes, node=node)


def messages_of(node: int, nodes: int, ticks: int, samples: bool) -> list[Message]:
    with contextlib.closing(simulated_collector(_scenario(node, nodes), Options())) as collector:
        messages = (
            message for tick in range(ticks) for message in collector.tick(tick + 1, time.time() + tick)
        )
        return [message for message in messages if isinstance(message, Sample) == samples]


def _opening(node: int, nodes: int) -> bytes:
    hello, *rest = messages_of(node, nodes, 1, samples=False)
    return b"".join(map(encode, (structs.replace(hello, requests=(request_name(SendEvery),)), *rest)))


def _thinned(samples: list[Message], nth: int) -> list[bytes]:
    """Gives what a `serve` sends in each second, which may be nothing."""
    thinner = Thinner(1.0, nth)
    return [b"".join(map(encode, thinner.thinned([sample]))) for sample in samples]


class SimulatedNodes:
    """Each acts as a `serve` does. Everything is encoded beforehand, so the viewer must ask as expected."""

    def __init__(self, nodes: int, ticks: int, nth: int) -> None:
        self._openings, self._nth = [_opening(node, nodes) for node in range(nodes)], nth
        samples = [messages_of(node, nodes, ticks + STAGGER, samples=True) for node in range(DISTINCT_NODES)]
        self.series = [
            _thinned(samples[node % DISTINCT_NODES][node % STAGGER :][:ticks], nth)
            for node in range(DISTINCT_NODES * STAGGER)
        ]
        self._listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(nodes)]
        self.addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in self._listeners]

    def feed(self) -> None:
        """For one viewer. Each node has its own moment within the second."""
        viewers = []
        for listener, opening in zip(self._listeners, self._openings, strict=True):
            viewers.append(listener.accept()[0])
            viewers[-1].sendall(opening)
        said = b""
        while self._nth > 1 and encode_request(SendEvery(self._nth)) not in said:
            said += viewers[0].recv(4096)
        due_s = time.monotonic()
        with contextlib.suppress(ConnectionError):
            for tick in range(len(self.series[0])):
                for node, viewer in enumerate(viewers):
                    due_s += 1 / len(viewers)
                    if line := self.series[node % len(self.series)][tick]:
                        time.sleep(max(due_s - time.monotonic(), 0))
                        viewer.sendall(line)

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
