"""One NCCL job's ranks on this node: their communicators, their waiting, and whether their calls agree.

Waiting is found by the code that MPI uses. Each series of collectives is a group of its own there, so that
a collective's bandwidth can be given over its transfer time alone.
"""

import math
from collections.abc import Iterator

from msgspec import structs

from nvtop_py.collectors.nccl.file import ALL_TO_ALL, SEND, Communicator, SeriesCounts, text_of
from nvtop_py.collectors.nccl.rank import NcclRank, SeriesTimes
from nvtop_py.collectors.ranks.waiting_by_size import TransferTime, WaitingBySize
from nvtop_py.collectors.ranks.waiting_in_collectives import NodeShortestTimes, Progress, WaitingInCollectives
from nvtop_py.model.ranks import RankGroup, size_class

Call = tuple[int, int]  # function and bytes


def group_id(communicator: Communicator) -> int:
    """Shortens a communicator's id, since readers of JSON hold only 53 bits."""
    return communicator.id >> 12


class NcclJob:
    def __init__(self, job_id: str) -> None:
        self.id = job_id
        self.ranks: dict[int, NcclRank] = {}
        self.groups: dict[int, RankGroup] = {}  # the communicators, by `group_id`
        self.series: dict[int, tuple[int, SeriesCounts]] = {}  # by id: its group, and an early reading
        self.mismatches: dict[int, tuple[int, dict[int, Call]]] = {}  # by group: a sequence, and each rank's
        # As of the last `update`, for the viewer to compare with other nodes'.
        self.shortest_times: list[NodeShortestTimes] = []
        self.transfer_times: list[TransferTime] = []
        self.timing = False  # all ranks are timed; if one is not, the others have nothing to compare with
        self._members: dict[int, dict[int, int]] = {}  # by group, then rank within it: the world rank
        self._with_sends: set[int] = set()  # the groups that have had plain sends or receives
        self._collectives = WaitingInCollectives()
        self._by_size = WaitingBySize()

    def update(self) -> None:
        """Works out the waiting. Call it once after the ranks have taken their new counts."""
        for rank in self.ranks.values():
            self._add_groups(rank)
            self._add_series(rank)
        for rank in self.ranks.values():
            self._add_calls(rank)
        self.timing = all(rank.timing for rank in self.ranks.values())
        self.shortest_times = list(self._collectives.update())
        self.transfer_times = list(self._by_size.update())
        for number, rank in self.ranks.items():
            for counts in rank.counts.series.values():
                if self._is_matched(counts):
                    wait_us = self._collectives.wait_in_group_us(number, counts.id)
                    rank.series_times[counts.id].wait_ns = 1e3 * wait_us
            rank.add_up_times()

    def spanning_series(self) -> Iterator[RankGroup]:
        """Yields, as a group, each series of collectives that has members on other nodes."""
        for series_id, group in self._collectives.groups.items():
            if len(self._members[self.series[series_id][0]]) < group.size:
                yield group

    def has_communicator(self, communicator_id: int) -> bool:
        communicators = (each for rank in self.ranks.values() for each in rank.counts.communicators.values())
        return any(each.id == communicator_id for each in communicators)

    def is_on_node(self, group: int, member: int) -> bool:
        return member in self._members[group]

    def look_for_mismatches(self) -> None:
        """Compare the members' last collectives. Only a communicator's first mismatch is kept."""
        calls: dict[tuple[int, int], dict[int, Call]] = {}
        for number, rank in self.ranks.items():
            for communicator in rank.counts.communicators.values() if rank.counting else ():
                for sequence, call in communicator.recent_calls().items():
                    calls.setdefault((group_id(communicator), sequence), {})[number] = call
        for (group, sequence), by_rank in sorted(calls.items()):
            if len(set(by_rank.values())) > 1:
                self.mismatches.setdefault(group, (sequence, by_rank))

    def _add_groups(self, rank: NcclRank) -> None:
        for communicator in rank.counts.communicators.values():
            group = group_id(communicator)
            members = self._members.setdefault(group, {})
            if communicator.rank in members:
                continue
            members[communicator.rank] = rank.info.rank
            self.groups[group] = _group(self.id, communicator, members, rank.info.size)
            for series_id in self._collectives.groups.keys() & self.series.keys():
                if self.series[series_id][0] == group:
                    self._collectives.set_group(structs.replace(self.groups[group], id=series_id))

    def _add_series(self, rank: NcclRank) -> None:
        for counts in rank.counts.series.values():
            group = group_id(rank.counts.communicators[counts.communicator])
            if counts.id not in self.series or not text_of(self.series[counts.id][1].algorithm):
                self.series[counts.id] = group, counts
            if counts.function >= SEND:
                self._with_sends.add(group)

    def _is_matched(self, counts: SeriesCounts) -> bool:
        """Tells whether each call can be compared with the same call on other ranks, not just by its size.

        A rank that leaves out the empty messages of an all-to-all makes plain sends and receives instead.
        The members' counts of all-to-alls then part.
        """
        if counts.function == ALL_TO_ALL:
            return self.series[counts.id][0] not in self._with_sends
        return counts.function < SEND

    def _add_calls(self, rank: NcclRank) -> None:
        progress: list[Progress] = []
        indexes = {}
        for row, counts in rank.counts.series.items():
            group = self.series[counts.id][0]
            times = rank.series_times.get(counts.id) or rank.series_times.setdefault(counts.id, SeriesTimes())
            if self._is_matched(counts):
                if counts.id not in self._collectives.groups:
                    self._collectives.set_group(structs.replace(self.groups[group], id=counts.id))
                indexes[row] = len(progress)
                progress.append(Progress(counts.id, counts.ended, counts.time_ns / 1e3))
            elif (calls := counts.ended - times.ended) > 0:
                # Sends and receives are one kind: the later of the two shows how long the transfer takes.
                kind = str(group), min(size_class(counts.bytes // max(counts.calls, 1)), 63)
                shortest_ns = counts.shortest_ns or math.inf
                self._by_size.add(times, kind, calls, counts.time_ns - times.time_ns, shortest_ns)
            times.ended, times.time_ns = counts.ended, counts.time_ns
        instances = [
            value
            for row, sequence, weight_us in rank.counts.instances
            if row in indexes
            for value in (indexes[row], sequence, weight_us)
        ]
        self._collectives.add(rank.info.rank, progress, instances, rank.counts.lost_instances)
        rank.counts = rank.counts._replace(instances=[], lost_instances=False)


def _group(
    job_id: str, communicator: Communicator, members: dict[int, int], job_size: int | None
) -> RankGroup:
    """A communicator of the whole job, in which this node's ranks keep their numbers, is the world."""
    group = RankGroup(job_id, group_id(communicator))
    if communicator.size == job_size and all(position == rank for position, rank in members.items()):
        return structs.replace(group, runs=(0, communicator.size, 1))
    positions = tuple(sorted(members))
    runs = tuple(value for position in positions for value in (members[position], 1, 1))
    if len(members) == communicator.size:
        return structs.replace(group, runs=runs)
    return structs.replace(group, runs=runs, full_size=communicator.size, positions=positions)
