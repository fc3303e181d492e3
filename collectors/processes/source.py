"""The processes that hold a GPU or are ranks."""

import os
from typing import NamedTuple

from msgspec import structs

from nvtop_py.collectors.host_name import this_host
from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.job_evidence import lone_job
from nvtop_py.collectors.processes.live_process import LiveProcess
from nvtop_py.collectors.processes.rank_choice import RankChoice
from nvtop_py.collectors.processes.scan import ProcessScan
from nvtop_py.collectors.source import Reading, Tick
from nvtop_py.model import UNKNOWN
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.model.processes import USAGE, ProcessInfo, ProcessLayout, ProcessSample

_FIRST_PID_NAMESPACE = "4026531836"  # a constant of the kernel
_RELEASE_TIMEOUT_S = 10.0  # freeing a GPU takes an exiting process some seconds


class _Holding(NamedTuple):
    uuids: tuple[str, ...] = ()
    mps: bool = False


class ProcessSource:
    def __init__(self) -> None:
        self._host = this_host()
        self._in_container = proc_files.read_namespace("self", "pid") != _FIRST_PID_NAMESPACE
        self._scan = ProcessScan()
        self._choice = RankChoice()
        self._tracked: dict[int, LiveProcess] = {}
        self._listed: dict[LiveProcess, ProcessInfo] = {}
        self._shown: list[LiveProcess] = []  # those of the chosen users
        self._gpus: GpuLayout | None = None
        self._holdings: dict[int, _Holding] = {}  # by the driver's pids
        self._on_gpu: set[int] = set()  # by ours
        self._unresolved: set[int] = set()
        self._ended_s: dict[int, float] = {}  # when we saw each end, while the driver still lists it
        self._exited: set[int] = set()  # the unresolved pids that are known to have ended
        self._unnamed: set[int] = set()  # in a container: on a GPU, but known to the driver by another pid
        self._layout = ProcessLayout()

    def read(self, tick: Tick) -> Reading:
        changed = self._update_tracked(tick)
        if tick.layout.gpus is not self._gpus:
            self._gpus = tick.layout.gpus
            holdings = _holdings(self._gpus or GpuLayout())
            changed, self._holdings = changed or holdings != self._holdings, holdings
        tables = changed or tick.tables or any(process.young for process in self._listed)
        if tables:
            self._resolve_holders(tick.mono_s)
            self._choice.update(self._tracked.values(), self._on_gpu)
            self._list(tick.users, measure_all=tick.tables)
        unknown = [UNKNOWN] * (len(self._layout.processes) - len(self._shown))
        cpu_ms = (*(process.cpu_ms for process in self._shown), *unknown)
        if not tables:
            return Reading(self._layout, ProcessSample(cpu_ms))
        usage = (*(value for process in self._shown for value in process.usage), *unknown * len(USAGE))
        states = "".join(process.stat.state for process in self._shown) + "?" * len(unknown)
        return Reading(self._layout, ProcessSample(cpu_ms, usage, states))

    def close(self) -> None:
        pass

    def _update_tracked(self, tick: Tick) -> bool:
        """Track new processes and drop ended ones. True if there were any."""
        candidates = self._scan.candidates(thorough=tick.tables)
        checked = {*self._choice.undecided, *filter(None, map(self._tracked.get, candidates))}
        checked.update(process for process in self._listed if tick.tables or process.young)
        stale = {
            p.pid
            for p in self._tracked.values()
            if not (p.refresh() if p in checked else p.refresh_cpu_time())
        }
        for pid in stale:
            before, after = self._tracked.pop(pid), self._track(pid)
            if after is None or after.stat.start_ticks != before.stat.start_ticks:
                self._ended_s[pid] = tick.mono_s
        new = [pid for pid in candidates if pid not in self._tracked and self._track(pid)]
        return bool(stale or new)

    def _track(self, pid: int) -> LiveProcess | None:
        if pid not in self._tracked and pid != os.getpid() and (stat := proc_files.read_stat(pid)):
            self._tracked[pid] = LiveProcess(pid, stat, self._host)
        return self._tracked.get(pid)

    def _resolve_holders(self, now_s: float) -> None:
        """In a container the driver gives the host's pids, which here mean no process or a different one."""
        self._ended_s = {pid: at_s for pid, at_s in self._ended_s.items() if pid in self._holdings}
        self._on_gpu = set()
        for pid in self._holdings:
            process = self._track(pid)
            if process and (not (self._in_container or pid in self._ended_s) or _may_use_a_gpu(process)):
                self._on_gpu.add(pid)
        exiting = {pid for pid, at_s in self._ended_s.items() if now_s - at_s < _RELEASE_TIMEOUT_S}
        unresolved = self._holdings.keys() - self._on_gpu - exiting
        self._exited = {
            pid
            for pid in unresolved
            if pid in self._ended_s or proc_files.has_exited(pid, self._in_container)
        }
        if self._in_container and unresolved != self._unresolved:
            users = {
                pid for pid in proc_files.list_pids() if "cuda" in (proc_files.read_libraries(pid) or ())
            }
            # A forked child has its parent's libraries, but cannot use its GPU.
            self._unnamed = {
                pid for pid in (users if unresolved - self._exited else ())
                if (process := self._track(pid)) and not self._forked_from(process, users)
            }  # fmt: skip
        self._unresolved = unresolved
        self._unnamed.intersection_update(self._tracked)
        self._on_gpu |= self._unnamed

    def _forked_from(self, process: LiveProcess, parents: set[int]) -> bool:
        return process.stat.parent in parents and process.command == proc_files.read_command(
            process.stat.parent
        )

    def _list(self, users: tuple[str, ...], measure_all: bool) -> None:
        ranks = set(self._choice.ranks)
        # A host's pid that is also one of ours stays the driver's: a layout has each pid once.
        wanted = {*ranks, *self._choice.mains, *(self._tracked[pid] for pid in self._on_gpu)}
        listed: dict[LiveProcess, ProcessInfo] = {}
        for process in sorted(wanted, key=lambda process: process.pid):
            if process.pid in self._unresolved:
                continue
            before = self._listed.get(process)
            if before is None or measure_all or process.young:
                process.measure()
            listed[process] = self._updated(before or process.describe(), process, process in ranks)
        self._listed = listed
        self._shown = [process for process, info in listed.items() if not users or info.user in users]
        unresolved = () if users else map(self._unresolved_info, sorted(self._unresolved))
        layout = ProcessLayout((*map(listed.__getitem__, self._shown), *unresolved))
        if layout != self._layout:
            self._layout = layout

    def _updated(self, info: ProcessInfo, process: LiveProcess, is_rank: bool) -> ProcessInfo:
        holding = self._holdings.get(process.pid, _Holding())
        return structs.replace(
            info,
            rank=process.evidence.rank if is_rank and process.evidence else None,
            cores=process.cores() or info.cores,
            libraries=info.libraries if process.libraries is None else process.libraries,
            ucx_files=process.ucx_files,
            gpus_held=tuple(dict.fromkeys((*info.gpus_held, *holding.uuids))),
            mps=info.mps or holding.mps,
        )

    def _unresolved_info(self, pid: int) -> ProcessInfo:
        holding = self._holdings[pid]
        job = lone_job(self._host, pid)
        return ProcessInfo(
            pid, resolved=False, exited=pid in self._exited, job=job, gpus_held=holding.uuids, mps=holding.mps
        )


def _holdings(layout: GpuLayout) -> dict[int, _Holding]:
    holdings: dict[int, _Holding] = {}
    for gpu in layout.gpus:
        for user in gpu.users:
            uuids, mps = holdings.get(user.pid, _Holding())
            holdings[user.pid] = _Holding((*uuids, gpu.uuid), mps or user.mps or gpu.mps)
    return holdings


def _may_use_a_gpu(process: LiveProcess) -> bool:
    process.measure()
    return "cuda" in (process.libraries or ()) or bool(process.evidence and process.evidence.rank is not None)
