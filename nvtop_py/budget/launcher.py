"""`launcher-mismatch`: a launcher of another MPI starts copies that know nothing of each other."""

from collections.abc import Iterator

from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.model.processes import program_of
from nvtop_py.model.ranks import ALONE_IN_MPI

# By the first word of a job's id.
_LAUNCHERS = {
    "hydra": "MPICH's mpiexec",
    "impi": "Intel MPI's mpiexec",
    "ompi": "Open MPI's mpirun",
    "slurm": "srun",
}
_HYDRA = ("hydra", "impi")


@per_layout
def _mismatches(node: Node) -> list[Finding]:
    """The probe tells what size MPI gave a process. Without it, Open MPI is known not to work under Hydra."""
    ranks = node.layout.ranks.ranks if node.layout.ranks else ()
    alone = {rank.pid for rank in ranks if rank.note == ALONE_IN_MPI}
    found = {}
    for process in node.processes.layout.processes:
        kind, size = (process.job or "").partition(":")[0], process.size or 0
        if size < 2 or process.job in found or kind not in _LAUNCHERS:
            continue
        open_mpi, torch = (name in (process.libraries or ()) for name in ("openmpi", "c10d"))
        # PyTorch's ranks may load an MPI that they never use.
        if torch or not (process.pid in alone or (open_mpi and kind in _HYDRA)):
            continue
        own = "Open MPI" if open_mpi else "its own MPI"
        found[process.job] = Finding(
            "launcher-mismatch",
            "warning",
            f"{program_of(process)} runs as {size} separate copies: {_LAUNCHERS[kind]} cannot start a program"
            f" of {'Open MPI' if open_mpi else 'this MPI'}.",
            f"The launcher started {size} ranks, but to MPI each is rank 0 of 1. All do the same work, and"
            " may write the same files.",
            "Pass srun an --mpi= that the MPI supports; `srun --mpi=list` has the choices."
            if kind == "slurm"
            else f"Start it with the mpirun of {own}. Compare `which mpiexec` with `ldd` of the program.",
            job=process.job,
            lost_pct=100 * (1 - 1 / size),
        )
    return list(found.values())


def mismatches(snapshot: Snapshot) -> Iterator[Finding]:
    return iter({f.job: f for node in snapshot.where(snapshot.live) for f in _mismatches(node)}.values())


RULE = Rule(
    "launcher-mismatch",
    about="job",
    needs_s=0,
    check=mismatches,
    title="the launcher was another MPI's",
    help="The launcher belongs to another MPI, so each rank runs alone",
)
