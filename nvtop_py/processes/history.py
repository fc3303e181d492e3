"""What each process uses now, and what it had used when it was last seen.

Processes are only ever looked at one node at a time, so each node has arrays of its own.
"""

import math
from collections.abc import Iterable

import numpy as np
from msgspec import Struct, structs

from nvtop_py.core.arrays import Floats, ints, memoized, old_indices, reordered, with_nan
from nvtop_py.core.node import Batch, NodeStatus, SampleTime
from nvtop_py.core.table import NEARLY_ALL, WINDOW_S
from nvtop_py.model import UNKNOWN
from nvtop_py.model.processes import USAGE, ProcessInfo, ProcessLayout, ProcessSample

MAX_ENDED = 1024  # for each node; the oldest are forgotten
_THREADS, _RESIDENT, _PEAK_RESIDENT, _VIRTUAL, _PEAK_VIRTUAL, _READ, _WRITTEN = range(len(USAGE))
_NO_ROWS = np.zeros((0, len(USAGE)))


class ProcessUsage(Struct, frozen=True):
    """Peaks and totals count from the start of the process. None is unknown."""

    process: ProcessInfo
    running: bool
    first_seen_s: float | None  # as `Node.watched_s`
    last_seen_s: float | None
    cpu_pct: float | None  # of one core, over the last seconds
    cpu_s: float | None
    threads: int | None
    most_threads: int | None
    resident_bytes: int | None
    peak_resident_bytes: int | None
    virtual_bytes: int | None
    peak_virtual_bytes: int | None
    read_bytes: int | None
    written_bytes: int | None
    read_bytes_per_s: float | None
    written_bytes_per_s: float | None
    state: str | None  # the letter that `ps` shows


_Identity = tuple[int, int]  # pid, start_ticks


class _CpuReading(Struct, frozen=True):
    """Kept with the indices of its own layout, so that a tick costs no more than storing it."""

    watched_s: float
    indices: dict[_Identity, int]
    cpu_ms: tuple[int, ...]


class ProcessHistory:
    def __init__(self) -> None:
        self._nodes: dict[int, NodeProcesses] = {}

    def set_layout(self, node: NodeStatus, layout: ProcessLayout) -> None:
        self._nodes[node.index] = self._nodes.get(node.index, _NO_PROCESSES).with_layout(layout)

    def ingest(self, batch: Batch[ProcessSample]) -> None:
        for time, sample in zip(batch.times, batch.samples, strict=True):
            self._nodes[time.node] = self._nodes.get(time.node, _NO_PROCESSES).with_sample(time, sample)

    def freeze(self, nodes: int) -> list["NodeProcesses"]:
        return [self._nodes.get(node, _NO_PROCESSES) for node in range(nodes)]


