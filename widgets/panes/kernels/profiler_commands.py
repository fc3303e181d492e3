"""Command lines that hand a kernel over to NVIDIA's profilers."""

import re
import shlex
from collections.abc import Sequence

from nvtop_py.core.wording import printable
from nvtop_py.kernels.names import function_name
from nvtop_py.kernels.rows import KernelRow
from nvtop_py.model.processes import ProcessInfo

# The launchers that start a program once per rank, and the variable in which each puts the rank.
_RANK_VARIABLES = {
    "mpirun": "OMPI_COMM_WORLD_RANK",
    "orterun": "OMPI_COMM_WORLD_RANK",
    "orted": "OMPI_COMM_WORLD_RANK",
    "prterun": "OMPI_COMM_WORLD_RANK",
    "prted": "OMPI_COMM_WORLD_RANK",
    "hydra_pmi_proxy": "PMI_RANK",
    "slurmstepd": "SLURM_PROCID",
}


def ncu_command(row: KernelRow, process: ProcessInfo | None) -> str:
    """Profiles one launch of the kernel, past the first few, which pay for warming up, and ends the job."""
    launcher, suffix, program = _job(row, process)
    pattern = f"regex:^{re.escape(function_name(row.full_name))}$"
    skipped = 0 if row.running_s else min(max(row.calls - 1, 0), 10)
    options = f"--launch-skip {skipped} --launch-count 1 --set full --kill yes -o kernel{suffix}".split()
    return _line(
        [*launcher, "ncu", "--target-processes", "all", "--kernel-name", pattern, *options, *program]
    )


def nsys_command(row: KernelRow, process: ProcessInfo | None) -> str:
    """Traces the whole job."""
    launcher, suffix, program = _job(row, process)
    options = ["--trace", "cuda,nvtx", "--cuda-graph-trace", "node", "-o", f"timeline{suffix}"]
    return _line([*launcher, "nsys", "profile", *options, *program])


def _job(row: KernelRow, process: ProcessInfo | None) -> tuple[list[str], str, Sequence[str]]:
    """Returns what goes before the profiler, what keeps each rank's report apart, and what goes after."""
    if process is None or not process.command:
        return [], "", [row.program or "PROGRAM"]
    if process.rank is None or (process.size or 1) < 2:
        return [], "", process.command
    for _, name in process.ancestors:
        if variable := _RANK_VARIABLES.get(name):
            launcher = "srun" if name == "slurmstepd" else "mpirun"
            return [launcher, "-n", str(process.size)], f"-%q{{{variable}}}", process.command
    # torchrun and its like: the profiler goes in front and follows the children.
    script = [word for word in process.command[1:] if word != "-u"]
    if "python" in process.command[0].rpartition("/")[2]:
        return [], "", ["torchrun", "--nproc-per-node", str(process.size), *script]
    return [], "", process.command


def _line(words: Sequence[str]) -> str:
    return shlex.join(printable(word) for word in words)
