"""Times PingPong and three collectives over message sizes. Every rank of the job runs this."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from nvtop_py.collectors.collector import local_hello
from nvtop_py.core.grouping import grouped
from nvtop_py.triage.bench.mpi_results import MpiResults, Pair
from nvtop_py.triage.explain.sweep import Sweep, Timing

BATCHES = 7
MAX_REPETITIONS = 1000  # in a batch
POISON = 255  # no byte that is sent has this value, and no sum is made of it

Progress = Callable[[str, int, int], None]  # a benchmark, the sizes done, and how many there are
Bytes = NDArray[np.uint8]


class _Location(NamedTuple):
    node: int  # the lowest rank that shares memory with this one
    host: str
    boot: str
    cores: frozenset[int]


class _Operation(NamedTuple):
    call: Callable[[int], object]  # takes the repetition's number
    correct: Callable[[], bool]  # runs once more, into a poisoned buffer, and checks what arrived


class MpiBench:
    def __init__(self, largest_bytes: int, seconds_per_size: float, progress: Progress) -> None:
        self._world = MPI.COMM_WORLD
        self._sizes = [2**power for power in range(largest_bytes.bit_length())]
        self._batch_s = seconds_per_size / BATCHES
        self._progress = progress if self._world.rank == 0 else lambda *_: None
        # As IMB does: some libraries give memory from here that they can copy between ranks faster.
        self._sent, self._received = (np.asarray(MPI.Alloc_mem(largest_bytes), np.uint8) for _ in range(2))

    def run(self, benchmarks: Sequence[str]) -> MpiResults:
        locations = self._locations()
        pairs = _pairs(locations) if "PingPong" in benchmarks else []
        sweeps = [self._ping_pong(pair) for pair in pairs]
        collectives = {
            "Bcast": self._bcast,
            "Allreduce": self._allreduce,
            "Reduce_scatter": self._reduce_scatter,
        }
        sweeps += [self._collective(name, make) for name, make in collectives.items() if name in benchmarks]
        wrong = [
            (sweep.title if sweep.placement else sweep.benchmark, row.size_bytes)
            for sweep in sweeps
            for row in sweep.timings
            if not row.correct
        ]
        library = MPI.Get_library_version().strip("\0").splitlines()[0].split(",")[0]
        return MpiResults(
            library=" ".join(library.split()),
            ranks=len(locations),
            nodes=len({location.node for location in locations}),
            python_floor_us=self._python_floor_us(),
            pairs=tuple(pairs),
            sweeps=tuple(sweeps),
            wrong=tuple(sorted(wrong)),
            notes=tuple(_placement_notes(locations, pairs)),
        )

    def _locations(self) -> list[_Location]:
        node = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        first = node.allreduce(self._world.rank, MPI.MIN)
        node.Free()
        here = _Location(
            first, MPI.Get_processor_name(), local_hello(1).boot, frozenset(os.sched_getaffinity(0))
        )
        return list(self._world.allgather(here))

    def _python_floor_us(self) -> float:
        """Returns what one send and one receive cost when they do nothing."""
        with self._round_trips(self._world, MPI.PROC_NULL, 1) as one_way_us:
            return round(2 * min(one_way_us(MAX_REPETITIONS) for _ in range(BATCHES)), 3)

    @contextmanager
    def _round_trips(self, comm: Any, peer: int, size: int) -> Iterator[Callable[[int], float]]:
        """Uses persistent requests, since mpi4py takes a microsecond to look at a plain call's buffers."""
        turns = comm.Send_init(self._sent[:size], peer), comm.Recv_init(self._received[:size], peer)
        first, second = turns if comm.rank == 0 else turns[::-1]
        start_first, end_first, start_second, end_second = first.Start, first.Wait, second.Start, second.Wait

        def one_way_us(repetitions: int) -> float:
            start_s = time.perf_counter()
            for _ in range(repetitions):
                start_first()
                end_first()
                start_second()
                end_second()
            return (time.perf_counter() - start_s) / repetitions / 2 * 1e6

        yield one_way_us
        for request in turns:
            request.Free()

    def _repetitions(self, comm: Any, batch: Callable[[int], object]) -> int:
        """Tells how many fill a batch, the same on every rank. Finding out also warms the path up."""
        batch(2)
        start_s = time.perf_counter()
        batch(3)
        each_s = comm.allreduce((time.perf_counter() - start_s) / 3, MPI.MAX)
        return int(min(max(self._batch_s / each_s, 1), MAX_REPETITIONS))

    def _ping_pong(self, pair: Pair) -> Sweep:
        comm = self._world.Split(0 if self._world.rank in pair.ranks else MPI.UNDEFINED)
        title, timings = f"PingPong ({pair.placement})", []
        if comm != MPI.COMM_NULL:
            for done, size in enumerate(self._sizes):
                self._progress(title, done, len(self._sizes))
                timings.append(self._bounce(comm, size))
            comm.Free()
        # A rank in a plain barrier would spin, and take a core or memory bandwidth from the pair.
        finished = self._world.Ibarrier()
        while not finished.Test():
            time.sleep(0.005)
        self._progress(title, len(self._sizes), len(self._sizes))
        timings = self._world.bcast(timings, root=pair.ranks[0])
        return Sweep("PingPong", "the fastest batch", tuple(timings), 2, None, pair.placement, "batches")

    def _bounce(self, comm: Any, size: int) -> Timing:
        self._sent[:size] = _pattern(size, comm.rank)
        peer = 1 - comm.rank
        with self._round_trips(comm, peer, size) as one_way_us:
            repetitions = self._repetitions(comm, one_way_us)
            times_us = [one_way_us(repetitions) for _ in range(BATCHES)]
            self._received[:size] = POISON
            one_way_us(1)
        correct = all(comm.allgather(np.array_equal(self._received[:size], _pattern(size, peer))))
        low, mean, high = _spread(times_us)
        return Timing(size, low, low, mean, high, round(size / mean * 1e6), correct)

    def _collective(self, name: str, make: Callable[[int], _Operation]) -> Sweep:
        # Sums are of 4-byte floats, and Reduce_scatter starts where every rank gets one.
        min_bytes = {"Allreduce": 4, "Reduce_scatter": 4 * self._world.size}.get(name, 1)
        sizes, timings = [size for size in self._sizes if size >= min_bytes], []
        for done, size in enumerate(sizes):
            self._progress(name, done, len(sizes))
            operation = make(size)
            low, mean, high = _spread(self._world.allgather(self._typical_us(operation)))
            self._received[:size] = POISON
            correct = all(self._world.allgather(operation.correct()))
            timings.append(Timing(size, high, low, mean, high, correct=correct))
        self._progress(name, len(sizes), len(sizes))
        return Sweep(name, "the slowest rank's time", tuple(timings), self._world.size)

    def _typical_us(self, operation: _Operation) -> float:
        """Returns this rank's median batch. The barrier, which is not timed, keeps calls from overlapping."""
        barrier, call, now_s = self._world.Barrier, operation.call, time.perf_counter

        def each_us(repetitions: int) -> float:
            spent_s = 0.0
            for repetition in range(repetitions):
                barrier()
                start_s = now_s()
                call(repetition)
                spent_s += now_s() - start_s
            return spent_s / repetitions * 1e6

        repetitions = self._repetitions(self._world, each_us)
        return float(np.median([each_us(repetitions) for _ in range(BATCHES)]))

    def _bcast(self, size: int) -> _Operation:
        bcast, rank, ranks = self._world.Bcast, self._world.rank, self._world.size
        self._sent[:size] = _pattern(size, rank)
        out, back = [self._sent[:size], MPI.BYTE], [self._received[:size], MPI.BYTE]

        def call(repetition: int) -> None:
            root = repetition % ranks
            bcast(out if root == rank else back, root)

        def correct() -> bool:
            call(0)
            return rank == 0 or np.array_equal(self._received[:size], _pattern(size, 0))

        return _Operation(call, correct)

    def _addends(self, size: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Returns this rank's floats and their sum over all ranks. Being whole, they add up in any order."""
        ranks, addends = self._world.size, self._sent[:size].view(np.float32)
        pattern = (np.arange(size // 4) % 7).astype(np.float32)
        addends[:] = pattern + self._world.rank % 5
        return addends, pattern * ranks + sum(rank % 5 for rank in range(ranks))

    def _allreduce(self, size: int) -> _Operation:
        addends, sums = self._addends(size)
        result = self._received[:size].view(np.float32)
        allreduce, out, back = self._world.Allreduce, [addends, MPI.FLOAT], [result, MPI.FLOAT]
        return _checked(lambda _: allreduce(out, back), result, sums)

    def _reduce_scatter(self, size: int) -> _Operation:
        addends, sums = self._addends(size)
        shares = np.array_split(sums, self._world.size)
        counts, expected = [len(share) for share in shares], shares[self._world.rank]
        result = self._received[: expected.nbytes].view(np.float32)
        reduce_scatter, out, back = self._world.Reduce_scatter, [addends, MPI.FLOAT], [result, MPI.FLOAT]
        return _checked(lambda _: reduce_scatter(out, back, counts), result, expected)


def _checked(call: Callable[[int], object], result: NDArray[Any], expected: NDArray[Any]) -> _Operation:
    def correct() -> bool:
        call(0)
        return np.array_equal(result, expected)

    return _Operation(call, correct)


def _pattern(size: int, rank: int) -> Bytes:
    """Its period is a prime, so a block that lands in the wrong place shows."""
    return np.resize(np.roll(np.arange(251, dtype=np.uint8), rank + 1), size)


def _spread(times_us: Sequence[float]) -> tuple[float, float, float]:
    return round(min(times_us), 3), round(sum(times_us) / len(times_us), 3), round(max(times_us), 3)


def _pairs(locations: list[_Location]) -> list[Pair]:
    def pair(first: int, second: int, placement: Literal["same node", "different nodes"]) -> Pair:
        return Pair((first, second), (locations[first].host, locations[second].host), placement)

    near = [
        pair(location.node, rank, "same node")
        for rank, location in enumerate(locations)
        if location.node != rank
    ]
    far = [pair(0, rank, "different nodes") for rank, location in enumerate(locations) if location.node != 0]
    return near[:1] + far[:1]


def _placement_notes(locations: list[_Location], pairs: list[Pair]) -> list[str]:
    notes = []
    if [pair.placement for pair in pairs] == ["same node"]:
        notes.append("All ranks share one node, so the network was not measured. Start ranks on two nodes.")
    elif len(pairs) == 1:
        notes.append("No two ranks share a node, so shared memory was not measured. Start two on one node.")
    for pair in pairs:
        first, second = (locations[rank] for rank in pair.ranks)
        if pair.placement == "different nodes" and first.boot and first.boot == second.boot:
            notes.append(
                f"MPI takes ranks {pair.ranks[0]} and {pair.ranks[1]} for different nodes, but they run on "
                "one machine, as separate containers do. Their messages crossed no cable."
            )
    machines = grouped((location.boot or location.host, location) for location in locations)
    for sharing in machines.values():
        cores = frozenset().union(*(location.cores for location in sharing))
        if len(sharing) > len(cores):
            notes.append(
                f"{sharing[0].host} has more ranks ({len(sharing)}) than cores ({len(cores)}) for them, "
                "so these times are largely the scheduler's."
            )
            break
    return notes
