"""Ranks that wait for each other, and through their own modules, stalls and placement."""

from functools import partial

import numpy as np

from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.wording import duration, number, percent
from nvtop_py.jobs import nccl_rules, stalls
from nvtop_py.nccl.collectives import waits_mostly_in_send_and_recv
from nvtop_py.ranks import placement
from nvtop_py.ranks.balance import mean_pct
from nvtop_py.ranks.names import rank_located, ranks_named, sentence
from nvtop_py.ranks.rows import JobRow
from nvtop_py.stacks.explanations import outside_text, with_cause_of_turns, with_straggler_cause

HOLDS_FOR_S = 10.0
IMBALANCE_PCT = 5.0


def over_text(job: JobRow) -> str:
    span = "the whole run" if job.since == "start" else "this part of the run"
    if job.seconds is not None:
        span = f"the last {duration(min(job.seconds, job.watched_s))}"
    return f"Over {span}{', by sampling' if job.estimated else ''}"


def is_imbalanced(job: JobRow) -> bool:
    """Without a probe's times, ranks also differ by chance or by design, so there someone must stand out."""
    min_pct = max(IMBALANCE_PCT, 100 * job.unseen_share)
    return job.lost_pct >= min_pct and (job.timing.exact or job.blamed != (None, None))


def imbalance(job: JobRow, waiting_pct: float) -> Finding | None:
    """`waiting_pct` is the budget's, which leaves out the waiting that work hides or that queueing causes."""
    lost_pct = min(job.lost_pct, waiting_pct)
    if lost_pct < IMBALANCE_PCT or not is_imbalanced(job):
        return None
    work, (slowest, slow_node) = job.shares.work, job.blamed
    lost = f"{'about ' if job.estimated else ''}{percent(lost_pct)} of their time"
    evidence = [
        f"{over_text(job)}, the ranks waited for {number(job.lost_pct, 1, '%')} of the time"
        f"{f' in {job.library.inside}' if job.library.runs_beside_work else ''}.",
        f"Evening out the work could save up to {percent(lost_pct)}."
        f" The load balance is {number(job.load_balance, 2)}, where 1 is perfect.",
        *nccl_rules.waiting_evidence(job),
    ]
    for role in job.roles:
        members = ranks_named(job.ranks[role.indices])
        evidence.append(sentence(f"{members} ({role.mark}): {percent(job.mpi_pct_of(role))} in MPI"))
    # Waiting that no one rank or node accounts for may be in the nature of the work.
    uneven = job.blamed.typical is not None and 100 * (1 - (job.load_balance or 0)) >= lost_pct / 2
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
        summary = (
            f"The ranks of {job.program} spend {lost} waiting in Send and Recv, as a pipeline's stages do."
        )
        advice = "More micro-batches make a pipeline's bubble smaller. Give its stages equal work."
    elif job.roles:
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
        if 100 * (1 - (job.load_balance or 0)) < lost_pct / 2:
            summary = f"{summary[:-1]}: they take turns being late."
        who = "all ranks worked alike" if len(busiest) == len(job.ranks) else f"{named} worked the most"
        evidence.append(sentence(f"{who}: {outside} of the time outside {job.library}"))
        advice = "Several ranks are slow, or they take turns. The heat map of the Ranks pane shows which."
    finding = Finding(
        "rank-imbalance",
        "warning" if uneven else "info",
        summary,
        "\n".join([*evidence, *map(sentence, job.notes)]),
        advice,
        host,
        job.id,
        ranks=tuple(blamed),
        lost_pct=lost_pct,
    )
    late = job.blamed.typical
    if job.seconds is None or (late is None and job.roles):
        return finding
    return with_cause_of_turns(finding, job) if late is None else with_straggler_cause(finding, job, late)


RULES = (
    nccl_rules.MISMATCH,
    *stalls.RULES,
    Rule(
        "ranks-share-core",
        about="job",
        needs_s=0,
        check=partial(placement.crowding, finding_id="ranks-share-core"),
        title="ranks shared a core",
        help="More ranks are bound to some cores than there are of those cores",
        explains=("cores-oversubscribed",),
        costs="queued",
    ),
    Rule(
        "ranks-share-gpu",
        about="job",
        needs_s=placement.SETTLES_IN_S,
        check=partial(placement.crowding, finding_id="ranks-share-gpu"),
        title="ranks shared a GPU",
        help="Ranks crowd one GPU beside free ones, or are spread unevenly",
    ),
)
