"""The real `record` command on prepared arrivals, as fast as they go."""

from itertools import groupby
from unittest.mock import patch

from nvtop_py.cli.commands import record
from nvtop_py.cli.main import main
from nvtop_py.model.messages import Event
from nvtop_py.transport.stream import Arrival


class _HurriedStream:
    """Its clock jumps to the next arrival, so a gap is a time in which the recorder stood still."""

    def __init__(self, arrivals, nodes):
        self.expected = nodes
        self._moments = (list(own) for _, own in groupby(arrivals, lambda arrival: arrival.viewer_s))
        self._next = next(self._moments)
        self._now_s = self._next[0].viewer_s

    def now_s(self):
        return self._now_s

    def poll(self, timeout_s):
        if self._next is None:
            return [Arrival(node, Event("ended", 0), self._now_s) for node in self.expected]
        self._now_s = self._next[0].viewer_s
        due, self._next = self._next, next(self._moments, None)
        return due

    def request(self, node, request):
        return False

    def finish(self, timeout_s):
        return []

    def close(self):
        pass


def hurried_record(path, arrivals, nodes, *flags):
    with (
        patch.object(record, "open_chosen_stream", lambda args: _HurriedStream(arrivals, nodes)),
        patch.object(record, "ending_signals", tuple),
    ):
        assert main(["record", str(path), *flags]) == 0
    return path
