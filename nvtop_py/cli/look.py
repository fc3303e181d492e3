"""Watches a stream for a short while, without a screen."""

from typing import TYPE_CHECKING

from nvtop_py.model.messages import Event
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival
from nvtop_py.tui.screen import quick_imports

if TYPE_CHECKING:
    from nvtop_py.analysis.cluster import Cluster, Node

CONNECT_PATIENCE_S = 12.0  # a little over ssh's own
DRIVER_PATIENCE_S = 4.0  # beyond the 3 s that the collector waits before its first sample
LAST_SAMPLE_PATIENCE_S = 2.0
# The window is timed here, but rules go by the collector's clock.
MARGIN_S = 0.03


def _ends(arrival: Arrival) -> bool:
    return isinstance(arrival.message, Event) and arrival.message.kind in ("lost", "ended")


def _driver_is_starting(node: "Node") -> bool:
    return node.gpus.layout.starting and node.watched_s < DRIVER_PATIENCE_S


def look(stream: LiveStream, window_s: float, stall_s: float | None = None) -> "Cluster":
    """Each node is watched for at least the window, unless it fails. The stream is closed afterwards."""
    try:
        began_s = stream.now_s()
        with quick_imports():
            from nvtop_py.analysis.cluster import Cluster

        cluster = Cluster()
        cluster.stall_s = stall_s or cluster.stall_s
        cluster.advance(began_s)
        awaited = {cluster.node(name).name for name in stream.expected}
        slow: set[str] = set()
        due_s = began_s
        while (left_s := max(due_s, began_s + CONNECT_PATIENCE_S if awaited else 0) - stream.now_s()) > 0:
            arrivals = stream.poll(min(left_s, 0.5))
            for arrival in arrivals:
                cluster.take(*arrival)
            for arrival in arrivals:
                node = cluster.nodes[arrival.node]
                if _ends(arrival):
                    awaited.discard(node.name)
                elif node.name in awaited and node.samples and not _driver_is_starting(node):
                    awaited.remove(node.name)
                    # Samples that waited for our imports count, but not those from before the driver was up.
                    watched_s = 0 if node.name in slow else node.watched_s
                    due_s = max(due_s, arrival.viewer_s - watched_s + window_s + MARGIN_S)
                elif _driver_is_starting(node):
                    slow.add(node.name)
        for arrival in stream.finish(LAST_SAMPLE_PATIENCE_S if not awaited else 0.5):
            if not _ends(arrival):
                cluster.take(*arrival)
        cluster.advance(stream.now_s())
        for name in awaited:
            cluster.take(name, Event("lost", 0, f"no answer in {CONNECT_PATIENCE_S:g} s"), stream.now_s())
        return cluster
    finally:
        stream.close()
