"""Estimates waiting in blocking collectives: the time that a rank took beyond the group's fastest member.

Each rank records a weighted sample of its collectives. A collective is in every member's sample only if it
is in the fastest member's. So the weight that all members share, divided by a rank's own weight, is the
fraction of its time that was transfer. docs/internals/probes.md explains the sampling.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvtop_py.collectors.ranks.mpi_file import RING_INSTANCES, SAMPLED_FROM_US, MpiFile
from nvtop_py.model.ranks import RankGroup

_MAX_PENDING = 4 * RING_INSTANCES


class NodeShortestTimes(NamedTuple):
    """This node's shortest times in a group that spans nodes, for the viewer to compare with the others'."""

    group_id: int
    after: int
    through: int
    shortest_us: dict[int, int]  # by sequence number
    time_per_weight: float  # the time that a microsecond of weight stands for


class Progress(NamedTuple):
    """How far one rank has come in one group's collectives."""

    group_id: int
    completed: int
    total_us: float
    mixed: bool = False  # threads have overlapped them, so their order is lost


class _Member:
    """One rank's collectives in one group."""

    def __init__(self) -> None:
        self.completed = 0
        self.mixed = False
        self.total_us = 0.0
        self.accounted_us = 0.0
        self.wait_us = 0.0
        self.lost_through = 0
        self.sequences: list[int] = []
        self.weights_us: list[int] = []

    def pop_samples(self, after: int, through: int) -> dict[int, int]:
        start, end = bisect_right(self.sequences, after), bisect_right(self.sequences, through)
        taken = dict(zip(self.sequences[start:end], self.weights_us[start:end], strict=True))
        del self.sequences[:end], self.weights_us[:end]
        return taken

    def pending_us(self) -> int:
        """Returns the time in long collectives that another member has not finished yet."""
        return sum(weight for weight in self.weights_us if weight > SAMPLED_FROM_US)


class WaitingInCollectives:
    """The waiting time of one job's ranks on this node. `read` or `add` each rank, then `update`."""

    def __init__(self) -> None:
        self.groups: dict[int, RankGroup] = {}
        self._members: dict[int, dict[int, _Member]] = {}  # by rank, then group
        self._local_ranks: dict[int, list[int]] = {}  # by group: its ranks on this node
        self._done_through: dict[int, int] = {}

    def read(self, file: MpiFile) -> None:
        progress = []
        for counts, runs in zip(file.groups, file.group_runs, strict=True):
            if counts.id not in self.groups:
                self.set_group(RankGroup(id=counts.id, runs=runs))
            total_us = counts.ticks * file.ns_per_tick / 1e3
            progress.append(Progress(counts.id, counts.completed, total_us, bool(counts.mixed)))
        self.add(file.rank, progress, *(file.new_instances() if progress else ([], False)))

    def set_group(self, group: RankGroup) -> None:
        self.groups[group.id] = group
        self._local_ranks.pop(group.id, None)

    def add(self, rank: int, progress: Sequence[Progress], instances: list[int], lost: bool) -> None:
        """`instances` are the new samples, as rows of an index into `progress`, sequence and weight."""
        if rank not in self._members:
            self._local_ranks.clear()
        own = self._members.setdefault(rank, {})
        members = []
        for group_id, completed, total_us, mixed in progress:
            member = own.get(group_id) or own.setdefault(group_id, _Member())
            member.completed, member.total_us, member.mixed = completed, total_us, mixed
            members.append(member)
        _distribute_samples(instances, lost, members)

    def wait_us(self, rank: int) -> float:
        return sum(self.wait_in_group_us(rank, group_id) for group_id in self._members[rank])

    def wait_in_group_us(self, rank: int, group_id: int) -> float:
        member = self._members[rank][group_id]
        return member.wait_us + (member.pending_us() if member.weights_us else 0)

    def update(self) -> Iterator[NodeShortestTimes]:
        for group_id, group in self.groups.items():
            if group_id not in self._local_ranks:
                self._local_ranks[group_id] = [r for run in group.ranges() for r in self._members if r in run]
            local_ranks = self._local_ranks[group_id]
            members = [
                self._members[rank][group_id] for rank in local_ranks if group_id in self._members[rank]
            ]
            if not members or len(members) < len(local_ranks):
                continue
            if any(member.mixed for member in members):
                for member in members:
                    member.pop_samples(0, member.completed)
                continue
            before, through = self._done_through.get(group_id, 0), min(member.completed for member in members)
            if through <= before:
                continue
            self._done_through[group_id] = through
            after = min(max(before, *(member.lost_through for member in members)), through)
            shortest_us, time_per_weight = _split_waiting(members, after, through)
            if len(local_ranks) < group.size:
                yield NodeShortestTimes(group_id, after, through, shortest_us, time_per_weight)


def _distribute_samples(rows: list[int], lost: bool, members: Sequence[_Member]) -> None:
    if lost:
        for member in members:
            member.sequences, member.weights_us = [], []
    groups = rows[::3]
    if groups and groups.count(groups[0]) == len(groups) and groups[0] < len(members):
        members[groups[0]].sequences += rows[1::3]
        members[groups[0]].weights_us += rows[2::3]
    else:
        for group, sequence, weight_us in zip(groups, rows[1::3], rows[2::3], strict=True):
            if group < len(members):
                members[group].sequences.append(sequence)
                members[group].weights_us.append(weight_us)
    for member in members:
        if lost or len(member.sequences) > _MAX_PENDING:
            del member.sequences[:-RING_INSTANCES], member.weights_us[:-RING_INSTANCES]
            member.lost_through = member.sequences[0] - 1 if member.sequences else member.completed


def _split_waiting(members: Sequence[_Member], after: int, through: int) -> tuple[dict[int, int], float]:
    """Add to each member's waiting time, and return the shortest times and the time per unit of weight.

    Time without any sample is carried over. Time whose samples were lost is split like the rest.
    """
    samples = [member.pop_samples(after, through) for member in members]
    fewest, *others = sorted(samples, key=len)
    shared = sorted(set(fewest).intersection(*others))
    weights = zip(*(map(sample.__getitem__, shared) for sample in samples), strict=True)
    shortest_us = dict(zip(shared, map(min, weights), strict=True))
    transfer_us = sum(shortest_us.values())
    time_per_weight = 0.0
    for member, sample in zip(members, samples, strict=True):
        if weight_us := sum(sample.values()):
            spent_us = max(member.total_us - member.pending_us() - member.accounted_us, 0)
            member.accounted_us += spent_us
            member.wait_us += spent_us * (1 - transfer_us / weight_us)
            time_per_weight += spent_us / weight_us / len(members)
    return shortest_us, time_per_weight
