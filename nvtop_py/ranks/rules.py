"""The rules about ranks: how their time divides, and through their own modules, stalls and placement."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from nvtop_py.core.finding import Finding, Rule, Severity
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import duration, number, percent
from nvtop_py.nccl import rules as nccl
from nvtop_py.nccl.collectives import waits_mostly_in_send_and_recv
from nvtop_py.ranks import placement, stalls
from nvtop_py.ranks.balance import mean_pct
from nvtop_py.ranks.history.tables import starts_or_ends_mpi
from nvtop_py.ranks.names import rank_located, ranks_named, sentence
from nvtop_py.ranks.rows import JobRow, job_rows
from nvtop_py.stacks import rules as from_stacks
from nvtop_py.stacks.explanations import outside_text, with_straggler_cause

HOLDS_FOR_S = 10.0
# Intel APS draws the line for MPI time at the same share.
MPI_BOUND_PCT = 10.0
IMBALANCE_PCT = 5.0


def _over(job: JobRow) -> str:
    span = "the whole run" if job.since == "start" else "this part of the run"
    if job.seconds is not None:
        span = f"the last {duration(min(job.seconds, job.watched_s))}"
    return f"Over {span}{', by sampling' if job.estimated else ''}"


def _is_mpi_bound(job: JobRow) -> bool:
    """NCCL's kernels may run beside the computation, so their share alone is no loss."""
    mpi_pct = (job.mpi_pct or 0) * _past_start(job)
    if job.library.runs_beside_work or job.size < 2 or mpi_pct < MPI_BOUND_PCT:
        return False
    # Where the time is mostly waiting and little else, `rank-imbalance` has said it all.
    return not (is_imbalanced(job) and mpi_pct - job.lost_pct < min(MPI_BOUND_PCT, job.lost_pct))


def _past_start(job: JobRow) -> float:
    """The part of a whole run's MPI time that is not starting and ending MPI, which fill a short job."""
    functions = job.functions if job.seconds is None else []
    start_s = sum(function.mean_s for function in functions if starts_or_ends_mpi(function.name))
    if not (start_s and job.mpi_pct):
        return 1.0
    waiting = (job.imbalance_pct or 0) / job.mpi_pct  # counts even if it was in Finalize
    return max(1 - start_s / float(np.nanmean(job.totals.mpi_s)), waiting)


def _mpi_bound(job: JobRow) -> Finding:
    split = ""
    advice = "Start it with `nvtop-py run` to tell waiting from transfer, and to see the functions."
    if job.mpi_pct and job.imbalance_pct is not None:
        split = f", and {number(job.imbalance_pct, 1, '%')} waiting for each other"
        advice = (
            "Much of it is waiting, so even out the work before tuning MPI."
            if job.imbalance_pct >= job.mpi_pct / 3
            else "Send fewer and larger messages, overlap them with work, or give each rank more to do."
        )
    evidence = [f"{_over(job)}, the ranks spent {number(job.mpi_pct, 1, '%')} of their time in MPI{split}."]
    if functions := job.functions:
        total_s = sum(function.mean_s for function in functions) or 1
        named = (f"{function.name} {percent(100 * function.mean_s / total_s)}" for function in functions[:3])
        evidence.append(f"Of the time in MPI: {', '.join(named)}.")
    about = "about " if job.estimated else ""
    summary = (
        f"{job.program} is MPI bound: its ranks spend {about}{percent(job.mpi_pct)} of their time in MPI."
    )
    return Finding(
        "mpi-bound", "warning", summary, "\n".join([*evidence, *map(sentence, job.notes)]), advice, job=job.id
    )


def is_imbalanced(job: JobRow) -> bool:
    """Without a probe's times, ranks also differ by chance or by design, so there someone must stand out."""
    min_pct = max(IMBALANCE_PCT, 100 * job.unseen_share)
    return job.lost_pct >= min_pct and (job.timing.exact or job.blamed != (None, None))


