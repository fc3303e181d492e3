"""The timeline's entries for the marks and Xids of a whole recording, without their repeats."""

from collections import deque
from itertools import islice
from typing import Literal

from msgspec import Struct

from nvtop_py.core.finding import Severity
from nvtop_py.core.node import NodeStatus
from nvtop_py.gpus.xids import xid_meaning
from nvtop_py.model.messages import Event
from nvtop_py.processes.jobs import job_id_of

MAX_KEPT = 2000  # of each kind; the latest stay
# Every rank of a job sets the same mark, and a failing GPU repeats its Xid many times a second.
SAME_MARK_S = 2.0
SAME_XID_S = 60.0
_COMPARED = 64


class TimelineEntry(Struct, frozen=True):
    kind: Literal["job", "mark", "finding", "death", "xid"]
    text: str
    start_s: float  # from the start of the recording
    end_s: float | None = None  # None for what takes no time
    severity: Severity | None = None
    host: str | None = None
    job: str | None = None
    user: str | None = None
    wall_s: float = 0.0  # the Unix time of `start_s`, which `timeline` fills in


_Kept = deque[tuple[TimelineEntry, str | None]]  # each with the run or job of a mark, or the node of an Xid


class EventLog:
    def __init__(self) -> None:
        self.marks: _Kept = deque(maxlen=MAX_KEPT)
        self.xids: _Kept = deque(maxlen=MAX_KEPT)
        self.dropped = 0

    def add_mark(self, node: NodeStatus, event: Event, at_s: float) -> None:
        processes = node.layout.processes.processes if node.layout.processes else ()
        job = next((job_id_of(node.name, each) for each in processes if each.pid == event.code), None)
        mark = TimelineEntry("mark", event.text, at_s, host=node.name, job=job)
        self._keep(self.marks, mark, event.run or job, SAME_MARK_S)

    def add_xid(self, node: NodeStatus, event: Event, at_s: float) -> None:
        gpus = node.layout.gpus.gpus if node.layout.gpus else ()
        gpu = next((f"GPU {gpu.index}" for gpu in gpus if gpu.uuid == event.gpu), "a GPU")
        severity, meaning = xid_meaning(event.code)
        xid = TimelineEntry("xid", f"Xid {event.code} on {gpu}: {meaning}", at_s, None, severity, node.name)
        self._keep(self.xids, xid, node.name, SAME_XID_S)

    def _keep(self, kept: _Kept, entry: TimelineEntry, origin: str | None, same_s: float) -> None:
        if not any(
            (other.text, its_origin) == (entry.text, origin) and abs(other.start_s - entry.start_s) <= same_s
            for other, its_origin in islice(reversed(kept), _COMPARED)
        ):
            self.dropped += len(kept) == MAX_KEPT
            kept.append((entry, origin))
