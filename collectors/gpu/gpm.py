"""GPU Performance Monitoring, on Hopper and later: means over the time between two samples."""

import math
import struct
import time
from collections.abc import Sequence

import pynvml

from nvtop_py.collectors.gpu.device import Device

MIB = 2**20
MIN_SPAN_S = 0.101  # the driver refuses samples that are closer
_METRIC = struct.Struct("4xId24x")  # its status and its value, which pynvml's fields are slow to give

_PERCENTAGES = {
    "sm_active_pct": 2,
    "sm_occupancy_pct": 3,
    "tensor_pct": 5,
    "memory_bandwidth_pct": 10,
    "fp64_pct": 11,
    "fp32_pct": 12,
}
_PCIE_RATES = {"pcie_tx_bytes_per_s": 20, "pcie_rx_bytes_per_s": 21}
_C2C_RATES = {"c2c_tx_bytes_per_s": 100, "c2c_rx_bytes_per_s": 101}


def has_gpm(device: Device) -> bool:
    support = device.call("GpmQueryDeviceSupport", device.handle)
    return bool(support and support.isSupportedDevice)


def _link_metrics(link: int) -> tuple[int, int]:
    """Sent, received. GPM lists received first, and continues elsewhere from link 18 up."""
    received = 62 + 2 * link if link < 18 else 212 + 2 * (link - 18)
    return received + 1, received


class Gpm:
    def __init__(self, device: Device, c2c: bool) -> None:
        self._device = device
        # The metrics of a link that is not there succeed with 0, so only those that exist are asked for.
        self._metrics = _PERCENTAGES | _PCIE_RATES | (_C2C_RATES if c2c else {})
        self.gauges = tuple(self._metrics)
        self.problem: str | None = None
        self.link_bytes: list[float | None] = []  # per link: sent, received since the sample before
        self._request = pynvml.c_nvmlGpmMetricsGet_t(version=pynvml.NVML_GPM_METRICS_GET_VERSION)
        self._older, self._newer = device.call("GpmSampleAlloc"), device.call("GpmSampleAlloc")
        self._sampled_s: float | None = None
        self.count_links(())

    def count_links(self, links: Sequence[int]) -> None:
        ids = [*self._metrics.values(), *(metric for link in links for metric in _link_metrics(link))]
        self._metrics_bytes = memoryview(self._request.metrics).cast("B")[: len(ids) * _METRIC.size]
        self._request.numMetrics = len(ids)
        for entry, metric in zip(self._request.metrics, ids, strict=False):
            entry.metricId = metric
        self.link_bytes = [None] * (2 * len(links))

    def read(self) -> dict[str, float | None]:
        """Returns the gauges since the previous call; empty on the first."""
        device, before_s, now_s = self._device, self._sampled_s, time.monotonic()
        self.link_bytes = [None] * len(self.link_bytes)
        if before_s is not None and now_s - before_s < MIN_SPAN_S:
            return {}
        if device.call("GpmSampleGet", device.handle, self._newer) is None:
            self.problem = f"GPM gives no sample: {device.reason}"
            return {}
        self._request.sample1, self._request.sample2 = self._older, self._newer
        self._older, self._newer, self._sampled_s = self._newer, self._older, now_s
        if before_s is None:
            self.problem = None
            return {}
        if device.call("GpmMetricsGet", self._request) is None:
            self.problem = f"GPM gives no figures: {device.reason}"
            return {}
        self.problem = None
        metrics = _METRIC.iter_unpack(self._metrics_bytes)
        values = [value if not status and 0 <= value < math.inf else None for status, value in metrics]
        self.link_bytes = [rate and rate * MIB * (now_s - before_s) for rate in values[len(self.gauges) :]]
        return {
            gauge: value and (round(min(value, 100), 2) if gauge in _PERCENTAGES else _bytes_per_s(value))
            for gauge, value in zip(self.gauges, values, strict=False)
        }


def _bytes_per_s(mib_per_s: float) -> int:
    """Rounds to four digits, since the rest is noise that a recording could not compress."""
    rate = round(mib_per_s * MIB)
    return round(rate, 4 - len(str(rate)))
