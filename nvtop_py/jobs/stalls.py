"""Holds the rules for `rank-stalled`, and words the one that goes by the calls that ranks wait in."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from msgspec import structs

from nvtop_py.core.arrays import Ints
from nvtop_py.core.finding import Finding, Rule, Severity
from nvtop_py.core.intervals import tables_every_s
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import duration, plural
from nvtop_py.jobs.nccl_rules import held_up_on_gpu
from nvtop_py.model.stacks import MIN_PROFILE_S
from nvtop_py.nccl.kernel_waiting import PRESUMED
from nvtop_py.processes.suspension import latest_suspension
from nvtop_py.ranks import silent_links
from nvtop_py.ranks.hangs import Hang, Wait, hang_of
from nvtop_py.ranks.names import nodes_named, rank_located, ranks_named, sentence
from nvtop_py.ranks.rows import JobRow, job_rows
from nvtop_py.stacks import rules as from_stacks
from nvtop_py.stacks.explanations import LEFT_EARLY, RESUME, SUSPENDED_BY, with_stacks
from nvtop_py.stacks.job_stacks import FRESH_S, latest_stacks
from nvtop_py.stacks.stalls import another_thread_works

MAX_NAMED = 4
# The other rules look this far back, and would take a suspension in that time for a fault of the job.
AFTER_SUSPENSION_S = 10.0
STALL_SYMPTOMS = (
    "nvlink-unused",
    "nvlink-uneven",
    "nvlink-bypassed",
    "gpu-underfilled",
    "gpu-held-idle",
    "gpu-starved",
    "mpi-bound",
    "communication-bound",
    "cores-oversubscribed",
    "cores-idle",
    "rank-imbalance",
)


def _tables_s(job: JobRow) -> float:
    """Gives the time that the last two tables cover, with one tick's jitter."""
    return 2.2 * tables_every_s(job.node_of(0).interval_s)


def _hangs(snapshot: Snapshot) -> Iterator[tuple[JobRow, Hang]]:
    for job in job_rows(snapshot):
        if hang := hang_of(job, snapshot.stall_s, _tables_s(job)):
            yield job, hang


def _severity(job: JobRow, hang: Hang) -> Severity | None:
    """People end jobs on a critical finding, so it is only for what cannot resolve."""
    if len(hang.died):
        return "critical"
    stacks = latest_stacks(job) if hang.working else {}
    if any(index not in stacks or another_thread_works(stacks[index]) for index in hang.working):
        return "info"
    if hang.cycle or hang.finalizing or 2 * hang.waiting >= int(job.live.sum()):
        return (
            "critical"
            if (hang.cycle or hang.mismatched or hang.finalizing or hang.skipped) and not hang.threaded
            else "warning"
        )
    # A few ranks may wait by design, and a master or server that receives from anyone surely does.
    return None if all(wait.any_source for wait in hang.waits) else "info"


def _from_calls(snapshot: Snapshot, only_info: bool) -> Iterator[Finding]:
    for job, hang in _hangs(snapshot):
        if (severity := _severity(job, hang)) and (severity == "info") == only_info:
            yield _dated(snapshot, job, hang, _finding(job, hang, severity))


def _suspended(snapshot: Snapshot) -> Iterator[Finding]:
    """Tells of a job all of whose ranks are suspended, or were a moment ago."""
    for job in job_rows(snapshot):
        latest = []
        for index in map(int, np.flatnonzero(job.live)):
            node = job.node_of(index)
            own, now_s = latest_suspension(node, job.members.info(index).pid), node.mono_s or 0
            if own is None or now_s - (own.until_s or now_s) > min(AFTER_SUSPENSION_S, snapshot.stall_s):
                break
            latest.append((own, now_s))
        else:
            if latest and not hang_of(job, snapshot.stall_s, _tables_s(job)):
                own, now_s = max(latest, key=lambda pair: pair[0].until_s is None)
                lasted = f" for {duration((own.until_s or now_s) - own.since_s)}" if own.since_s else ""
                yield Finding(
                    "rank-stalled",
                    "info",
                    f"{job.program} {'was' if own.until_s else 'has been'} {SUSPENDED_BY[own.by]}{lasted}.",
                    f"The job is {job.id}, of {plural(job.size, 'rank')}. That time counts towards no stall.",
                    "It runs again." if own.until_s else RESUME,
                    job=job.id,
                    cause="suspended",
                    since_s=snapshot.unix_time(snapshot.now_s - now_s + own.since_s) if lasted else None,
                )


