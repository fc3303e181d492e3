"""Programs that carry a rank's environment without being the rank."""

import os
from collections.abc import Sequence

from nvtop_py.model.programs import program_name

# As the kernel names them, cut to 15 characters. The children of each are the ranks of one job.
MPI_LAUNCHERS = frozenset((
    "mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.openmpi", "orterun", "orted", "prterun", "prted",
    "hydra_pmi_proxy", "mpispawn", "torchrun", "pt_elastic",
))  # fmt: skip

_LAUNCHERS = MPI_LAUNCHERS | {
    "mpirun.mpich", "mpiexec.mpich", "mpiexec.hydra", "hydra_bstrap_proxy", "pmi_proxy", "prte", "palsd",
    "srun", "salloc", "sbatch", "slurmstepd", "torch.distributed.run", "torch.distributed.launch",
    "mpirun_rsh", "deepspeed", "deepspeed.launcher.launch", "accelerate", "horovodrun",
}  # fmt: skip

_WRAPPERS = frozenset((
    "sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "env", "time", "timeout", "nice", "nohup",
    "stdbuf", "tee", "xargs", "taskset", "numactl", "hwloc-bind", "sudo", "ssh", "unshare", "setpriv",
    "strace", "gdb", "perf", "nsys", "nsys-launcher", "ncu", "nvidia-smi", "uv", "conda", "docker", "podman",
    "apptainer", "singularity", "starter", "starter-suid", "Apptainer", "Singularity", "enroot",
    "nvtop-py", "nvtop_py",
))  # fmt: skip


def adopts_strangers(pid: int, name: str) -> bool:
    """The children of init, or of a terminal's shell, have nothing in common."""
    try:
        return (
            pid == 1
            or name.startswith(("systemd", "tmux"))
            or (name.endswith("sh") and os.getsid(pid) == pid)
        )
    except OSError:
        return True


def is_launcher(command: Sequence[str]) -> bool:
    return not _LAUNCHERS.isdisjoint(_names(command))


def is_wrapper(command: Sequence[str]) -> bool:
    return not _WRAPPERS.isdisjoint(_names(command))


def _names(command: Sequence[str]) -> list[str]:
    """Returns the program, and an interpreter's script or module. A login shell's name starts with a dash."""
    program = os.path.basename(command[0]).lstrip("-").partition(" ")[0].rstrip(":") if command else ""
    return [program, program_name(command)]
