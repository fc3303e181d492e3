"""Estimates waiting in calls that cannot be matched across ranks, such as Send and Recv.

Whatever a call takes beyond the transfer time for its message size counts as waiting.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nvtop_py.collectors.ranks.mpi_file import BY_SIZE, MIXED_SIZES, POLLED, MpiFile

# No transfer takes longer than gigabit Ethernet's. This catches a call in which every rank always waits.
SLOWEST_LATENCY_NS = 30_000
SLOWEST_NS_PER_BYTE = 10
# Transfers vary; one that takes more than this many times the shortest holds waiting.
USUAL_SPREAD = 2
# Other nodes are told about messages from this size class up; for smaller ones the limit above is as good.
COMPARED_FROM_CLASS = 13

_Kind = tuple[str, int]  # function and size class


class TransferTime(NamedTuple):
    function: str
    size_class: int
    per_call_ns: int
    calls: int


class Waiter:
    wait_ns = 0.0


class _Rank(Waiter):
    def __init__(self) -> None:
        self.by_size: list[tuple[int, _Kind]] = []
        self.polled: list[int] = []
        self.calls: list[int] = []
        self.ticks: list[int] = []


class WaitingBySize:
    """The waiting time of one job's ranks on this node. `read` or `add` each rank, then `update`."""

    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._shortest_ns: dict[_Kind, float] = {}
        self._new_calls: dict[_Kind, list[tuple[Waiter, int, float]]] = {}  # calls and their time in ns

    def read(self, file: MpiFile) -> None:
        rank = self._ranks.get(file.rank) or self._ranks.setdefault(file.rank, _Rank())
        for cell in range(len(rank.calls), len(file.kinds)):
            function, size_class, method = file.kinds[cell]
            if method == BY_SIZE:
                rank.by_size.append((cell, (file.names[function], size_class)))
            elif method == POLLED:
                rank.polled.append(cell)
        new = [0] * (len(file.kinds) - len(rank.calls))
        calls, ticks, scale = rank.calls + new, rank.ticks + new, file.ns_per_tick
        for cell in rank.polled:
            rank.wait_ns += (file.ticks[cell] - ticks[cell]) * scale
        for cell, kind in rank.by_size:
            if (made := file.calls[cell] - calls[cell]) > 0:
                spent_ns = (file.ticks[cell] - ticks[cell]) * scale
                self.add(rank, kind, made, spent_ns, file.shortest[cell] * scale)
        rank.calls, rank.ticks = file.calls, file.ticks

    def add(self, waiter: Waiter, kind: _Kind, calls: int, spent_ns: float, shortest_ns: float) -> None:
        """New calls, whose waiting `update` adds to `waiter`. `shortest_ns` is that of all such calls."""
        self._new_calls.setdefault(kind, []).append((waiter, calls, spent_ns))
        if shortest_ns < self._shortest_ns.get(kind, 1e18):
            self._shortest_ns[kind] = shortest_ns

    def wait_us(self, rank: int) -> float:
        return self._ranks[rank].wait_ns / 1e3

    def update(self) -> Iterator[TransferTime]:
        """Split the new calls into transfer and waiting, and yield what other nodes can compare with.

        The transfer time is the mean time per call of the fastest rank, capped by the limits above.
        """
        by_kind, self._new_calls = self._new_calls, {}
        for (function, size_class), new_calls in by_kind.items():
            per_call_ns = min([spent_ns / calls for _, calls, spent_ns in new_calls])
            if size_class != MIXED_SIZES:
                usual_ns = USUAL_SPREAD * self._shortest_ns.get((function, size_class), per_call_ns)
                per_call_ns = min(
                    per_call_ns, usual_ns, SLOWEST_LATENCY_NS + SLOWEST_NS_PER_BYTE * 2**size_class
                )
            all_calls = 0
            for waiter, calls, spent_ns in new_calls:
                waiter.wait_ns += spent_ns - calls * per_call_ns
                all_calls += calls
            if COMPARED_FROM_CLASS <= size_class != MIXED_SIZES and per_call_ns > 0:
                yield TransferTime(function, size_class, round(per_call_ns), all_calls)
