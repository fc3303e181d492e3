"""A job with too few cores for its threads, or with far more than it uses."""

from collections.abc import Iterator

from nvtop_py.budget.parts import MIN_QUEUED_PCT, Budget
from nvtop_py.budget.times import JobTime
from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node
from nvtop_py.core.wording import number, numbered, percent, plural
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.processes.jobs import job_id_of
from nvtop_py.ranks.names import members_named, sentence
from nvtop_py.ranks.time_split import queued_text, thread_shares

# A runtime's helper threads hold the main one up a little. Two to a core make it half.
OWN_THREADS_PCT = 33.0
MIN_ALLOCATED_CORES = 4
IDLE_SHARE = 0.6
_THREAD_ADVICE = (
    "Keep ranks times threads within the cores: lower OMP_NUM_THREADS, or give each rank more cores with"
    " --map-by slot:PE=N (Open MPI) or --cpus-per-task (Slurm)."
)


def _on_node(job: JobTime, node: Node) -> tuple[list[ProcessInfo], set[int]]:
    """Gives the job's processes there, and the cores that they may run on."""
    infos = node.processes.layout.processes if job.seconds else [u.process for u in node.processes.everyone()]
    own = [info for info in infos if job_id_of(node.name, info) == job.id]
    return own, {core for info in own for core in info.cores}


def oversubscribed(job: JobTime, budget: Budget) -> Iterator[Finding]:
    if budget.queued_pct < MIN_QUEUED_PCT or not job.scheduled:
        return
    process, thread, _ = max(job.scheduled, key=lambda each: each.thread.queued)
    queueing = [each.process.row_index for each in job.scheduled if each.thread.queued >= thread.queued / 2]
    indices = [index for index in queueing if index is not None]
    some = 0 < len(indices) < len(job.scheduled)
    own, cores = _on_node(job, process.node)
    allowed = len(info.cores) if (info := process.info) else 0
    threads = ((info and info.tuning) or {}).get("OMP_NUM_THREADS", "")
    share = allowed if allowed < len(cores) else max(len(cores) // max(len(own), 1), 1)
    # Its threads queue alike, so their time on a core tells how many of them work.
    by_threads = 0 < 1.5 * share * thread.on_core <= thread.on_core + thread.other_threads
    advice = "Give it cores of its own: bind the ranks, move the other load, or raise the CPU limit."
    if by_threads and not thread.latest.throttled:
        each = (
            f"{threads} threads (OMP_NUM_THREADS)"
            if threads.isdecimal() and threads != "1"
            else "its threads"
        )
        why, advice = f"a process runs {each} on {plural(share, 'core')}", _THREAD_ADVICE
    elif len(own) > len(cores) > 0:
        why, advice = f"{len(own)} ranks share {plural(len(cores), 'core')}", _THREAD_ADVICE
    else:
        who = members_named(job.rows[0], indices[:1]) if indices else "it"
        why = f"{who} is {queued_text(thread) or 'behind other programs'}"
    # A burst, such as our own sampling of stacks, falls into one half of the window.
    later = thread_shares(process.node, process.pid) if job.seconds else None
    steady = later is None or abs(later.queued - thread.queued) <= thread.queued / 5
    yield Finding(
        "cores-oversubscribed",
        "warning" if steady and not (by_threads and budget.queued_pct < OWN_THREADS_PCT) else "info",
        f"{job.program} loses {percent(budget.queued_pct)} of its time waiting for a core: {why}.",
        "\n".join(
            [
                f"Pid {process.pid} on {process.node.name} was on a core {percent(100 * thread.on_core)}"
                f" of the time, and queued for one {percent(100 * thread.queued)}.",
                *([sentence(f"the job may run on {numbered('core', cores)} there")] if cores else []),
            ]
        ),
        advice,
        process.node.name if some or len(job.nodes) == 1 else None,
        job.id,
        ranks=tuple(job.rows[0].ranks[indices].tolist()) if some and job.rows[0].numbered else (),
        cause="cpu-contention",
        lost_pct=budget.queued_pct,
    )


def idle(job: JobTime, _: Budget) -> Iterator[Finding]:
    """Only a scheduler's job has cores that are kept for it. A GPU job seldom needs all that it gets."""
    if not job.infos or not job.infos[0].slurm_job or job.on_gpus or not job.seconds:
        return
    node = job.processes[0].node
    # A rank's own cores say nothing: it may be bound to one of many, or free to use those of other jobs.
    # Steps that run side by side share the allocation.
    own = [info for info in node.processes.layout.processes if info.slurm_job == job.infos[0].slurm_job]
    cores = max((info.slurm_cpus or 0 for info in own), default=0)
    shares = [usage.cpu_pct for info in own if (usage := node.processes.usage(info.pid))]
    used = None if None in shares else sum(filter(None, shares)) / 100
    if used and cores >= MIN_ALLOCATED_CORES and len(own) / 2 <= used <= (1 - IDLE_SHARE) * cores:
        threads = (own[0].tuning or {}).get("OMP_NUM_THREADS")
        yield Finding(
            "cores-idle",
            "info",
            f"{job.program} keeps {number(used, 1)} of its {cores} cores on {node.name} busy.",
            f"It has {plural(len(own), 'process', 'processes')} there"
            f"{f', with OMP_NUM_THREADS={threads}' if threads else ''}.",
            "Unless it needs their memory, ask for fewer cores, or use them: start it with srun or mpirun,"
            " and set OMP_NUM_THREADS to the cores of a rank.",
            job=job.id,
            lost_pct=100 * (1 - used / cores),
        )
