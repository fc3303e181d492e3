"""What the driver knows to be wrong with a GPU, under the names of `model.gpus.GpuInfo.faults`."""

import ctypes
import time
from collections.abc import Iterator, Sequence
from ctypes import c_uint

import pynvml

from nvtop_py.collectors.gpu.device import Device, Fields, GpuLost
from nvtop_py.model.gpus import GpuInfo

READ_EVERY_S = 30.0
_RECOVERY_ACTION, _MEMORY_TEMPERATURE = 230, 82
_ACTIONS = {1: "reset", 2: "reboot", 3: "drain peers", 4: "reset", 5: "recover imex", 6: "reset", 7: "reboot"}
_MEMORY_MAX, _GPU_MAX = 2, 3  # NVML's temperature thresholds
_P2P_OVER_NVLINK, _P2P_REFUSALS = 2, range(1, 6)
# Each function fills a struct that starts with its version, and that older nvidia-ml-py lacks.
# A row gives the struct's size in 32-bit words, and the words that flag the fault.
_FLAGS = (
    ("unrepairable memory", "nvmlDeviceGetUnrepairableMemoryFlag_v1", 2, (1,)),
    ("sram errors", "nvmlDeviceGetSramEccErrorStatus", 26, (24,)),
    ("repair pending", "nvmlDeviceGetRepairStatus", 3, (1, 2)),
)


class Faults:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._fields = Fields([(_RECOVERY_ACTION, 0), (_MEMORY_TEMPERATURE, 0)])
        self._limits_c = [device.get("TemperatureThreshold", which) for which in (_GPU_MAX, _MEMORY_MAX)]
        self._faults: list[str] = []
        self._read_s = float("-inf")
        self._inforom_is_corrupt: bool | None = None

    def read(self, temperature_c: float | None, after_xid: bool, may_read_flash: bool) -> tuple[str, ...]:
        """Faults are read again every half minute, and after an Xid. The InfoROM is validated only once."""
        device = self._device
        if after_xid or time.monotonic() - self._read_s >= READ_EVERY_S:
            self._faults = [*self._read_state(temperature_c), *self._read_flags()]
            self._read_s = time.monotonic()
        if may_read_flash and self._inforom_is_corrupt is None:
            device.call("DeviceValidateInforom", device.handle)
            self._inforom_is_corrupt = device.status == pynvml.NVML_ERROR_CORRUPTED_INFOROM
        return (*self._faults, "corrupt inforom") if self._inforom_is_corrupt else tuple(self._faults)

    def _read_state(self, chip_c: float | None) -> Iterator[str]:
        action, memory_c = self._fields.read(self._device)
        if action:
            yield _ACTIONS.get(action, f"recovery action {action}")
        temperatures = zip(("hot chip", "hot memory"), (chip_c, memory_c), self._limits_c, strict=True)
        yield from (name for name, now_c, limit_c in temperatures if now_c and limit_c and now_c > limit_c)
        if self._device.get("PowerUsage") is None and not self._device.unsupported:
            yield "power unreadable"

    def _read_flags(self) -> Iterator[str]:
        for fault, function, size, flags in _FLAGS:
            words = (c_uint * size)(4 * size | 1 << 24)
            if self._device.call_c(function, self._device.handle, words) and any(words[i] for i in flags):
                yield fault


def without_peer_access(gpus: Sequence[tuple[GpuInfo, Device]]) -> set[str]:
    """Returns the UUIDs of the GPUs that may reach none of the GPUs that their working links lead to."""

    def is_refused(own: Device, peer: Device) -> bool:
        status = c_uint()
        try:
            answered = Device().call_c(
                "nvmlDeviceGetP2PStatus", own.handle, peer.handle, _P2P_OVER_NVLINK, ctypes.byref(status)
            )
        except GpuLost:
            return False  # the GPU's own reader says so
        return answered and status.value in _P2P_REFUSALS

    cut_off = set()
    for info, device in gpus:
        direct = {link.peer_pci for link in info.links}
        peers = [
            peer
            for other, peer in gpus
            if peer is not device and ((info.switched and other.switched) or other.pci in direct)
        ]
        if peers and all(is_refused(device, peer) for peer in peers):
            cut_off.add(info.uuid)
    return cut_off
