"""A GPU's energy. Its meter costs 4 ms of CPU to read, so power fills in between rare readings."""

import time

from nvtop_py.collectors.gpu.device import Device

METER_EVERY_S = 30.0


class Energy:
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
        # After too high an estimate it waits for the meter, since a decrease would read as a reset.
        self._reported_j = max(self._reported_j, round(self._estimate_j))
        return self._reported_j
