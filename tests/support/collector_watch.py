"""Real collectors in the test's own process, whose messages reach a `Session` through the real encoding."""

import time

from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.messages import Event
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.processes import eventually


class CollectorWatch:
    """`collectors` are keyed by node, and tick only when the test says so. Use it in a `with`."""

    PAUSE_S = 0.05  # between the ticks of `until`

    def __init__(self, collectors):
        self.collectors = collectors
        self.session = Session(list(collectors))
        self.messages = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        for collector in self.collectors.values():
            collector.close()

    def tick(self, pause_s=0.0, tables=True, requests=()):
        """With a pause, the nodes tick evenly out of step."""
        for node, collector in self.collectors.items():
            for message in collector.tick(time.monotonic(), time.time(), last=tables, requests=requests):
                assert not isinstance(message, Event), message
                self.messages.append(decode(encode(message)))
                self.session.ingest([Arrival(node, self.messages[-1], time.monotonic())])
            assert (self.session.snapshot.nodes[node].problem, self.session.troubles) == (None, [])
            time.sleep(pause_s / len(self.collectors))

    def until(self, condition, tables=True, timeout_s=90):
        """Tick until `condition` gives something true, and return that."""

        def after_a_tick():
            time.sleep(self.PAUSE_S)
            self.tick(tables=tables)
            return condition()

        return eventually(after_a_tick, timeout_s, pause_s=0, explain=self.describe)

    def describe(self):
        """What a test that timed out prints."""
        return self.messages[-1]
