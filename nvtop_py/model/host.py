"""The node around the GPUs: its CPUs, memory and network."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from nvtop_py.model import within, wrong_lengths

MAX_CORES = 8192  # as Linux has it
Network = Literal["infiniband", "ethernet"]


class Adapter(Struct, frozen=True, omit_defaults=True):
    name: str
    network: Network  # RDMA over Ethernet counts as Ethernet


class HostLayout(Struct, frozen=True, omit_defaults=True):
    cores: int | None = None
    memory_bytes: int | None = None
    adapters: tuple[Adapter, ...] = ()


class CgroupMemory(Struct, frozen=True, array_like=True):
    """The cgroup whose limit holds a process's memory down."""

    pid: int
    used_bytes: int  # by all of the cgroup, without the page cache, which the kernel can drop
    limit_bytes: int


class HostSample(Struct, frozen=True, omit_defaults=True):
    cpu_ticks: tuple[int, ...] = ()  # since boot, over all cores: busy, and busy or idle
    memory_used_bytes: int | None = None  # all but what the kernel could hand out without swapping
    network_bytes: tuple[int, ...] = ()  # per adapter: sent, received
    # Tables. A digit for each core is far cheaper to send and decode than its two counters.
    core_tenths: str = ""  # per core: the tenths of the time since the last table that it was busy, or "-"
    load: tuple[float, ...] = ()  # the load average over 1, 5 and 15 minutes
    cgroups: tuple[
        CgroupMemory, ...
    ] = ()  # of the listed processes that have a limit below the node's memory
    # How many processes the kernel has killed for memory since boot. It also comes when a process ends.
    oom_kills: int | None = None
    oom_spared: tuple[int, ...] = ()  # when that has risen: the pids whose own cgroup counted no kill

    def mismatches(self, layout: HostLayout) -> Iterator[str]:
        yield from wrong_lengths(self, network_bytes=2 * len(layout.adapters))
        if len(self.cpu_ticks) not in (0, 2):
            yield "cpu_ticks"
        if len(self.core_tenths) > MAX_CORES or self.core_tenths.strip("-0123456789"):
            yield "core_tenths"
        if self.load and (len(self.load) != 3 or not all(0 <= average < 1e9 for average in self.load)):
            yield "load"
        held = (amount for cgroup in self.cgroups for amount in (cgroup.used_bytes, cgroup.limit_bytes))
        if not within((*self.cpu_ticks, *self.network_bytes, self.memory_used_bytes or 0, *held), -1, 2**64):
            yield "a count out of range"
