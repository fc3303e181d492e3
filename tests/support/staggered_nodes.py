"""One steady job on nodes whose collectors start when they please, as their samples would arrive.

The job began at 0 s. Each node has two ranks, which make the same call a hundred times a second.
"""

from typing import NamedTuple

from nvtop_py.model.messages import FORMAT, Hello, Layout, Sample
from nvtop_py.model.ranks import NO_CALL, NO_GROUP, NO_PEER, RankGroup, RankInfo, RankLayout, RankSample
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival

CALLS_PER_S = 100
RING_CALLS = 400  # how far back a probe remembers its collectives
SECOND_TICK_S = 0.15
MEBIBYTE_CLASS = 21


class Job(NamedTuple):
    mpi: list[float]  # each node's share of time in the call; what it takes beyond the least is waiting
    call: str = "Allreduce"  # or Sendrecv, which is judged by its size

    def collector(self, node, start_s, end_s, interval_s=1.0):
        """What one collector sends in its life."""
        size, name = 2 * len(self.mpi), f"n{node}"
        infos = tuple(RankInfo("job", 2 * node + n, size, 100 + n, 0, "app", "probe") for n in (0, 1))
        layout = RankLayout(infos, (self.call,), (RankGroup("job", 7, (0, size, 1)),))
        yield Arrival(name, Hello(FORMAT, "0", name, "boot", interval_s), start_s)
        yield Arrival(name, Layout(ranks=layout), start_s)
        told, at_s, span_s = 0, start_s, SECOND_TICK_S
        while at_s <= end_s:
            made = int(at_s * CALLS_PER_S)
            yield Arrival(name, Sample(at_s, at_s, ranks=self._sample(node, at_s, told, made)), at_s)
            told, at_s, span_s = made, at_s + span_s, interval_s

    def _sample(self, node, at_s, told, made):
        times = (round(at_s * 1e6), round(at_s * 1e6 * self.mpi[node]), 0) * 2
        calls = (NO_CALL, 0, NO_PEER, NO_GROUP, 0, made) * 2
        each_us = round(1e6 * self.mpi[node] / CALLS_PER_S)
        if self.call == "Sendrecv":
            pace = (0, 0, MEBIBYTE_CLASS, 1000 * each_us, 2 * (made - told))
            return RankSample("rr", times, calls, paces=pace)
        after = max(told, made - RING_CALLS)
        worth_us = round(each_us * (made - told) / (made - after))
        instances = tuple(n for call in range(after + 1, made + 1) for n in (0, call, each_us, worth_us))
        return RankSample("rr", times, calls, covered=(0, after, made), instances=instances)

    def watched(self, starts_s, end_s):
        return in_order(*(self.collector(node, start_s, end_s) for node, start_s in enumerate(starts_s)))

    @property
    def waiting(self):
        """Each rank's share of time."""
        return [share - min(self.mpi) for share in self.mpi for _ in (0, 1)]


def in_order(*streams):
    return sorted((arrival for stream in streams for arrival in stream), key=lambda a: a.viewer_s)


def held_up(arrivals, from_s, until_s):
    """The viewer reads nothing for a while, and then each node's backlog in one piece."""
    held = sorted((a for a in arrivals if from_s <= a.viewer_s < until_s), key=lambda a: a.node)
    return [
        *(arrival for arrival in arrivals if arrival.viewer_s < from_s),
        *(arrival._replace(viewer_s=until_s) for arrival in held),
        *(arrival for arrival in arrivals if arrival.viewer_s >= until_s),
    ]


def taken(arrivals):
    session = Session()
    session.ingest(arrivals)
    assert session.troubles == []
    return session
