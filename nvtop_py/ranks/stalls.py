"""`rank-stalled`, from the calls that ranks are waiting in."""

from collections.abc import Iterator

import numpy as np
from msgspec import structs

from nvtop_py.core.arrays import Ints
from nvtop_py.core.finding import Finding, Severity
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import duration, plural
from nvtop_py.model.stacks import MIN_PROFILE_S
from nvtop_py.nccl.kernel_waiting import PRESUMED
from nvtop_py.nccl.rules import held_up_on_gpu
from nvtop_py.ranks.hangs import Hang, Wait, hang_of
from nvtop_py.ranks.names import nodes_named, rank_located, ranks_named, sentence
from nvtop_py.ranks.rows import JobRow, job_rows
from nvtop_py.stacks.explanations import with_stacks
from nvtop_py.stacks.job_stacks import FRESH_S, latest_stacks

MAX_NAMED = 4


def _hangs(snapshot: Snapshot) -> Iterator[tuple[JobRow, Hang]]:
    for job in job_rows(snapshot):
        # The last two tables, and one tick's jitter.
        tables_s = 2.2 * max(WINDOW_S, job.node_of(0).interval_s)
        if hang := hang_of(job, snapshot.stall_s, tables_s):
            yield job, hang


def _stops_the_job(job: JobRow, hang: Hang) -> bool:
    return bool(hang.cycle or len(hang.died)) or 2 * hang.waiting >= int(job.live.sum())


def stalled(snapshot: Snapshot) -> Iterator[Finding]:
    for job, hang in _hangs(snapshot):
        if _stops_the_job(job, hang):
            certain = hang.cycle or len(hang.died) or hang.mismatched
            yield _dated(snapshot, job, hang, _finding(job, hang, "critical" if certain else "warning"))


def partly_stalled(snapshot: Snapshot) -> Iterator[Finding]:
    """A few ranks may wait by design, and a master or server that receives from anyone surely does."""
    for job, hang in _hangs(snapshot):
        if not _stops_the_job(job, hang) and not all(wait.any_source for wait in hang.waits):
            yield _dated(snapshot, job, hang, _finding(job, hang, "info"))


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
    """What holds them up, and what to do."""
    if len(hang.died):
        return (
            f"{ranks_named(job.ranks[hang.died])} died",
            "The job cannot go on: end it. Look in its output, and in dmesg on that node for the OOM killer.",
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
            f"The others spin, so look at `ps -o stat,wchan -p {pid}` on {host}: T is a signal, t a debugger,"
            " and D a file system or driver.",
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
        + (" NCCL_DEBUG=INFO logs each rank's collectives." if job.source == "nccl" else ""),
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
            "died": "ended abruptly" if job.source == "nccl" else "ended without MPI_Finalize",
        }
        yield f"{rank_located(job, index)} {doing.get(row.state, 'has ' + row.state)}."
    yield from held_up_on_gpu(job, hang)
    if len(hang.unseen):
        yield sentence(_unseen(job, hang))
    if any(wait.call == PRESUMED for wait in hang.waits):
        yield "Those ranks stopped launching between two trace windows, and their GPUs are still busy."
    yield f"The job is {job.program} ({job.id}), of {plural(job.size, 'rank')}."


def _finding(job: JobRow, hang: Hang, severity: Severity) -> Finding:
    cause, advice = _cause(job, hang)
    summary = f"{_who_waits(job, hang.waits[0])}; {cause}"
    if hang.cycle and not len(hang.died):
        summary = (
            f"deadlock for {duration(job.current.age_s[hang.cycle].min())}: {_deadlock(job, hang.cycle)}"
        )
        advice = (
            "It will not resolve: end the job. Pair sends with receives by Sendrecv, or post receives first"
            " with Irecv; a Send may block until it is received. A job that is suspended as a whole can look"
            " the same."
        )
    hosts = {job.hosts[index] for index in (*hang.died, *hang.absent)}
    host = hosts.pop() if len(hosts) == 1 else None
    evidence = "\n".join(_evidence(job, hang))
    ranks = tuple(job.ranks[[*hang.died, *hang.ended, *hang.absent, *hang.frozen] or hang.cycle].tolist())
    finding = Finding(
        "rank-stalled", severity, sentence(summary), evidence, advice, host, job.id, ranks=ranks
    )
    only_absent = not (len(hang.died) or len(hang.ended) or hang.mismatched or hang.frozen or hang.cycle)
    # Stacks from before the ranks began to wait would show some other part of the program.
    sampled = latest_stacks(job, min(FRESH_S, hang.waits[0].age_s - MIN_PROFILE_S - 1))
    return with_stacks(finding, job, sampled, hang.absent.tolist() if only_absent else [])
