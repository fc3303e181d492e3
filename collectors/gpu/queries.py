"""The gauges and counters that take one NVML call each. Adding one is adding a row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from nvtop_py.collectors.gpu.device import Device


class Query(NamedTuple):
    names: tuple[str, ...]  # in `model.gpus.GAUGES` or `COUNTERS`
    ask: Callable[[Device], Any]
    values: Callable[[Any], tuple[float, ...]] = lambda answer: (answer,)


def _plain(name: str, function: str, *arguments: int) -> Query:
    return Query((name,), lambda device: device.get(function, *arguments))


def _throttle_bits(device: Device) -> Any:
    bits = device.get("CurrentClocksEventReasons")  # renamed in driver 535
    return device.get("CurrentClocksThrottleReasons") if bits is None else bits


def _repairs(device: Device) -> tuple[int, ...] | None:
    """From Ampere on, bad memory is mended by remapping rows; before that, by retiring pages."""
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
        lambda rates: (rates.gpu, rates.memory),
    ),
    MEMORY,
    Query(("power_w",), lambda device: device.get("PowerUsage"), lambda mw: (round(mw / 1000, 1),)),
    _plain("temperature_c", "Temperature", pynvml.NVML_TEMPERATURE_GPU),
    _plain("sm_clock_mhz", "ClockInfo", pynvml.NVML_CLOCK_SM),
    Query(("throttle_bits",), _throttle_bits, lambda bits: (bits & 0xFFFF,)),
)

# Without GPM. Each call sleeps for 20 ms and reports that moment, in KiB/s. The cumulative fields
# 197 and 198 are no better: they have 32 bits, and wrap many times a second under load.
PCIE_RATES = tuple(
    Query((name,), lambda device, way=way: device.get("PcieThroughput", way), lambda kib: (kib * 1024,))  # type: ignore[misc]
    for way, name in enumerate(("pcie_tx_bytes_per_s", "pcie_rx_bytes_per_s"))
)

WITH_TABLES = (
    _plain("memory_clock_mhz", "ClockInfo", pynvml.NVML_CLOCK_MEM),
    _plain("fan_pct", "FanSpeed"),
    Query(("encoder_pct",), lambda device: device.get("EncoderUtilization"), lambda use: use[:1]),
    Query(("decoder_pct",), lambda device: device.get("DecoderUtilization"), lambda use: use[:1]),
    _plain("pcie_generation", "CurrPcieLinkGeneration"),
    _plain("pcie_width", "CurrPcieLinkWidth"),
    _plain("ecc_corrected", "TotalEccErrors", 0, pynvml.NVML_VOLATILE_ECC),
    _plain("ecc_uncorrected", "TotalEccErrors", 1, pynvml.NVML_VOLATILE_ECC),
    Query(("rows_remapped", "remap_pending", "remap_failed"), _repairs, tuple),
    _plain("pcie_replays", "PcieReplayCounter"),
)
