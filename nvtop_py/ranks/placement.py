"""Ranks that crowd onto one GPU or core."""

from collections.abc import Iterator

from msgspec.structs import replace

from nvtop_py.core.finding import Finding
from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.wording import known, numbered, plural
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.model.programs import program_name
from nvtop_py.processes.jobs import gpus_by_pid
from nvtop_py.ranks.names import ranks_named, sentence

# Ranks open their GPUs and set their affinity as they start, and are not judged before.
SETTLES_IN_S = 10.0


def _ranks(processes: list[ProcessInfo]) -> str:
    return ranks_named(process.rank or 0 for process in processes)


def _crowded_gpus(node: Node, ranks: list[ProcessInfo], held: dict[int, tuple[int, ...]]) -> Finding | None:
    """A rank with several GPUs is left out: it is not known on which of them it works."""
    gpus = node.gpus.layout.gpus
    sharers: dict[int, list[ProcessInfo]] = {}
    for process in ranks:
        indices = held.get(process.pid, ())
        if len(indices) == 1 and not (process.mps or gpus[indices[0]].mps or gpus[indices[0]].mig):
            sharers.setdefault(indices[0], []).append(process)
    counts = [len(processes) for processes in sharers.values()]
    if max(counts, default=0) < 2:
        return None
    allowed = ranks[0].gpus_allowed
    free = [gpu.index for gpu in gpus if not (gpu.users or gpu.error or gpu.mig)]
    free = free if allowed is None or allowed > len(sharers) else []
    spread = max(counts) - min(counts)
    if not (spread > 1 or (free and (spread or len(sharers) == 1))):
        return None
    crowded = max(sharers, key=lambda index: len(sharers[index]))
    spare = f"{numbered('GPU', free)} {'is' if len(free) == 1 else 'are'} free" if free else None
    return Finding(
        "ranks-share-gpu",
        "warning",
        f"{max(counts)} ranks of {program_name(ranks[0].command)} share GPU {gpus[crowded].index},"
        f" while {spare or f'another has {min(counts)}'}.",
        "\n".join(f"GPU {gpus[index].index}: {_ranks(sharers[index])}." for index in sorted(sharers)),
        "Without MPS they take turns on it. Choose each rank's GPU by its local rank (LOCAL_RANK,"
        " OMPI_COMM_WORLD_LOCAL_RANK, SLURM_LOCALID), in the program or through CUDA_VISIBLE_DEVICES.",
        node.name,
        ranks[0].job,
        (gpus[crowded].index,),
    )


def _crowded_cores(node: Node, ranks: list[ProcessInfo]) -> Finding | None:
    """Two launchers on one node both bind from core 0, so ranks of all jobs count together."""
    all_cores = node.host.layout.cores or 0
    bound = grouped((frozenset(p.cores), p) for p in ranks if 0 < len(p.cores) < all_cores)
    # Ranks that all have the same several cores are not bound, but kept inside a container or an allocation.
    if len(bound) == 1 and len(next(iter(bound))) > 1:
        return None
    if sum(map(len, bound)) == len(frozenset().union(*bound)) and all(
        len(own) <= len(cores) for cores, own in bound.items()
    ):
        return None  # no two sets overlap, and none is overfull
    crowds = {}
    for cores in bound:
        inside = [process for others, processes in bound.items() if others <= cores for process in processes]
        if len(inside) > len(cores):
            crowds[cores] = inside
    if not crowds:
        return None
    worst = max(crowds, key=lambda cores: len(crowds[cores]) / len(cores))
    jobs = {process.job for crowd in crowds.values() for process in crowd}
    whose = program_name(crowds[worst][0].command) if len(jobs) == 1 else plural(len(jobs), "job")
    return Finding(
        "ranks-share-core",
        "warning",
        f"{len(crowds[worst])} ranks of {whose} are bound to {numbered('core', worst)}.",
        "\n".join(
            sentence(
                f"{numbered('core', cores)}: {_ranks(crowd)}, {numbered('pid', (p.pid for p in crowd[:8]))}"
            )
            for cores, crowd in list(crowds.items())[:8]
        ),
        "A rank that waits spins, and so takes the core from the one that it waits for. Give each its own:"
        " --map-by core --bind-to core (Open MPI), -bind-to core (MPICH), --cpu-bind=cores (Slurm). Jobs that"
        " share a node need different cores, or --bind-to none.",
        node.name,
        jobs.pop() if len(jobs) == 1 else None,
    )


@per_layout
def _findings(node: Node) -> list[Finding]:
    ranks = [p for p in node.processes.layout.processes if p.rank is not None and p.job_certain]
    by_job = grouped((process.job, process) for process in ranks)
    held = gpus_by_pid(node)
    found = [
        *(_crowded_gpus(node, members, held) for members in by_job.values()),
        _crowded_cores(node, ranks),
    ]
    return [finding for finding in found if finding]


def crowding(snapshot: Snapshot, finding_id: str) -> Iterator[Finding]:
    for node in snapshot.ordered:
        for finding in _findings(node) if node.state == "live" else ():
            if finding.id == finding_id and _settled(node, finding):
                yield _priced(node, finding) if finding.gpus else finding


def _priced(node: Node, finding: Finding) -> Finding:
    """Ranks that share a GPU take turns, so with one each they would need only a part of its busy time."""
    column, gpu = next((n, gpu) for n, gpu in enumerate(node.gpus.layout.gpus) if gpu.index in finding.gpus)
    busy_pct = node.gpus.mean("busy_pct", SETTLES_IN_S)[column]
    return replace(finding, lost_pct=known(busy_pct * (1 - 1 / len(gpu.users))))


def _settled(node: Node, finding: Finding) -> bool:
    members = [process for process in node.processes.layout.processes if finding.job in (None, process.job)]
    if finding.id == "ranks-share-core":
        youngest_s = max(process.started_wall_s or 0 for process in members if process.rank is not None)
        return (node.wall_s or 0) - youngest_s >= SETTLES_IN_S / 2
    pids = {process.pid for process in members}
    opened_s = max((at_s for (_, pid), at_s in node.links.held_since_s.items() if pid in pids), default=0.0)
    return node.watched_s - opened_s >= SETTLES_IN_S
