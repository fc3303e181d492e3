"""The node's CPU time, memory, memory limits and network counters, from /proc and /sys."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.confinement import parse_cgroups
from nvtop_py.collectors.source import Moment, Reading, Source
from nvtop_py.model import UNKNOWN
from nvtop_py.model.host import Adapter, CgroupMemory, HostLayout, HostSample
from nvtop_py.model.processes import ProcessLayout

ADAPTERS_EVERY_S = 60.0
_ARPHRD_ETHER = "1"  # IP over InfiniBand has another type, and its bytes are in the port's counters
# What the kernel cannot drop. Version 1 counts the cgroups below under other names than version 2 does.
_HELD_V1 = re.compile(r"^total_(?:rss|shmem) (\d+)", re.MULTILINE)
_HELD_V2 = re.compile(r"^(?:anon|shmem) (\d+)", re.MULTILINE)


def system_root() -> Path:
    """Gives where the node's /sys, /dev and /proc/driver are, for a container that mounts them elsewhere."""
    return Path(os.environ.get("NVTOP_PY_SYSTEM_ROOT") or "/")


def read_text(path: str | Path, limit: int = 4096) -> str:
    """Returns the start of a kernel file; empty if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, limit).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def host_memory() -> tuple[int | None, int | None]:
    """Returns bytes in all, and in use."""
    words = read_text("/proc/meminfo", 256).split()
    kib = dict(zip(words[::3], words[1::3], strict=False))
    if "MemTotal:" not in kib or "MemAvailable:" not in kib:
        return None, None
    total, available = int(kib["MemTotal:"]), int(kib["MemAvailable:"])
    return total << 10, (total - available) >> 10 << 20


def _kills_in(path: str | Path) -> int | None:
    found = re.search(r"^oom_kill (\d+)", read_text(path, 2**14), re.MULTILINE)
    return int(found[1]) if found else None


def _kills_of_cgroup(membership: bytes) -> int | None:
    """The kernel counts a kill in the victim's cgroup, whichever limit was reached."""
    own = cgroup_folders(membership, "memory")[0]
    return _kills_in(own / ("memory.oom_control" if _is_first_version(membership) else "memory.events"))


class KillCounter:
    """Counts the node's kills for memory, and tells which processes they cannot have hit."""

    def __init__(self) -> None:
        self._of_node: int | None = None
        self._of_cgroups: dict[bytes, int | None] = {}
        self._memberships: Mapping[int, bytes] = {}

    def read(self, memberships: Mapping[int, bytes]) -> tuple[int | None, tuple[int, ...]]:
        """Takes each process's /proc/PID/cgroup. Those that are spared may have ended since the last call."""
        of_node, before = _kills_in("/proc/vmstat"), self._of_cgroups
        rose = of_node != self._of_node
        # A process may have moved since then, and one that is ending shows no cgroup, or the root.
        places = [(pid, text) for pid, text in (*self._memberships.items(), *memberships.items()) if text]
        now = {
            text: _kills_of_cgroup(text) if rose or text not in before else before[text]
            for text in {text for _, text in places}
        }
        hit = {pid for pid, text in places if now[text] is None or now[text] != before.get(text, 0)}
        spared = {pid for pid, _ in places} - hit if rose and self._of_node is not None else set()
        self._of_node, self._of_cgroups, self._memberships = of_node, now, memberships
        return of_node, tuple(sorted(spared))


def cgroup_memory(memberships: Mapping[int, bytes], node_bytes: int) -> tuple[CgroupMemory, ...]:
    """Leaves out the processes that may take all of the node's memory."""
    tightest = {text: _tightest(text, node_bytes) for text in set(memberships.values()) if text}
    return tuple(
        CgroupMemory(pid, *found) for pid, text in memberships.items() if (found := tightest.get(text))
    )


def cgroup_folders(membership: bytes, controller: str) -> list[Path]:
    """Lists the folders of a process's cgroup and of those above, since any of them may hold a limit."""
    cgroups = parse_cgroups(proc_files.text_of(membership))
    top = system_root() / "sys/fs/cgroup" / (controller if controller in cgroups else "")
    path = PurePath(cgroups.get(controller, cgroups.get("", "")).lstrip("/"))
    return [top / folder for folder in (path, *path.parents)]


def _is_first_version(membership: bytes) -> bool:
    return "memory" in parse_cgroups(proc_files.text_of(membership))


def _tightest(membership: bytes, node_bytes: int) -> tuple[int, int] | None:
    """Returns the bytes held and the limit, of the cgroup with the least room: its own, or one above."""
    first_version = _is_first_version(membership)
    readings = (_reading(each, first_version, node_bytes) for each in cgroup_folders(membership, "memory"))
    return min(filter(None, readings), key=lambda reading: reading[1] - reading[0], default=None)


def _reading(folder: Path, first_version: bool, node_bytes: int) -> tuple[int, int] | None:
    limit = read_text(folder / ("memory.limit_in_bytes" if first_version else "memory.max"))
    if not limit.isdecimal() or int(limit) >= node_bytes:
        return None
    held = (_HELD_V1 if first_version else _HELD_V2).findall(read_text(folder / "memory.stat"))
    return (sum(map(int, held)), int(limit)) if held else None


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
    """Returns each adapter's counters for sent and received, and the bytes in one count."""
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


class HostSource(Source):
    def __init__(self) -> None:
        self._layout = HostLayout()
        self._files: dict[Adapter, tuple[str, str, int]] = {}
        self._adapters_due_s = float("-inf")
        self._core_ticks: dict[int, tuple[int, ...]] = {}
        self._processes: ProcessLayout | None = None
        self._kills = KillCounter()

    def read(self, tick: Moment) -> Reading:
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
        before, self._processes = self._processes, tick.layout.processes
        if not tick.tables and self._processes is before:
            return Reading(self._layout, HostSample(*totals))
        pids = [p.pid for p in self._processes.processes if p.resolved] if self._processes else []
        memberships = {pid: proc_files.read(pid, "cgroup") or b"" for pid in pids}
        kills, spared = self._kills.read(memberships)
        if not tick.tables:
            return Reading(self._layout, HostSample(*totals, oom_kills=kills, oom_spared=spared))
        cgroups = cgroup_memory(memberships, total_bytes or 2**62)
        load = tuple(map(float, read_text("/proc/loadavg").split()[:3]))
        return Reading(self._layout, HostSample(*totals, self._core_tenths(), load, cgroups, kills, spared))

    def _core_tenths(self) -> str:
        before, self._core_ticks = self._core_ticks, _core_ticks()
        cores = range(max(self._core_ticks, default=-1) + 1)
        return "".join(_tenth(before.get(core), self._core_ticks.get(core)) for core in cores)
