"""The viewer's CPU time for a tick of 8, 128 and 1,280 simulated nodes, and its memory once history is full.

It decodes, keeps, judges and draws as the app does, on a made-up clock with no sockets or terminal, so the
figure holds also where one core could not keep up. The peer is the cost per node of the count before.
"""

import argparse
import time

import psutil

from benchmarks.simulated_nodes import DISTINCT_NODES, STAGGER, lines_of
from nvtop_py.model.encoding import decode
from nvtop_py.playback.live_player import LivePlayer
from nvtop_py.transport.stream import Arrival
from nvtop_py.tui.controls import Controls
from nvtop_py.tui.viewer import Viewer

SETTLE_TICKS = 15  # every rule is judging by then
BATCHES = 20  # in each second, as the app takes them


class Replayed:
    def __init__(self, nodes: int, ticks: int) -> None:
        self.expected = [f"node{node}" for node in range(nodes)]
        self._openings = [lines_of(node, nodes, 1, samples=False) for node in range(nodes)]
        self._series = [
            lines_of(node, nodes, ticks + STAGGER, samples=True) for node in range(DISTINCT_NODES)
        ]
        self._batches = 0

    def now_s(self) -> float:
        return self._batches / BATCHES

    def poll(self, timeout_s: float) -> list[Arrival]:
        tick, batch = divmod(self._batches, BATCHES)
        self._batches += 1
        return [
            Arrival(self.expected[node], decode(line), self.now_s())
            for node in range(batch, len(self.expected), BATCHES)
            for line in (
                *(() if tick else self._openings[node]),
                self._series[node % DISTINCT_NODES][tick + node % STAGGER],
            )
        ]


def measure(nodes: int, ticks: int) -> None:
    stream = Replayed(nodes, SETTLE_TICKS + ticks)
    viewer, memory_mib = Viewer(LivePlayer(stream), Controls()), []
    for tick in range(-SETTLE_TICKS, ticks):
        if tick == 0:
            began_s = time.process_time()
        for _ in range(BATCHES):
            viewer.player.poll()
        viewer.update()
        viewer.lines(160, 50)
        if tick % 300 == 299:
            memory_mib.append(f"{psutil.Process().memory_info().rss / 2**20:.0f}")
    tick_ms = 1000 * (time.process_time() - began_s) / ticks
    print(f"{nodes:5,} nodes: {tick_ms:6.1f} ms a tick, {tick_ms / nodes:.2f} ms a node", flush=True)
    print(f"       MiB at first and every five minutes, prepared messages included: {', '.join(memory_mib)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 128, 1280])
    parser.add_argument("--ticks", type=int, default=15, help="1800 shows memory over half an hour")
    args = parser.parse_args()
    for nodes in args.nodes:
        measure(nodes, args.ticks)


if __name__ == "__main__":
    main()
