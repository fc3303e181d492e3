"""The geometry of the HTML page's charts. The template turns it into SVG."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from nvtop_py.budget.parts import PARTS
from nvtop_py.core.wording import memory, number, rate
from nvtop_py.ranks.rows import RankRow
from nvtop_py.reports.summary.time_series import TimeSeries

WIDTH, HEIGHT = 440, 130  # of the plot, in the SVG's units
MAX_RANK_BARS = 16
MAX_RANK_COLUMNS = 220
_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400)

# A colour means the same all over the page, so any other series is grey.
_TONES = {
    "in MPI": "transfer",
    "communication": "transfer",
    "waiting": "wait",
    "SMs active": "sms",
    "of its usual speed": "work",
}
Points = Sequence[tuple[float, float, float]]  # each with its start, its end and its value


class Curve(NamedTuple):
    label: str
    tone: str  # its class in the style sheet
    line: str  # SVG paths, with gaps where nothing is known
    area: str


class Chart(NamedTuple):
    title: str
    stacked: bool
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class _Plan(NamedTuple):
    title: str
    labels: dict[str, str]  # by series
    words: Callable[[float], str]
    top: float | None = None
    stacked: bool = False
    unit: float = 1  # the axis ends on a round number of these


def _pct(value: float) -> str:
    return f"{value:.0f}%"


_PLANS = (
    _Plan("Pace", {"pace_pct": "of its usual speed"}, _pct, 120),
    _Plan(
        "Where the time goes", {part: part for part in PARTS if part != "unknown"}, _pct, 100, stacked=True
    ),
    _Plan("Ranks in MPI", {"mpi_pct": "in MPI", "wait_pct": "waiting"}, _pct, 100),
    _Plan("GPUs", {"busy_pct": "busy", "sm_active_pct": "SMs active"}, _pct, 100),
    _Plan("NVLink", {"nvlink_bytes_per_s": "sent on all links"}, rate),
    _Plan("Power", {"power_w": "all GPUs"}, lambda watts: number(watts, 0, " W")),
    _Plan("CPUs", {"cpu_pct": "busy, of all cores"}, _pct, 100),
    _Plan("Host memory", {"memory_bytes": "used on all nodes"}, memory, unit=2**30),
)


def time_charts(series: TimeSeries, length_s: float) -> list[Chart]:
    """Returns one for each plan of which anything is known."""
    charts = []
    for plan in _PLANS if length_s > 0 else ():
        by_label: dict[str, Points] = {label: series.points(name) for name, label in plan.labels.items()}
        values = [value for points in by_label.values() for _, _, value in points if math.isfinite(value)]
        if values:
            by_label = _stacked(by_label) if plan.stacked else by_label
            top = plan.top or plan.unit * _round_up(max(values) / plan.unit)
            curves = [_curve(label, points, length_s, top) for label, points in by_label.items()]
            y_ticks = [(HEIGHT * (1 - part), plan.words(top * part)) for part in (0, 0.5, 1)]
            charts.append(
                Chart(plan.title, plan.stacked, [c for c in curves if c.line], _time_ticks(length_s), y_ticks)
            )
    return charts


def _stacked(by_label: dict[str, Points]) -> dict[str, Points]:
    """Puts each series that shows at all on top of those before it."""
    stacked: dict[str, Points] = {}
    below = [0.0] * len(next(iter(by_label.values())))
    for label, points in by_label.items():
        if any(value >= 0.5 for _, _, value in points):
            below = [point[2] + under for point, under in zip(points, below, strict=True)]
            stacked[label] = [
                (start_s, end_s, top) for (start_s, end_s, _), top in zip(points, below, strict=True)
            ]
    return stacked


def _round_up(value: float) -> float:
    if value <= 2:
        return 2
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 4, 6, 8, 10, 20) if step * power >= value)


def _time_ticks(length_s: float) -> list[tuple[float, str]]:
    step_s = next((step for step in _TIME_STEPS_S if length_s / step < 7), math.ceil(length_s / 6))
    unit_s, unit = (3600, "h") if step_s >= 3600 else (60, "min") if step_s >= 60 else (1, "s")
    return [
        (WIDTH * at_s / length_s, f"{at_s / unit_s:.0f} {unit}")
        for at_s in range(0, int(length_s) + 1, step_s)
    ]


def tone_of(label: str) -> str:
    return _TONES.get(label, label if label in PARTS else "gauge")


def _curve(label: str, points: Points, length_s: float, top: float) -> Curve:
    """Steps, since a point is the mean over its span."""
    line = area = ""
    for known, run in groupby(points, lambda point: math.isfinite(point[2])):
        if known:
            steps = [
                (WIDTH * start_s / length_s, WIDTH * end_s / length_s, HEIGHT * (1 - min(value / top, 1)))
                for start_s, end_s, value in run
            ]
            outline = "".join(f"V{y:.1f}H{right:.1f}" for _, right, y in steps)
            line += f"M{steps[0][0]:.1f} {steps[0][2]:.1f}{outline}"
            area += f"M{steps[0][0]:.1f} {HEIGHT}{outline}V{HEIGHT}Z"
    return Curve(label, tone_of(label), line, area)


def thinned(ranks: Sequence[RankRow]) -> list[RankRow]:
    """Keeps a rank for each column of a chart: of neighbours the one least in MPI, so no straggler hides."""
    timed = [rank for rank in ranks if rank.mpi_pct is not None]
    size = math.ceil(len(timed) / MAX_RANK_COLUMNS) or 1
    return [
        min(timed[at : at + size], key=lambda rank: rank.mpi_pct or 0) for at in range(0, len(timed), size)
    ]
