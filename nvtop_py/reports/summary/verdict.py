"""A run's summary in a few plain sentences, the most important first."""

from collections.abc import Iterator

from nvtop_py.budget import launcher
from nvtop_py.budget.losses import largest_loss
from nvtop_py.core.wording import duration, number, numbered
from nvtop_py.jobs.communication import BOUND_PCT
from nvtop_py.jobs.rows import JobFigures
from nvtop_py.ranks.deaths import CLOCK_ERROR_S
from nvtop_py.reports.summary.findings import TimedFinding
from nvtop_py.reports.summary.log import SIGNAL_NAMES
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.reports.summary.timeline import cause_of_death
from nvtop_py.session.rules import RULES

# Ranks that die this soon after a signal to `run` are taken to have died of it.
_STOPPING_S = 60.0
_TITLES = {rule.id: rule.title for rule in RULES}


def ending(exit_status: int | None) -> str | None:
    if exit_status is None:
        return None
    name = SIGNAL_NAMES.get(exit_status - 128)
    return f"killed by {name}" if name else f"exit status {exit_status}"


def verdict(summary: Summary) -> str:
    return " ".join(verdict_sentences(summary))


def headline_finding(summary: Summary) -> TimedFinding | None:
    """Returns a critical fault or else the last hang, which the verdict quotes."""
    critical = [finding for finding in summary.findings if finding.severity == "critical"]
    hangs = [each for each in summary.findings if (each.id, each.severity) == ("rank-stalled", "warning")]
    return critical[0] if critical else max(hangs, key=lambda hang: hang.end_s, default=None)


def ended_early(summary: Summary) -> str | None:
    """Tells why a run's times and totals are not those of a whole run."""
    if summary.stop_signal:
        return f"was sent {summary.stop_signal.name}"
    if summary.ended_by:
        return f"was ended by {summary.ended_by}"
    if summary.exit_status:
        return _failed(summary.exit_status)
    if summary.jobs and any(rank.died for rank in summary.jobs[0].ranks):
        return "had a rank that died"
    if summary.command and summary.exit_status is None and not summary.part_s:
        return "was not recorded to its end"
    return None


def _failed(exit_status: int) -> str:
    return f"{'was' if exit_status - 128 in SIGNAL_NAMES else 'failed with'} {ending(exit_status)}"


def _how_it_ended(summary: Summary) -> Iterator[str]:
    stop, job = summary.stop_signal, summary.jobs[0] if summary.jobs else None
    if summary.ended_by:
        yield f"The job was ended by {summary.ended_by}{_after(summary, stop.wall_s) if stop else ''}."
        return
    if stop:
        yield f"nvtop-py received {stop.name}{_after(summary, stop.wall_s)} and passed it on."
    if summary.exit_status:
        yield f"The job {_failed(summary.exit_status)}."
    elif summary.command and summary.exit_status is None and not summary.part_s:
        yield "The recording ends before the job did."
    if summary.out_of_memory and not (job and job.first_death and job.first_death.signal):
        yield "Just before, the kernel killed a process for lack of memory."
    if not job or not (died := [rank.rank for rank in job.ranks if rank.died and rank.rank is not None]):
        return
    first = job.first_death
    if first and not (
        stop and 0 <= (first.wall_s or stop.wall_s) - stop.wall_s + CLOCK_ERROR_S < _STOPPING_S
    ):
        where = f" on {first.host}" if job.nodes > 1 else ""
        order = " first" if len(died) > 1 else ""
        starved = summary.out_of_memory and first.signal
        # The kernel counts its kills for each cgroup, and does not say whom it killed.
        cause = "the kernel probably killed it for lack of memory" if starved else cause_of_death(first, job)
        yield f"Rank {first.rank}{where} died{order}{_after(summary, first.wall_s)}: {cause}."
    else:
        which = numbered("rank", died) if len(died) < 6 else f"{len(died)} ranks"
        yield f"{which.capitalize()} {job.library.abrupt_end}."


