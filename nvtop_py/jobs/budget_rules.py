"""The rules that judge a job by its budget. Each works on any window, so a report's totals use them too."""

from collections.abc import Callable, Iterable, Iterator

from nvtop_py.budget import cores, tensor_cores
from nvtop_py.budget.parts import MIN_LOSS_PCT, MIN_QUEUED_PCT, Budget
from nvtop_py.budget.times import JobTime, job_times
from nvtop_py.core.arrays import memoized
from nvtop_py.core.finding import Finding, Hardware, Rule
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.jobs import communication
from nvtop_py.jobs.rules import HOLDS_FOR_S, imbalance, is_imbalanced
from nvtop_py.ranks.rows import JobRow
from nvtop_py.stacks import rules as from_stacks

# Beyond so many, a job is judged only if its ranks wait or communicate much, which is quick to see.
MAX_JOBS = 32


def _waiting(job: JobTime, budget: Budget) -> Iterator[Finding]:
    """Ranks that lose their cores also fall out of step, and that is told as the wait for cores."""
    crowded = budget.queued_pct >= MIN_QUEUED_PCT
    for finding in filter(None, (imbalance(row, budget.price_pct("waiting")) for row in job.rows)):
        slight = (finding.lost_pct or 0) < min(budget.queued_pct / 2, MIN_QUEUED_PCT)
        # The price would magnify what is only the error in `queued`.
        unsure = budget.waiting_pct < max(MIN_LOSS_PCT, budget.queued_pct / 10)
        if not (crowded and (slight or unsure or finding.cause == "cpu-contention")):
            yield finding


def _communicates(row: JobRow) -> bool:
    return (row.mpi_pct or 0) >= communication.BOUND_PCT


# Each judge, with a quick sign without which it finds nothing. Most jobs then need no budget at all.
_JUDGES: dict[Callable[[JobTime, Budget], Iterable[Finding]], Callable[[JobTime], object]] = {
    _waiting: lambda job: any(map(is_imbalanced, job.rows)),
    communication.findings: lambda job: any(map(_communicates, job.rows)) or job.may_spin_unseen,
    cores.oversubscribed: lambda job: job.is_crowded,
    cores.idle: lambda job: job.infos and job.infos[0].slurm_cpus and not job.on_gpus,
    tensor_cores.findings: tensor_cores.may_idle,
}


def budget_findings(job: JobTime, budget: Budget | None = None) -> list[Finding]:
    """A report may know a better `budget` than the job's totals give."""
    return [finding for judge in _JUDGES for finding in judge(job, budget or job.budget)]


def _watched_s(snapshot: Snapshot, job: JobTime) -> float:
    if job.rows:
        return max(row.watched_s for row in job.rows)
    node, started_s = job.nodes[0], job.infos[0].started_wall_s if job.infos else None
    return min(node.watched_s, (node.wall_s or 0) - (started_s or 0)) if node.state == "live" else 0.0


@memoized
def _lasting(snapshot: Snapshot) -> list[Finding]:
    """Lists what has held for a while and still shows. A job's first tick covers no time, so 90 % do."""
    found: list[Finding] = []
    for number, job in enumerate(job_times(snapshot, WINDOW_S).values()):
        if number >= MAX_JOBS and not any(is_imbalanced(row) or _communicates(row) for row in job.rows):
            continue
        for judge, shows in _JUDGES.items() if _watched_s(snapshot, job) >= 0.9 * HOLDS_FOR_S else ():
            if shows(job):
                longer = job_times(snapshot, HOLDS_FOR_S)[job.id]
                found += judge(longer, longer.budget)
    return found


def _rule(
    rule_id: str, title: str, help: str, explains: tuple[str, ...] = (), hardware: Hardware | None = None
) -> Rule:
    def check(snapshot: Snapshot) -> list[Finding]:
        return [finding for finding in _lasting(snapshot) if finding.id == rule_id]

    return Rule(rule_id, "job", HOLDS_FOR_S, check, title, help, explains, hardware)


_IMBALANCE = _rule(
    "rank-imbalance",
    "",
    "Ranks wait for each other for 5 % of the time; it names the straggler",
)
RULES = (
    _IMBALANCE._replace(
        check=lambda snapshot: [*_IMBALANCE.check(snapshot), *from_stacks.straggler(snapshot)]
    ),
    _rule(
        "mpi-bound",
        "",
        "MPI takes 10 % of the time, and 5 % is transfer; info unless a setting is to blame",
    ),
    _rule(
        "communication-bound",
        "",
        "NCCL's transfers take 10 % of the time with no work beside them; info unless their path is wrong",
        explains=("gpu-underfilled",),
        hardware="gpu",
    ),
    _rule(
        "cores-oversubscribed",
        "",
        "A job waits for cores 10 % of the time, behind its own threads or other programs",
    ),
    _rule(
        "cores-idle",
        "most of its cores were idle",
        "A Slurm job without GPUs leaves most of its cores idle; info",
    ),
    _rule(
        "tensor-cores-unused",
        "the tensor cores went unused",
        "Matrices are multiplied in FP32 while the tensor cores idle; info",
        hardware="gpu",
    ),
)
