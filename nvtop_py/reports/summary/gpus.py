"""The GPUs and links of a run's summary: what they counted while each job was there."""

import math
from collections import deque
from collections.abc import Collection
from itertools import chain, compress
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from nvtop_py.core.arrays import Floats, old_indices, reordered
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.table import MIN_TICKS
from nvtop_py.gpus.history import ClusterGpus, NodeGpus
from nvtop_py.gpus.rows import GpuRow, GpuWindow, gpu_rows_from
from nvtop_py.kernels.rows import GridBounds
from nvtop_py.links.history import (
    IDLE_RAW_BYTES_PER_S,
    MOVED_PAYLOAD_BYTES,
    ClusterLinks,
    NodeLinks,
    link_keys,
)
from nvtop_py.links.rows import LinkRow, LinkState, link_rows_from
from nvtop_py.model.gpus import GAUGES, LINK_DOWN, LINK_UNWIRED, GpuLayout

MAX_INTERVALS = 256  # for each node
# A process is noticed some seconds after it starts, so the readings of those seconds are kept.
_RECENT_READINGS, _RECENT_MIB = 32, 16  # on a large cluster the memory allows fewer
_START_MARGIN_S = 1.0  # the boot time, from which a process's start is counted, is known to a second
_WATCHED = attrgetter("watched_s")


class GpuCounts(NamedTuple):
    """What one node has counted since watching began. The arrays may have unused rows at the end."""

    wall_s: float
    watched_s: float
    layout: GpuLayout
    # Per GPU: each gauge summed over time; the seconds summed for each; energy; sent; received.
    gpus: Floats
    link_bytes: Floats

    def less(self, earlier: "GpuCounts") -> "GpuCounts":
        uuids = [[gpu.uuid for gpu in counts.layout.gpus] for counts in (earlier, self)]
        gpus = reordered(earlier.gpus, old_indices(*uuids), 0)
        links = reordered(
            earlier.link_bytes, old_indices(link_keys(earlier.layout), link_keys(self.layout)), 0
        )
        return self._replace(
            watched_s=self.watched_s - earlier.watched_s,
            gpus=self.gpus[: len(gpus)] - np.nan_to_num(gpus),
            link_bytes=self.link_bytes[: len(links)] - np.nan_to_num(links),
        )

    def copy(self) -> "GpuCounts":
        """A copy does not keep the whole cluster's arrays alive."""
        return self._replace(gpus=self.gpus.copy(), link_bytes=self.link_bytes.copy())


def _gpu_counts(gpus: ClusterGpus | NodeGpus, links: ClusterLinks | NodeLinks, metered: bool) -> Floats:
    """The energy meter is read only every few seconds and at the end. In between, power is summed."""
    energy_j = gpus.energy_j() if metered else gpus.run_sums("power_w")[0]
    return np.concatenate([*gpus.all_run_sums(), energy_j[..., None], links.gpu_totals()], -1)


def _counts(node: Node, gpus: Floats, link_bytes: Floats) -> GpuCounts:
    return GpuCounts(node.wall_s or 0.0, node.watched_s, node.layout.gpus or GpuLayout(), gpus, link_bytes)


@per_layout
def _job_starts_s(node: Node) -> dict[str, float]:
    starts_s: dict[str, float] = {}
    for process in node.processes.layout.processes:
        job, start_s = process.job or "", process.started_wall_s or np.inf
        starts_s[job] = min(starts_s.get(job, start_s), start_s)
    return starts_s


class JobInterval(NamedTuple):
    before: GpuCounts | None  # None: the job was there when watching began
    after: GpuCounts | None  # None: it still is


class _NodeIntervals:
    def __init__(self, readings: int) -> None:
        self.by_job: dict[str, JobInterval] = {}
        self._present: Collection[str] = ()
        self._recent: deque[GpuCounts] = deque(maxlen=readings)

    def add(self, now: GpuCounts, starts_s: dict[str, float]) -> None:
        if starts_s is not self._present:
            for job in starts_s.keys() - self._present:
                start_s = min(starts_s[job], now.wall_s)
                before = self.by_job[job].before if job in self.by_job else self._before(start_s)
                self.by_job[job] = JobInterval(before, None)
            for job in set(self._present) - starts_s.keys():
                self.by_job[job] = self.by_job[job]._replace(after=now.copy())
            self._present = starts_s
            for job in [job for job in self.by_job if job not in starts_s][:-MAX_INTERVALS]:
                del self.by_job[job]
        self._recent.append(now)

    def _before(self, start_wall_s: float) -> GpuCounts | None:
        earlier = [counts for counts in self._recent if counts.wall_s <= start_wall_s - _START_MARGIN_S]
        if earlier:
            return earlier[-1].copy()
        return self._recent[0].copy() if len(self._recent) == self._recent.maxlen else None


