"""What alerts must know beyond the findings: that a rank has died, or that a trouble may last unseen."""

import signal
from collections.abc import Iterator, Sequence

from nvtop_py.core.finding import Finding
from nvtop_py.core.settings import finding_settings
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import plural
from nvtop_py.model.ranks import DIED, RankInfo, base_job
from nvtop_py.ranks.deaths import Death, first_death
from nvtop_py.ranks.rows import job_rows
from nvtop_py.session.rules import explains
from nvtop_py.stacks.job_stalls import may_be_stalled

_ASKED_TO_END = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def may_last(gone: Finding, snapshot: Snapshot, findings: Sequence[Finding]) -> bool:
    """A finding also goes when its node falls silent, when its job stands still, or behind a worse one."""
    if not gone.job:
        return gone.host is not None and snapshot.nodes[gone.host].state != "live"
    return any(explains(finding, gone) for finding in findings) or any(
        job.stale.any() or may_be_stalled(job, for_s=WINDOW_S)
        for job in job_rows(snapshot)
        if base_job(job.id) == base_job(gone.job)
    )


def deaths(snapshot: Snapshot, mourned: set[int]) -> Iterator[Finding]:
    """Gives the first death of each job that is not yet `mourned`, and adds the job's number to those.

    It is no rule, since a job is usually gone within a second of it, and reports tell it in their verdict.
    """
    for job in snapshot.ranks.jobs:
        if DIED not in job.states or not job.witnessed or job.number in mourned:
            continue
        members = job.members
        ranks = zip(members.infos, members.hosts, job.states, strict=True)
        dead = [(info, host) for info, host, state in ranks if state == DIED and _ended_badly(info)]
        if not dead or "rank-died" in finding_settings().muted:
            continue
        mourned.add(job.number)
        first, (info, _) = first_death(dead), dead[0]
        events = snapshot.ordered[0].events
        if any(e.kind == "signal" and e.run == info.run and e.code in _ASKED_TO_END for e in events):
            continue  # a launcher that is asked to end may kill its ranks
        who = f"Rank {first.rank}" if first else plural(len(dead), "rank")
        yield Finding(
            "rank-died",
            "critical",
            f"{who} of {members.program} {_fate(first)}.",
            f"So far {plural(len(dead), 'rank')} of the job ended abruptly.",
            "Look in the job's output, and in dmesg on that node for the OOM killer.",
            host=first.host if first else None,
            job=members.id,
            ranks=(first.rank,) if first else tuple(info.rank for info, _ in dead),
            since_s=first.wall_s if first else None,
        )


def _ended_badly(info: RankInfo) -> bool:
    """Where the end was not seen, only MPI's ranks are at fault: they must have called Finalize."""
    if info.signal is not None:
        return info.signal not in _ASKED_TO_END
    if info.abort_code is not None or info.exit_code is not None:
        return info.abort_code is not None or info.exit_code != 0
    return info.source == "probe"


def _fate(death: Death | None) -> str:
    if death and death.abort_code is not None:
        return f"called MPI_Abort with code {death.abort_code}"
    if death and death.signal:
        return f"was killed by signal {death.signal}"
    return f"exited with status {death.exit_code}" if death and death.exit_code else "died"
