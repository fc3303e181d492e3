"""The processes that hold one GPU, and its MIG instances."""

import ctypes
import struct
import time
from collections import deque
from typing import NamedTuple

import pynvml

from nvtop_py.collectors.gpu.device import Device
from nvtop_py.model.gpus import GpuUser, MigInstance

_NOT_AVAILABLE, _NO_INSTANCE = 2**64 - 1, 2**32 - 1
_PROCESS = struct.Struct("I4xQI")  # pid, memory, GPU instance
_SAMPLE = struct.Struct("I12xI12x")  # pid, SM use
_SAMPLES_SPAN_S = 5
_MIN_CONTEXT_BYTES = 64 * 2**20


class UserReading(NamedTuple):
    users: tuple[GpuUser, ...] = ()
    memory_bytes: tuple[int | None, ...] = ()
    busy_pct: tuple[int | None, ...] = ()


def process_entry_bytes(driver: str) -> int:
    """Drivers 535.43 to 535.86 lengthened the process struct without renaming its functions."""
    major, _, rest = driver.partition(".")
    minor = rest.partition(".")[0]
    return 32 if major == "535" and minor.isdecimal() and 43 <= int(minor) <= 86 else 24


class Users:
    def __init__(self, device: Device, driver: str) -> None:
        self.instances: tuple[MigInstance, ...] = ()
        self.instance_used_bytes: tuple[int | None, ...] = ()
        self._device = device
        self._entry_bytes = process_entry_bytes(driver)
        self._buffer = ctypes.create_string_buffer(128 * _SAMPLE.size)
        self._devices = [device]
        self._reading = UserReading()
        self._used_bytes: deque[int | None] = deque([None], maxlen=3)  # the GPU's, at the last ticks
        self._computing: list[int] = []
        self._others: dict[str, dict[int, tuple[int, int]]] = {}
        self._busy_pct: dict[int, int | None] = {}

    def read_instances(self, mig: bool) -> None:
        """In MIG mode only root may list the processes of the whole GPU, so each instance is asked."""
        device = self._device
        slots = range(device.get("MaxMigDeviceCount") or 0) if mig else ()
        parts = [Device(handle) for slot in slots if (handle := device.get("MigDeviceHandleByIndex", slot))]
        memories = [part.memory() for part in parts]
        self.instances = tuple(
            MigInstance(
                part.get("GpuInstanceId") or 0,
                part.get("UUID") or f"MIG-{index}",
                part.name().rpartition("MIG ")[2],
                getattr(part.get("Attributes"), "multiprocessorCount", None),
                memory and memory.total,
            )
            for index, (part, memory) in enumerate(zip(parts, memories, strict=True))
        )
        self.instance_used_bytes = tuple(memory and memory.used for memory in memories)
        self._devices = parts or [device]

    def read(self, tables: bool, busy_pct: int | None, used_bytes: int | None) -> UserReading:
        """Listing them is slow, and one that comes or goes changes the memory in use at about that time."""
        self._used_bytes.append(used_bytes)
        if tables or self.instances or used_bytes is None or len(set(self._used_bytes)) > 1:
            self._reading = self._list(tables, busy_pct, used_bytes)
        return self._reading

    def _list(self, tables: bool, busy_pct: int | None, used_bytes: int | None) -> UserReading:
        computing = self._processes("Compute")
        if tables or list(computing) != self._computing:
            self._computing = list(computing)
            self._others = {kind: self._processes(kind) for kind in ("Graphics", "MPSCompute")}
        mps = self._others.get("MPSCompute", {})
        held = dict(sorted((self._others.get("Graphics", {}) | mps | computing).items()))
        # Asking for each process's use costs 2 ms. An idle GPU has the answer, and so has one with a single
        # user, if that user's memory shows that no other is hidden in another container.
        unowned_bytes = used_bytes and used_bytes - sum(used for used, _ in held.values())
        alone = len(held) == 1 and unowned_bytes is not None and abs(unowned_bytes) < _MIN_CONTEXT_BYTES
        if tables:
            evident = not held or busy_pct == 0 or (alone and busy_pct is not None)
            self._busy_pct = dict.fromkeys(held, busy_pct) if evident else self._read_busy(list(held))
        users = (
            GpuUser(
                pid, pid not in computing and pid not in mps, pid in mps, None if at == _NO_INSTANCE else at
            )
            for pid, (_, at) in held.items()
        )
        memory = (None if used == _NOT_AVAILABLE else used for used, _ in held.values())
        return UserReading(tuple(users), tuple(memory), tuple(map(self._busy_pct.get, held)))

    def _processes(self, kind: str) -> dict[int, tuple[int, int]]:
        """Returns each pid's memory and GPU instance."""
        found = {}
        for device in self._devices:
            for version in ("v3", "v2"):
                count = self._fill(device, f"nvmlDeviceGet{kind}RunningProcesses_{version}")
                if device.status != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                    break
            for index in range(count):
                pid, used, instance = _PROCESS.unpack_from(self._buffer, index * self._entry_bytes)
                found[pid] = (used, instance)
        return found

    def _fill(self, device: Device, symbol: str, since_us: int | None = None) -> int:
        """Returns how many entries the call put in the buffer, which has room for the longest kind."""
        for _ in range(3):
            capacity = len(self._buffer) // _SAMPLE.size
            count = ctypes.c_uint(capacity)
            arguments = (
                (ctypes.byref(count), self._buffer)
                if since_us is None
                else (self._buffer, ctypes.byref(count), ctypes.c_ulonglong(since_us))
            )
            if device.call_c(symbol, device.handle, *arguments):
                return min(count.value, capacity)
            if device.status != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
                break
            self._buffer = ctypes.create_string_buffer(2 * max(count.value, capacity) * _SAMPLE.size)
        return 0

    def _read_busy(self, pids: list[int]) -> dict[int, int | None]:
        since_us = int((time.time() - _SAMPLES_SPAN_S) * 1e6)
        count = self._fill(self._device, "nvmlDeviceGetProcessUtilization", since_us)
        samples: dict[int, list[int]] = {}
        for pid, busy_pct in _SAMPLE.iter_unpack(self._buffer.raw[: count * _SAMPLE.size]):
            samples.setdefault(pid, []).append(busy_pct)
        # The driver leaves out a process that ran nothing, but also one that it cannot account for.
        accounted = any(pid in samples for pid in pids)
        busy: dict[int, int | None] = dict.fromkeys(pids, 0 if accounted else None)
        for pid, values in samples.items():
            sane = [value for value in values if value <= 100]  # some drivers report such as 37,100 %
            busy[pid] = round(sum(sane) / len(sane)) if sane else None
        return busy