class JobIntervals:
    """Each node's counts from before each job came, and from after it went."""

    def __init__(self) -> None:
        self._nodes: dict[str, _NodeIntervals] = {}

    def add(self, snapshot: Snapshot, sampled: Collection[str]) -> None:
        gpus, link_bytes = _gpu_counts(snapshot.gpus, snapshot.links, metered=False), snapshot.links.totals()
        affordable = _RECENT_MIB * 2**20 // max(gpus.nbytes + link_bytes.nbytes, 1)
        for node in map(snapshot.nodes.__getitem__, sampled):
            if node.layout.gpus and node.layout.gpus.gpus:
                if node.name not in self._nodes:
                    self._nodes[node.name] = _NodeIntervals(min(max(affordable, MIN_TICKS), _RECENT_READINGS))
                self._nodes[node.name].add(
                    _counts(node, gpus[node.index], link_bytes[node.index]), _job_starts_s(node)
                )

    def during(self, node: Node, jobs: Collection[str]) -> GpuCounts:
        """Counts from the first of these jobs to the last, or all that was watched if none ran here."""
        by_job = self._nodes[node.name].by_job if node.name in self._nodes else {}
        intervals = [interval for job, interval in by_job.items() if job in jobs]
        befores = [interval.before for interval in intervals if interval.before]
        afters = [interval.after for interval in intervals if interval.after]
        first = min(befores, key=_WATCHED) if intervals and len(befores) == len(intervals) else None
        last = max(afters, key=_WATCHED) if intervals and len(afters) == len(intervals) else None
        counts = last or _counts(
            node, _gpu_counts(node.gpus, node.links, metered=first is None), node.links.totals()
        )
        return counts.less(first) if first else counts


def counted_gpus(node: Node, counts: GpuCounts, held: Collection[str], bounds: GridBounds) -> list[GpuRow]:
    indices = old_indices(
        *([gpu.uuid for gpu in layout.gpus] for layout in (counts.layout, node.gpus.layout))
    )
    counted = reordered(counts.gpus, indices, np.nan)
    sums, known_s, energy_j, moved = np.split(counted, [len(GAUGES), 2 * len(GAUGES), -2], axis=1)
    means = dict(zip(GAUGES, (sums / np.where(known_s > 0, known_s, np.nan)).T, strict=True))
    window = GpuWindow(
        means, bounds.sm_active_pct, energy_j[:, 0], moved / (counts.watched_s or np.nan), moved
    )
    return list(compress(gpu_rows_from(node, window, held), indices >= 0))


def counted_links(node: Node, counts: GpuCounts, held: Collection[str]) -> list[LinkRow]:
    moved = reordered(counts.link_bytes, old_indices(link_keys(counts.layout), node.links.keys), np.nan)
    raw = {gpu.uuid for gpu in node.gpus.layout.gpus if gpu.link_counter == "raw"}

    def state(key: tuple[str, int], wiring: str, busier_bytes: float) -> LinkState:
        if wiring in (LINK_DOWN, LINK_UNWIRED):
            return "down" if wiring == LINK_DOWN else "unused"
        if math.isnan(busier_bytes) or counts.watched_s <= 0:
            return "unmeasured"
        # Even an idle link exchanges protocol traffic, which a raw counter sees.
        min_bytes = MOVED_PAYLOAD_BYTES + (IDLE_RAW_BYTES_PER_S * counts.watched_s if key[0] in raw else 0)
        return "active" if busier_bytes >= min_bytes else "idle"

    states = map(state, node.links.keys, node.links.states, moved.max(1).tolist())
    return list(chain(*link_rows_from(node, states, moved / (counts.watched_s or np.nan), moved, held)))
