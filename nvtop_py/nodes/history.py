"""Each node's CPU, memory and network rates over the last minutes."""

import math
from typing import get_args

import numpy as np

from nvtop_py.core.arrays import Floats, memoized, old_indices
from nvtop_py.core.node import Batch, NodeStatus, SampleTime
from nvtop_py.core.table import WINDOW_S, Table, TableView
from nvtop_py.model.host import Adapter, HostLayout, HostSample, Network

GAUGES = (
    "cpu_pct",
    "memory_used_bytes",
    "infiniband_tx_bytes_per_s",
    "infiniband_rx_bytes_per_s",
    "ethernet_tx_bytes_per_s",
    "ethernet_rx_bytes_per_s",
)
RING_MIB = 4
_COLUMNS = {name: column for column, name in enumerate(GAUGES)}
_SENT_COLUMNS = {network: _COLUMNS[f"{network}_tx_bytes_per_s"] for network in get_args(Network)}


class HostHistory:
    def __init__(self, min_ticks: int) -> None:
        self._table = Table(len(GAUGES), RING_MIB, min_ticks)
        self._layouts: dict[int, HostLayout] = {}
        self._readings: dict[int, tuple[float, HostSample, tuple[Adapter, ...]]] = {}  # the last of each node
        self._cores: dict[int, HostSample] = {}  # the last that had the tables

    def set_layout(self, node: NodeStatus, layout: HostLayout) -> None:
        self._layouts[node.index] = layout

    def ingest(self, batch: Batch[HostSample]) -> None:
        rows = np.array(list(map(self._row, batch.times, batch.samples)))
        self._table.reserve(batch.nodes.max() + 1, 1)
        self._table.append(batch.nodes, batch.watched_s, np.maximum(rows[:, -1], 1e-3), rows[:, None, :-1])

    def _row(self, time: SampleTime, sample: HostSample) -> list[float]:
        """Returns the GAUGES and the seconds that they cover. For so few numbers Python beats numpy."""
        adapters = self._layouts[time.node].adapters if time.node in self._layouts else ()
        last_s, last, last_adapters = self._readings.get(time.node, (time.mono_s, sample, adapters))
        self._readings[time.node] = time.mono_s, sample, adapters
        if sample.load:
            self._cores[time.node] = sample
        row = [math.nan] * len(GAUGES)
        if sample.memory_used_bytes is not None:
            row[1] = float(sample.memory_used_bytes)
        if time.rebooted or (span_s := time.mono_s - last_s) <= 0:
            return [*row, 0.0]
        if last.cpu_ticks and sample.cpu_ticks:
            busy, total = sample.cpu_ticks[0] - last.cpu_ticks[0], sample.cpu_ticks[1] - last.cpu_ticks[1]
            row[0] = min(100 * busy / total, 100) if total > 0 and busy >= 0 else math.nan
        before = range(len(adapters)) if adapters is last_adapters else old_indices(last_adapters, adapters)
        for index, old in enumerate(before):
            tx, rx = sample.network_bytes[2 * index : 2 * index + 2]
            old_tx, old_rx = last.network_bytes[2 * old : 2 * old + 2] if old >= 0 else (-1, -1)
            if 0 <= old_tx <= tx and 0 <= old_rx <= rx:
                sent = _SENT_COLUMNS[adapters[index].network]
                known = row[sent] == row[sent]
                row[sent] = (tx - old_tx) / span_s + (row[sent] if known else 0)
                row[sent + 1] = (rx - old_rx) / span_s + (row[sent + 1] if known else 0)
        return [*row, span_s]

    def freeze(self, nodes: int) -> "ClusterHosts":
        self._table.reserve(nodes, 1)
        return ClusterHosts(self._table.freeze(nodes), dict(self._layouts), dict(self._cores))


class ClusterHosts:
    """Arrays over the nodes. NaN is unknown, as for a network that a node does not have."""

    def __init__(
        self, table: TableView, layouts: dict[int, HostLayout], cores: dict[int, HostSample]
    ) -> None:
        self.table, self.layouts, self.cores = table, layouts, cores

    def latest(self, gauge: str) -> Floats:
        return self.table.latest()[:, 0, _COLUMNS[gauge]]

    def mean(self, gauge: str, seconds: float = WINDOW_S) -> Floats:
        return self._means(seconds)[:, 0, _COLUMNS[gauge]]

    @memoized
    def _means(self, seconds: float) -> Floats:
        return self.table.mean(seconds)

    def of(self, node: int) -> "NodeHost":
        return NodeHost(self, node)


class NodeHost:
    def __init__(self, hosts: ClusterHosts, node: int) -> None:
        self._hosts, self._node = hosts, node
        self.layout = hosts.layouts.get(node, HostLayout())

    @property
    def cores(self) -> HostSample:
        """Returns the last sample that had `core_tenths` and `load`."""
        return self._hosts.cores.get(self._node) or HostSample()

    def has(self, network: Network) -> bool:
        return any(adapter.network == network for adapter in self.layout.adapters)

    def latest(self, gauge: str) -> float:
        return float(self._hosts.latest(gauge)[self._node])

    def mean(self, gauge: str, seconds: float = WINDOW_S) -> float:
        return float(self._hosts.mean(gauge, seconds)[self._node])

    def last(self, gauge: str, ticks: int) -> Floats:
        return self._last(ticks)[:, 0, _COLUMNS[gauge]]

    @memoized
    def _last(self, ticks: int) -> Floats:
        return self._hosts.table.of(self._node, 1).last(ticks)
