"""A node's processes with what they use of its GPUs, flat or as a tree."""

from collections.abc import Sequence

from msgspec import Struct

from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node
from nvtop_py.core.wording import known
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.processes.history import ProcessUsage
from nvtop_py.processes.jobs import gpus_by_pid


class ProcessRow(Struct, frozen=True):
    process: ProcessInfo
    usage: ProcessUsage | None = None  # None for an ancestor, which a tree shows by pid and name alone
    gpus: tuple[int, ...] = ()  # their indices
    gpu_memory_bytes: float | None = None  # summed over its GPUs
    gpu_busy_pct: float | None = None  # the mean over its GPUs
    age_s: float | None = None
    followed: bool = True  # False if no collector reports on it, so that only what `ps` shows is known


def process_rows(node: Node) -> list[ProcessRow]:
    """Returns those on GPUs first, by GPU; then by job and rank."""
    held = gpus_by_pid(node)
    rows = []
    for process in node.processes.layout.processes:
        columns = held.get(process.pid, ())
        uses = [use for column in columns if (use := node.gpus.uses.get((column, process.pid)))]
        memories = [value for use in uses if (value := known(use.memory_bytes)) is not None]
        busy = [value for use in uses if (value := known(use.busy_pct)) is not None]
        began_s = process.started_wall_s
        rows.append(
            ProcessRow(
                process,
                node.processes.usage(process.pid),
                tuple(node.gpus.layout.gpus[column].index for column in columns),
                sum(memories) if memories else None,
                sum(busy) / len(busy) if busy else None,
                None if began_s is None or node.wall_s is None else max(node.wall_s - began_s, 0),
            )
        )
    return sorted(
        rows, key=lambda row: (not row.gpus, row.gpus, row.process.job or "", row.process.rank or 0)
    )


def as_tree(rows: Sequence[ProcessRow]) -> list[tuple[int, ProcessRow]]:
    """Returns each row below its ancestors, with its depth. Siblings keep their order.

    A job's tree starts at the nearest ancestor that all its processes share, which is mostly its launcher.
    """
    shared: dict[str | None, set[int]] = {}
    for row in rows:
        above = {pid for pid, _ in row.process.ancestors}
        shared[row.process.job] = shared.get(row.process.job, above) & above
    nodes = {row.process.pid: row for row in rows}
    parents: dict[int, int | None] = {}
    for row in rows:
        pid = row.process.pid
        for ancestor, name in row.process.ancestors:
            nodes.setdefault(ancestor, ProcessRow(ProcessInfo(ancestor, command=(name,))))
            parents[pid], pid = ancestor, ancestor
            if ancestor in shared[row.process.job]:
                break
        parents.setdefault(pid, None)
    children = grouped((parent, pid) for pid, parent in parents.items())
    tree = []
    waiting = [(0, pid) for pid in reversed(children.get(None, []))]
    while waiting:
        depth, pid = waiting.pop()
        tree.append((depth, nodes[pid]))
        waiting += [(depth + 1, child) for child in reversed(children.get(pid, []))]
    return tree
