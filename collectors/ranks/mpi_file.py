"""Reads the file that the MPI probe writes for one rank. Its contents are not trusted.

probes/mpi/mpi_file.h defines the layout and explains each field.
"""

import re
import struct
from array import array
from collections.abc import Sequence
from itertools import compress, count
from typing import NamedTuple

from nvtop_py.collectors.probe_files import ProbeFile
from nvtop_py.model import UNKNOWN

VERSION = 1
MAX_THREADS, MAX_CELLS, MAX_GROUPS, MAX_RUNS, RING_INSTANCES, NAMES_BYTES = 64, 2560, 256, 1024, 1024, 4096
LOCAL, IO, BY_SIZE, MATCHED, POLLED = range(5)
MIXED_SIZES = 255
SAMPLED_FROM_US = 4000
MAX_RANKS, MAX_PATHS, MAX_SITES, MAX_FRAMES = 2**22, 32768, 131072, 256

FACTS = struct.Struct("=4qd19q")
CURRENT_CALL = struct.Struct("=4i3Q24x")
CELL = struct.Struct("=HBBI4Q")
GROUP = struct.Struct("=4Q4H")
RUN = struct.Struct("=3i")
INSTANCE = struct.Struct("=3Q")
PATH = struct.Struct("=I2H4Q")

THREADS_AT = FACTS.size
CELLS_AT = THREADS_AT + MAX_THREADS * CURRENT_CALL.size
GROUPS_AT = CELLS_AT + MAX_CELLS * CELL.size
RUNS_AT = GROUPS_AT + MAX_GROUPS * GROUP.size
INSTANCES_AT = RUNS_AT + MAX_RUNS * RUN.size
NAMES_AT = INSTANCES_AT + RING_INSTANCES * INSTANCE.size
SENT_AT = NAMES_AT + NAMES_BYTES

_NAMES = re.compile(rb"(?:[A-Za-z0-9_]{1,40} ){1,400}")
_WORDS_IN_CELL = CELL.size // 8


class BadFile(ValueError):
    """The file holds values that the probe cannot have written."""


class MpiFacts(NamedTuple):
    rank: int
    size: int
    spawned: int
    finalized: int
    ns_per_tick: float
    zero_ns: int
    started_ns: int
    joined_ns: int
    ended_ns: int
    threads_used: int
    cells_used: int
    groups_used: int
    instances_written: int
    peak_resident_bytes: int
    peak_virtual_bytes: int
    threads: int
    read_bytes: int
    written_bytes: int
    aborted_ns: int
    abort_code: int
    has_second_mpi: int
    threaded: int
    sites_used: int
    paths_used: int


class CurrentCall(NamedTuple):
    function: int
    method: int
    peer: int
    group: int
    sequence: int
    since: int
    counted_to: int


class GroupCounts(NamedTuple):
    id: int
    entered: int
    completed: int
    ticks: int
    first_run: int
    runs: int
    busy: int
    mixed: int


class PathCounts(NamedTuple):
    previous: int
    shared: int
    own: int
    calls: int
    work_ticks: int
    hollow_calls: int
    last: int


class PathTotals(NamedTuple):
    """Each has one item for each path."""

    calls: Sequence[int]
    work_ticks: Sequence[int]
    hollow_calls: Sequence[int]
    last: Sequence[int]


class CellKind(NamedTuple):
    function: int
    size_class: int
    method: int


