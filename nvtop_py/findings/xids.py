"""What the driver's Xid errors mean, and how much each matters."""

from nvtop_py.findings.rule import Severity
from nvtop_py.model.messages import Event
from nvtop_py.snapshot import Node

# Those that a program's own bug causes are only `info`: the GPU is fine afterwards.
XIDS: dict[int, tuple[Severity, str]] = {
    13: ("info", "a kernel raised an exception, such as an access out of range"),
    31: ("info", "a kernel touched memory that is not mapped"),
    43: ("info", "a program was stopped after its own fault"),
    45: ("info", "a program was killed while its work ran"),
    48: ("critical", "an uncorrectable memory error"),
    62: ("critical", "an internal controller has halted"),
    63: ("warning", "a memory row or page was marked for repair"),
    64: ("critical", "a memory row or page could not be repaired"),
    74: ("critical", "an NVLink error"),
    79: ("critical", "the GPU has fallen off the bus"),
    92: ("warning", "a high rate of corrected memory errors"),
    94: ("warning", "an uncorrectable memory error, contained to one program"),
    95: ("critical", "an uncorrectable memory error that was not contained"),
    119: ("critical", "the GPU's firmware does not answer"),
    120: ("critical", "an error in the GPU's firmware"),
    140: ("critical", "an uncorrectable memory error that the driver could not handle"),
}


def xid_meaning(code: int | None) -> tuple[Severity, str]:
    return XIDS.get(code or 0, ("warning", "see NVIDIA's Xid catalogue"))


def xids_of(node: Node, uuid: str) -> list[tuple[float, Event]]:
    """A GPU's Xids, newest first, each with its age in seconds."""
    events = [event for event in reversed(node.events) if event.kind == "xid" and event.gpu == uuid]
    return [(max((node.wall_s or 0) - event.wall_s, 0), event) for event in events]
