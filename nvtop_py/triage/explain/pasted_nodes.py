"""Joins what several pastes say about one node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nvtop_py.model.wiring import payload_capacity
from nvtop_py.triage.explain.hardware_readers import GpuListing, Topology
from nvtop_py.triage.explain.kernel_log import KernelError
from nvtop_py.triage.explain.link_readings import WHOLE_UUID
from nvtop_py.triage.explain.pasted import unnamed_node

Record = GpuListing | Topology | KernelError

# No GPU up to Blackwell has more links. A matrix row that adds up to more counts the same links
# for every peer, so they lead to switches.
_MAX_DIRECT_LINKS = 18
_USUAL_LINK_BYTES_PER_S = 25e9  # from V100 to H200; Blackwell has twice that, and an RTX card 14e9


@dataclass
class PastedNode:
    host: str | None
    uuids: dict[int, str] = field(default_factory=dict)  # by GPU index, where the paste gives a whole one
    listings: dict[int, list[GpuListing]] = field(default_factory=dict)  # by GPU index, earliest first
    nvlinks: dict[int, dict[int, int]] = field(default_factory=dict)  # see `Topology`
    errors: list[KernelError] = field(default_factory=list)

    @property
    def gpus(self) -> list[int]:
        return sorted({*self.listings, *self.nvlinks})

    @property
    def switched(self) -> bool:
        rows = [[count for count in row.values() if count] for row in self.nvlinks.values()]
        return any(len(row) > 1 and sum(row) > _MAX_DIRECT_LINKS for row in rows)

    def statuses(self, gpu: int) -> list[GpuListing]:
        """Returns its readings of `nvlink -s`."""
        return [each for each in self.listings.get(gpu, ()) if each.speeds_bytes_per_s or each.all_inactive]

    def error_readings(self, gpu: int) -> list[GpuListing]:
        return [each for each in self.listings.get(gpu, ()) if each.errors]

    def name(self, gpu: int) -> str | None:
        return next((each.name for each in self.listings.get(gpu, ()) if each.name), None)

    def links_up(self, gpu: int) -> int | None:
        if statuses := self.statuses(gpu):
            return sum(speed is not None for speed in statuses[-1].speeds_bytes_per_s.values())
        if not self.nvlinks.get(gpu):
            return None
        return (max if self.switched else sum)(self.nvlinks[gpu].values())

    def links_between(self, gpu: int, peer: int) -> int | None:
        if peer in self.nvlinks.get(gpu, ()):
            return self.nvlinks[gpu][peer]
        return 0 if 0 in (self.links_up(gpu), self.links_up(peer)) else None

    def bytes_per_s_between(self, gpu: int, peer: int) -> float | None:
        """Returns what their links can carry one way. Without `nvlink -s`, the usual speed is assumed."""
        speeds = self.statuses(gpu)[-1].speeds_bytes_per_s.values() if self.statuses(gpu) else ()
        speed = min(filter(None, speeds), default=_USUAL_LINK_BYTES_PER_S)
        count = self.links_between(gpu, peer)
        return count and count * payload_capacity(round(speed / 1e6))

    def could_hold(self, record: Record) -> bool:
        if isinstance(record, Topology):
            return self.nvlinks in ({}, record.nvlinks)
        if isinstance(record, GpuListing) and WHOLE_UUID.fullmatch(record.uuid):
            return self.uuids.get(record.index, record.uuid) == record.uuid
        return True

    def add(self, record: Record) -> None:
        if isinstance(record, Topology):
            self.nvlinks = record.nvlinks
        elif isinstance(record, KernelError):
            self.errors.append(record)
        else:
            self.listings.setdefault(record.index, []).append(record)
            if WHOLE_UUID.fullmatch(record.uuid):
                self.uuids[record.index] = record.uuid


def join_nodes(records: Sequence[Record]) -> Iterator[PastedNode | str]:
    """Output with no host goes to the first node that it fits: the only named one, or an unnamed one."""
    named: dict[str, PastedNode] = {}
    for record in records:
        if record.host:
            named.setdefault(record.host, PastedNode(record.host)).add(record)
    candidates = list(named.values()) if len(named) == 1 else []
    unnamed: list[PastedNode] = []
    for record in records:
        if record.host:
            continue
        node = next((node for node in (*candidates, *unnamed) if node.could_hold(record)), None)
        if not node:
            unnamed.append(node := PastedNode(None))
        elif node.host:
            yield f"The output that names no host is taken to be from {node.host}."
        node.add(record)
    if len(unnamed) > 1:
        for number, node in enumerate(unnamed, 1):
            node.host = unnamed_node(number)
        yield (
            "The output is of several nodes and does not name them, so they are numbered in its order. "
            "Take it with pdsh or clush, or give the files of one node at a time."
        )
    # Readings of one GPU are compared, so they must stay in the order of the pastes.
    order = {id(record): position for position, record in enumerate(records)}
    for node in candidates:
        for listings in node.listings.values():
            listings.sort(key=lambda listing: order[id(listing)])
    yield from (*named.values(), *unnamed)


def node_of(host: str | None, nodes: Sequence[PastedNode], label: str | None = None) -> PastedNode:
    """Finds the pasted hardware of a host or a prefix's label. A lone unnamed node stands for every host."""
    for node in nodes:
        if node.host and (node.host in (host, label) or node.host.partition(".")[0] == host):
            return node
    if len(nodes) == 1 and not (host and nodes[0].host):
        return nodes[0]
    return PastedNode(host)
