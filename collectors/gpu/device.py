"""Calls on one GPU's handle. A failed call gives None and a reason, and a lost GPU raises."""

import ctypes
import time
from collections.abc import Sequence
from typing import Any

import pynvml

from nvtop_py.collectors.gpu.presence import pci_address

ALL_LINKS = 0xFFFF_FFFF  # as a field's scope

_UNSUPPORTED = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: "this GPU does not report it",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "this driver is too old to report it",
    pynvml.NVML_ERROR_NO_PERMISSION: "the driver does not let this user read it",
}
_LOST = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "needs a reset",
}
# A field's value is a union. By its type, which bits belong to it; no field that we read is a double.
_MASKS = {1: 2**32 - 1, 2: 2**64 - 1, 3: 2**64 - 1, 4: 2**64 - 1, 5: 2**32 - 1, 6: 2**16 - 1}


class GpuLost(Exception):
    """The message continues a sentence that starts with 'GPU 3'."""


def handle_address(handle: Any) -> int | None:
    """Handles are pointers, which ctypes does not compare by value."""
    return ctypes.cast(handle, ctypes.c_void_p).value


class Device:
    def __init__(self, handle: Any = None) -> None:
        self.handle = handle
        self.status = 0  # of the last call
        self.called_s = time.monotonic()  # when the last call began; it tells a stuck GPU from a slow one

    def call(self, function: str, *arguments: Any) -> Any:
        """Any function of pynvml, by its name without 'nvml'."""
        self.called_s, self.status = time.monotonic(), 0
        try:
            return getattr(pynvml, f"nvml{function}")(*arguments)
        except pynvml.NVMLError as error:
            self._set_status(error.value)
            return None

    def get(self, function: str, *arguments: Any) -> Any:
        return self.call(f"DeviceGet{function}", self.handle, *arguments)

    def call_c(self, symbol: str, *arguments: Any) -> bool:
        """Calls the library itself, where pynvml's wrapper allocates, guesses or decodes."""
        self.called_s = time.monotonic()
        function = getattr(pynvml.nvmlLib, symbol, None)
        self._set_status(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND if function is None else function(*arguments))
        return not self.status

    def _set_status(self, status: int) -> None:
        self.status = status
        if status in _LOST:
            raise GpuLost(_LOST[status])

    @property
    def unsupported(self) -> bool:
        """Tells whether the last call failed in a way that asking again will not change."""
        return self.status in _UNSUPPORTED

    @property
    def reason(self) -> str:
        """Tells why the last call failed."""
        return _UNSUPPORTED.get(self.status) or f"the driver answers '{pynvml.NVMLError(self.status)}'"

    def name(self) -> str:
        # pynvml would raise for a name that is not UTF-8.
        buffer = ctypes.create_string_buffer(96)
        self.call_c("nvmlDeviceGetName", self.handle, buffer, len(buffer))
        return buffer.value.decode(errors="replace") or "NVIDIA GPU"

    def pci(self, function: str = "PciInfo", *arguments: int) -> str | None:
        info = self.get(function, *arguments)
        hidden = info is None or info.domain == 0xFFFF_FFFF  # as the far end of a link to a switch can be
        return None if hidden else pci_address(info.domain, info.bus, info.device)

    def memory(self) -> Any:
        # Only the second version leaves the driver's own reservation out of `used`, as nvidia-smi does.
        return self.get("MemoryInfo", pynvml.nvmlMemory_v2) or self.get("MemoryInfo")


class Fields:
    """A batch of (field, scope) pairs, read in one call into the same array every time."""

    def __init__(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._array = (pynvml.c_nvmlFieldValue_t * len(pairs))()
        for entry, (field, scope) in zip(self._array, pairs, strict=True):
            entry.fieldId, entry.scopeId = field, scope
        # An entry is five words. The fourth holds its type and, above that, its own status.
        words = memoryview(self._array).cast("B").cast("Q") if pairs else memoryview(b"")
        self._times_us, self._kinds, self._values = words[1::5], words[3::5], words[4::5]

    def read(self, device: Device) -> list[int | None]:
        """Returns None for each value that failed: the call succeeds regardless, and leaves 0 there."""
        count = len(self._array)
        if not count or not device.call_c("nvmlDeviceGetFieldValues", device.handle, count, self._array):
            return [None] * count
        masks = map(_MASKS.get, self._kinds.tolist())
        return [mask and value & mask for mask, value in zip(masks, self._values.tolist(), strict=True)]

    def read_timed(self, device: Device) -> tuple[float, list[int | None]]:
        """Returns the values and their monotonic time. The driver's stamp leaves out any wait for the GIL."""
        began_s, wall_s = time.monotonic(), time.time()
        values = self.read(device)
        ended_s = time.monotonic()
        stamped_s = self._times_us[len(values) // 2] / 1e6 - wall_s + began_s if values else 0
        return stamped_s if began_s <= stamped_s <= ended_s else (began_s + ended_s) / 2, values

    def modulus(self, index: int) -> int:
        """Returns the value at which this entry wraps."""
        return _MASKS[self._kinds[index]] + 1
