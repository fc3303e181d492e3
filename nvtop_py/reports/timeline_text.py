"""A report's timeline in local clock time."""

import textwrap
import time

from nvtop_py.core.wording import duration, printable, time_of_day
from nvtop_py.reports.summary.events import TimelineEntry
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.reports.summary_text import cut

MAX_LINES = 60  # without --full
WIDTH = 120


def is_eventful(summary: Summary) -> bool:
    """Tells whether the timeline tells more than the one screen of the summary does."""
    kinds = [entry.kind for entry in summary.timeline]
    several_jobs = kinds.count("job") > 1 and summary.command is None
    return several_jobs or "mark" in kinds or "xid" in kinds


def day_of(entry: TimelineEntry) -> str:
    return time.strftime("%a %d %b %Y, %Z", time.localtime(entry.wall_s))


def length_of(entry: TimelineEntry) -> str:
    return "" if entry.end_s is None else duration(round(entry.end_s - entry.start_s))


def kind_of(entry: TimelineEntry) -> str:
    return entry.severity if entry.kind == "finding" and entry.severity else entry.kind


def whose(entry: TimelineEntry, summary: Summary) -> str:
    """A mark is usually set on all of its job's nodes."""
    host = entry.host if len(summary.hosts) > 1 and entry.kind != "mark" else None
    return ", ".join(filter(None, (entry.user, entry.job, host)))


def timeline_lines(summary: Summary, full: bool) -> list[str]:
    """If it is too long, marks and notes go first."""
    ranked = sorted(summary.timeline, key=_importance)
    shown = set(map(id, ranked if full else ranked[:MAX_LINES]))
    lines, day = [], ""
    for entry in summary.timeline:
        if id(entry) not in shown:
            continue
        if day != (day := day_of(entry)):
            lines.append(f"{day}{' (simulated data)' if summary.simulated else ''}")
        start = f"{time_of_day(entry.wall_s)} {length_of(entry):>11}  {kind_of(entry):8}  "
        end = f" ({owner})" if (owner := printable(whose(entry, summary))) else ""
        if full:
            lines.append(start + entry.text + end)
        elif entry.kind == "finding":  # its cause is at its end, so it is never cut
            text, indent = start + printable(entry.text) + end, " " * len(start)
            lines += textwrap.wrap(text, WIDTH, subsequent_indent=indent, break_on_hyphens=False)
        else:
            lines.append(start + cut(entry.text, max(WIDTH - len(start + end), 40)) + end)
    if hidden := len(ranked) - len(shown):
        lines.append(f"and {hidden:,} more: add --full, or choose a part with --from and --to")
    return lines


def _importance(entry: TimelineEntry) -> int:
    if entry.severity == "critical":
        return 0
    return 1 if entry.kind == "job" or entry.severity == "warning" else 2
