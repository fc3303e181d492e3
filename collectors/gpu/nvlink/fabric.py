"""Whether a GPU has joined its NVSwitch fabric, and whether its links are set to a reduced bandwidth.

The structs are laid out here from nvml.h, because nvidia-ml-py before 13.615 has the fabric's wrong.
"""

import ctypes
from ctypes import c_ubyte, c_uint

from nvtop_py.collectors.gpu.device import Device
from nvtop_py.model.gpus import FabricState

_STATES: dict[int, FabricState] = {1: "not started", 2: "in progress", 3: "done"}
# Each fault is a value in a group of bits of the health mask: the first bit, how many, and the value.
_FAULTS = {
    (0, 2, 1): "bandwidth is degraded",
    (2, 2, 1): "a route is being recovered",
    (4, 2, 1): "a route is unhealthy",
    (6, 2, 1): "it is recovering from an access timeout",
    (12, 2, 2): "it is assigned to no partition",
    (14, 2, 2): "it has lost contact with the global Fabric Manager",
    (18, 3, 2): "its access to the fabric is limited",
    (18, 3, 3): "its access to the fabric is limited by links that an administrator has disabled",
}
# Bits 8 to 11 say what is wrong with the configuration; 0 is unknown, and 1 is nothing.
_WRONG_CONFIGURATIONS = {
    2: "wrong system GUID",
    3: "wrong chassis serial number",
    4: "no partition",
    5: "too few NVLinks",
    6: "incompatible GPU firmware",
    7: "invalid location",
    8: "invalid GPU state",
    9: "out of sync",
}
_BANDWIDTH_MODES = {1: "off", 2: "minimum", 3: "half", 4: "three quarters"}
_BY_LINK_COUNT = 5  # in a mode's lowest three bits; the bits above hold the count


class _FabricInfo(ctypes.Structure):
    """From driver 525."""

    _fields_ = (("cluster", c_ubyte * 16), ("status", c_uint), ("clique", c_uint), ("state", c_ubyte))


class _FabricInfoV2(ctypes.Structure):
    """From driver 550."""

    _fields_ = (("version", c_uint), ("info", _FabricInfo), ("health_mask", c_uint))


class _BandwidthMode(ctypes.Structure):
    _fields_ = (("version", c_uint), ("is_best", c_uint), ("mode", c_ubyte))


def read_fabric(device: Device) -> tuple[FabricState | None, tuple[str, ...]]:
    """Returns the state, and what the fabric reports as wrong."""
    answer = _FabricInfoV2(version=ctypes.sizeof(_FabricInfoV2) | 2 << 24)
    if not (
        device.call_c("nvmlDeviceGetGpuFabricInfoV", device.handle, ctypes.byref(answer))
        or device.call_c("nvmlDeviceGetGpuFabricInfo", device.handle, ctypes.byref(answer.info))
    ):
        return None, ()
    state = _STATES.get(answer.info.state)
    if state != "done":
        return state, ()
    mask = answer.health_mask
    faults = [fault for (bit, bits, value), fault in _FAULTS.items() if (mask >> bit) % 2**bits == value]
    if (code := mask >> 8 & 0xF) > 1:
        faults.append(f"it is misconfigured ({_WRONG_CONFIGURATIONS.get(code, f'code {code}')})")
    return "failed" if answer.info.status else "done", tuple(faults)


def read_bandwidth_mode(device: Device) -> str | None:
    """Gives None at full bandwidth. Blackwell has a mode for each GPU, and Hopper one for the whole node."""
    own = _BandwidthMode(version=ctypes.sizeof(_BandwidthMode) | 1 << 24)
    of_node = c_uint()
    if device.call_c("nvmlDeviceGetNvlinkBwMode", device.handle, ctypes.byref(own)):
        mode = 0 if own.is_best else own.mode
    else:
        mode = of_node.value if device.call_c("nvmlSystemGetNvlinkBwMode", ctypes.byref(of_node)) else 0
    if mode & 7 == _BY_LINK_COUNT:
        return f"{mode >> 3} links"
    return _BANDWIDTH_MODES.get(mode, f"mode {mode}") if mode else None
