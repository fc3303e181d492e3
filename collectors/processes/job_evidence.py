"""Which job a process belongs to and which rank it is, from what its launcher left in its environment."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple
from zlib import crc32

RUN_VARIABLE = "NVTOP_PY_RUN"

# Every variable that `job_evidence` reads.
JOB_VARIABLES = (
    RUN_VARIABLE,
    "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_MCA_orte_precondition_transports",
    "PMIX_NAMESPACE", "PMIX_RANK",
    "PMI_RANK", "PMI_ID", "PMI_SIZE", "MPI_LOCALNRANKS", "I_MPI_HYDRA_UUID",
    "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MPIRUN_ID",
    "PALS_APID", "PALS_RANKID",
    "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
    "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID",
)  # fmt: skip

# Slurm numbers its batch, extern and interactive steps from 2**32 downwards.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_LOOPBACK = ("localhost", "127.", "::1", "0.0.0.0")


class Evidence(NamedTuple):
    job: str
    rank: int | None = None
    size: int | None = None
    certain: bool = False  # the job's processes work together; otherwise they only started together


def job_evidence(environment: Mapping[str, str], launcher: Sequence[str], host: str) -> Evidence | None:
    """Job and rank according to the innermost launcher, or None. Children of a rank give the same answer.

    `launcher` is the command line of the nearest `hydra_pmi_proxy` above the process, or just its
    `--control-port` and value, or empty: MPICH leaves nothing in the environment that names the job.
    `host` is added to job ids that are unique only within one node.
    """
    mpi = (
        _open_mpi(environment)
        or _hydra(environment, launcher, host)
        or _pmi(environment)
        or _mvapich(environment, host)
    )
    torch = _torch(environment, host)
    # Below mpirun or srun, torchrun starts ranks of its own; a script that merely copies their numbers
    # into RANK and WORLD_SIZE does not.
    if torch and (not mpi or "TORCHELASTIC_RUN_ID" in environment or (torch.size or 0) > (mpi.size or 0) > 0):
        if torch.rank is None and (step := _slurm(environment)) and step.rank is not None:
            return step._replace(certain=True)
        return torch
    slurm = _slurm(environment)
    if mpi or (slurm and slurm.rank is not None):
        return mpi or slurm
    if run := environment.get(RUN_VARIABLE):
        return Evidence(f"run:{_printable(run)}")
    return slurm


def lone_job(host: str, pid: int) -> str:
    """Returns the id of a process that belongs to no known job."""
    return f"pid:{host}:{pid}"


def hydra_job(launcher: Sequence[str]) -> str | None:
    """Every proxy of one mpiexec is told the same address to call back."""
    options = dict(pairwise(launcher))
    return f"hydra:{_printable(options['--control-port'])}" if "--control-port" in options else None


def _open_mpi(environment: Mapping[str, str]) -> Evidence | None:
    rank, name = _number(environment, "OMPI_COMM_WORLD_RANK"), environment.get("PMIX_NAMESPACE", "")
    # Version 4 names a job by 16 bits made of host and pid, which two containers can share. Its transport
    # key is random, and only a checksum of it is sent.
    key = environment.get("OMPI_MCA_orte_precondition_transports", "")
    if rank is None or not (name or key):
        return None
    digest = f"-{crc32(key.encode(errors='replace')) & 0xFFFF:04x}" if key and "@" not in name else ""
    return Evidence(
        f"ompi:{_printable(name)}{digest}", rank, _number(environment, "OMPI_COMM_WORLD_SIZE"), True
    )


def _hydra(environment: Mapping[str, str], launcher: Sequence[str], host: str) -> Evidence | None:
    rank = _number(environment, "PMI_RANK", "PMI_ID")
    if rank is None or "MPI_LOCALNRANKS" not in environment:
        return None
    if uuid := environment.get("I_MPI_HYDRA_UUID"):
        job = f"impi:{crc32(uuid.encode(errors='replace')):08x}"
    else:
        job = hydra_job(launcher) or f"hydra:{_printable(environment.get(RUN_VARIABLE, host))}"
    return Evidence(job, rank, _number(environment, "PMI_SIZE"), True)


def _pmi(environment: Mapping[str, str]) -> Evidence | None:
    """Ranks that a resource manager starts itself, without mpirun."""
    step = _slurm(environment)
    if (rank := _number(environment, "PALS_RANKID")) is not None and "PALS_APID" in environment:
        if step and step.job == f"slurm:{environment['PALS_APID']}":  # Slurm's cray_shasta plugin set them
            return Evidence(step.job, rank, step.size or _number(environment, "PMI_SIZE"), True)
        return Evidence(
            f"pals:{_printable(environment['PALS_APID'])}", rank, _number(environment, "PMI_SIZE"), True
        )
    rank, name = _number(environment, "PMIX_RANK", "PMI_RANK"), environment.get("PMIX_NAMESPACE", "")
    if rank is None:
        return None
    if name and not name.startswith("slurm."):
        return Evidence(f"pmix:{_printable(name)}", rank, _number(environment, "PMI_SIZE"), True)
    return step._replace(certain=True) if step and step.rank is not None else None


def _mvapich(environment: Mapping[str, str], host: str) -> Evidence | None:
    """MVAPICH2's mpirun_rsh, whose pid is in MPIRUN_ID on every node."""
    rank, name = _number(environment, "MV2_COMM_WORLD_RANK"), environment.get("MPIRUN_ID")
    if rank is None:
        return None
    if not name and (step := _slurm(environment)) and step.rank is not None:
        return step._replace(certain=True)
    job = f"mvapich:{_printable(name or environment.get(RUN_VARIABLE, host))}"
    return Evidence(job, rank, _number(environment, "MV2_COMM_WORLD_SIZE"), True)


def _torch(environment: Mapping[str, str], host: str) -> Evidence | None:
    address, port = environment.get("MASTER_ADDR"), _number(environment, "MASTER_PORT")
    if not address or port is None:
        return None
    job = f"torch:{host if address.startswith(_LOOPBACK) else _printable(address)}:{port}"
    # A login file may export the address, so without a rank it does not prove that processes work together.
    rank = _number(environment, "RANK")
    return Evidence(job, rank, _number(environment, "WORLD_SIZE"), rank is not None)


def rank_from_local(environment: Mapping[str, str], on_node: int) -> int | None:
    """Lightning gives a rank only its node's number and its own there. `on_node` is how many a node has."""
    local = _number(environment, "LOCAL_RANK")
    return None if local is None else (_number(environment, "NODE_RANK", "GROUP_RANK") or 0) * on_node + local


def _slurm(environment: Mapping[str, str]) -> Evidence | None:
    job, step = _number(environment, "SLURM_JOB_ID"), _number(environment, "SLURM_STEP_ID")
    if job is None:
        return None
    if step is None or step >= _FIRST_SPECIAL_STEP:
        return Evidence(f"slurm:{job}")
    size = _number(environment, "SLURM_STEP_NUM_TASKS")
    # A step of one task is often a shell, and what is typed there is no rank.
    if size == 1:
        return Evidence(f"slurm:{job}.{step}")
    return Evidence(f"slurm:{job}.{step}", _number(environment, "SLURM_PROCID"), size)


def _number(environment: Mapping[str, str], *names: str) -> int | None:
    values = (environment.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal() and len(value) <= 10), None)


def _printable(text: str) -> str:
    """Safe in an id, which reaches screens, JSON and metric labels."""
    return "".join(c if "!" <= c <= "~" else "?" for c in text[:80])
