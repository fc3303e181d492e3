"""The GPUs and links of a run's summary."""

import math
from collections.abc import Collection
from itertools import chain, compress

import numpy as np

from nvtop_py.core.arrays import old_indices, reordered
from nvtop_py.core.snapshot import Node
from nvtop_py.gpus.rows import GpuRow, GpuWindow, gpu_rows_from
from nvtop_py.kernels.rows import GridBounds
from nvtop_py.links.history import IDLE_RAW_BYTES_PER_S, MOVED_PAYLOAD_BYTES, link_keys
from nvtop_py.links.rows import LinkRow, LinkState, link_rows_from
from nvtop_py.model.gpus import GAUGES, LINK_DOWN, LINK_UNWIRED
from nvtop_py.reports.summary.job_intervals import GpuCounts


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