def _dated(snapshot: Snapshot, job: JobRow, hang: Hang, finding: Finding) -> Finding:
    """From when the last of the waiting ranks entered its call."""
    last = min(hang.cycle or hang.waits[0].indices.tolist(), key=job.current.age_s.__getitem__)
    began_s = job.node_of(last).last_seen_s - float(job.current.age_s[last])
    return structs.replace(finding, since_s=snapshot.unix_time(began_s))


def _has(ranks: Ints) -> str:
    return f"{ranks_named(ranks)} {'has' if len(ranks) == 1 else 'have'}"


def _where(wait: Wait) -> str:
    call = "probably in NCCL" if wait.call == PRESUMED else f"in {wait.call}"
    return f"{call} for {duration(wait.age_s)}"


def _who_waits(job: JobRow, wait: Wait) -> str:
    who = (
        ranks_named(job.ranks[wait.indices]) if len(wait.indices) == 1 else plural(len(wait.indices), "rank")
    )
    return f"{who} {_where(wait)}"


def _deadlock(job: JobRow, cycle: list[int]) -> str:
    steps = [
        f"rank {job.ranks[index]} waits in {job.current.names[index]} for rank {job.ranks[following]}"
        for index, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True)
    ]
    return ", ".join(steps if len(steps) <= 3 else [*steps[:2], f"and so on round {len(steps):,} ranks"])


def _unseen(job: JobRow, hang: Hang) -> str:
    indices = np.flatnonzero(job.stale & np.isin(job.ranks, hang.unseen))
    silent = [job.hosts[index] for index in indices.tolist()]
    why = f"on {nodes_named(silent)}, silent" if silent else "not watched by a probe"
    return f"nothing is known of {ranks_named(hang.unseen)} ({why})"


def _cause(job: JobRow, hang: Hang) -> tuple[str, str]:
    """Returns what holds them up, and what to do."""
    if len(hang.died):
        return (
            f"{ranks_named(job.ranks[hang.died])} died",
            "The job cannot go on: end it. Look in its output, and in dmesg on that node for the OOM killer.",
        )
    if hang.finalizing:
        return (
            f"{_has(job.ranks[hang.finalizing])} left the program for Finalize",
            LEFT_EARLY,
        )
    if hang.skipped:
        return (
            f"{_has(job.ranks[hang.skipped])} skipped it for {job.current.names[hang.skipped[0]]}",
            "End the job. Every rank that opened a file must make its collective calls, even with no data.",
        )
    if len(hang.ended):
        return (
            f"{_has(job.ranks[hang.ended])} already finished",
            "Some ranks left the program early. Check that all take the same branches and loop counts.",
        )
    if hang.mismatched:
        return (
            "ranks of one communicator call different collectives",
            "Every rank of a communicator must call the same collectives in the same order.",
        )
    if hang.frozen:
        pid, host = job.members.pids[hang.frozen[0]], job.hosts[hang.frozen[0]]
        return (
            f"{_has(job.ranks[hang.frozen])} stopped running",
            f"The others spin, so see `ps -o stat,wchan -p {pid}` on {host}: D is a disk or driver.",
        )
    if len(hang.absent):
        arrived = "arrived" if job.current.sizes is None else "entered it"
        return (
            f"{_has(job.ranks[hang.absent])} not {arrived}",
            f"While it hangs, `nvtop-py stacks` shows where rank {job.ranks[hang.absent[0]]} is."
            " If such a wait is normal for this job, raise --stall.",
        )
    if len(hang.unseen):
        return _unseen(job, hang), "Check the nodes of those ranks, or add them with -H or --job."
    return (
        "no rank is missing",
        "Suspect the network, calls that do not match (tags, counts, order), or one very large transfer."
        + job.library.advice_on_hang,
    )


