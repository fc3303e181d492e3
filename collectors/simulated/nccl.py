"""A simulated node's NCCL job. It makes up the probe's counts, and leaves the rest to the real collector."""

import math
from typing import NamedTuple

from msgspec import structs

from nvtop_py.collectors.nccl.file import (
    FUNCTIONS,
    RECENT_CALLS,
    SEND,
    Communicator,
    Counts,
    Facts,
    Mode,
    Peer,
    SeriesCounts,
)
from nvtop_py.collectors.nccl.job import NcclJob
from nvtop_py.collectors.nccl.messages import NcclMessages
from nvtop_py.collectors.nccl.rank import NcclRank
from nvtop_py.collectors.simulated.ranks import HUNG_BEFORE_S, RAN_BEFORE_S, STRAGGLER_SHARE
from nvtop_py.collectors.simulated.scenarios import FIRST_PID, JOB, Scenario
from nvtop_py.collectors.simulated.source import SimulatedSource
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.ranks import NcclLog, RankInfo, RankLayout, RankSample, Transport, Via, size_class

TENSOR_PARALLEL = 4  # neighbouring ranks that share a model; ranks with the same part of it are data-parallel
TENSOR, DATA = 0, 1  # a rank's two communicators


class _Call(NamedTuple):
    communicator: int
    function: str
    algorithm: bytes
    per_step: int
    message_bytes: int
    transfer_s: float


# A slow rank holds up its tensor-parallel group in the first, and that group all others in the second.
_CALLS = (
    _Call(TENSOR, "AllReduce", b"NVLS/SIMPLE", 48, 64_000_000, 260e-6),
    _Call(DATA, "ReduceScatter", b"RING/SIMPLE", 2, 800_000_000, 1.3e-3),
    _Call(DATA, "AllGather", b"RING/SIMPLE", 2, 800_000_000, 1.2e-3),
    _Call(TENSOR, "SendRecv", b"", 8, 16_000_000, 70e-6),
)


class SimulatedNccl(SimulatedSource):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self._size = scenario.nodes * scenario.ranks
        self._job = NcclJob(JOB)
        self._steps = 0.0
        for n in range(scenario.ranks):
            rank = scenario.node * scenario.ranks + n
            info = RankInfo(JOB, rank, self._size, FIRST_PID + n, 100_000 + n, scenario.program[-1], "nccl")
            self._job.ranks[rank] = NcclRank(info, Counts(Facts(Mode.TIMING_ALL), {}, {}, [], []))
        self._logs = tuple(self._log(rank.info) for rank in self._job.ranks.values())

    def read(self, tick: Moment) -> Reading:
        self._advance(tick)
        age_s = self._age_s
        hangs = self._scenario.absent_rank is not None
        # Part of a step counts too, since the second tick comes sooner than a step ends.
        steps = (RAN_BEFORE_S if hangs else RAN_BEFORE_S + age_s) * self._scenario.steps_per_s
        now_s = RAN_BEFORE_S + age_s + (HUNG_BEFORE_S if hangs else 0)
        for rank in self._job.ranks.values():
            rank.ingest(self._counts(rank, steps), int(now_s * 1e9), alive=True)
        self._steps = steps
        self._job.update()
        messages = NcclMessages(RankLayout(), [self._job])
        layout = structs.replace(messages.layout, nccl_logs=self._logs)
        return Reading(layout, messages.sample(RankSample(), tick.tables))

    def _members(self, rank: int, communicator: int) -> range:
        if communicator == DATA:
            return range(rank % TENSOR_PARALLEL, self._size, TENSOR_PARALLEL)
        first = rank - rank % TENSOR_PARALLEL
        return range(first, min(first + TENSOR_PARALLEL, self._size))

    def _waiting_call(self, rank: int, late: int | None) -> _Call | None:
        if late is None or late == rank:
            return None
        return _CALLS[0] if late in self._members(rank, TENSOR) else _CALLS[1]

    def _counts(self, rank: NcclRank, steps: float) -> Counts:
        """All new calls of a series make one sampled instance, which gives the same sums."""
        number, new_steps = rank.info.rank, steps - self._steps
        communicators = {row: self._communicator(number, row, int(steps)) for row in (TENSOR, DATA)}
        wait_s = (
            new_steps
            / self._scenario.steps_per_s
            * STRAGGLER_SHARE
            * (1 + 0.15 * math.sin(self._age_s * 0.4))
        )
        series, instances = {}, []
        for row, call in enumerate(_CALLS):
            new_s = new_steps * call.per_step * call.transfer_s
            if call is self._waiting_call(number, self._scenario.slow_rank):
                new_s += wait_s
            calls, before = int(steps * call.per_step), rank.counts.series.get(row)
            series[row] = SeriesCounts(
                id=(communicators[call.communicator].id >> 12) + row + 1,
                communicator=call.communicator,
                function=FUNCTIONS.index(call.function),
                size_class=size_class(call.message_bytes),
                algorithm=call.algorithm,
                calls=calls,
                bytes=calls * call.message_bytes,
                ended=calls,
                time_ns=(before.time_ns if before else 0) + int(new_s * 1e9),
                shortest_ns=int(call.transfer_s * 1e9),
            )
            if calls > (before.calls if before else 0) and series[row].function < SEND:
                instances.append((row, calls, int(new_s * 1e6)))
        ring = communicators[TENSOR]
        sent = Peer(TENSOR, (ring.rank + 1) % ring.size, series[len(_CALLS) - 1].bytes)
        return Counts(rank.counts.facts, communicators, series, [sent], instances)

    def _communicator(self, rank: int, row: int, steps: int) -> Communicator:
        members = self._members(rank, row)
        collectives = [call for call in _CALLS[:-1] if call.communicator == row]
        stuck = self._waiting_call(rank, self._scenario.absent_rank)
        is_stuck = stuck is not None and stuck.communicator == row
        last = collectives[0] if is_stuck else collectives[-1]
        entered = steps * sum(call.per_step for call in collectives) + is_stuck
        function, since_ns = FUNCTIONS.index(last.function), int(steps / self._scenario.steps_per_s * 1e9)
        word = last.message_bytes << 20 | entered % 2**16 << 4 | function
        return Communicator(
            id=(2 * members[0] + row + 1) * 0x9E3779B97F4A7C15 % 2**63,
            rank=members.index(rank),
            size=len(members),
            entered=entered,
            entered_ns=since_ns,
            function=function if is_stuck else -1,
            sequence=entered,
            bytes=last.message_bytes,
            since_ns=since_ns,
            recent=word.to_bytes(8, "little") * RECENT_CALLS,
        )

    def _log(self, info: RankInfo) -> NcclLog:
        """Each rank connects to the next one in each of its rings."""
        per_node, gpus, transports = self._scenario.ranks, self._scenario.gpus or 1, []
        for members in (self._members(info.rank, TENSOR), self._members(info.rank, DATA)):
            peer = members[(members.index(info.rank) + 1) % len(members)]
            if peer // per_node == self._scenario.node:
                via: Via = "shm" if self._scenario.links_idle else "p2p"
                transports.append(Transport(via, peer, info.rank % per_node % gpus, peer % per_node % gpus))
            else:
                transports.append(Transport("net", None, info.rank % per_node % gpus))
        return NcclLog(JOB, info.pid, info.rank, tuple(transports))
