"""A run's summary in a few plain sentences, the most important first."""

import signal
from collections.abc import Iterator

from nvtop_py.findings.ranks import MPI_BOUND_PCT
from nvtop_py.findings.rules import RULES
from nvtop_py.reports.summary.jobs import JobTotal
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.wording import number, numbered

_TITLES = {rule.id: rule.title for rule in RULES}
_SIGNALS = {128 + number: number.name for number in signal.Signals}


def ending(exit_status: int | None) -> str | None:
    if exit_status is None:
        return None
    return f"killed by {_SIGNALS[exit_status]}" if exit_status in _SIGNALS else f"exit status {exit_status}"


def verdict(summary: Summary) -> str:
    return " ".join(_sentences(summary)) or "Nothing was measured."


def _sentences(summary: Summary) -> Iterator[str]:
    job = summary.jobs[0] if summary.jobs else None
    if summary.exit_status:
        how = "was" if summary.exit_status in _SIGNALS else "failed with"
        yield f"The job {how} {ending(summary.exit_status)}."
    if job and (died := [rank.rank for rank in job.ranks if rank.died]):
        which = numbered("rank", died) if len(died) < 6 else f"{len(died)} ranks"
        yield f"{which.capitalize()} ended without MPI_Finalize."
    if job and job.mpi_pct is not None:
        yield _about_mpi(job, job.mpi_pct, {f.id for f in summary.findings if f.job == job.id and f.overall})
    if summary.on_gpus and (busy_pct := summary.gpu_mean("busy_pct")) is not None:
        sm_pct, limit = summary.gpu_mean("sm_active_pct"), "at most " * summary.sm_active_is_bound
        sms = "" if sm_pct is None else f", with {limit}{_pct(sm_pct)} of the SMs active"
        subject = "The GPUs were" if len(summary.own_gpus) > 1 else "The GPU was"
        yield f"{subject} busy {_pct(busy_pct)} of the time{sms}."
    troubles = [_TITLES.get(finding.id) for finding in summary.findings if finding.severity != "info"]
    if named := list(dict.fromkeys(filter(None, troubles)))[:3]:
        yield f"Look into this: {'; '.join(named)}."
    elif not summary.on_gpus and not (job and job.mpi_pct is not None):
        yield "No MPI call was measured, and no job was seen on a GPU."
    elif not troubles and not summary.exit_status:
        yield "Nothing else stands out."


def _about_mpi(job: JobTotal, mpi_pct: float, found: set[str]) -> str:
    library = "NCCL" if job.source == "nccl" else "MPI"
    share = f"{'about ' * (job.source == 'sampled')}{_pct(mpi_pct)} of the time"
    wait_pct = job.imbalance_pct
    if not found:
        if library == "MPI" and mpi_pct < MPI_BOUND_PCT:
            return f"Not MPI bound: MPI takes {share}."
        remark = ", but mostly to start and end: too short a run to judge" * job.mostly_start_up
        return f"{library} takes {share}{remark}."
    opening = f"{library} bound" if "mpi-bound" in found else "Unbalanced"
    if job.straggler is not None:
        cause = f", and the others wait for rank {job.straggler}"
    elif job.slow_node:
        cause = f", and the others wait for node {job.slow_node}"
    elif wait_pct is None:
        cause = ""
    elif wait_pct > mpi_pct / 2:
        cause = ", mostly ranks waiting for each other"
    else:
        most = [f" in {row.name}" for row in job.functions[:1] if (row.time_pct or 0) > mpi_pct / 2]
        cause = f", mostly transfer{''.join(most)} rather than waiting ({_pct(wait_pct)})"
    return f"{opening}: {library} takes {share}{cause}."


def _pct(value_pct: float) -> str:
    return number(value_pct, 1 if 0 < value_pct < 9.95 else 0, "%")
