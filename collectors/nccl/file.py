"""Reads one process's file, as probes/nccl/nccl_file.h lays it out. Any of it may be garbage."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from nvtop_py.collectors.probe_files import ProbeFile
from nvtop_py.collectors.ranks.mpi_file import BadFile

VERSION = 2
MAX_COMMUNICATORS, MAX_SERIES, MAX_PEERS, RECENT_CALLS, RING_INSTANCES = 256, 1024, 1024, 32, 1024
MAX_RANKS = 2**22

FUNCTIONS = (
    "AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "Other",
    "AlltoAll", "Send", "Recv", "SendRecv",
)  # fmt: skip
ALL_TO_ALL, SEND, SEND_RECV = map(FUNCTIONS.index, ("AlltoAll", "Send", "SendRecv"))

FACTS = struct.Struct("=8q192s")
COMMUNICATOR = struct.Struct(f"=Q2i3Q2i3Qq2Q{8 * RECENT_CALLS}s")
SERIES = struct.Struct("=QH2B28s9Q")
PEER = struct.Struct("=2IQ")
INSTANCE = struct.Struct("=4Q")

COMMUNICATORS_AT = FACTS.size
SERIES_AT = COMMUNICATORS_AT + MAX_COMMUNICATORS * COMMUNICATOR.size
PEERS_AT = SERIES_AT + MAX_SERIES * SERIES.size
INSTANCES_AT = PEERS_AT + MAX_PEERS * PEER.size

RawBytes = bytes  # in rows that have a field named `bytes`


class Mode(IntEnum):
    UNKNOWN_INTERFACE = 0
    TIMING_ALL = 1
    TIMING_SOME = 2
    OFF_FOR_SEVERAL_GPUS = 3
    OFF_FOR_LACK_OF_ROOM = 4
    OFF_FOR_OTHER_PLUGIN = 5


class Facts(NamedTuple):
    mode: int
    newest_interface: int = 0
    started_ns: int = 0
    ended_ns: int = 0
    communicators_used: int = 0
    series_used: int = 0
    peers_used: int = 0
    instances_written: int = 0
    other_plugin: bytes = b""

    @property
    def counting(self) -> bool:
        return self.mode in (Mode.TIMING_ALL, Mode.TIMING_SOME)


class Communicator(NamedTuple):
    id: int
    rank: int
    size: int
    destroyed: int = 0
    entered: int = 0
    entered_ns: int = 0
    function: int = -1
    peer: int = -1
    sequence: int = 0
    bytes: int = 0
    since_ns: int = 0
    host_function: int = -1
    host_bytes: int = 0
    host_since_ns: int = 0
    recent: RawBytes = b""

    def recent_calls(self) -> dict[int, tuple[int, int]]:
        """Returns the function and bytes of the last collectives, by sequence number."""
        words, calls = memoryview(self.recent).cast("Q"), {}
        for sequence in range(max(self.entered - len(words), 0) + 1, self.entered + 1):
            word = words[sequence % RECENT_CALLS]
            if word >> 4 & 0xFFFF == sequence & 0xFFFF and word & 0xF < ALL_TO_ALL:
                calls[sequence] = word & 0xF, word >> 20
        return calls


class SeriesCounts(NamedTuple):
    id: int
    communicator: int
    function: int
    size_class: int
    algorithm: RawBytes
    calls: int
    bytes: int
    ended: int
    time_ns: int
    shortest_ns: int
    unseen_calls: int = 0
    captured_calls: int = 0
    replayed_calls: int = 0
    replayed_bytes: int = 0


class Peer(NamedTuple):
    communicator: int
    rank: int
    sent_bytes: int


class Counts(NamedTuple):
    """One reading of a file. The dictionaries go by row, and leave out rows that are not written yet."""

    facts: Facts
    communicators: dict[int, Communicator]
    series: dict[int, SeriesCounts]
    peers: list[Peer]
    instances: list[tuple[int, int, int]]  # new since the last reading: series, sequence and weight
    lost_instances: bool = False


class NcclFile:
    def __init__(self, file: ProbeFile) -> None:
        self._file = file
        self._instances_read = 0

    def read(self) -> Counts:
        """Raises BadFile if the file makes no sense."""
        facts = self._facts()
        rows = self._rows(COMMUNICATOR, COMMUNICATORS_AT, min(facts.communicators_used, MAX_COMMUNICATORS))
        communicators = {row: each for row, each in enumerate(map(Communicator._make, rows)) if each.size}
        if not all(0 <= each.rank < each.size <= MAX_RANKS for each in communicators.values()):
            raise BadFile
        rows = self._rows(SERIES, SERIES_AT, min(facts.series_used, MAX_SERIES))
        series = {
            row: each
            for row, each in enumerate(map(SeriesCounts._make, rows))
            if 0 < each.id < 2**53 and each.communicator in communicators and each.function < len(FUNCTIONS)
        }
        peers = [
            peer
            for peer in map(Peer._make, self._rows(PEER, PEERS_AT, min(facts.peers_used, MAX_PEERS)))
            if peer.sent_bytes and peer.communicator in communicators
        ]
        return Counts(facts, communicators, series, peers, *self._new_instances())

    def _facts(self) -> Facts:
        facts = Facts._make(next(self._rows(FACTS, 0, 1)))
        if not 0 <= facts.mode <= max(Mode):
            raise BadFile
        return facts

    def _rows(self, layout: struct.Struct, offset: int, rows: int) -> Iterator[tuple[Any, ...]]:
        data = self._file.read(offset, rows * layout.size) if rows > 0 else b""
        if len(data) != rows * layout.size:
            raise BadFile
        return layout.iter_unpack(data)

    def _new_instances(self) -> tuple[list[tuple[int, int, int]], bool]:
        """Call this after reading the series, so that it has every call that they count as ended."""
        before = self._instances_read
        if self._facts().instances_written <= before:
            return [], False
        rows = sorted(row for row in self._rows(INSTANCE, INSTANCES_AT, RING_INSTANCES) if row[0] > before)
        self._instances_read = rows[-1][0] if rows else before
        return [row[1:] for row in rows], len(rows) < self._instances_read - before


def text_of(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")
