"""The gauges and counters that take one NVML call each. To add one, add a row."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from nvtop_py.collectors.gpu.device import Device

METER_EVERY_S = 120.0


class Query(NamedTuple):
    names: tuple[str, ...]  # in `model.gpus.GAUGES` or `COUNTERS`
    call: Callable[[Device], Any]
    values: Callable[[Any], tuple[float | None, ...]] = lambda answer: (answer,)


def _simple(name: str, function: str, *arguments: int) -> Query:
    return Query((name,), lambda device: device.get(function, *arguments))


def _throttle_bits(device: Device) -> Any:
    bits = device.get("CurrentClocksEventReasons")  # renamed in driver 535
    return device.get("CurrentClocksThrottleReasons") if bits is None else bits


def _repairs(device: Device) -> tuple[int, ...] | None:
    """From Ampere on, bad memory is repaired by remapping rows; before that, by retiring pages."""
    if rows := device.get("RemappedRows"):
        return rows[0] + rows[1], rows[2], rows[3]
    pending = device.get("RetiredPagesPendingStatus")
    if pending is None:
        return None
    return sum(len(device.get("RetiredPages", cause) or ()) for cause in (0, 1)), pending, 0


MEMORY = Query(("memory_used_bytes",), Device.memory, lambda memory: (memory.used,))

EVERY_TICK = (
    Query(
        ("busy_pct", "memory_busy_pct"),
        lambda device: device.get("UtilizationRates"),
        # Now and then a real driver answers with billions of per cent.
        lambda rates: tuple(pct if pct <= 100 else None for pct in (rates.gpu, rates.memory)),
    ),
    MEMORY,
    Query(("power_w",), lambda device: device.get("PowerUsage"), lambda mw: (round(mw / 1000, 1),)),
    _simple("temperature_c", "Temperature", pynvml.NVML_TEMPERATURE_GPU),
    _simple("sm_clock_mhz", "ClockInfo", pynvml.NVML_CLOCK_SM),
    Query(("throttle_bits",), _throttle_bits, lambda bits: (bits & 0xFFFF,)),
)

# Without GPM. Each call sleeps for 20 ms and reports that moment, in KiB/s. The cumulative fields
# 197 and 198 are no better: they have 32 bits, and wrap many times a second under load.
PCIE_RATES = tuple(
    Query((name,), lambda device, way=way: device.get("PcieThroughput", way), lambda kib: (kib * 1024,))  # type: ignore[misc]
    for way, name in enumerate(("pcie_tx_bytes_per_s", "pcie_rx_bytes_per_s"))
)

WITH_TABLES = (
    _simple("memory_clock_mhz", "ClockInfo", pynvml.NVML_CLOCK_MEM),
    _simple("fan_pct", "FanSpeed"),
    Query(("encoder_pct",), lambda device: device.get("EncoderUtilization"), lambda use: use[:1]),
    Query(("decoder_pct",), lambda device: device.get("DecoderUtilization"), lambda use: use[:1]),
    _simple("pcie_generation", "CurrPcieLinkGeneration"),
    _simple("pcie_width", "CurrPcieLinkWidth"),
    _simple("ecc_corrected", "TotalEccErrors", 0, pynvml.NVML_VOLATILE_ECC),
    _simple("ecc_uncorrected", "TotalEccErrors", 1, pynvml.NVML_VOLATILE_ECC),
    Query(("rows_remapped", "remap_pending", "remap_failed"), _repairs, tuple),
    _simple("pcie_replays", "PcieReplayCounter"),
)


class Energy:
    """Reading a GPU's energy meter costs 4 ms of CPU, so between readings its power is integrated."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._estimate_j: float | None = None
        self._reported_j = 0
        self._metered_s = self._read_s = float("-inf")

    def read_j(self, power_w: float | None) -> int | None:
        """Since the driver started; None for a GPU without a meter."""
        now_s = time.monotonic()
        if self._estimate_j is not None:
            self._estimate_j += (power_w or 0) * (now_s - self._read_s)
        if now_s - self._metered_s >= METER_EVERY_S:
            metered_mj = self._device.get("TotalEnergyConsumption")
            self._estimate_j, self._metered_s = None if metered_mj is None else metered_mj / 1000, now_s
        self._read_s = now_s
        if self._estimate_j is None:
            return None
        # Never decrease after too high an estimate: the viewer would take that for a reset.
        self._reported_j = max(self._reported_j, round(self._estimate_j))
        return self._reported_j
