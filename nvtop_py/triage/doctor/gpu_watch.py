"""This machine's GPUs through the monitor's own source and history, read only when asked."""

import time

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.gpu.source import BROKEN_AFTER_S, GpuSource
from nvtop_py.collectors.loop import SECOND_TICK_S
from nvtop_py.collectors.options import Options
from nvtop_py.core.snapshot import Node
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival


class GpuWatch:
    def __init__(self, options: Options) -> None:
        self._collector = Collector(local_hello(options.interval_s), {"gpus": GpuSource(options)})
        self._session = Session([self._collector.hello.host])
        deadline_s = time.monotonic() + BROKEN_AFTER_S + 1
        self._tick()
        self.read()
        while self.layout.starting and time.monotonic() < deadline_s:
            self.read()

    @property
    def node(self) -> Node:
        return self._session.snapshot.ordered[0]

    @property
    def layout(self) -> GpuLayout:
        return self.node.gpus.layout

    def read(self) -> None:
        """Reads after a pause, in which counters catch up and GPM's shortest span passes."""
        time.sleep(SECOND_TICK_S)
        self._tick()

    def _tick(self) -> None:
        messages = self._collector.tick(time.monotonic(), time.time(), last=True)
        self._session.ingest(
            Arrival(self._collector.hello.host, message, time.monotonic()) for message in messages
        )

    def close(self) -> None:
        self._collector.close()