def _after(summary: Summary, wall_s: float | None) -> str:
    if wall_s is None or summary.started_wall_s is None or wall_s < summary.started_wall_s:
        return ""
    return f" after {duration(wall_s - summary.started_wall_s)}"


def verdict_sentences(summary: Summary) -> list[str]:
    """What went wrong comes before the figures that are merely of interest."""
    job, headline = summary.jobs[0] if summary.jobs else None, headline_finding(summary)
    sentences = list(_how_it_ended(summary))
    if headline:
        sentences.insert(len(sentences) if _died_before(summary, headline) else 0, headline.summary)
    figures = list(_about_gpus(summary))
    # A hang's time in MPI says nothing of the program.
    if job and not (headline and headline.job == job.id):
        sentences += filter(None, [_time_lost(summary, job)])
        if job.mpi_pct is not None:
            figures.insert(0, _time_in_mpi(job, job.mpi_pct))
    troubles = [finding for finding in summary.findings if finding.severity != "info"]
    titles = (_TITLES.get(finding.id) for finding in troubles if not headline or finding.id != headline.id)
    if named := list(dict.fromkeys(filter(None, titles)))[:3]:
        sentences.append(f"Look into this: {'; '.join(named)}.")
    if not troubles and not summary.on_gpus and not (job and job.mpi_pct is not None):
        on_gpus = ", and no job was seen on a GPU" if summary.gpus else ""
        figures.append(f"No MPI call was measured{on_gpus}.")
    elif not summary.findings and not ended_early(summary):
        figures.append("Nothing else stands out.")
    return sentences + figures or ["Nothing was measured."]


def _died_before(summary: Summary, finding: TimedFinding) -> bool:
    """Then the death is the cause. Otherwise the job was ended because of what the finding says."""
    death = summary.jobs[0].first_death if summary.jobs else None
    if death is None or death.wall_s is None or summary.started_wall_s is None:
        return False
    return death.wall_s - summary.started_wall_s < finding.start_s


def _about_gpus(summary: Summary) -> Iterator[str]:
    if summary.on_gpus and (busy_pct := summary.gpu_mean("busy_pct")) is not None:
        sm_pct, limit = summary.gpu_mean("sm_active_pct"), "at most " if summary.sm_active_is_bound else ""
        sms = "" if sm_pct is None else f", with {limit}{_pct(sm_pct)} of the SMs active"
        subject = "The GPUs were" if len(summary.own_gpus) > 1 else "The GPU was"
        yield f"{subject} busy {_pct(busy_pct)} of the time{sms}."


def _time_in_mpi(job: JobFigures, mpi_pct: float) -> str:
    takes = f"{job.library} takes {'about ' if job.estimated else ''}{_pct(mpi_pct)} of the time"
    if not job.library.runs_beside_work and mpi_pct < BOUND_PCT:
        return f"Not MPI bound: {takes}."
    if job.mostly_start_up:
        return f"{takes}, but mostly to start and end: too short a run to judge."
    return f"{takes}."


def _time_lost(summary: Summary, job: JobFigures) -> str | None:
    def held_share(finding: TimedFinding) -> float:
        held_s = sum(end_s - start_s for start_s, end_s in finding.spans_s)
        always = finding.overall or finding.id == launcher.RULE.id
        return 1.0 if always else min(held_s / max(job.end_s - job.start_s, 1e-3), 1)

    loss = None if job.mostly_start_up else largest_loss(job.id, job.budget, summary.findings, held_share)
    if loss is None:
        return None
    # Naming a straggler next to a death would read as its cause.
    if any(rank.died for rank in job.ranks) and not summary.ended_by:
        loss = largest_loss(job.id, job.budget, ()) or loss
    about = "about " if job.estimated else ""
    return f"{job.program} loses most to {loss.text}: {about}{_pct(loss.pct)} of its time."


def _pct(value_pct: float) -> str:
    return number(value_pct, 1 if 0 < value_pct < 9.95 else 0, "%")
