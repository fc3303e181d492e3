"""Follows the memory that a job holds on its GPUs, in its cgroup and on its nodes, and tells a leak."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.pace.gpu_rates import own_gpus
from nvtop_py.pace.step import thinned
from nvtop_py.processes.jobs import Job

WINDOWS_S = (15.0, 30.0, 60.0, 300.0, 1800.0, 10800.0)
PARTS = 4
# A leak goes on. Each part of the window must have grown by this much of the parts' mean.
MIN_PART = 0.5
# A rate says little about a time further off than so many of its windows.
MAX_WINDOWS_AHEAD = 100
MAX_NODES = 3  # of a job's fullest, by each kind of memory


class MemoryPool(Struct, frozen=True):
    kind: Literal["gpu", "cgroup", "node"]
    host: str
    gpu: int | None = None  # as nvidia-smi numbers them


class Held(NamedTuple):
    at_s: float
    held_bytes: float
    free_bytes: float
    peak_bytes: float = 0  # an allocator's ups and downs leave this where it is


class Leak(NamedTuple):
    place: MemoryPool
    bytes_per_s: float
    free_bytes: float
    seconds: float  # for which it has been seen to grow like that

    @property
    def full_in_s(self) -> float:
        return self.free_bytes / self.bytes_per_s


def _fullest_nodes(snapshot: Snapshot, job: Job) -> list[Node]:
    """A leak on one node soon makes that the fullest, and a leak on all shows on the first."""
    if len(job.by_host) == 1:
        return [node] if (node := snapshot.nodes[job.first.host]).state == "live" else []
    indices = np.array([snapshot.nodes[host].index for host in job.by_host])
    chosen = [snapshot.nodes[job.first.host].index]
    on_gpus = np.fmax.reduce(snapshot.gpus.latest("memory_used_bytes")[indices], -1, initial=0)
    for used in (snapshot.host.latest("memory_used_bytes")[indices], on_gpus):
        chosen += indices[np.argsort(-used)[:MAX_NODES]].tolist()
    return [snapshot.ordered[index] for index in dict.fromkeys(chosen) if snapshot.live[index]]


def _readings(job: Job, node: Node) -> Iterator[tuple[MemoryPool, Held]]:
    for index in own_gpus(job, node):
        gpu, used = node.gpus.layout.gpus[index], float(node.gpus.latest("memory_used_bytes")[index])
        if gpu.memory_bytes and not gpu.unified_memory:
            yield MemoryPool("gpu", node.name, gpu.index), Held(node.watched_s, used, gpu.memory_bytes - used)
    pids, at_s = {member.process.pid for member in job.by_host[node.name]}, node.processes.table_s
    if cgroups := [cgroup for cgroup in node.host.cores.cgroups if cgroup.pid in pids]:
        tightest = min(cgroups, key=lambda cgroup: cgroup.limit_bytes - cgroup.used_bytes)
        free_bytes = tightest.limit_bytes - tightest.used_bytes
        yield MemoryPool("cgroup", node.name), Held(at_s, tightest.used_bytes, free_bytes)
    if node.host.layout.memory_bytes:
        # Only the job's own growth counts, since other programs come and go.
        resident = node.processes.resident_bytes(node.processes.by_pid[pid] for pid in pids)
        free = node.host.layout.memory_bytes - node.host.latest("memory_used_bytes")
        yield MemoryPool("node", node.name), Held(at_s, resident, free)


def leak_in(place: MemoryPool, points: Sequence[Held]) -> Leak | None:
    """Takes the longest window in which the peak has risen throughout, without levelling off."""
    grown_bytes = points[-1].peak_bytes - points[0].peak_bytes
    if not grown_bytes or grown_bytes * MAX_WINDOWS_AHEAD < points[-1].free_bytes:
        return None  # even if all of it fell into one window
    (times_s, _, free, peaks), leak = np.array(points).T, None
    for seconds in (each for each in WINDOWS_S if each <= times_s[-1] - times_s[0]):
        rises = np.diff(np.interp(times_s[-1] - np.linspace(seconds, 0, PARTS + 1), times_s, peaks))
        if rises.min() > MIN_PART * rises.mean() > 0:
            found = Leak(place, float(rises.sum() / seconds), max(float(free[-1]), 0), seconds)
            leak = found if found.full_in_s <= MAX_WINDOWS_AHEAD * seconds else leak
    return leak


def _followed_by(points: list[Held], held: Held) -> list[Held]:
    return [*points, held._replace(peak_bytes=max(held.held_bytes, points[-1].peak_bytes if points else 0))]


class MemoryTrack:
    """The past of one job's memory."""

    def __init__(self) -> None:
        self._points: dict[MemoryPool, list[Held]] = {}

    def keep_last(self, seconds: float) -> None:
        """Forgets all before those seconds, and its peak too."""
        for place, points in self._points.items():
            recent = (point for point in points if point.at_s >= points[-1].at_s - seconds)
            self._points[place] = reduce(_followed_by, recent, [])

    def update(self, snapshot: Snapshot, job: Job) -> Leak | None:
        """Returns the leak that will fill its place first."""
        before, self._points = self._points, {}
        for node in _fullest_nodes(snapshot, job):
            for place, held in _readings(job, node):
                points = self._points[place] = before.get(place, [])
                if math.isfinite(sum(held)) and (not points or held.at_s > points[-1].at_s):
                    self._points[place] = thinned(_followed_by(points, held), WINDOWS_S[-1])
        leaks = (leak_in(place, points) for place, points in self._points.items() if points)
        return min(filter(None, leaks), key=lambda leak: leak.full_in_s, default=None)