class MpiFile:
    """One rank's file, as of the last `refresh`.

    A cell holds the counters of one thread, function and message size. `kinds`, `calls`, `ticks` and
    `shortest` have one item per cell, and only grow.
    """

    def __init__(self, file: ProbeFile) -> None:
        self.file = file
        self.facts = MpiFacts._make(FACTS.unpack(self._read(0, FACTS.size)))
        if not (0 <= self.facts.rank < self.facts.size <= MAX_RANKS and 1e-3 < self.facts.ns_per_tick < 1e4):
            raise BadFile
        self.rank, self.size, self.ns_per_tick = self.facts.rank, self.facts.size, self.facts.ns_per_tick
        names = _NAMES.match(self._read(NAMES_AT, NAMES_BYTES))
        if not names:
            raise BadFile
        self.names = names[0].decode().split()
        self.threads: list[CurrentCall] = []
        self.groups: list[GroupCounts] = []
        self.group_runs: list[tuple[int, ...]] = []
        self.kinds: list[CellKind] = []
        self.calls: list[int] = []
        self.ticks: list[int] = []
        self.shortest: list[int] = []
        # For each path that `paths` has met: the sites of its second call, and how many the first one shares.
        self.stacks: list[tuple[tuple[int, ...], int]] = []
        self._paths_at, self._sites_read = SENT_AT + 8 * self.size, 0
        self._cells = memoryview(b"").cast("Q")
        self._instances_read = 0

    def _read(self, offset: int, size: int) -> bytes:
        data = self.file.read(offset, size)
        if len(data) != size:
            raise BadFile
        return data

    def refresh(self) -> None:
        # The calls in progress and the cells come from one read, so that a call is in one or the other.
        cells = len(self.kinds)
        for _ in range(2):
            data = self._read(0, CELLS_AT + cells * CELL.size)
            facts = MpiFacts._make(FACTS.unpack_from(data))
            if not len(self.kinds) <= facts.cells_used <= MAX_CELLS:
                raise BadFile
            if facts.cells_used <= cells:
                break
            cells = min(facts.cells_used + 64, MAX_CELLS)
        if not (
            0 < facts.threads_used <= MAX_THREADS and len(self.groups) <= facts.groups_used <= MAX_GROUPS
        ):
            raise BadFile
        self.facts = facts
        threads = data[THREADS_AT : THREADS_AT + facts.threads_used * CURRENT_CALL.size]
        self.threads = [*map(CurrentCall._make, CURRENT_CALL.iter_unpack(threads))]
        self._parse_cells(data[CELLS_AT : CELLS_AT + facts.cells_used * CELL.size])
        self.groups = [
            *map(GroupCounts._make, GROUP.iter_unpack(self._read(GROUPS_AT, facts.groups_used * GROUP.size)))
        ]
        self.group_runs += map(self._read_runs, self.groups[len(self.group_runs) :])

    def _parse_cells(self, data: bytes) -> None:
        for function, size_class, method, *_ in CELL.iter_unpack(data[len(self.kinds) * CELL.size :]):
            if function >= len(self.names) or 64 <= size_class < MIXED_SIZES:
                raise BadFile
            self.kinds.append(CellKind(function, size_class, method))
        self._cells = words = memoryview(data).cast("Q")
        self.calls = words[1::_WORDS_IN_CELL].tolist()
        self.ticks = words[2::_WORDS_IN_CELL].tolist()
        self.shortest = words[4::_WORDS_IN_CELL].tolist()

    def _read_runs(self, group: GroupCounts) -> tuple[int, ...]:
        if group.first_run + group.runs > MAX_RUNS:
            raise BadFile
        runs = list(RUN.iter_unpack(self._read(RUNS_AT + group.first_run * RUN.size, group.runs * RUN.size)))
        for first, members, stride in runs:
            last = first + (members - 1) * stride
            if members < 1 or not stride or not (0 <= first < self.size and 0 <= last < self.size):
                raise BadFile
        if sum(members for _, members, _ in runs) > self.size:
            raise BadFile
        return tuple(number for run in runs for number in run)

    def moved_bytes(self) -> list[int]:
        """Per cell; UNKNOWN if the probe could not find the size of one of its calls."""
        return [
            UNKNOWN if unknown else moved for *_, unknown, _, _, moved, _ in CELL.iter_unpack(self._cells)
        ]

    def sent_bytes(self) -> dict[int, int]:
        """Point-to-point bytes, by the receiver's rank in MPI_COMM_WORLD."""
        data = self.file.read(SENT_AT, 8 * self.size)
        sent = memoryview(data[: len(data) // 8 * 8]).cast("Q")
        return {peer: sent[peer] for peer in compress(count(), sent)}

    def paths(self) -> PathTotals:
        """Only rank 0 has any."""
        if not len(self.stacks) <= self.facts.paths_used <= MAX_PATHS:
            raise BadFile
        data = self._read(self._paths_at, self.facts.paths_used * PATH.size)
        for previous, shared, own, *_ in PATH.iter_unpack(data[len(self.stacks) * PATH.size :]):
            above = self.stacks[previous][0][:shared] if previous < len(self.stacks) else ()
            if len(above) != shared or not shared < shared + own <= MAX_FRAMES:
                raise BadFile
            sites = self._read(self._paths_at + MAX_PATHS * PATH.size + 4 * self._sites_read, 4 * own)
            self.stacks.append(((*above, *array("I", sites)), shared))
            self._sites_read += own
        words = array("Q", data)
        return PathTotals(*(words[column :: PATH.size // 8] for column in (1, 2, 3, 4)))

    def path(self, number: int) -> PathCounts:
        return PathCounts._make(PATH.unpack(self._read(self._paths_at + number * PATH.size, PATH.size)))

    def us(self, ticks: int) -> int:
        return int(ticks * self.ns_per_tick / 1e3)

    def new_instances(self) -> tuple[list[int], bool]:
        """Returns the INSTANCE rows since the last call, and whether older ones were overwritten unread.

        The count is read afresh, so they hold every collective that `groups` calls completed.
        """
        written = MpiFacts._make(FACTS.unpack(self._read(0, FACTS.size))).instances_written
        if written < self._instances_read:
            raise BadFile
        # The margin keeps us ahead of a writer that is about to overwrite the oldest.
        first = max(self._instances_read, written - RING_INSTANCES + 16)
        lost, self._instances_read = first > self._instances_read, written
        start, rows = first % RING_INSTANCES, written - first
        before_wrap = min(rows, RING_INSTANCES - start)
        data = self._read(INSTANCES_AT + start * INSTANCE.size, before_wrap * INSTANCE.size) if rows else b""
        if rows > before_wrap:
            data += self._read(INSTANCES_AT, (rows - before_wrap) * INSTANCE.size)
        return memoryview(data).cast("Q").tolist(), lost
