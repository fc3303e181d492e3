"""Joins what several pastes say about one node."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nvtop_py.triage.explain.hardware_readers import GpuListing, Topology, Xid
from nvtop_py.triage.explain.link_readings import WHOLE_UUID
from nvtop_py.triage.explain.pasted import unnamed_node

Record = GpuListing | Topology | Xid

# No GPU up to Blackwell has more links. A matrix row that adds up to more counts the same links
# for every peer, so they lead to switches.
_MAX_DIRECT_LINKS = 18


@dataclass
class PastedNode:
    host: str | None
    uuids: dict[int, str] = field(default_factory=dict)  # by GPU index, where the paste gives a whole one
    listings: dict[int, list[GpuListing]] = field(default_factory=dict)  # by GPU index, earliest first
    nvlinks: dict[int, dict[int, int]] = field(default_factory=dict)  # see `Topology`
    xids: list[Xid] = field(default_factory=list)

    @property
    def gpus(self) -> list[int]:
        return sorted({*self.listings, *self.nvlinks})

    @property
    def switched(self) -> bool:
        rows = [[count for count in row.values() if count] for row in self.nvlinks.values()]
        return any(len(row) > 1 and sum(row) > _MAX_DIRECT_LINKS for row in rows)

    def statuses(self, gpu: int) -> list[GpuListing]:
        """Its readings of `nvlink -s`."""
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

    def could_hold(self, record: Record) -> bool:
        if isinstance(record, Topology):
            return self.nvlinks in ({}, record.nvlinks)
        if isinstance(record, GpuListing) and WHOLE_UUID.fullmatch(record.uuid):
            return self.uuids.get(record.index, record.uuid) == record.uuid
        return True

    def add(self, record: Record) -> None:
        if isinstance(record, Topology):
            self.nvlinks = record.nvlinks
        elif isinstance(record, Xid):
            self.xids.append(record)
        else:
            self.listings.setdefault(record.index, []).append(record)
            if WHOLE_UUID.fullmatch(record.uuid):
                self.uuids[record.index] = record.uuid


def join_nodes(records: Sequence[Record]) -> tuple[list[PastedNode], list[str]]:
    """Output with no host goes to the first node that it fits: the only named one, or an unnamed one."""
    named: dict[str, PastedNode] = {}
    for record in records:
        if record.host:
            named.setdefault(record.host, PastedNode(record.host)).add(record)
    candidates = list(named.values()) if len(named) == 1 else []
    unnamed: list[PastedNode] = []
    notes = []
    for record in records:
        if record.host:
            continue
        node = next((node for node in (*candidates, *unnamed) if node.could_hold(record)), None)
        if not node:
            unnamed.append(node := PastedNode(None))
        elif node.host:
            notes = [f"The output that names no host is taken to be from {node.host}."]
        node.add(record)
    if len(unnamed) > 1:
        for number, node in enumerate(unnamed, 1):
            node.host = unnamed_node(number)
        notes.append(
            "The output is of several nodes and does not name them, so they are numbered in its order. "
            "Take it with pdsh or clush, or give the files of one node at a time."
        )
    # Readings of one GPU are compared, so they must stay in the order of the pastes.
    order = {id(record): position for position, record in enumerate(records)}
    for node in candidates:
        for listings in node.listings.values():
            listings.sort(key=lambda listing: order[id(listing)])
    return [*named.values(), *unnamed], notes
