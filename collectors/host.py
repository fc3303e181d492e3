"""The node's CPU time, memory and network counters, from /proc and /sys."""

import os
from pathlib import Path

from nvtop_py.collectors.source import Reading, Tick
from nvtop_py.model import UNKNOWN
from nvtop_py.model.host import Adapter, HostLayout, HostSample

ADAPTERS_EVERY_S = 60.0
_ARPHRD_ETHER = "1"  # IP over InfiniBand has another type, and its bytes are in the port's counters


def system_root() -> Path:
    """Where the node's /sys, /dev and /proc/driver are, for a container that mounts them elsewhere."""
    return Path(os.environ.get("NVTOP_PY_SYSTEM_ROOT") or "/")


def read_text(path: str | Path, limit: int = 4096) -> str:
    """The start of a kernel file; empty if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, limit).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def host_memory() -> tuple[int | None, int | None]:
    """Bytes in all, and in use."""
    words = read_text("/proc/meminfo", 256).split()
    kib = dict(zip(words[::3], words[1::3], strict=False))
    if "MemTotal:" not in kib or "MemAvailable:" not in kib:
        return None, None
    total, available = int(kib["MemTotal:"]), int(kib["MemAvailable:"])
    return total << 10, (total - available) >> 10 << 20


def _busy_and_all(line: str) -> tuple[int, ...]:
    # The guest times that follow these eight are already part of user and nice.
    ticks = [int(word) for word in line.split()[1:9]]
    return (sum(ticks) - ticks[3] - ticks[4], sum(ticks)) if len(ticks) == 8 else ()


def _core_ticks() -> dict[int, tuple[int, ...]]:
    """Of the cores that are online."""
    lines = read_text("/proc/stat", 2**20).splitlines()[1:]
    return {int(line.split()[0][3:]): _busy_and_all(line) for line in lines if line.startswith("cpu")}


def _tenth(before: tuple[int, ...] | None, now: tuple[int, ...] | None) -> str:
    if not before or not now or now[1] <= before[1]:
        return "-"
    return str(min(max(10 * (now[0] - before[0]) // (now[1] - before[1]), 0), 9))


def _counter_files() -> dict[Adapter, tuple[str, str, int]]:
    """Each adapter's counters for sent and received, and the bytes in one count."""
    classes = system_root() / "sys/class"
    files = {}
    for port in sorted(classes.glob("infiniband/*/ports/*")):
        if "ACTIVE" not in read_text(port / "state"):
            continue
        # RDMA over Ethernet bypasses the network device, so only the port counts it. So does AWS's EFA.
        name = f"{port.parts[-3]}:{port.name}"
        if (port / "counters/port_xmit_data").exists():
            over_ethernet = read_text(port / "link_layer") == "Ethernet"
            adapter = Adapter(name, "ethernet" if over_ethernet else "infiniband")
            files[adapter] = (f"{port}/counters/port_xmit_data", f"{port}/counters/port_rcv_data", 4)
        elif (port / "hw_counters/tx_bytes").exists():
            files[Adapter(name, "ethernet")] = (
                f"{port}/hw_counters/tx_bytes",
                f"{port}/hw_counters/rx_bytes",
                1,
            )
    devices = [
        device
        for device in sorted(classes.glob("net/*"))
        if read_text(device / "type") == _ARPHRD_ETHER and read_text(device / "operstate") != "down"
    ]
    # Bonds, bridges and VLANs would count the same bytes again. A container has only virtual devices.
    for device in [device for device in devices if (device / "device").exists()] or devices:
        statistics = device / "statistics"
        files[Adapter(device.name, "ethernet")] = (f"{statistics}/tx_bytes", f"{statistics}/rx_bytes", 1)
    return files


class HostSource:
    def __init__(self) -> None:
        self._layout = HostLayout()
        self._files: dict[Adapter, tuple[str, str, int]] = {}
        self._adapters_due_s = float("-inf")
        self._core_ticks: dict[int, tuple[int, ...]] = {}

    def read(self, tick: Tick) -> Reading:
        total_bytes, used_bytes = host_memory()
        if tick.mono_s >= self._adapters_due_s:
            self._adapters_due_s = tick.mono_s + ADAPTERS_EVERY_S
            self._files = _counter_files()
            self._layout = HostLayout(os.cpu_count(), total_bytes, tuple(self._files))
        network_bytes = tuple(
            int(text) * unit_bytes % 2**63 if (text := read_text(path)).isdecimal() else UNKNOWN
            for *paths, unit_bytes in self._files.values()
            for path in paths
        )
        totals = _busy_and_all(read_text("/proc/stat", 256)), used_bytes, network_bytes
        if not tick.tables:
            return Reading(self._layout, HostSample(*totals))
        load = tuple(map(float, read_text("/proc/loadavg").split()[:3]))
        return Reading(self._layout, HostSample(*totals, core_tenths=self._core_tenths(), load=load))

    def _core_tenths(self) -> str:
        before, self._core_ticks = self._core_ticks, _core_ticks()
        cores = range(max(self._core_ticks, default=-1) + 1)
        return "".join(_tenth(before.get(core), self._core_ticks.get(core)) for core in cores)

    def close(self) -> None:
        pass
