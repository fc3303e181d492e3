"""One tracked process, and what is read of it once, every tick, and with the tables."""

import functools
import os
import pwd
import re
import time
from itertools import chain
from typing import TYPE_CHECKING

from msgspec import structs

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.confinement import Confinement, read_confinement
from nvtop_py.collectors.processes.job_evidence import (
    RUN_VARIABLE,
    Evidence,
    hydra_job,
    job_evidence,
    lone_job,
    rank_from_local,
)
from nvtop_py.collectors.processes.launchers import MPI_LAUNCHERS
from nvtop_py.collectors.processes.proc_files import Stat
from nvtop_py.collectors.processes.settings import (
    host_name_of,
    nccl_files,
    probe_state,
    tuning_of,
    ucx_files,
    unless_own_host,
    unread_probe_folder,
)
from nvtop_py.model import UNKNOWN
from nvtop_py.model.processes import USAGE, ProcessInfo
from nvtop_py.model.programs import program_name
from nvtop_py.model.secrets import without_secrets

if TYPE_CHECKING:
    from nvtop_py.collectors.processes.self_report import SelfReport

_MAX_ANCESTORS = 12
_YOUNG_S = 10.0


class LiveProcess:
    """One program in one process. After an exec, `refresh` returns False as it does after an exit."""

    def __init__(self, pid: int, stat: Stat, host: str, report: "SelfReport | None" = None) -> None:
        """A `report` stands in for what may not be read of the process."""
        self.pid = pid
        self._report = report
        self.stat = stat
        self.cpu_ms = proc_files.read_cpu_ms(pid) or stat.cpu_ms
        self.command = proc_files.read_command(pid)
        environment = proc_files.read(pid, "environ")
        # During an exec the kernel gives both short or empty. Some sandboxes never set `loaded`.
        after = proc_files.read_stat(pid)
        self._read_during_exec = (
            after is None
            or after.image != stat.image
            or (not after.loaded and (not self.command or environment == b""))
        )
        self.ancestors = _ancestors(stat)
        self.libraries: tuple[str, ...] | None = None
        self.ucx_files: dict[str, dict[str, str]] = {}
        self.usage: tuple[int, ...] = (UNKNOWN,) * len(USAGE)
        self._host = host
        self._young_until_s = time.monotonic() + _YOUNG_S - self.age_s
        self._environment = None if self._read_during_exec else proc_files.parse_environment(environment)
        self._environment = report.environment if report else self._environment
        self._settings_from: int | None = None
        if proc_files.is_overwritten(environment) and not self._read_during_exec:
            self._settings_from, self._environment = self._inherited_environment()
        self._status: proc_files.ProcStatus | None = None
        self.run = (self._environment or {}).get(RUN_VARIABLE)
        self.evidence = job_evidence(self._environment or {}, self._hydra_proxy(), self.network_scope)
        if self._settings_from and not (self.evidence and self.evidence.certain):
            self.evidence = self._launcher_evidence() or self.evidence

    @functools.cached_property
    def belongs(self) -> Evidence:
        """Returns its job, as far as its environment, its ancestors and its cgroup tell."""
        if evidence := self.evidence or self._launcher_evidence():
            return evidence
        confinement = self._confinement
        if confinement.slurm_job:
            step = f".{confinement.slurm_step}" if confinement.slurm_step else ""
            return Evidence(f"slurm:{confinement.slurm_job}{step}")
        container = confinement.container
        return Evidence(f"{container}@{self._host}" if container else lone_job(self._host, self.pid))

    @functools.cached_property
    def _confinement(self) -> Confinement:
        return read_confinement(
            self.pid, self._environment or {}, " ".join(self._command_above("slurmstepd"))
        )

    def rank_on_node(self, on_node: int) -> int | None:
        return None if self._settings_from else rank_from_local(self._environment or {}, on_node)

    @property
    def age_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.stat.start_ticks / proc_files.TICKS_PER_S

    @property
    def young(self) -> bool:
        """It is still loading libraries and taking memory, and may end before the next tables."""
        return time.monotonic() < self._young_until_s

    def refresh(self) -> bool:
        """Read its CPU time; False if it has ended or become another program, or must be read anew."""
        # Of another user's process, an empty command is the only sign that it was read during an exec.
        if self._read_during_exec or (not self.command and proc_files.read_command(self.pid)):
            return False
        stat = proc_files.read_stat(self.pid)
        if stat is None or (stat.start_ticks, stat.image) != (self.stat.start_ticks, self.stat.image):
            return False
        if stat.name != self.stat.name:  # it has given itself a title
            self.command = proc_files.read_command(self.pid)
        self.stat = stat
        self.cpu_ms = max(self.cpu_ms, proc_files.read_cpu_ms(self.pid) or stat.cpu_ms)
        return True

    def refresh_cpu_time(self) -> bool:
        """A cheap `refresh`, which may miss an exec or a zombie."""
        cpu_ms = proc_files.read_cpu_ms(self.pid)
        if cpu_ms is None or cpu_ms < self.cpu_ms or self._read_during_exec:
            return self.refresh()
        self.cpu_ms = cpu_ms
        return True

    def measure(self) -> None:
        """Read its memory, threads and I/O. Libraries are slow to list, so only after a change."""
        status = proc_files.read_status(self.pid)
        if status is not None:
            if self._status is None or status.library_kib != self._status.library_kib:
                self.libraries = (
                    self._report.libraries if self._report else proc_files.read_libraries(self.pid)
                )
                if "ucx" in (self.libraries or ()):
                    self.ucx_files = ucx_files(self.pid, status.uid, self._environment or {})
            self._status = status
            self.usage = (*status.usage, *proc_files.read_io_bytes(self.pid))

    def cores(self) -> tuple[int, ...]:
        try:
            return tuple(sorted(os.sched_getaffinity(self.pid)))
        except OSError:
            return ()

    def describe(self) -> ProcessInfo:
        """Returns the facts that do not change while it runs. Call `measure` first."""
        environment = self._environment or {}
        readable = self._environment is not None
        uid = self._status.uid if self._status else UNKNOWN
        user, home = account(uid)
        confinement = self._confinement
        preloads = environment.get("LD_PRELOAD", "").replace(":", " ").split()
        injection = environment.get("CUDA_INJECTION64_PATH")
        cuda_probe = probe_state(self.pid, "cuda", preloads) if readable else None
        if cuda_probe in ("other", "absent"):
            cuda_probe = probe_state(self.pid, "cuda", [injection] if injection else [])
        info = ProcessInfo(
            pid=self.pid,
            start_ticks=self.stat.start_ticks,
            user=user,
            command=self.shown_command(),
            started_wall_s=round(time.time() - self.age_s, 2),
            ancestors=self.ancestors,
            inner_pid=self._status.inner_pid if self._status else None,
            run=self.run[:80] if self.run else None,
            tuning=tuning_of(environment.items()) if readable else None,
            nccl_files=nccl_files(self.pid, uid, environment, home) if readable else {},
            mpi_probe=probe_state(self.pid, "mpi", preloads) if readable else None,
            cuda_probe=cuda_probe,
            cuda_tool=os.path.basename(injection)[:80] if injection and cuda_probe == "other" else None,
            probe_folder=unread_probe_folder(environment, uid)
            if readable and not confinement.container
            else None,
            mps="CUDA_MPS_PIPE_DIRECTORY" in environment,
            cgroup=confinement.cgroup,
            gpus_allowed=confinement.gpus_allowed,
            ipc_namespace=confinement.ipc_namespace,
            pid_namespace=proc_files.read_namespace(self.pid, "pid"),
            host_name=host_name_of(self.pid, uid),
            shm_device=confinement.shm_device,
            container=confinement.container,
            slurm_job=confinement.slurm_job,
            slurm_cpus=int(cpus)
            if re.fullmatch("[0-9]{1,6}", cpus := environment.get("SLURM_CPUS_ON_NODE", ""))
            else None,
            program=self._parents_program(),
            settings_from=self._settings_from,
        )
        if (report := self._report) is None:
            return info
        return structs.replace(
            info,
            probe_folder=None,
            ipc_namespace=report.ipc_namespace,
            pid_namespace=report.pid_namespace,
            host_name=unless_own_host(report.host_name),
            shm_device=report.shm_device,
        )

    def shown_command(self) -> tuple[str, ...]:
        return without_secrets(self.command) or (self.stat.name,)

    def _parents_program(self) -> str:
        """The command of a process that multiprocessing has spawned names no script."""
        commands = chain([self.command], (proc_files.read_command(pid) for pid, _ in self.ancestors))
        script = next((each for each in commands if "from multiprocessing." not in " ".join(each[:5])), ())
        return "" if script is self.command else program_name(without_secrets(script))

    def _inherited_environment(self) -> tuple[int | None, dict[str, str] | None]:
        """Gives the nearest ancestor that has not overwritten its environment, and that environment."""
        for pid, _ in self.ancestors:
            if not proc_files.is_overwritten(data := proc_files.read(pid, "environ")):
                return (pid, proc_files.parse_environment(data)) if data else (None, None)
        return None, None

    @property
    def network_scope(self) -> str:
        """Each network namespace has its own loopback address, and so its own jobs at one port."""
        network = proc_files.read_namespace(self.pid, "net")
        return self._host if network in (None, _own_network()) else f"{self._host}/{network}"

    def _command_above(self, program: str) -> tuple[str, ...]:
        """Returns the command line of the nearest ancestor with this name."""
        pids = (pid for pid, name in self.ancestors if name == program)
        return next(map(proc_files.read_command, pids), ())

    def _hydra_proxy(self) -> tuple[str, ...]:
        return self._command_above("hydra_pmi_proxy")

    def _launcher_evidence(self) -> Evidence | None:
        """The job according to the process tree, which is readable even where the environment is not."""
        for pid, name in self.ancestors:
            if name in MPI_LAUNCHERS:
                job = hydra_job(self._hydra_proxy()) or f"{name}:{self._host}:{pid}"
                return Evidence(job, certain=True)
        return None


def _ancestors(stat: Stat) -> tuple[tuple[int, str], ...]:
    found: list[tuple[int, str]] = []
    pid = stat.parent
    while pid > 0 and len(found) < _MAX_ANCESTORS and (parent := proc_files.read_stat(pid)):
        found.append((pid, parent.name))
        pid = parent.parent
    return tuple(found)


@functools.cache
def _own_network() -> str | None:
    return proc_files.read_namespace("self", "net")


@functools.lru_cache(maxsize=1024)
def account(uid: int) -> tuple[str, str]:
    """Name and home. A look-up may go to a directory server."""
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return "" if uid < 0 else str(uid), ""
    return proc_files.text_of(os.fsencode(entry.pw_name)), proc_files.text_of(os.fsencode(entry.pw_dir))
