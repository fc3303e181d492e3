"""Works out for how long a process was suspended, since that time counts towards no stall."""

from nvtop_py.core.snapshot import Node, per_layout
from nvtop_py.model.stacks import WHOLE_NODE, Suspension


@per_layout
def suspensions(node: Node) -> dict[int, list[Suspension]]:
    """Gives each process's suspensions by its pid, the oldest first."""
    by_pid: dict[int, list[Suspension]] = {}
    for suspension in node.layout.stacks.suspensions if node.layout.stacks else ():
        by_pid.setdefault(suspension.pid, []).append(suspension)
    return by_pid


def latest_suspension(node: Node, pid: int) -> Suspension | None:
    return suspensions(node)[pid][-1] if pid != WHOLE_NODE and pid in suspensions(node) else None


def is_suspended(node: Node, pid: int) -> bool:
    latest = latest_suspension(node, pid)
    return latest is not None and latest.until_s is None


def running_s(node: Node, pid: int, seconds: float) -> float:
    """Of the node's last `seconds`, gives those in which neither the process nor we stood still."""
    now_s, by_pid = node.mono_s or 0.0, suspensions(node)
    counted_to_s, stood_s = now_s - seconds, 0.0
    for each in sorted([*by_pid.get(pid, ()), *by_pid.get(WHOLE_NODE, ())], key=lambda each: each.since_s):
        until_s = now_s if each.until_s is None else each.until_s
        stood_s += max(until_s - max(each.since_s, counted_to_s), 0)
        counted_to_s = max(counted_to_s, until_s)
    return max(seconds - stood_s, 0)
