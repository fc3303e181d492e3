"""Lines up files that were written by different clocks.

A job's ranks leave MPI_Init together, and start nearly together. Whatever separates those moments in
the files is the error of the clocks.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from math import inf
from statistics import median_low
from typing import NamedTuple

from nvtop_py.model.messages import Layout, Sample
from nvtop_py.transport.stream import Arrival

# Nodes may really be this far apart, so clocks that agree this well are left alone.
MAX_SKEW_S = 2.0


class JobStart(NamedTuple):
    rough: bool  # the start of a job's first process, rather than the end of its MPI_Init
    job: str


def job_starts_s(arrivals: Iterable[Arrival], node: str, max_messages: int) -> dict[JobStart, float]:
    """When a node's first jobs began, by the arrivals' clock."""
    layout, searched = Layout(), True
    found: dict[JobStart, float] = {}
    for name, message, at_s in islice(arrivals, max_messages):
        if name == node and isinstance(message, Layout):
            layout, searched = layout.updated(message), False
        elif name == node and isinstance(message, Sample) and not searched:
            searched = True
            for start, age_s in _ages_s(layout, message):
                found[start] = min(found.get(start, inf), at_s - age_s)
    return found


def _ages_s(layout: Layout, sample: Sample) -> Iterator[tuple[JobStart, float]]:
    for rank in layout.ranks.ranks if layout.ranks else ():
        if rank.joined_s is not None:
            yield JobStart(False, rank.job), sample.mono_s - rank.joined_s
    for process in layout.processes.processes if layout.processes else ():
        if process.job and process.rank is not None and process.started_wall_s is not None:
            yield JobStart(True, process.job), sample.wall_s - process.started_wall_s


def clocks_ahead_s(by_node: Mapping[str, Mapping[JobStart, float]]) -> dict[str, float]:
    """Tells how far each node's clock is ahead of most others'. 0 for a node that shares no job."""
    shared: dict[JobStart, dict[str, float]] = {}
    for node, starts in by_node.items():
        for start, at_s in starts.items():
            shared.setdefault(start, {})[node] = at_s
    ahead_s: dict[str, float] = {}
    for start in sorted(shared, key=lambda start: (start.rough, -len(shared[start]))):
        nodes = shared[start]
        settled_s = [at_s - ahead_s[node] for node, at_s in nodes.items() if node in ahead_s]
        true_s = median_low(settled_s or nodes.values())
        for node, at_s in nodes.items() if len(nodes) > 1 else ():
            ahead_s.setdefault(node, at_s - true_s if abs(at_s - true_s) > MAX_SKEW_S else 0.0)
    return {node: ahead_s.get(node, 0.0) for node in by_node}
