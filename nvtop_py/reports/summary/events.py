"""The marks and Xids of a whole recording, without their repeats."""

from collections import deque
from itertools import islice
from typing import NamedTuple

from nvtop_py.core.node import NodeStatus
from nvtop_py.model.messages import Event
from nvtop_py.processes.jobs import job_id_of

MAX_KEPT = 2000  # of each kind; the latest stay
# Every rank of a job sets the same mark, and a failing GPU repeats its Xid many times a second.
SAME_MARK_S = 2.0
SAME_XID_S = 60.0
_COMPARED = 64


class TimedEvent(NamedTuple):
    at_s: float  # from the start of the recording
    host: str
    text: str  # of a mark, or the name of an Xid's GPU
    code: int | None = None
    job: str | None = None
    run: str | None = None


class EventLog:
    def __init__(self) -> None:
        self.marks: deque[TimedEvent] = deque(maxlen=MAX_KEPT)
        self.xids: deque[TimedEvent] = deque(maxlen=MAX_KEPT)
        self.dropped = 0

    def _keep(self, events: deque[TimedEvent], event: TimedEvent) -> None:
        self.dropped += len(events) == MAX_KEPT
        events.append(event)

    def add_mark(self, node: NodeStatus, event: Event, at_s: float) -> None:
        processes = node.layout.processes.processes if node.layout.processes else ()
        job = next(
            (job_id_of(node.name, process) for process in processes if process.pid == event.code), None
        )
        mark = TimedEvent(at_s, node.name, event.text, job=job, run=event.run)
        if not any(
            (other.text, other.run or other.job) == (mark.text, mark.run or mark.job)
            for other in _near(self.marks, at_s, SAME_MARK_S)
        ):
            self._keep(self.marks, mark)

    def add_xid(self, node: NodeStatus, event: Event, at_s: float) -> None:
        gpus = node.layout.gpus.gpus if node.layout.gpus else ()
        gpu = next((f"GPU {gpu.index}" for gpu in gpus if gpu.uuid == event.gpu), "a GPU")
        xid = TimedEvent(at_s, node.name, gpu, event.code)
        if not any(other._replace(at_s=at_s) == xid for other in _near(self.xids, at_s, SAME_XID_S)):
            self._keep(self.xids, xid)


def _near(events: deque[TimedEvent], at_s: float, seconds: float) -> list[TimedEvent]:
    return [event for event in islice(reversed(events), _COMPARED) if abs(event.at_s - at_s) <= seconds]
