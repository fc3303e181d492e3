"""The container and cgroup around a process, and how many GPUs they let it open."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from nvtop_py.collectors.processes.proc_files import read, read_namespace, text_of

_ENGINES = (
    ("k8s", re.compile(r"kubepods.*[/-]([0-9a-f]{64})")),
    ("docker", re.compile(r"(?:docker[/-]|/moby/)([0-9a-f]{64})")),
    ("podman", re.compile(r"libpod-([0-9a-f]{64})")),
    ("lxc", re.compile(r"/lxc(?:\.payload\.|/)([^/]+)")),
)
# From 26.05 on, Slurm names a job's cgroup by its SLUID, from which the job's number cannot be derived.
_SLURM = re.compile(r"slurm.*/(?:job_(?P<job>\d+)|(?P<sluid>s[0-9A-Z]{13})\b)(?:/step_(?P<step>\d+))?")
_STEPD_TITLE = re.compile(r"slurmstepd: \[(\d+)[.\]]")
# Major 195 is NVIDIA's; its minors 254 and 255 are not GPUs.
_ALLOWED_GPU = re.compile(r"^c 195:(?!25[45] )(\d+) ", re.MULTILINE)
_GPU_NODE = re.compile(r"nvidia\d+")
_DEVICES_V1 = Path("/sys/fs/cgroup/devices")


class Confinement(NamedTuple):
    cgroup: str | None
    container: str | None
    slurm_job: str | None
    slurm_step: str | None
    gpus_allowed: int | None
    ipc_namespace: str | None
    shm_device: str | None


def read_confinement(pid: int, environment: Mapping[str, str], stepd_title: str = "") -> Confinement:
    """Any user may read a process's cgroups, so they also serve where its environment is unreadable."""
    cgroups = parse_cgroups(text_of(read(pid, "cgroup") or b""))
    # The one that restricts devices: its own hierarchy in version 1, the only one in version 2.
    cgroup = cgroups.get("devices", cgroups.get(""))
    paths = "\n".join(cgroups.values())
    container = container_of(paths, environment) or _bare_container(pid)
    allowed = [
        _gpus_in_device_list(cgroups.get("devices")),
        _gpu_nodes(pid) if container else None,
        gpus_of_slurm_task(cgroup or "", environment),
    ]
    return Confinement(
        cgroup,
        container,
        *slurm_job_and_step(paths, environment, stepd_title),
        min((count for count in allowed if count is not None), default=None),
        read_namespace(pid, "ipc"),
        _shm_device(pid),
    )


def parse_cgroups(text: str) -> dict[str, str]:
    """Controller to path. Version 2 has the empty name."""
    rows = (line.split(":", 2) for line in text.splitlines())
    return {controller: row[2] for row in rows if len(row) == 3 for controller in row[1].split(",")}


def slurm_job_and_step(
    cgroup_paths: str, environment: Mapping[str, str], stepd_title: str
) -> tuple[str | None, str | None]:
    """`stepd_title` is the command line of the slurmstepd above the process, which any user may read."""
    cgroup = _SLURM.search(cgroup_paths)
    job = environment.get("SLURM_JOB_ID", "")
    if not cgroup:
        return job[:12] if job.isdecimal() else None, None
    if not job.isdecimal():
        job = title[1] if (title := _STEPD_TITLE.match(stepd_title)) else ""
    return cgroup["job"] or job[:12] or cgroup["sluid"], cgroup["step"]


def container_of(cgroup_paths: str, environment: Mapping[str, str]) -> str | None:
    for engine, pattern in _ENGINES:
        if match := pattern.search(cgroup_paths):
            return f"{engine}:{match[1][:12]}"
    # These make no cgroup of their own.
    if image := environment.get("APPTAINER_CONTAINER") or environment.get("SINGULARITY_CONTAINER"):
        return f"apptainer:{os.path.basename(image.rstrip('/'))[:40]}"
    return "enroot" if "ENROOT_PID" in environment else None


def gpus_of_slurm_task(cgroup: str, environment: Mapping[str, str]) -> int | None:
    """Version 2 restricts devices with a program that cannot be read back, so use Slurm's variables."""
    binding = environment.get("SLURM_TRES_BIND") or environment.get("SLURM_GPU_BIND") or ""
    bound = "none" not in binding and (binding or "SLURM_GPUS_PER_TASK" in environment)
    visible = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
    # A task that is restricted to some GPUs sees them numbered from 0.
    restricted = "/task_" in cgroup and visible == [str(index) for index in range(len(visible))]
    return len(visible) if bound and restricted else None


def _bare_container(pid: int) -> str | None:
    # Services and browsers take a mount namespace too, so it needs a PID namespace as well.
    spaces = [(read_namespace(pid, kind), read_namespace("self", kind)) for kind in ("pid", "mnt")]
    return f"ns:{spaces[0][0]}" if all(theirs and theirs != ours for theirs, ours in spaces) else None


def _gpus_in_device_list(cgroup: str | None) -> int | None:
    try:
        rules = (_DEVICES_V1 / cgroup.lstrip("/") / "devices.list").read_text() if cgroup else ""
    except OSError:
        return None
    return len(set(_ALLOWED_GPU.findall(rules))) or None


def _gpu_nodes(pid: int) -> int | None:
    try:
        return sum(bool(_GPU_NODE.fullmatch(name)) for name in os.listdir(f"/proc/{pid}/root/dev")) or None
    except OSError:
        return None


def _shm_device(pid: int) -> str | None:
    try:
        device = os.stat(f"/proc/{pid}/root/dev/shm").st_dev
    except OSError:
        return None
    return f"{os.major(device)}:{os.minor(device)}"


@functools.cache
def hides_processes() -> bool:
    """Tells whether /proc is mounted with `hidepid`, so that a user cannot see other users' processes."""
    mounts = re.findall(rb"^\S+ /proc proc (\S+)", read("self", "mounts") or b"", re.MULTILINE)
    return bool(mounts) and b"hidepid=" in mounts[-1]
