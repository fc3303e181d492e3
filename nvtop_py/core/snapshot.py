"""Everything known about the watched nodes at one moment. Rules, panes and reports see nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, wraps
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Flags, Floats
from nvtop_py.core.node import NodeStatus

if TYPE_CHECKING:
    from nvtop_py.gpus.history import ClusterGpus, NodeGpus
    from nvtop_py.kernels.history import ClusterKernels, NodeKernels
    from nvtop_py.links.history import ClusterLinks, NodeLinks
    from nvtop_py.nccl.remarks import NcclRemarks
    from nvtop_py.nodes.history import ClusterHosts, NodeHost
    from nvtop_py.pace.counters import NodeCounters
    from nvtop_py.pace.memory_kills import Kills
    from nvtop_py.pace.tracks import JobPace
    from nvtop_py.processes.history import NodeProcesses
    from nvtop_py.ranks.history.cluster import ClusterRanks
    from nvtop_py.stacks.history import NodeStacks

Result = TypeVar("Result")


class Views(Struct, frozen=True, dict=True, eq=False, weakref=True):
    """Holds a view of each of `subjects.HISTORIES`. The first axis of their arrays is `Node.index`."""

    gpus: ClusterGpus
    links: ClusterLinks
    processes: list[NodeProcesses]
    kernels: ClusterKernels
    host: ClusterHosts
    ranks: ClusterRanks
    nccl: NcclRemarks
    stacks: list[NodeStacks]
    counters: dict[int, NodeCounters]
    memory_kills: dict[int, Kills]


class Node(NodeStatus, frozen=True, dict=True, eq=False):  # type: ignore[misc]
    """One node's status, and its share of each view."""

    views: Any = None

    @cached_property
    def gpus(self) -> NodeGpus:
        return self._views.gpus.of(self.index)

    @cached_property
    def links(self) -> NodeLinks:
        return self._views.links.of(self.index)

    @property
    def processes(self) -> NodeProcesses:
        return self._views.processes[self.index]

    @cached_property
    def kernels(self) -> NodeKernels:
        return self._views.kernels.of(self.index)

    @cached_property
    def host(self) -> NodeHost:
        return self._views.host.of(self.index)

    @property
    def stacks(self) -> NodeStacks:
        return self._views.stacks[self.index]

    @property
    def _views(self) -> Views:
        views: Views = self.views
        return views


def per_layout(function: Callable[[Node], Result]) -> Callable[[Node], Result]:
    """Keeps the result of a function of a node's name and layout until that layout changes."""

    @wraps(function)
    def remembered(node: Node) -> Result:
        if function not in node.derived:
            node.derived[function] = function(node)
        result: Result = node.derived[function]
        return result

    return remembered


class Snapshot(Views, frozen=True):
    nodes: Mapping[str, Node]  # by name, in the order of their indices
    now_s: float  # the viewer's clock
    stall_s: float  # how long ranks may stand still before that counts as a hang
    paces: Mapping[str, JobPace]  # by job; the session works them out from this snapshot and earlier ones

    @cached_property
    def ordered(self) -> list[Node]:
        return list(self.nodes.values())

    @cached_property
    def live(self) -> Flags:
        return np.array([node.state == "live" for node in self.nodes.values()], np.bool_)

    @cached_property
    def watched_s(self) -> Floats:
        return np.array([node.watched_s for node in self.nodes.values()])

    @cached_property
    def _unix_offset_s(self) -> float | None:
        """Takes the median of a few nodes, so that one wrong clock does not matter."""
        spoken = (node.wall_s - node.last_seen_s for node in self.nodes.values() if node.wall_s)
        offsets_s = sorted(islice(spoken, 5))
        return offsets_s[(len(offsets_s) - 1) // 2] if offsets_s else None

    def unix_time(self, viewer_s: float) -> float | None:
        """Turns a time of the viewer's clock into the nodes' time, which is unknown before a sample."""
        return None if self._unix_offset_s is None else round(viewer_s + self._unix_offset_s, 3)

    @property
    def wall_s(self) -> float | None:
        return self.unix_time(self.now_s)

    def where(self, mask: Flags | Iterable[bool]) -> list[Node]:
        """Lists the nodes that a mask chooses. A mask of [node, gpu] chooses those with any such GPU."""
        flags = np.asarray(mask, np.bool_)
        chosen = np.flatnonzero(flags.reshape(len(flags), -1).any(1)) if np.count_nonzero(flags) else ()
        return [self.ordered[index] for index in chosen]
