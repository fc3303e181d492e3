"""A recording's summary: the one that its recorder left in the file, or else one made by playing it."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from nvtop_py import __version__
from nvtop_py.core.settings import FindingSettings, finding_settings
from nvtop_py.recording.recording import Recording
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.skimming import skimmed
from nvtop_py.reports.summary.summary import Summary, summarise
from nvtop_py.reports.summary.time_series import SavedPoint, TimeSeries
from nvtop_py.session.timeline import EVERY_TICK_FOR_S

if TYPE_CHECKING:
    from nvtop_py.session.watch import Watch

# A shorter recording is played in a few seconds.
MIN_SAVED_S = 600.0
# A log must see every sample, so a watch that keeps one could no longer catch up with a large cluster.
MAX_FOLLOWED_NODES = 64


class SavedReport(msgspec.Struct, frozen=True):
    """It holds only for a reader that would judge the same way."""

    judged_by: tuple[str, float, FindingSettings]
    summary: Summary
    series: list[SavedPoint]


def _judged_by(log: RunLog) -> tuple[str, float, FindingSettings]:
    return __version__, log.session.stall_s, finding_settings()


def log_of(watch: "Watch") -> RunLog:
    """Returns a log that follows the watch, or that stays empty if there are too many nodes."""
    log = RunLog(session=watch.session)
    if len(watch.stream.expected) <= MAX_FOLLOWED_NODES:
        watch.on_tick = log.follow
    return log


def report_to_save(log: RunLog) -> bytes:
    if log.length_s < MIN_SAVED_S or len(log.session.statuses) > MAX_FOLLOWED_NODES:
        return b""
    return msgspec.json.encode(SavedReport(_judged_by(log), summarise(log), log.series.saved()))


def summary_of(
    recording: Recording,
    stall_s: float | None = None,
    only_job: str | None = None,
    on_progress: Callable[[float], object] = lambda at_s: None,
) -> tuple[Summary, TimeSeries]:
    recording.verify()
    log = RunLog(stall_s or recording.stall_s)
    with contextlib.suppress(msgspec.DecodeError):  # there is none, or it is another version's
        saved = msgspec.json.decode(recording.saved_report(), type=SavedReport)
        if saved.judged_by == _judged_by(log) and not only_job:
            return saved.summary, TimeSeries(saved.series)
    if len(recording.nodes) == 1 and recording.end_s > EVERY_TICK_FOR_S:
        log = skimmed(log, recording.read(), on_progress)
    else:
        for at_s in log.play(recording.read()):
            on_progress(at_s)
    return summarise(log, only_job, recording.warnings, recording.part), log.series
