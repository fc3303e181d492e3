"""The processes that hold a GPU or are ranks, with their job, settings and container."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from nvtop_py.model import wrong_lengths
from nvtop_py.model.programs import program_name
from nvtop_py.model.times import Seconds

# Per process, the order of `ProcessSample.usage`. Reads and writes are those of every system call, so they
# count network file systems and the page cache, and pipes as well.
USAGE = (
    "threads",
    "resident_bytes",
    "peak_resident_bytes",
    "virtual_bytes",
    "peak_virtual_bytes",
    "read_bytes",
    "written_bytes",
)

# What the variable that loads a probe holds: our probe; our probe, but at a path that the process does not
# have (a container or another node); only another tool's library; nothing.
ProbeState = Literal["ours", "missing", "other", "absent"]


class ProcessInfo(Struct, frozen=True, omit_defaults=True):
    pid: int
    start_ticks: int = 0  # with the pid, this names one process for one boot
    resolved: bool = True  # False: the driver named this pid, but /proc has no such process, or another
    user: str = ""
    command: tuple[str, ...] = ()
    started_wall_s: Seconds | None = None
    ancestors: tuple[tuple[int, str], ...] = ()  # pid and name, the parent first
    inner_pid: int | None = None  # its pid in its own PID namespace, if that is not the collector's
    job: str | None = None  # the same on every node of a job
    job_certain: bool = False  # there is evidence of ranks, not only a shared container or Slurm step
    run: str | None = None  # marks what one `nvtop-py run` started, which may be several jobs
    rank: int | None = None  # None also for a rank's wrappers and children
    size: int | None = None
    cores: tuple[int, ...] = ()  # its CPU affinity
    # None where it could not be read, which is what another user's process gives.
    tuning: dict[str, str] | None = None  # NCCL_*, UCX_*, HPL_*, CUDA_VISIBLE_DEVICES and the like
    nccl_files: dict[str, dict[str, str]] = {}  # path to settings, in NCCL's order of precedence
    libraries: tuple[str, ...] | None = (
        None  # those mapped, by the names in collectors/processes/proc_files.py
    )
    mpi_probe: ProbeState | None = None  # from LD_PRELOAD
    cuda_probe: ProbeState | None = None  # from CUDA_INJECTION64_PATH
    cuda_tool: str | None = None  # the file name of the other tool's injection library
    probe_folder: str | None = None  # where its probes write, if the collector does not look there
    gpus_held: tuple[str, ...] = ()  # the UUIDs of the GPUs that it holds or has held
    mps: bool = False  # it shares GPUs through NVIDIA's Multi-Process Service
    cgroup: str | None = None
    gpus_allowed: int | None = None  # how many GPUs its cgroup or container lets it open, if known
    ipc_namespace: str | None = None
    shm_device: str | None = None  # tells one /dev/shm from another
    container: str | None = None
    slurm_job: str | None = None
    slurm_cpus: int | None = None  # on this node, as Slurm told the process
    exited: bool = False  # not resolved because it has ended, though the driver still lists it
    ucx_files: dict[str, dict[str, str]] = {}  # path to settings, in UCX's order of precedence
    pid_namespace: str | None = None
    host_name: str | None = None  # only if its container gives it another than the node's
    program: str = ""  # what to call its job, if its command does not say; see `program_of`
    settings_from: int | None = None  # it overwrote its environment, so the settings are this ancestor's
    hidden: bool = False  # not resolved because it is another user's, and /proc is mounted with hidepid

    @property
    def may_use_nccl(self) -> bool:
        return self.libraries is None or not {"nccl", "nvshmem"}.isdisjoint(self.libraries)


def program_of(process: ProcessInfo) -> str:
    return process.program or program_name(process.command)


class ProcessLayout(Struct, frozen=True, omit_defaults=True):
    processes: tuple[ProcessInfo, ...] = ()


class ProcessSample(Struct, frozen=True, omit_defaults=True):
    cpu_ms: tuple[int, ...] = ()  # per process: user and system time of all its threads since it started
    # A table, also sent with each new layout and while a process is young.
    usage: tuple[int, ...] | None = None  # per process, in the order of USAGE
    states: str = ""  # with that table, per process: the letter that `ps` gives its main thread, or "?"

    def mismatches(self, layout: ProcessLayout) -> Iterator[str]:
        yield from wrong_lengths(self, cpu_ms=len(layout.processes))
        if self.usage and len(self.usage) != len(USAGE) * len(layout.processes):
            yield "usage"
        if self.states and len(self.states) != len(layout.processes):
            yield "states"
