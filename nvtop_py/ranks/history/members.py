"""Who a job's ranks are. That changes with a layout, not with every tick."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Flags, Ints, reset
from nvtop_py.model.ranks import RankInfo, RankOrigin

_SOURCES: tuple[RankOrigin, ...] = ("probe", "nccl", "sampled")


class _Kind(Struct, frozen=True):
    """What most ranks of a job have in common."""

    program: str
    source: RankOrigin
    estimated: bool
    note: str | None


class RankSlots:
    """A rank keeps the slot in which it arrived, so that a new node moves no history."""

    def __init__(self) -> None:
        self.by_rank: dict[int, int] = {}
        self.infos: list[RankInfo] = []
        self.nodes: dict[str, int] = {}
        self.kinds: dict[_Kind, int] = {}
        self._rows: Ints = np.zeros((0, 4), np.int64)  # rank, pid, kind, node

    @property
    def rows(self) -> Ints:
        return self._rows[: len(self.infos)]

    @property
    def node_of(self) -> Ints:
        return self.rows[:, 3]

    def node(self, host: str) -> int:
        return self.nodes.setdefault(host, len(self.nodes))

    def info(self, rank: int) -> RankInfo | None:
        return self.infos[self.by_rank[rank]] if rank in self.by_rank else None

    def add(self, host: str, infos: Iterable[RankInfo]) -> Ints:
        """Gives their slots. A rank that is there already is replaced."""
        slots, rows = [], []
        for info in infos:
            slots.append(slot := self.by_rank.setdefault(info.rank, len(self.by_rank)))
            self.infos[slot : slot + 1] = [info]
            kind = _Kind(info.program, info.source, info.estimated, info.note)
            rows.append((info.rank, info.pid, self.kinds.setdefault(kind, len(self.kinds)), self.node(host)))
        if slots:
            self._rows = reset(self._rows, np.array(slots), 0)
            self._rows[slots] = rows
        return np.array(slots, np.int64)


def _in_order_seen(numbers: Ints) -> Ints:
    """Returns the distinct numbers. Neighbours are mostly equal, so only the changes are looked at."""
    changes = numbers[np.flatnonzero(np.diff(numbers, prepend=-1))]
    return np.array(list(dict.fromkeys(changes.tolist())))


class JobRanks:
    """A frozen `RankSlots`, in rank order."""

    def __init__(self, slots: RankSlots) -> None:
        self.slots: Ints = np.argsort(slots.rows[:, 0], kind="stable")
        self._infos = list(slots.infos)
        first = self._infos[self.slots[0]]
        self.id, self.program, self.run = first.job, first.program, first.run
        self.size = max(first.size or 0, len(self.slots))  # more than there are, if nodes are not watched
        self.ranks, self.pid_array, kind_of, node_of = slots.rows.take(self.slots, axis=0).T.copy()
        every_kind, every_name = list(slots.kinds), list(slots.nodes)
        kinds = [every_kind[number] for number in _in_order_seen(kind_of)]
        self.programs = {kind.program for kind in kinds}
        self.notes = list(dict.fromkeys(kind.note for kind in kinds if kind.note))
        self.estimated = any(kind.estimated for kind in kinds)
        self.source = next(
            (source for source in _SOURCES if any(kind.source == source for kind in kinds)), None
        )
        self.probed: Flags = np.array([kind.source in ("probe", "nccl") for kind in every_kind])[kind_of]
        seen, positions = _in_order_seen(node_of), np.zeros(len(every_name), np.int64)
        positions[seen] = np.arange(len(seen))
        self.node_names = [every_name[node] for node in seen.tolist()]
        self.nodes: Ints = positions[node_of]  # into `node_names`

    def info(self, index: int) -> RankInfo:
        return self._infos[int(self.slots[index])]

    @cached_property
    def infos(self) -> list[RankInfo]:
        return list(map(self._infos.__getitem__, self.slots.tolist()))

    @cached_property
    def hosts(self) -> list[str]:
        hosts: list[str] = np.array(self.node_names, object)[self.nodes].tolist()
        return hosts

    @cached_property
    def pids(self) -> list[int]:
        pids: list[int] = self.pid_array.tolist()
        return pids
