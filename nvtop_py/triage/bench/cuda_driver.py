"""The part of CUDA's driver API that copying needs. It needs no toolkit: libcuda comes with the driver."""

import ctypes
import uuid
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_void_p
from typing import Any

from nvtop_py.core.errors import UserError

_Context, _Address = c_void_p, c_ulonglong
# The names without _v2 are still exported, but take 32-bit addresses and sizes.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDeviceCanAccessPeer": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(_Context), c_int),
    "cuCtxSetCurrent": (_Context,),
    "cuCtxSynchronize": (),
    "cuCtxEnablePeerAccess": (_Context, c_uint),
    "cuCtxDisablePeerAccess": (_Context,),
    "cuMemAlloc_v2": (POINTER(_Address), c_size_t),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemsetD8_v2": (_Address, c_ubyte, c_size_t),
    "cuMemcpyHtoD_v2": (_Address, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, _Address, c_size_t),
    "cuMemcpyPeer": (_Address, _Context, _Address, _Context, c_size_t),
}
CHECKED_BYTES = 1024  # at each end of a copy
_PORTABLE = 1  # pinned for every context, not only the current one
_FIXES = {
    2: "try a smaller --size",
    34: "that libcuda is the toolkit's stub: take its folder out of LD_LIBRARY_PATH",
    46: "the GPU is in exclusive mode and taken",
    100: "check CUDA_VISIBLE_DEVICES",
    802: "start Fabric Manager: systemctl start nvidia-fabricmanager",
    803: "libcuda and the kernel module differ in version: reboot, or reload the module",
}


class Cuda:
    """Memory and contexts are not freed, since the process exits right after the benchmark."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
            for name, arguments in SIGNATURES.items():
                getattr(self._library, name).argtypes = arguments
        except OSError as error:
            raise UserError(
                f"cannot load the CUDA driver ({error}); install the driver's libraries, "
                "or give the container the driver capability 'compute'"
            ) from None
        except AttributeError:
            raise UserError(f"this CUDA driver has no {name}; bench gpu needs driver 470 or later") from None
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            said = (text.value or b"unknown error").decode(errors="replace")
            fix = _FIXES.get(status, "see dmesg and 'nvtop-py status --check'")
            raise UserError(f"{name} failed with CUDA error {status} ({said}); {fix}")

    def query(self, kind: Any, name: str, *arguments: object) -> int:
        """Call a function that returns its result through its first argument."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return int(result.value or 0)

    def devices(self) -> dict[str, int]:
        """Returns the devices by UUID as NVML spells it, since the two number their GPUs differently."""
        devices = {}
        for ordinal in range(self.query(c_int, "cuDeviceGetCount")):
            device, identity = self.query(c_int, "cuDeviceGet", ordinal), ctypes.create_string_buffer(16)
            self.call("cuDeviceGetUuid_v2", identity, device)
            devices[f"GPU-{uuid.UUID(bytes=identity.raw)}"] = device
        return devices

    def pinned(self, size_bytes: int) -> int:
        """Returns the address of host memory that a GPU can reach directly. Some context must be current."""
        return self.query(c_void_p, "cuMemHostAlloc", size_bytes, _PORTABLE)


class GpuBuffer:
    """Memory on one GPU, and the copies from and to it. Each is finished when it returns."""

    def __init__(self, cuda: Cuda, device: int, size_bytes: int) -> None:
        self._cuda, self._device, self._size_bytes = cuda, device, size_bytes
        self._context = cuda.query(_Context, "cuDevicePrimaryCtxRetain", device)
        cuda.call("cuCtxSetCurrent", self._context)
        self._address = cuda.query(_Address, "cuMemAlloc_v2", size_bytes)

    def _do(self, name: str, *arguments: object) -> None:
        self._cuda.call("cuCtxSetCurrent", self._context)
        self._cuda.call(name, *arguments)
        self._cuda.call("cuCtxSynchronize")

    def fill(self, byte: int) -> None:
        self._do("cuMemsetD8_v2", self._address, byte, self._size_bytes)

    def ends(self) -> bytes:
        """Reads the first and the last bytes, which are too few to show in any counter."""
        found, both = ctypes.create_string_buffer(CHECKED_BYTES), b""
        for offset in (0, self._size_bytes - CHECKED_BYTES):
            self._do("cuMemcpyDtoH_v2", found, self._address + offset, CHECKED_BYTES)
            both += found.raw
        return both

    def copy_from_host(self, address: int) -> None:
        self._do("cuMemcpyHtoD_v2", self._address, address, self._size_bytes)

    def copy_to_host(self, address: int) -> None:
        self._do("cuMemcpyDtoH_v2", address, self._address, self._size_bytes)

    def copy_to(self, peer: "GpuBuffer") -> None:
        self._do("cuMemcpyPeer", peer._address, peer._context, self._address, self._context, self._size_bytes)
        peer._do("cuCtxSynchronize")  # a copy through the host ends on the receiving GPU

    def can_access(self, peer: "GpuBuffer") -> bool:
        return bool(self._cuda.query(c_int, "cuDeviceCanAccessPeer", self._device, peer._device))

    def enable_peer_access(self, peer: "GpuBuffer") -> None:
        self._do("cuCtxEnablePeerAccess", peer._context, 0)

    def disable_peer_access(self, peer: "GpuBuffer") -> None:
        """Without a switch a GPU can have only eight peers at a time."""
        self._do("cuCtxDisablePeerAccess", peer._context)
