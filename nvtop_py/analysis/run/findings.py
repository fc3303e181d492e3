"""The findings of a run's summary: those seen as it went, and those that its totals show."""

from collections.abc import Collection, Sequence

from msgspec import structs

from nvtop_py.analysis.run.jobs import Found
from nvtop_py.analysis.run.log import RunLog
from nvtop_py.analysis.timeline import Episode, subject
from nvtop_py.findings.ranks import HOLDS_FOR_S, STALL_SYMPTOMS, balance_findings
from nvtop_py.findings.rule import Finding, mildness

_OF_BALANCE = ("rank-imbalance", "mpi-bound")


class TimedFinding(Finding, frozen=True, kw_only=True):
    """Times count from the start of the recording."""

    start_s: float
    end_s: float
    spans_s: Sequence[tuple[float, float]]  # when the live rule held
    overall: bool  # the totals of the whole run show it, and its words are about those


def timed_findings(log: RunLog, jobs: Sequence[Found], ids: Collection[str] | None) -> list[TimedFinding]:
    """Worst first. With `ids`, only those about these jobs, or about the nodes themselves."""
    episodes = [e for e in log.findings.episodes if ids is None or e.finding.job in (None, *ids)]
    overall = {(f.id, f.job): f for job in jobs for f in _overall(job, log)}
    episodes = [
        episode
        for episode in episodes
        if not _is_symptom(episode, log)
        and ((episode.finding.id, episode.finding.job) in overall or not _is_flicker(episode))
    ]
    alike: dict[tuple[object, ...], list[Episode]] = {key: [] for key in overall}
    for episode in episodes:
        key = (episode.finding.id, episode.finding.job)
        alike.setdefault(key if key in overall else subject(episode.finding), []).append(episode)
    findings = []
    for about, own in alike.items():
        whole = next((finding for key, finding in overall.items() if key == about), None)
        finding = whole or min(own, key=lambda e: (mildness(e.finding), e.start_s - e.end_s)).finding
        spans_s = [(round(episode.start_s, 3), round(episode.end_s, 3)) for episode in own]
        start_s, end_s = (spans_s[0][0], spans_s[-1][1]) if own else (0.0, round(log.length_s, 3))
        words = structs.asdict(finding)
        findings.append(
            TimedFinding(**words, start_s=start_s, end_s=end_s, spans_s=spans_s, overall=bool(whole))
        )
    return sorted(findings, key=lambda finding: (mildness(finding), finding.start_s))


def _is_flicker(episode: Episode) -> bool:
    """A share near its limit crosses it now and then, as when one rank writes the results."""
    return episode.finding.id in _OF_BALANCE and episode.end_s - episode.start_s < HOLDS_FOR_S


def _is_symptom(episode: Episode, log: RunLog) -> bool:
    """Other rules fire sooner than the one for a stall, so live they cannot know that it caused them."""
    spans = log.standstills.get(episode.finding.job, ())
    return episode.finding.id in STALL_SYMPTOMS and any(
        start_s <= episode.start_s and episode.end_s <= end_s + HOLDS_FOR_S for start_s, end_s in spans
    )


def _overall(job: Found, log: RunLog) -> list[Finding]:
    """None if start-up, or a hang, made up most of the time in MPI."""
    stalled_s = sum(end_s - start_s for start_s, end_s in log.standstills.get(job.total.id, ()))
    if job.row is None or job.total.mostly_start_up or stalled_s > (job.total.mpi_s or 0) / 2:
        return []
    return balance_findings(job.row)
