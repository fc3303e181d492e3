"""The line under the panes that shows where a replay stands, and when findings held."""

import time

from nvtop_py.core.finding import SEVERITIES
from nvtop_py.core.wording import clock
from nvtop_py.session.timeline import Position
from nvtop_py.widgets.base.text import Line, Span, beside, fit, width_of

_MARKS: dict[str, Span] = {
    "critical": ("✖", "critical"),
    "warning": ("▲", "warning"),
    "info": ("i", "accent"),
}


def timeline(position: Position, width: int) -> Line:
    if position.problem:
        return fit([(f" {position.problem}", "critical")], width)
    state = "paused" if position.paused else f"{position.speed:g}×"
    if position.live:
        here, end = f"-{clock(position.end_s - position.at_s)}", "now"
    else:
        here, end = clock(position.at_s), clock(position.end_s)
    left: Line = [(f" {state:>6} ", "warning" if position.paused else "good"), (f"{here} ", "strong")]
    right: Line = [(f" {end} ", "dim")]
    if width >= 100:
        right.append((time.strftime("· %d %b %H:%M:%S ", time.localtime(position.wall_s)), "dim"))
    return beside([*left, *_track(position, width - width_of(left) - width_of(right))], right, width)


def _track(position: Position, width: int) -> Line:
    if width < 2:
        return []
    length_s = max(position.end_s - position.start_s, 1e-6)

    def cell(at_s: float) -> int:
        return min(max(int((at_s - position.start_s) / length_s * width), 0), width - 1)

    head, surveyed = cell(position.at_s), cell(position.surveyed_s)
    cells: Line = [
        ("·" if x > surveyed else "━" if x < head else "─", "accent" if x < head else "border")
        for x in range(width)
    ]
    intervals = [interval for interval in position.intervals if interval.end_s >= position.start_s]
    intervals.sort(key=lambda interval: -SEVERITIES.index(interval.finding.severity))
    for interval in intervals:
        for x in range(cell(interval.start_s), cell(interval.end_s) + 1):
            cells[x] = ("═", _MARKS[interval.finding.severity][1])
    for interval in intervals:
        cells[cell(interval.start_s)] = _MARKS[interval.finding.severity]
    cells[head] = ("●", "strong")
    return cells