def _evidence(job: JobRow, hang: Hang) -> Iterator[str]:
    for wait in hang.waits:
        whom = ", from any rank" if wait.any_source else ""
        if wait.awaited is not None and len(wait.awaited):
            whom = f", waiting for {ranks_named(wait.awaited)}"
        yield sentence(f"{ranks_named(job.ranks[wait.indices])}: {_where(wait)}{whom}")
    for index in np.concatenate([hang.died, hang.ended, hang.absent])[:MAX_NAMED].tolist():
        row = job.rank_row(index)
        outside = f"is outside {job.library}"
        doing = {
            "running": f"is in {row.call}" if row.call else outside,
            "died": job.library.abrupt_end,
        }
        yield f"{rank_located(job, index)} {doing.get(row.state, 'has ' + row.state)}."
    yield from held_up_on_gpu(job, hang)
    if len(hang.unseen):
        yield sentence(_unseen(job, hang))
    if any(wait.call == PRESUMED for wait in hang.waits):
        yield "Those ranks have stopped launching, and their GPUs are still busy."
    yield f"The job is {job.program} ({job.id}), of {plural(job.size, 'rank')}."


def _finding(job: JobRow, hang: Hang, severity: Severity) -> Finding:
    cause, advice = _cause(job, hang)
    lead = f"{_who_waits(job, hang.waits[0])}; {cause}"
    if hang.cycle and not (len(hang.died) or hang.finalizing):
        cycle = f"for {duration(hang.age_s[hang.cycle].min())}: {_deadlock(job, hang.cycle)}"
        lead = f"deadlock {cycle}"
        advice = (
            "It will not resolve: end the job. Pair sends with receives by Sendrecv, or post receives first"
            " with Irecv; a Send may block until it is received."
        )
        if hang.threaded:
            lead = f"possible deadlock {cycle}"
            advice = (
                f"Another thread of {ranks_named(job.ranks[hang.threaded])} may yet make the missing call."
                " `nvtop-py stacks` shows what the threads do."
            )
    lead = lead[0].upper() + lead[1:]
    hosts = {job.hosts[index] for index in (*hang.died, *hang.absent)}
    host = hosts.pop() if len(hosts) == 1 else None
    evidence = "\n".join(_evidence(job, hang))
    blamed = {*hang.died, *hang.ended, *hang.absent, *hang.frozen, *hang.finalizing, *hang.skipped}
    ranks = tuple(job.ranks[sorted(blamed) or hang.cycle].tolist())
    finding = Finding("rank-stalled", severity, f"{lead}.", evidence, advice, host, job.id, ranks=ranks)
    only_absent = not (len(hang.died) or len(hang.ended) or hang.mismatched or hang.frozen or hang.cycle)
    # Stacks from before the ranks began to wait would show some other part of the program.
    sampled = latest_stacks(job, min(FRESH_S, hang.waits[0].age_s - MIN_PROFILE_S - 1))
    return with_stacks(
        finding,
        lead,
        job,
        sampled,
        hang.absent.tolist() if only_absent and not hang.finalizing else hang.finalizing,
    )


_STALLED = Rule(
    "rank-stalled",
    about="job",
    needs_s=0,
    check=partial(_from_calls, only_info=False),
    title="the job hung",
    help="Ranks have waited in one call for longer than `--stall`, or are deadlocked; info if suspended",
    explains=STALL_SYMPTOMS,
)
# A mere suspicion hides no warning, or the last alert about a job that hangs would be an all-clear.
RULES = (
    _STALLED,
    _STALLED._replace(check=partial(from_stacks.stalls, certain=True)),
    _STALLED._replace(check=partial(silent_links.suspected, certain=True)),
    _STALLED._replace(check=_suspended),
    _STALLED._replace(check=partial(from_stacks.stalls, certain=False), explains=()),
    _STALLED._replace(check=partial(silent_links.suspected, certain=False), explains=()),
    _STALLED._replace(check=partial(_from_calls, only_info=True), explains=()),
)
