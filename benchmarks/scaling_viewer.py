"""The viewer's work for each tick of a prepared stream, on a made-up clock, without sockets or a terminal.

`benchmarks.scaling` runs each checkout's own copy of this file.
It prints the CPU seconds of a tick for each pane, and the memory at the end, as JSON.
"""

import json
import pickle
import sys
import time
from typing import Any, BinaryIO

import psutil

from nvtop_py.core.garbage import collect_less_often
from nvtop_py.session.playback.live_player import LivePlayer
from nvtop_py.transport.decoder import StreamDecoder
from nvtop_py.transport.stream import Received
from nvtop_py.tui.controls import Controls
from nvtop_py.tui.viewer import Viewer

BATCHES = 20  # in each second, as the app takes them
MEASURED_TICKS = 10  # for each pane: two rounds of tables
PANES = {"Nodes": "n", "Ranks": "4"}


class PreparedStream:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.expected, self.ticks, self._samples = pickle.load(file)
        self._decoders = [StreamDecoder() for _ in self.expected]
        self._batches = 0

    def now_s(self) -> float:
        return self._batches / BATCHES

    def poll(self, timeout_s: float) -> list[Any]:
        self._batches += 1
        found = []
        for node, layouts, sample in pickle.load(self._file):
            decoder = self._decoders[node]
            for message, line in decoder.decode(layouts + self._samples[sample]):
                found.append(Received.of(self.expected[node], message, self.now_s(), line))
            assert decoder.fault is None, decoder.fault
        return found


def measure(stream: PreparedStream) -> dict[str, Any]:
    collect_less_often(len(stream.expected))
    viewer = Viewer(LivePlayer(stream), Controls())

    def tick_s(ticks: int) -> float:
        began_s = time.process_time()
        for _ in range(ticks):
            for _ in range(BATCHES):
                viewer.player.poll()
            viewer.update()
            viewer.lines(160, 50)
        return (time.process_time() - began_s) / ticks

    tick_s(stream.ticks - MEASURED_TICKS * len(PANES))
    seconds = {}
    for pane, key in PANES.items():
        viewer.dashboard.toggle(None)
        viewer.press(key, key)
        seconds[pane] = tick_s(MEASURED_TICKS)
    return {"tick_s": seconds, "memory_mib": psutil.Process().memory_info().rss / 2**20}


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as prepared:
        print(json.dumps(measure(PreparedStream(prepared))))
