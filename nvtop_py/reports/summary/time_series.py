"""How a run went over time, in a bounded number of points, for charts."""

from collections.abc import Sequence

import numpy as np

from nvtop_py.budget.parts import PARTS
from nvtop_py.budget.times import JobTime
from nvtop_py.core.arrays import Floats, known_mean, known_sum, weighted_mean
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.pace.tracks import pace_of

MAX_POINTS = 600
SERIES = (
    "mpi_pct",
    "wait_pct",
    "busy_pct",
    "sm_active_pct",
    "power_w",
    "nvlink_bytes_per_s",
    "cpu_pct",
    "memory_bytes",
    "pace_pct",
    *PARTS,
)
SavedPoint = tuple[float, float, list[float | None]]  # its end, its span, and SERIES


def _mean(values: Floats) -> float:
    mean = known_mean(values.astype(np.float64))
    return np.nan if mean is None else mean


def _sum(values: Floats) -> float:
    return float(known_sum(values.astype(np.float64).ravel(), 0))


def reading(snapshot: Snapshot, seconds: float, runs: set[str], first: JobTime | None) -> Floats:
    """Reads SERIES: of the ranks of these runs, or of all; of the GPUs in use; and of the first job."""
    pace_pct = pace_of(snapshot, first.id).recently.pace_pct if first else None
    known = first and first.budget.unknown_pct < 100
    shares = [job.shares(seconds) for job in snapshot.ranks.running() if not runs or job.members.run in runs]
    mpi, wait = np.concatenate([np.zeros((2, 0)), *shares], axis=1)
    gpus, live = snapshot.gpus, snapshot.live
    used = gpus.used & live[:, None]
    chosen = used if used.any() else live
    return np.array(
        [
            100 * _mean(mpi),
            100 * _mean(wait),
            _mean(gpus.mean("busy_pct", seconds)[chosen]),
            _mean(gpus.mean("sm_active_pct", seconds)[chosen]),
            _sum(gpus.mean("power_w", seconds)[live]),
            _sum(snapshot.links.gpu_rates.mean(seconds)[live, :, 0]),
            _mean(snapshot.host.mean("cpu_pct", seconds)[live]),
            _sum(snapshot.host.latest("memory_used_bytes")[live]),
            np.nan if pace_pct is None else pace_pct,
            *(first.budget.by_part.values() if first and known else [np.nan] * len(PARTS)),
        ]
    )


class TimeSeries:
    """A point is the mean over the span before its time. When there are too many, neighbours merge."""

    def __init__(self, saved: Sequence[SavedPoint] = ()) -> None:
        self._points: list[tuple[float, float, Floats]] = [
            (end_s, span_s, np.array(values, np.float64)) for end_s, span_s, values in saved
        ]
        self._shortest_s = 0.0

    def add(self, end_s: float, span_s: float, values: Floats) -> None:
        if self._points and self._points[-1][1] < self._shortest_s:
            _, earlier_s, earlier = self._points.pop()
            values = weighted_mean(np.array([earlier_s, span_s]), np.stack([earlier, values]))
            span_s += earlier_s
        self._points.append((end_s, span_s, values))
        if len(self._points) > MAX_POINTS:
            points, self._points = self._points, []
            self._shortest_s = 1.5 * sum(point[1] for point in points) / len(points)
            for point in points:
                self.add(*point)

    def saved(self) -> list[SavedPoint]:
        return [(end_s, span_s, values.tolist()) for end_s, span_s, values in self._points]

    def points(self, name: str) -> list[tuple[float, float, float]]:
        """Returns each point's start, end and value, which is NaN for unknown."""
        column = SERIES.index(name)
        return [(end_s - span_s, end_s, float(values[column])) for end_s, span_s, values in self._points]
