"""A run's summary in a few plain sentences, the most important first."""

import signal
from collections.abc import Iterator

from nvtop_py.findings.ranks import MPI_BOUND_PCT
from nvtop_py.findings.rules import RULES
from nvtop_py.reports.summary.deaths import CLOCK_ERROR_S, Death
from nvtop_py.reports.summary.jobs import JobTotal
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.wording import duration, number, numbered

# Ranks that die this soon after a signal to `run` are taken to have died of it.
_STOPPING_S = 60.0
_TITLES = {rule.id: rule.title for rule in RULES}
_SIGNALS = {128 + number: number.name for number in signal.Signals}


def ending(exit_status: int | None) -> str | None:
    if exit_status is None:
        return None
    return f"killed by {_SIGNALS[exit_status]}" if exit_status in _SIGNALS else f"exit status {exit_status}"


def verdict(summary: Summary) -> str:
    return " ".join(_sentences(summary)) or "Nothing was measured."


def ended_early(summary: Summary) -> str | None:
    """Why a run's times and totals are not those of a whole run."""
    if summary.stop_signal:
        return f"was sent {summary.stop_signal.name}"
    if summary.exit_status:
        return _failed(summary.exit_status)
    if summary.jobs and any(rank.died for rank in summary.jobs[0].ranks):
        return "had a rank that died"
    if summary.command and summary.exit_status is None:
        return "was not recorded to its end"
    return None


def _failed(exit_status: int) -> str:
    return f"{'was' if exit_status in _SIGNALS else 'failed with'} {ending(exit_status)}"


def _how_it_ended(summary: Summary) -> Iterator[str]:
    stop, job = summary.stop_signal, summary.jobs[0] if summary.jobs else None
    if stop:
        yield f"nvtop-py received {stop.name}{_after(summary, stop.wall_s)} and passed it on."
    if summary.exit_status:
        yield f"The job {_failed(summary.exit_status)}."
    elif summary.command and summary.exit_status is None:
        yield "The recording ends before the job did."
    if not job or not (died := [rank.rank for rank in job.ranks if rank.died]):
        return
    first = job.first_death
    if first and not (
        stop and 0 <= (first.wall_s or stop.wall_s) - stop.wall_s + CLOCK_ERROR_S < _STOPPING_S
    ):
        where = f" on {first.host}" if job.nodes > 1 else ""
        order = " first" if len(died) > 1 else ""
        yield f"Rank {first.rank}{where} died{order}{_after(summary, first.wall_s)}: {_cause(first, job)}."
    else:
        which = numbered("rank", died) if len(died) < 6 else f"{len(died)} ranks"
        yield f"{which.capitalize()} {_ended_abruptly(job)}."


def _after(summary: Summary, wall_s: float | None) -> str:
    if wall_s is None or summary.started_wall_s is None or wall_s < summary.started_wall_s:
        return ""
    return f" after {duration(wall_s - summary.started_wall_s)}"


def _cause(death: Death, job: JobTotal) -> str:
    if death.abort_code is not None:
        return f"it called MPI_Abort with code {death.abort_code}"
    if death.signal is not None:
        return f"killed by {_SIGNALS.get(128 + death.signal, f'signal {death.signal}')}"
    if death.exit_code is not None:
        return f"it exited with status {death.exit_code} without MPI_Finalize"
    return f"it {_ended_abruptly(job)}"


def _ended_abruptly(job: JobTotal) -> str:
    return "ended abruptly" if job.source == "nccl" else "ended without MPI_Finalize"


def _sentences(summary: Summary) -> Iterator[str]:
    job = summary.jobs[0] if summary.jobs else None
    yield from _how_it_ended(summary)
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
    elif not troubles and not ended_early(summary):
        yield "Nothing else stands out."


def _about_mpi(job: JobTotal, mpi_pct: float, found: set[str]) -> str:
    library = job.library
    share = f"{'about ' * job.estimated}{_pct(mpi_pct)} of the time"
    wait_pct = job.imbalance_pct
    if not found:
        if library == "MPI" and mpi_pct < MPI_BOUND_PCT:
            return f"Not MPI bound: MPI takes {share}."
        remark = ", but mostly to start and end: too short a run to judge" * job.mostly_start_up
        return f"{library} takes {share}{remark}."
    opening = f"{library} bound" if "mpi-bound" in found else "Unbalanced"
    if any(rank.died for rank in job.ranks):
        cause = ""  # naming a straggler next to a death would read as its cause
    elif job.straggler is not None:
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
