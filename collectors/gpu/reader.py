"""Everything that NVML says about one GPU. One thread at a time runs it."""

import ctypes
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pynvml
from msgspec import structs

from nvtop_py.collectors.gpu import gauges
from nvtop_py.collectors.gpu.device import Device, Fields, GpuLost, handle_address
from nvtop_py.collectors.gpu.gpm import Gpm, has_gpm
from nvtop_py.collectors.gpu.health import Faults
from nvtop_py.collectors.gpu.nvlink.fabric import read_bandwidth_mode, read_fabric
from nvtop_py.collectors.gpu.nvlink.links import LinkReading, Links
from nvtop_py.collectors.gpu.users import UserReading, Users
from nvtop_py.collectors.host import host_memory
from nvtop_py.model.gpus import NEEDS_DCGM, NO_UUID, PROFILED, GpuInfo

_C2C_LINK_COUNT = 170
_UNIFIED = re.compile(r"\b(GB10|Thor|Orin)\b")  # these report no memory, or figures that mean nothing
_XIDS_PER_TICK = 16


class Xid(NamedTuple):
    handle: int | None  # of the GPU that the driver names, which need not be the one that was asked
    code: int


class GpuReading(NamedTuple):
    """Only `info` and `xids` for a GPU that is lost, hidden or not chosen."""

    info: GpuInfo
    values: dict[str, Any] = {}  # noqa: RUF012  gauges and counters, by name
    links: LinkReading | None = None
    users: UserReading = UserReading()
    mig_used_bytes: tuple[int | None, ...] = ()
    xids: tuple[Xid, ...] = ()


def unidentified(index: int) -> GpuInfo:
    return GpuInfo(index, f"{NO_UUID}{index}", "NVIDIA GPU")


def _cores_per_sm(capability: tuple[int, int]) -> int:
    return 64 if capability[0] == 7 or capability in ((6, 0), (8, 0)) else 192 if capability[0] < 5 else 128