def _imbalance(job: JobRow) -> Finding:
    work, (slowest, slow_node) = job.shares.work, job.blamed
    lost = f"{'about ' if job.estimated else ''}{percent(job.lost_pct)} of their time"
    evidence = [
        f"{_over(job)}, the ranks waited for {number(job.lost_pct, 1, '%')} of the time"
        f"{f' in {job.library.inside}' if job.library.runs_beside_work else ''}.",
        "Evening out the work could save up to that much."
        f" The load balance is {number(job.load_balance, 2)}, where 1 is perfect.",
        *nccl.waiting_evidence(job),
    ]
    for role in job.roles:
        members = ranks_named(job.ranks[role.indices])
        evidence.append(sentence(f"{members} ({role.mark}): {percent(job.mpi_pct_of(role))} in MPI"))
    severity: Severity = "warning"
    host, blamed = None, []
    if slow_node is not None:
        host, there = job.slow_node, job.members.nodes == job.members.nodes[slow_node]
        summary = f"Node {host} is slow as a whole: the ranks of {job.program} spend {lost} waiting for it."
        evidence.append(
            f"Its {ranks_named(job.ranks[there])} were outside {job.library} {percent(mean_pct(work[there]))}"
            f" of the time, the others {percent(mean_pct(work[~there]))}."
        )
        blamed = job.ranks[there].tolist()
        advice = "Compare its clocks, throttling and other load with its peers', or run without it."
    elif slowest is not None:
        host, blamed = job.hosts[slowest], [job.straggler]
        summary = f"Rank {job.straggler} is the straggler: the ranks of {job.program} spend {lost} waiting."
        evidence.append(
            f"{rank_located(job, slowest)} {outside_text(job, slowest)},"
            f" the others {percent(mean_pct(np.delete(work, slowest)))}."
        )
        advice = "See whether it has more to do (data, I/O, logging), or a slower or shared core or GPU."
        if not job.timing.counts_functions:  # roles are told apart by the functions that ranks call
            advice += " A rank with a role of its own looks the same from outside."
    elif job.nccl_probe and waits_mostly_in_send_and_recv(job.nccl_probe, job.since):
        severity = "info"
        summary = (
            f"The ranks of {job.program} spend {lost} waiting in Send and Recv, as a pipeline's stages do."
        )
        advice = "More micro-batches make a pipeline's bubble smaller. Give its stages equal work."
    elif job.roles:
        severity = "info"
        summary = (
            f"The {len(job.roles)} groups of ranks in {job.program} spend {lost} waiting for each other."
        )
        advice = "Move ranks or work from the group with the most MPI time to the one with the least."
    else:
        summary = (
            f"The ranks of {job.program} spend {lost} waiting for each other, and no one rank is the cause."
        )
        busiest = np.flatnonzero(work >= np.fmax.reduce(work) - IMBALANCE_PCT / 100)
        named, outside = ranks_named(job.ranks[busiest]), percent(mean_pct(work[busiest]))
        who = "all ranks worked alike" if len(busiest) == len(job.ranks) else f"{named} worked the most"
        evidence.append(sentence(f"{who}: {outside} of the time outside {job.library}"))
        advice = "Several ranks are slow, or they take turns. The heat map of the Ranks pane shows which."
    finding = Finding(
        "rank-imbalance",
        severity,
        summary,
        "\n".join([*evidence, *map(sentence, job.notes)]),
        advice,
        host,
        job.id,
        ranks=tuple(blamed),
    )
    late = job.blamed.typical
    return finding if late is None or job.seconds is None else with_straggler_cause(finding, job, late)


def balance_findings(job: JobRow) -> list[Finding]:
    """Judges a job over any window, such as a whole run, however short."""
    return [
        *([_imbalance(job)] if is_imbalanced(job) else []),
        *([_mpi_bound(job)] if _is_mpi_bound(job) else []),
    ]


def _lasting(
    snapshot: Snapshot, holds: Callable[[JobRow], bool], finding: Callable[[JobRow], Finding]
) -> Iterator[Finding]:
    """What holds now and has held for a while. A job's first tick covers no time, hence the margin."""
    now = {job.id for job in job_rows(snapshot) if job.watched_s >= 0.9 * HOLDS_FOR_S and holds(job)}
    for job in job_rows(snapshot, HOLDS_FOR_S) if now else ():
        if job.id in now and holds(job):
            yield finding(job)


def _imbalances(snapshot: Snapshot) -> Iterator[Finding]:
    yield from _lasting(snapshot, is_imbalanced, _imbalance)
    yield from from_stacks.straggler(snapshot)


RULES = (
    nccl.MISMATCH,
    *stalls.RULES,
    Rule(
        "ranks-share-core",
        about="job",
        needs_s=0,
        check=partial(placement.crowding, finding_id="ranks-share-core"),
        title="ranks shared a core",
        help="More ranks are bound to some cores than there are of those cores",
    ),
    Rule(
        "ranks-share-gpu",
        about="job",
        needs_s=placement.SETTLES_IN_S,
        check=partial(placement.crowding, finding_id="ranks-share-gpu"),
        title="ranks shared a GPU",
        help="Ranks crowd one GPU beside free ones, or are spread unevenly",
    ),
    Rule(
        "rank-imbalance",
        about="job",
        needs_s=HOLDS_FOR_S,
        check=_imbalances,
        title="",
        help="Ranks wait for each other for 5 % of the time; it names the straggler",
    ),
    Rule(
        "mpi-bound",
        about="job",
        needs_s=HOLDS_FOR_S,
        check=partial(_lasting, holds=_is_mpi_bound, finding=_mpi_bound),
        title="",
        help="MPI takes 10 % of the time or more, and not just by waiting",
    ),
)
