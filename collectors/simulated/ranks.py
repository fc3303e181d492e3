"""The ranks of a simulated node's job, as the probe would report them."""

import math
from typing import NamedTuple

from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import FIRST_PID, JOB, Scenario
from nvtop_py.collectors.simulated.source import SimulatedSource
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model import UNKNOWN
from nvtop_py.model.ranks import (
    ALL_SIZES,
    NO_CALL,
    NO_GROUP,
    NO_PEER,
    RUNNING,
    RankGroup,
    RankInfo,
    RankLayout,
    RankSample,
    size_class,
)

TRANSFER_SHARE = 0.05
JITTER_SHARE = 0.02
STRAGGLER_SHARE = 0.28  # what a slow rank costs each of the others
HUNG_BEFORE_S = 30.0  # the hang is this old when the simulation begins, so that nobody has to wait for it
RAN_BEFORE_S = 60.0


class _Function(NamedTuple):
    name: str
    calls_per_step: int
    message_bytes: int
    transfer_part: float


# All waiting is in the first.
_FUNCTIONS = (
    _Function("Allreduce", 1, 2**22, 0.6),
    _Function("Waitall", 1, 0, 0.28),
    _Function("Isend", 4, 2**18, 0.06),
    _Function("Irecv", 4, 2**18, 0.02),
    _Function("Bcast", 1, 64, 0.04),
)
_ISEND = _FUNCTIONS[2]
# A halo exchange: how far away each neighbour is, and its part of the bytes.
_NEIGHBOURS = ((1, 0.4), (-1, 0.4), (4, 0.1), (-4, 0.1))


class SimulatedRanks(SimulatedSource):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario, f"ranks {scenario.node}")
        self._size = scenario.nodes * scenario.ranks
        self._ranks = range(scenario.node * scenario.ranks, (scenario.node + 1) * scenario.ranks)
        self._layout = RankLayout(
            tuple(
                RankInfo(JOB, rank, self._size, FIRST_PID + n, 100_000 + n, scenario.program[-1], "probe")
                for n, rank in enumerate(self._ranks)
            ),
            tuple(function.name for function in _FUNCTIONS),
            (RankGroup(JOB, 1, (0, self._size, 1)),),
        )
        self._waited_s = [RAN_BEFORE_S * self._wait_share(rank) for rank in self._ranks]

    def _wait_share(self, rank: int) -> float:
        slow = self._scenario.slow_rank
        if rank == slow or self._size == 1:
            return 0.0
        swing = 1 + 0.2 * math.sin(self._age_s * 0.4)
        behind = 0 if slow is None else STRAGGLER_SHARE * swing * (0.85 + 0.05 * (rank * 3 % 7))
        return behind + JITTER_SHARE * self._random.uniform(0.5, 1.5)

    def read(self, tick: Moment) -> Reading:
        span_s = self._advance(tick)
        absent = self._scenario.absent_rank
        ran_s = RAN_BEFORE_S + (self._age_s if absent is None else 0)
        hung_s = 0.0 if absent is None else HUNG_BEFORE_S + self._age_s
        worked_s = RAN_BEFORE_S + self._scenario.worked_s(ran_s - RAN_BEFORE_S)
        steps = int(worked_s * self._scenario.steps_per_s)
        made = steps * sum(function.calls_per_step for function in _FUNCTIONS)
        times: list[int] = []
        calls: list[int] = []
        for local, rank in enumerate(self._ranks):
            share = self._wait_share(rank) if absent is None else 0.0
            self._waited_s[local] += share * span_s
            stuck_s = 0.0 if rank == absent else hung_s
            wait_us = int((self._waited_s[local] + stuck_s) * 1e6)
            times += (int((ran_s + hung_s) * 1e6), wait_us + int(ran_s * TRANSFER_SHARE * 1e6), wait_us)
            # The ranks are all seen at one moment of a step, and wait at its end.
            inside_s = stuck_s or (share - self._age_s * 0.37 % 0.5) / self._scenario.steps_per_s
            if inside_s > 0:
                calls += (0, int(inside_s * 1e6), NO_PEER, 0, 2 * steps + 1, made)
            else:
                calls += (NO_CALL, 0, NO_PEER, NO_GROUP, 0, made)
        counts = [
            value
            for index, function in enumerate(_FUNCTIONS if 0 in self._ranks else ())
            for value in (0, index, ALL_SIZES, steps * function.calls_per_step)
        ]
        sample = RankSample(RUNNING * len(self._ranks), tuple(times), tuple(calls), tuple(counts))
        tables = self._tables(ran_s, hung_s, steps) if tick.tables else {}
        begun_s = (worked_s - steps / self._scenario.steps_per_s) / self._scenario.pace_at(self._age_s)
        tables["steps"] = (
            (0, 1, steps, int((ran_s - begun_s) * 1e6), int((begun_s + hung_s) * 1e6)) if counts else ()
        )
        return Reading(self._layout, structs.replace(sample, **tables))

    def _tables(self, ran_s: float, hung_s: float, steps: int) -> dict[str, tuple[int, ...]]:
        functions: list[int] = []
        peers: list[int] = []
        entered: list[int] = []
        usage: list[int] = []
        halo_bytes = steps * _ISEND.calls_per_step * _ISEND.message_bytes
        for local, rank in enumerate(self._ranks):
            waited_s = self._waited_s[local] + (0 if rank == self._scenario.absent_rank else hung_s)
            for index, (_, per_step, message_bytes, part) in enumerate(_FUNCTIONS):
                time_s = ran_s * TRANSFER_SHARE * part + (0 if index else waited_s)
                calls = steps * per_step
                functions += (local, index, calls, int(time_s * 1e6), calls * message_bytes)
            sent: dict[int, int] = {}
            for away, part in _NEIGHBOURS:
                peer = (rank + away) % self._size
                sent[peer] = sent.get(peer, 0) + int(halo_bytes * part)
            peers += (value for peer, sent_bytes in sent.items() for value in (local, peer, sent_bytes))
            entered += (local, 0, 2 * steps + (self._scenario.absent_rank not in (None, rank)))
            on_node = sum(sent_bytes for peer, sent_bytes in sent.items() if peer in self._ranks)
            usage += (0, sum(sent.values()), on_node, *(UNKNOWN,) * 5)
        sizes = [
            value
            for index, (_, per_step, message_bytes, _) in enumerate(_FUNCTIONS)
            if message_bytes and self._ranks
            for value in (0, index, size_class(message_bytes), steps * per_step * len(self._ranks))
        ]
        tables = {"functions": functions, "sizes": sizes, "peers": peers, "entered": entered, "usage": usage}
        return {name: tuple(values) for name, values in tables.items()}
