"""Shared memory, the container around us, and the kernel's permissions."""

import os
import re
import shlex
import shutil
from functools import partial

from nvtop_py.collectors.host import read_text, system_root
from nvtop_py.collectors.probes import FOLDER_VARIABLE, probe_folder
from nvtop_py.collectors.processes.confinement import hides_processes, read_confinement
from nvtop_py.collectors.ranks.perf_events import ThreadSampler, refusal
from nvtop_py.core.wording import memory, plural
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.triage.doctor.check import Check

MIN_FREE_BYTES = 16 * 2**20
# Docker's default is 64 MiB, of which NCCL and MPI soon run out.
MIN_BYTES_FOR_JOBS = 512 * 2**20
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel gives the first one this number


def shared_memory_check() -> Check:
    check, folder = partial(Check, "/dev/shm"), probe_folder()
    elsewhere = f"set {FOLDER_VARIABLE} to a local folder of your own, for the job and the monitor alike"
    nearest = folder if os.path.lexists(folder) else folder.parent
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        fix = f"Mount a tmpfs there, or {elsewhere}."
        return check("missing", f"the probes cannot write to {nearest}", fix)
    if nearest == folder and (folder.is_symlink() or os.geteuid() not in (0, folder.stat().st_uid)):
        fix = f"Have it removed (rm -r {shlex.quote(str(folder))}), or {elsewhere}."
        return check("missing", f"{folder} is a link, or belongs to another user", fix)
    usage = shutil.disk_usage(nearest)
    detail = f"the probes write to {folder}, where {memory(usage.free)} of {memory(usage.total)} are free"
    if usage.free < MIN_FREE_BYTES:
        return check("missing", f"{detail}: they stay off without room", f"Free some, or {elsewhere}.")
    if usage.total < MIN_BYTES_FOR_JOBS:
        return check("note", f"{detail}: little for NCCL or MPI", "docker run --ipc=host, or --shm-size=8g")
    return check("ok", detail)


def container_checks(layout: GpuLayout) -> list[Check]:
    root, confinement = system_root(), read_confinement(os.getpid(), os.environ)
    marks = {".dockerenv": "docker", "run/.containerenv": "podman"}
    container = confinement.container or next(
        (kind for mark, kind in marks.items() if (root / mark).exists()), None
    )
    facts = [
        f"in a container ({container})" if container else "no container is seen",
        f"Slurm job {confinement.slurm_job}" if confinement.slurm_job else "",
        f"{len(os.sched_getaffinity(0))} of {plural(os.cpu_count() or 0, 'core')}",
        *_cgroup_limits(confinement.cgroup or "/"),
    ]
    checks = [Check("container", "note" if container else "ok", "; ".join(filter(None, facts)))]
    if os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE:
        detail = (
            "this PID namespace hides processes outside it, and the driver may name ours by the host's pids"
        )
        checks.append(Check("pids", "limited", detail, "Watch from the host, or: docker run --pid=host"))
    if layout.hidden:
        detail = f"a cgroup or container hides {plural(layout.hidden, 'GPU')} of this node"
        checks.append(Check("devices", "limited", detail, "Watch from the host, or: docker run --gpus all"))
    if os.geteuid() and hides_processes():
        detail = "/proc is mounted with hidepid, which hides other users' processes, Docker's among them"
        checks.append(Check("user", "limited", detail, "Watch as root, or give a container your --user."))
    elif os.geteuid():
        detail = "other users' jobs are closed to you, and so are Docker's unless 'nvtop-py run' starts them"
        checks.append(Check("user", "note", detail, "To see those, watch as that user or as root."))
    return checks


def _cgroup_limits(cgroup: str) -> list[str]:
    """Returns the tightest of its own and its ancestors', in version 2 or at the top of version 1."""
    top = system_root() / "sys/fs/cgroup"
    parts = cgroup.strip("/").split("/")
    folders = [top.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]
    memories = [read_text(folder / "memory.max") for folder in folders]
    memories.append(read_text(top / "memory/memory.limit_in_bytes"))
    quotas = [read_text(folder / "cpu.max") for folder in folders]
    quotas.append(f"{read_text(top / 'cpu/cpu.cfs_quota_us')} {read_text(top / 'cpu/cpu.cfs_period_us')}")
    limits_bytes = [int(text) for text in memories if text.isdecimal() and int(text) < 2**60]
    cores = [
        int(found[1]) / int(found[2]) for text in quotas if (found := re.fullmatch(r"(\d+) (\d+)", text))
    ]
    return [
        f"memory limited to {memory(min(limits_bytes))}" if limits_bytes else "",
        f"CPU time limited to {min(cores):g} cores" if cores else "",
    ]


def sampling_check() -> Check:
    name = "perf_event_paranoid"
    level = read_text("/proc/sys/kernel/perf_event_paranoid") or "not set"
    try:
        ThreadSampler(os.getpid()).close()
    except OSError as error:
        strict = level.isdecimal() and int(level) > 2
        fix = "As root: sysctl kernel.perf_event_paranoid=2. Or start" if strict else "Start"
        detail = f"{level}; {refusal(error, own_process=True)}"
        return Check(name, "limited", detail, f"{fix} the job with 'nvtop-py run', which needs no sampling.")
    return Check(name, "ok", f"{level}; a job that runs without the probe can be sampled")


def counters_need_root() -> bool | None:
    found = re.search(
        r"RmProfilingAdminOnly: (\d)", read_text(system_root() / "proc/driver/nvidia/params", 2**16)
    )
    return found[1] != "0" if found else None


def profiling_check() -> Check:
    name, restricted = "RmProfilingAdminOnly", counters_need_root()
    if restricted is None:
        return Check(name, "note", "unknown: /proc/driver/nvidia/params does not give it")
    if not restricted:
        return Check(name, "ok", "0; any user may read the GPU's performance counters")
    return Check(
        name,
        "limited" if os.geteuid() else "note",
        "1; ncu, nvvp's metrics and nsys's GPU metrics need root (ERR_NVGPUCTRPERM). nvtop-py does not",
        "As root, put 'options nvidia NVreg_RestrictProfilingToAdminUsers=0' in "
        "/etc/modprobe.d/nvidia-profiling.conf, rebuild the initramfs and reboot.",
    )
