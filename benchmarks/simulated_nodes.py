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


def lines_of(node: int, nodes: int, ticks: int, samples: bool) -> list[bytes]:
    return list(map(encode, messages_of(node, nodes, ticks, samples)))


class SimulatedNodes:
    """Everything is encoded beforehand."""

    def __init__(self, nodes: int, ticks: int) -> None:
        self._openings = [b"".join(lines_of(node, nodes, 1, samples=False)) for node in range(nodes)]
        self.series = [lines_of(node, nodes, ticks + STAGGER, samples=True) for node in range(DISTINCT_NODES)]
        self._listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(nodes)]
        self.addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in self._listeners]

    def feed(self) -> None:
        """For one viewer. Each node has its own moment within the second."""
        viewers = []
        for listener, opening in zip(self._listeners, self._openings, strict=True):
            viewers.append(listener.accept()[0])
            viewers[-1].sendall(opening)
        due_s = time.monotonic()
        with contextlib.suppress(ConnectionError):
            for tick in range(len(self.series[0]) - STAGGER):
                for node, viewer in enumerate(viewers):
                    due_s += 1 / len(viewers)
                    time.sleep(max(due_s - time.monotonic(), 0))
                    viewer.sendall(self.series[node % DISTINCT_NODES][tick + node % STAGGER])

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()
