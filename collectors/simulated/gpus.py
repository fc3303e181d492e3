"""The GPUs and NVLinks of a simulated DGX node."""

import math
from typing import NamedTuple

from nvtop_py.collectors.simulated.scenarios import FIRST_PID, Scenario
from nvtop_py.collectors.simulated.source import SimulatedSource
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.gpus import (
    COUNTERS,
    GAUGES,
    LINK_DOWN,
    LINK_ERRORS,
    LINK_UP,
    NEEDS_DCGM,
    PROFILED,
    GpuInfo,
    GpuLayout,
    GpuSample,
    GpuUser,
    LinkInfo,
)

HANG_AFTER_S = 5.0
LINK_BYTES_PER_S = 25e9
RAW_PER_PAYLOAD = 1.12
RAW_IDLE_BYTES_PER_S = 2**20
MEMORY_USED_BYTES = 61 * 2**30


class _Load(NamedTuple):
    busy_pct: float
    sm_active_pct: float
    sm_occupancy_pct: float
    tensor_pct: float
    memory_bandwidth_pct: float
    power_share: float


_IDLE = _Load(0, 0, 0, 0, 0, 0.11)
_WORKING = _Load(100, 90, 23, 61, 44, 0.9)
_WAITING = _Load(100, 66, 17, 42, 31, 0.7)
_UNDERFILLED = _Load(100, 6.1, 0.4, 0, 1, 0.19)
_SPINNING = _Load(100, 12.1, 3.8, 0, 0, 0.2)  # a collective's kernel that waits for an absent rank


def _gpu(scenario: Scenario, index: int) -> GpuInfo:
    hopper = scenario.links != 12
    missing = dict.fromkeys(() if hopper else PROFILED, NEEDS_DCGM)
    return GpuInfo(
        index,
        scenario.gpu_uuid(index),
        "NVIDIA H100 80GB HBM3" if hopper else "NVIDIA A100-SXM4-80GB",
        pci=f"0000:{0x18 + 0x0E * index:02x}:00.0",
        sm_count=132 if hopper else 108,
        compute_capability=(9, 0) if hopper else (8, 0),
        memory_bytes=80 * 2**30,
        power_limit_w=700 if hopper else 400,
        links=tuple(
            LinkInfo(link, "switch", None, "4.0" if hopper else "3.0", LINK_BYTES_PER_S)
            for link in range(scenario.links)
        ),
        link_counter="payload" if scenario.links else "none",
        link_note=None if scenario.links else "this GPU has no NVLink",
        fabric="done" if hopper and scenario.links else None,
        users=tuple(GpuUser(FIRST_PID + n) for n in range(index, scenario.processes, scenario.gpus)),
        minor=index,
        sm_source="gpm" if hopper else None,
        max_sm_clock_mhz=1980 if hopper else 1410,
        slowdown_temperature_c=89,
        pcie_max_generation=5 if hopper else 4,
        pcie_max_width=16,
        pcie_sampled=not hopper,
        missing={**missing, "fan_pct": "this GPU has no fan of its own"},
    )