class GpuReader:
    def __init__(self, index: int, driver: str, gpm: bool, chosen: Callable[[GpuInfo], bool]) -> None:
        self.device = Device()
        self.info = unidentified(index)
        self.hidden = False  # the driver lists it, but a cgroup or file mode keeps it from us
        self._driver, self._use_gpm, self._chosen = driver, gpm, chosen
        self._described = False
        self._events: Any = None
        self._event = pynvml.c_nvmlEventData_t()

    def read(self, tables: bool) -> GpuReading:
        xids = self._read_xids()
        try:
            first = not self._described
            if first and not (self._identify() and self._chosen(self.info)):
                return GpuReading(self.info)
            if first:
                self._describe()
            return self._measure(tables or first, first, bool(xids))._replace(xids=xids)
        except GpuLost as lost:
            return GpuReading(structs.replace(self.info, error=str(lost)), xids=xids)

    def _identify(self) -> bool:
        device = self.device
        device.handle = device.call("DeviceGetHandleByIndex", self.info.index)
        self.hidden = device.status == pynvml.NVML_ERROR_NO_PERMISSION
        if self.hidden:
            return False
        uuid = device.handle and device.get("UUID")
        if not uuid:
            raise GpuLost(f"cannot be opened: {device.reason}")
        self.info = GpuInfo(self.info.index, uuid, device.name(), device.pci() or "")
        return True

    def _describe(self) -> None:
        """Read the properties that never change."""
        device = self.device
        capability, cores = device.get("CudaComputeCapability"), device.get("NumGpuCores")
        memory = device.memory()
        unified = device.status == pynvml.NVML_ERROR_NOT_SUPPORTED or bool(_UNIFIED.search(self.info.name))
        c2c = bool(Fields([(_C2C_LINK_COUNT, 0)]).read(device)[0])
        self._gpm = Gpm(device, c2c) if self._use_gpm and has_gpm(device) else None
        self._links = Links(device, self._gpm, self._driver)
        self._users = Users(device, self._driver)
        self._energy = gauges.Energy(device)
        self._faults = Faults(device)
        self._values: dict[str, Any] = {}
        self._missing: dict[str, str] = {}
        self._unsupported: set[gauges.Query] = {gauges.MEMORY} if unified else set()
        if not self._gpm:
            switched_off = not self._use_gpm and (capability or (9, 0)) >= (9, 0)
            reason = "GPM is switched off (--no-gpm)" if switched_off else NEEDS_DCGM
            self._missing = dict.fromkeys(PROFILED, reason)
            if c2c:
                self._missing |= {f"c2c_{way}_bytes_per_s": "only GPM measures it" for way in ("tx", "rx")}
        self.info = structs.replace(
            self.info,
            sm_count=cores // _cores_per_sm(capability) if cores and capability else None,
            compute_capability=capability,
            memory_bytes=host_memory()[0] if unified else memory and memory.total,
            minor=device.get("MinorNumber"),
            sm_source="gpm" if self._gpm else None,
            unified_memory=unified,
            max_sm_clock_mhz=device.get("MaxClockInfo", pynvml.NVML_CLOCK_SM),
            slowdown_temperature_c=device.get("TemperatureThreshold", 1),
            pcie_max_generation=device.get("MaxPcieLinkGeneration"),
            pcie_max_width=device.get("MaxPcieLinkWidth"),
            pcie_sampled=not self._gpm,
            c2c=c2c,
        )
        self._events = self._events or device.call("EventSetCreate")
        if self._events:
            device.call(
                "DeviceRegisterEvents", device.handle, pynvml.nvmlEventTypeXidCriticalError, self._events
            )
        self._described = True

    def _measure(self, tables: bool, first: bool, after_xid: bool) -> GpuReading:
        if tables:
            self._read_settings()
        # GPM and the links go first and together, so that their times are the tick's.
        profiled = self._gpm.read() if self._gpm else {}
        links = self._links.read(tables)
        if not self._run_queries(gauges.EVERY_TICK) and not self.device.unsupported:
            raise GpuLost(f"fails every call: {self.device.reason}")
        if tables:
            self._run_queries(gauges.WITH_TABLES)
        if not self._gpm and not first:  # they would hold up the first frame
            self._run_queries(gauges.PCIE_RATES)
        self._values["energy_j"] = self._energy.read_j(self._values.get("power_w"))
        if self.info.unified_memory:
            self._values["memory_used_bytes"] = host_memory()[1]
        elif self._only_instances_answer:
            self._take_memory_of_instances()
        users = self._users.read(tables, self._values.get("busy_pct"), self._values.get("memory_used_bytes"))
        # The InfoROM is in flash memory. Reading that must hold up neither the first frame nor a job.
        may_read_flash = not (first or users.users or self._values.get("busy_pct"))
        faults = self._faults.read(self._values.get("temperature_c"), after_xid, may_read_flash)
        missing = dict(self._missing)
        if self._gpm:
            lacking = self._gpm.gauges if self._gpm.problem else [n for n in profiled if profiled[n] is None]
            missing |= dict.fromkeys(lacking, self._gpm.problem or "GPM does not measure it on this GPU")
        info = structs.replace(
            self.info,
            links=self._links.infos,
            link_counter=self._links.counter,
            link_note=self._links.note,
            users=users.users,
            missing=missing,
            faults=faults,
        )
        self.info = self.info if info == self.info else info
        return GpuReading(self.info, self._values | profiled, links, users, self._users.instance_used_bytes)

    @property
    def _only_instances_answer(self) -> bool:
        """A container with a MIG instance may not ask for the memory of the whole GPU."""
        return bool(self.info.mig_instances) and gauges.MEMORY in self._unsupported

    def _take_memory_of_instances(self) -> None:
        # The compute instances of one GPU instance share its memory, so each id counts once.
        parts = zip(self.info.mig_instances, self._users.instance_used_bytes, strict=True)
        memories = {part.id: (part.memory_bytes, used or 0) for part, used in parts if part.memory_bytes}
        if memories:
            total_bytes, self._values["memory_used_bytes"] = map(sum, zip(*memories.values(), strict=True))
            self.info = structs.replace(self.info, memory_bytes=total_bytes)
            self._missing.pop("memory_used_bytes", None)

    def _run_queries(self, queries: Iterable[gauges.Query]) -> bool:
        """Returns False if every query that the GPU supports failed."""
        outcomes = []
        for query in queries:
            if query in self._unsupported:
                continue
            answer = query.call(self.device)
            outcomes.append(answer is not None)
            if answer is not None:
                self._values.update(zip(query.names, query.values(answer), strict=True))
                for name in query.names:
                    self._missing.pop(name, None)
                continue
            in_mig = self.info.mig and self.device.unsupported and query.names != ("fan_pct",)
            reason = "the driver does not report it in MIG mode" if in_mig else self.device.reason
            self._values.update(dict.fromkeys(query.names))
            self._missing.update(dict.fromkeys(query.names, reason))
            if self.device.unsupported:
                self._unsupported.add(query)
        return any(outcomes) or not outcomes

    def _read_settings(self) -> None:
        """Read the settings that an administrator can change while we run."""
        limit_mw = self.device.get("EnforcedPowerLimit")
        # The mode cannot change under a process, and asking is slow.
        mode = (self.info.mig,) if self.info.users else self.device.get("MigMode")
        mig = bool(mode and mode[0])
        if mig != self.info.mig:
            self._unsupported &= {gauges.MEMORY} if self.info.unified_memory else set()
        self._users.read_instances(mig)
        fabric, fabric_faults = read_fabric(self.device) if self._links.infos else (None, ())
        self.info = structs.replace(
            self.info,
            mig=mig,
            mig_instances=self._users.instances,
            power_limit_w=limit_mw / 1000 if limit_mw else None,
            fabric=fabric,
            fabric_faults=fabric_faults,
            link_bandwidth_mode=read_bandwidth_mode(self.device) if self._links.infos else None,
        )

    def _read_xids(self) -> tuple[Xid, ...]:
        xids: list[Xid] = []
        try:
            while (
                self._events
                and len(xids) < _XIDS_PER_TICK
                and self.device.call_c("nvmlEventSetWait_v2", self._events, ctypes.byref(self._event), 0)
            ):
                xids.append(Xid(handle_address(self._event.device), self._event.eventData))
        except GpuLost:
            pass  # the calls that follow say so
        return tuple(xids)
