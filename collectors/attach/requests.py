"""Works through a collector's `Attach` requests, one at a time."""

from collections import deque
from collections.abc import Callable, Iterator

from nvtop_py.collectors.probe_files import ProbeFile
from nvtop_py.collectors.source import Moment
from nvtop_py.model.kernels import AttachReply
from nvtop_py.model.requests import Attach

MAX_REPLIES = 16


class AttachRequests:
    """`files` gives the probe files of live processes, by pid."""

    def __init__(self, files: Callable[[], dict[int, ProbeFile]]) -> None:
        self._files = files
        self._queue: deque[Iterator[AttachReply]] = deque()
        self._replies: dict[int, AttachReply] = {}

    def advance(self, tick: Moment) -> tuple[AttachReply, ...]:
        """Take one step, and give the latest reply to each of the last requests."""
        for request in tick.requests:
            if isinstance(request, Attach):
                from nvtop_py.collectors.attach.procedure import attach  # most collectors never need it

                self._queue.append(attach(request, self._files))
        while self._queue:
            if reply := next(self._queue[0], None):
                self._replies[reply.id] = reply
                break
            self._queue.popleft()
        if len(self._replies) > MAX_REPLIES:
            del self._replies[next(iter(self._replies))]
        return tuple(self._replies.values())