class SimulatedGpus(SimulatedSource):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario, f"gpus {scenario.node}")
        gpus = tuple(_gpu(scenario, index) for index in range(scenario.gpus))
        note = None if gpus else "This simulated node has no GPU."
        self._layout = GpuLayout(gpus, GAUGES, COUNTERS, "580.65.06", "13.0", note)
        links = [(gpu.index, link.id) for gpu in gpus for link in gpu.links]
        self._states = "".join(LINK_DOWN if link == scenario.failed_link else LINK_UP for link in links)
        # Each direction of each link takes a fixed share of what its GPU moves.
        shares = [
            0 if state == LINK_DOWN else self._random.uniform(0.985, 1.015)
            for state in self._states
            for _ in "tr"
        ]
        self._shares = [
            shares[2 * scenario.links * n : 2 * scenario.links * (n + 1)] for n in range(len(gpus))
        ]
        self._moved_bytes = [0.0] * len(gpus)
        self._energy_j = [0.0] * len(gpus)

    def read(self, tick: Moment) -> Reading:
        span_s = moving_s = self._advance(tick)
        scenario, gpus = self._scenario, self._layout.gpus
        if scenario.absent_rank is not None:
            moving_s = max(span_s - max(self._age_s - HANG_AFTER_S, 0), 0)
        # The steps of a job rise and fall together on all of its GPUs.
        swing = 0.6 * math.sin(self._age_s * 0.9) + 0.4 * math.sin(self._age_s * 0.23)
        linked = min(scenario.ranks, scenario.gpus) > 1
        gauges: list[float | None] = []
        for gpu in gpus:
            values = self._gauges(gpu, swing)
            gauges += map(values.get, GAUGES)
            self._energy_j[gpu.index] += values["power_w"] * span_s
            if linked and gpu.users and not self._avoids_links(gpu):
                share = (0.58 + 0.16 * swing) * self._random.uniform(0.97, 1.03)
                self._moved_bytes[gpu.index] += LINK_BYTES_PER_S * share * moving_s
        link_bytes = tuple(
            [
                int(moved * share)
                for moved, shares in zip(self._moved_bytes, self._shares, strict=True)
                for share in shares
            ]
        )
        head = ((round(tick.mono_s, 4),) * len(gpus), tuple(gauges), self._states, link_bytes)
        if not tick.tables:
            return Reading(self._layout, GpuSample(*head))
        idle_bytes = int(RAW_IDLE_BYTES_PER_S * self._age_s)
        users = [(gpu, len(gpu.users)) for gpu in gpus for _ in gpu.users]
        sample = GpuSample(
            *head,
            link_raw_bytes=tuple(
                int(moved * RAW_PER_PAYLOAD) + idle_bytes * (self._states[index // 2] == LINK_UP)
                for index, moved in enumerate(link_bytes)
            ),
            link_errors=(0,) * (len(self._states) * len(LINK_ERRORS)),
            counters=tuple(int(j) if name == "energy_j" else 0 for j in self._energy_j for name in COUNTERS),
            user_memory_bytes=tuple((MEMORY_USED_BYTES - 2**29) // sharers for _, sharers in users),
            user_busy_pct=tuple(int(self._load(gpu).busy_pct * 0.98) // sharers for gpu, sharers in users),
        )
        return Reading(self._layout, sample)

    def _avoids_links(self, gpu: GpuInfo) -> bool:
        return self._scenario.links_idle or self._runs_second_job(gpu)

    def _runs_second_job(self, gpu: GpuInfo) -> bool:
        return self._scenario.ranks <= gpu.index < self._scenario.processes

    def _runs(self, gpu: GpuInfo, rank: int | None) -> bool:
        scenario = self._scenario
        local = -1 if rank is None else rank - scenario.node * scenario.ranks
        return 0 <= local < scenario.ranks and local % scenario.gpus == gpu.index

    def _load(self, gpu: GpuInfo) -> _Load:
        scenario = self._scenario
        if not gpu.users:
            return _IDLE
        if scenario.absent_rank is not None and self._age_s > HANG_AFTER_S:
            return _IDLE if self._runs(gpu, scenario.absent_rank) else _SPINNING
        if self._runs_second_job(gpu):
            return _WORKING
        if gpu.index == scenario.underfilled_gpu:
            return _UNDERFILLED
        return _WORKING if scenario.slow_rank is None or self._runs(gpu, scenario.slow_rank) else _WAITING

    def _gauges(self, gpu: GpuInfo, swing: float) -> dict[str, float]:
        load, noise = self._load(gpu), self._random.uniform(-1, 1)
        steady = load not in (_WORKING, _WAITING)
        pace = self._scenario.pace_at(self._age_s)
        scale = 1 if steady else pace * (1 - 0.06 * swing + 0.025 * noise)
        pcie_bytes_per_s = 0.0 if load in (_IDLE, _SPINNING) else 11e9 if self._avoids_links(gpu) else 4e8
        pcie_bytes_per_s *= 1 + 0.2 * swing + 0.1 * noise
        values = {
            "busy_pct": load.busy_pct if steady else round(pace * load.busy_pct) - round(1 + noise),
            "memory_busy_pct": round(load.memory_bandwidth_pct * 1.2 * scale),
            "memory_used_bytes": MEMORY_USED_BYTES if gpu.users else 0,
            "power_w": round((gpu.power_limit_w or 0) * load.power_share * scale + 3 * noise),
            "temperature_c": round(29 + 44 * load.power_share + gpu.index * 5 % 7 + noise),
            "sm_clock_mhz": gpu.max_sm_clock_mhz or 0,
            "memory_clock_mhz": 2619 if gpu.sm_source else 1593,
            "throttle_bits": 0 if load.busy_pct else 1,
            "encoder_pct": 0,
            "decoder_pct": 0,
            "pcie_tx_bytes_per_s": round(pcie_bytes_per_s * (1 if self._avoids_links(gpu) else 0.15), -5),
            "pcie_rx_bytes_per_s": round(pcie_bytes_per_s, -5),
            "pcie_generation": gpu.pcie_max_generation or 0,
            "pcie_width": 16,
        }
        if gpu.sm_source:
            values["sm_active_pct"] = round(load.sm_active_pct * scale, 1)
            values["sm_occupancy_pct"] = round(load.sm_occupancy_pct * scale, 1)
            values["tensor_pct"] = round(load.tensor_pct * scale, 1)
            values["fp64_pct"] = 0
            values["fp32_pct"] = round(load.sm_active_pct * scale / 8, 1)
            values["memory_bandwidth_pct"] = round(load.memory_bandwidth_pct * scale, 1)
        return values
