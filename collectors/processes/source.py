"""The processes that hold a GPU or are ranks."""

import os
from collections import Counter
from typing import NamedTuple

from msgspec import structs

from nvtop_py.collectors.host_name import this_host
from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.confinement import hides_processes
from nvtop_py.collectors.processes.found_jobs import FoundJobs
from nvtop_py.collectors.processes.job_evidence import Evidence, lone_job
from nvtop_py.collectors.processes.launchers import adopts_strangers
from nvtop_py.collectors.processes.live_process import LiveProcess
from nvtop_py.collectors.processes.rank_choice import RankChoice
from nvtop_py.collectors.processes.scan import ProcessScan
from nvtop_py.collectors.processes.self_report import SelfReports
from nvtop_py.collectors.source import Moment, Reading, Source
from nvtop_py.model import UNKNOWN
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.model.processes import USAGE, ProcessInfo, ProcessLayout, ProcessSample
from nvtop_py.model.ranks import RankLayout, base_job

_FIRST_PID_NAMESPACE = "4026531836"  # a constant of the kernel
_RELEASE_TIMEOUT_S = 10.0  # freeing a GPU takes an exiting process some seconds


class _Holding(NamedTuple):
    uuids: tuple[str, ...] = ()
    mps: bool = False


class ProcessSource(Source):
    def __init__(self) -> None:
        self._host = this_host()
        self._in_container = proc_files.read_namespace("self", "pid") != _FIRST_PID_NAMESPACE
        self._scan = ProcessScan()
        self._reports = SelfReports()
        self._choice = RankChoice()
        self._found = FoundJobs(self._host)
        self._communicators: set[LiveProcess] = set()
        self._ranks: RankLayout | None = None
        self._probed: dict[LiveProcess, Evidence] = {}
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

    def read(self, tick: Moment) -> Reading:
        changed = self._update_tracked(tick)
        if tick.layout.gpus is not self._gpus:
            self._gpus = tick.layout.gpus
            holdings = _holdings(self._gpus or GpuLayout())
            changed, self._holdings = changed or holdings != self._holdings, holdings
        if tick.layout.ranks is not self._ranks:
            self._ranks, before, self._probed = tick.layout.ranks, self._probed, self._probed_ranks(tick)
            changed = changed or self._probed != before
        tables = changed or tick.tables or any(process.young for process in self._listed)
        if tables:
            self._resolve_holders(tick.mono_s)
            self._choice.update(self._tracked.values(), self._on_gpu)
            if tick.tables or any(
                process.young for process in self._listed if process not in self._choice.ranks
            ):
                self._find_jobs()
            self._list(tick.users, measure_all=tick.tables)
        unknown = [UNKNOWN] * (len(self._layout.processes) - len(self._shown))
        cpu_ms = (*(process.cpu_ms for process in self._shown), *unknown)
        if not tables:
            return Reading(self._layout, ProcessSample(cpu_ms))
        usage = (*(value for process in self._shown for value in process.usage), *unknown * len(USAGE))
        states = "".join(process.stat.state for process in self._shown) + "?" * len(unknown)
        return Reading(self._layout, ProcessSample(cpu_ms, usage, states))

    def _update_tracked(self, tick: Moment) -> bool:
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
        if tick.tables:
            self._communicators.update(filter(None, map(self._track, self._scan.communicators())))
        for pid, report in self._reports.read_new(tick).items() if os.geteuid() else ():
            stat = proc_files.read_stat(pid)
            if stat and stat.start_ticks == report.start_ticks and proc_files.read(pid, "environ", 1) is None:
                self._tracked[pid] = LiveProcess(pid, stat, self._host, report)
                new.append(pid)
        return bool(stale or new)

    def _probed_ranks(self, tick: Moment) -> dict[LiveProcess, Evidence]:
        """A probe knows the job and the number of a rank that no launcher has named."""
        return {
            process: Evidence(base_job(info.job), info.rank, info.size, certain=True)
            for info in (tick.layout.ranks.ranks if tick.layout.ranks else ())
            if info.source in ("probe", "nccl")
            and (info.size or 0) > 1
            and (process := self._track(info.pid))
            if process.stat.start_ticks == info.start_ticks
            and not (process.belongs.certain and process.belongs.rank is not None)
        }

    def _find_jobs(self) -> None:
        ranks = {process for process in self._choice.ranks if process.belongs.certain}
        self._communicators.intersection_update(self._tracked.values())
        loose = {*self._communicators, *(self._tracked[pid] for pid in self._on_gpu)} - ranks
        self._found.update(loose, ranks, self._on_gpu)

    def _jobs(
        self, processes: set[LiveProcess], found: dict[LiveProcess, Evidence]
    ) -> dict[LiveProcess, Evidence]:
        """Those who only share a `run` or a Slurm step with a job that was found there are not part of it."""
        ranks, taken = set(self._choice.ranks), {evidence.job for evidence in found.values()}
        jobs = {}
        for process in processes - found.keys():
            own = process.belongs if process in ranks else process.belongs._replace(rank=None)
            jobs[process] = (
                Evidence(lone_job(self._host, process.pid)) if own.job in taken and not own.certain else own
            )
        lone = [p for p, own in jobs.items() if own.job == lone_job(self._host, p.pid) and p.ancestors]
        siblings = Counter(process.stat.parent for process in lone)
        for process in lone:
            job, before = f"parent:{self._host}:{process.stat.parent}", self._listed.get(process)
            has_siblings = siblings[process.stat.parent] > 1 and not adopts_strangers(*process.ancestors[0])
            if has_siblings or (before and before.job == job):
                jobs[process] = Evidence(job)
        return jobs | found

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
        found = {
            p: own for p, own in (self._found.members | self._probed).items() if self._tracked.get(p.pid) is p
        }
        runs = {process.run for process in found}
        mains = (process for process in self._choice.mains if process.run not in runs)
        # A host's pid that is also one of ours stays the driver's: a layout has each pid once.
        wanted = {*self._choice.ranks, *found, *mains, *(self._tracked[pid] for pid in self._on_gpu)}
        jobs = self._jobs(wanted, found)
        listed: dict[LiveProcess, ProcessInfo] = {}
        for process in sorted(wanted, key=lambda process: process.pid):
            if process.pid in self._unresolved:
                continue
            before = self._listed.get(process)
            if before is None or measure_all or process.young:
                process.measure()
            listed[process] = self._updated(before or process.describe(), process, jobs[process])
        self._listed = listed
        self._shown = [process for process, info in listed.items() if not users or info.user in users]
        unresolved = () if users else map(self._unresolved_info, sorted(self._unresolved))
        layout = ProcessLayout((*map(listed.__getitem__, self._shown), *unresolved))
        if layout != self._layout:
            self._layout = layout

    def _updated(self, info: ProcessInfo, process: LiveProcess, evidence: Evidence) -> ProcessInfo:
        holding = self._holdings.get(process.pid, _Holding())
        return structs.replace(
            info,
            command=info.command if process.command[:1] == info.command[:1] else process.shown_command(),
            job=evidence.job,
            job_certain=evidence.certain,
            rank=evidence.rank,
            size=evidence.size,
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
            pid,
            resolved=False,
            exited=pid in self._exited,
            # Its CPU clock still answers where /proc hides a process.
            hidden=hides_processes() and proc_files.read_cpu_ms(pid) is not None,
            job=job,
            gpus_held=holding.uuids,
            mps=holding.mps,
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