class NodeProcesses(Struct, frozen=True, dict=True):
    layout: ProcessLayout = ProcessLayout()
    by_pid: dict[int, ProcessInfo] = {}
    indices: dict[_Identity, int] = {}
    ended: dict[_Identity, ProcessUsage] = {}
    cpu: tuple[_CpuReading, ...] = ()
    states: str = ""  # a letter for each process; empty until this layout has had its table
    table_s: float = 0.0  # when the last table came
    first_seen_s: Floats = _NO_ROWS[:, 0]
    # One row for each process, in the order of USAGE.
    latest: Floats = _NO_ROWS
    peaks: Floats = _NO_ROWS
    rates: Floats = _NO_ROWS

    def with_layout(self, layout: ProcessLayout) -> "NodeProcesses":
        identities = [_identity(process) for process in layout.processes]
        indices = {identity: index for index, identity in enumerate(identities)}
        ended = dict(self.ended)
        for process in self.layout.processes:
            if _identity(process) not in indices and process.resolved:
                ended[_identity(process)] = self._usage(process, running=False)
        for identity in [*indices, *list(ended)[:-MAX_ENDED]]:
            ended.pop(identity, None)
        old = old_indices(map(_identity, self.layout.processes), identities)
        arrays = {
            name: reordered(getattr(self, name), old, np.nan)
            for name in ("first_seen_s", "latest", "peaks", "rates")
        }
        by_pid = {process.pid: process for process in layout.processes}
        return structs.replace(
            self, states="", layout=layout, by_pid=by_pid, indices=indices, ended=ended, **arrays
        )

    def with_sample(self, time: SampleTime, sample: ProcessSample) -> "NodeProcesses":
        now_s = time.watched_s
        restarted = time.rebooted or (self.cpu and now_s <= self.cpu[-1].watched_s)
        cpu = (*(() if restarted else self.cpu), _CpuReading(now_s, self.indices, sample.cpu_ms))
        while len(cpu) > 2 and now_s - cpu[1].watched_s >= WINDOW_S * NEARLY_ALL:
            cpu = cpu[1:]
        if not sample.usage:
            return structs.replace(self, cpu=cpu)
        table = with_nan(ints(sample.usage)).reshape(self.latest.shape)
        return structs.replace(
            self,
            cpu=cpu,
            states=sample.states,
            table_s=now_s,
            first_seen_s=np.fmin(self.first_seen_s, now_s),
            latest=table,
            peaks=np.fmax(self.peaks, table),
            rates=(table - self.latest) / max(now_s - self.table_s, 1e-3),
        )

    @memoized
    def usage(self, pid: int) -> ProcessUsage | None:
        """Of the running process with this pid, or else of the last that had it."""
        if pid in self.by_pid:
            return self._usage(self.by_pid[pid], running=True)
        return next((usage for usage in reversed(self.ended.values()) if usage.process.pid == pid), None)

    def resident_bytes(self, processes: Iterable[ProcessInfo]) -> int:
        """Adds up what is known of these running processes."""
        each = (self.latest.item(self.indices[_identity(process)], _RESIDENT) for process in processes)
        return int(sum(filter(math.isfinite, each)))

    def everyone(self) -> list[ProcessUsage]:
        """Returns those that have ended, as last seen, and then those that run."""
        return [*self.ended.values(), *filter(None, map(self.usage, self.by_pid))]

    def _usage(self, process: ProcessInfo, running: bool) -> ProcessUsage:
        identity = _identity(process)
        index = self.indices[identity]
        seen = [(at.watched_s, at.cpu_ms[at.indices[identity]]) for at in self.cpu if identity in at.indices]
        cpu = [reading for reading in seen if UNKNOWN < reading[1] < 2**63]
        latest, most, rates = (rows[index].tolist() for rows in (self.latest, self.peaks, self.rates))
        return ProcessUsage(
            process,
            running,
            first_seen_s=_measured(float(self.first_seen_s[index])),
            last_seen_s=seen[-1][0] if seen else None,
            cpu_pct=_measured((cpu[-1][1] - cpu[0][1]) / (cpu[-1][0] - cpu[0][0]) / 10) if cpu[1:] else None,
            cpu_s=cpu[-1][1] / 1000 if cpu else None,
            threads=_whole(latest[_THREADS]),
            most_threads=_whole(most[_THREADS]),
            resident_bytes=_whole(latest[_RESIDENT]),
            peak_resident_bytes=_whole(most[_PEAK_RESIDENT]) or _whole(most[_RESIDENT]),
            virtual_bytes=_whole(latest[_VIRTUAL]),
            peak_virtual_bytes=_whole(most[_PEAK_VIRTUAL]) or _whole(most[_VIRTUAL]),
            read_bytes=_whole(most[_READ]),
            written_bytes=_whole(most[_WRITTEN]),
            read_bytes_per_s=_measured(rates[_READ]),
            written_bytes_per_s=_measured(rates[_WRITTEN]),
            state=self.states[index : index + 1].strip("?") or None,
        )


_NO_PROCESSES = NodeProcesses()


def _identity(process: ProcessInfo) -> _Identity:
    return process.pid, process.start_ticks


def _measured(value: float) -> float | None:
    return value if value >= 0 else None


def _whole(value: float) -> int | None:
    return int(value) if value >= 0 else None
