"""The NCCL call that each rank is in, and whether the members of a communicator agree on their calls."""

from copy import deepcopy
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Ints, memoized
from nvtop_py.model.ranks import NO_CALL
from nvtop_py.nccl.history import world_ranks

if TYPE_CHECKING:
    from nvtop_py.ranks.history.job import Calls, JobView

# No rank gets through these before all have entered them.
NEEDS_EVERYONE = ("AllReduce", "AllGather", "ReduceScatter")
# A younger call may have been read while it changed, or before another node's tables could show it.
SETTLED_S = 1.0


class Mismatch(Struct, frozen=True):
    group: int
    sequence: int
    ranks: dict[tuple[str, int], list[int]]  # by function and bytes, the commonest call first


@memoized
def nccl_calls(job: "JobView", sees_kernels: bool) -> tuple["Calls", Ints]:
    """Returns the job's calls with their peers, and each one's bytes.

    Where kernels are not seen, a rank counts as waiting in a collective that another member has not launched.
    """
    calls = deepcopy(job.calls)
    sizes = np.zeros(len(calls.function), np.int64)
    ranks, groups, members, kernel_bytes = job.nccl.kernels().T
    indices = job.members.ranks.searchsorted(ranks)
    sizes[indices], calls.peer[indices] = kernel_bytes, world_ranks(job.groups, groups, members)
    for rank, group, sequence, function, size, age_us in (
        [] if sees_kernels else _launched_alone(job).tolist()
    ):
        index = job.members.ranks.searchsorted(rank)
        # Of a rank's launches, the earliest holds up the others.
        if calls.function[index] == NO_CALL or calls.age_s[index] < age_us / 1e6 - SETTLED_S:
            calls.function[index], calls.group[index], calls.sequence[index] = function, group, sequence
            calls.age_s[index], sizes[index] = age_us / 1e6, size
    return calls, sizes


def _launched_alone(job: "JobView") -> Ints:
    rows, came_s = job.nccl.launches()
    _, groups, sequences, functions, _, age_us = rows.T
    behind = np.lexsort((-came_s, sequences, groups))  # in each group: the fewest launches, told last
    behind = behind[groups[behind].searchsorted(groups)]
    needs_everyone = np.isin(np.array([*job.function_names, ""])[functions], NEEDS_EVERYONE)
    launched_s = came_s - age_us / 1e6
    settled = np.minimum(came_s, came_s[behind]) - launched_s >= SETTLED_S
    alone: Ints = rows[needs_everyone & settled & (sequences > sequences[behind])]
    return alone[np.argsort(-alone[:, -1])]


def nccl_traffic(job: "JobView") -> tuple[Ints, Ints, Ints]:
    """Senders, receivers and bytes. Only the nodes together know whom a communicator's members stand for."""
    senders, groups, members, sent_bytes = job.nccl.sent().T
    receivers = world_ranks(job.groups, groups, members)
    known = receivers >= 0
    return senders[known], receivers[known], sent_bytes[known]


def has_launched(job: "JobView", rank: int, group: int, sequence: int) -> bool:
    ranks, groups, sequences = job.nccl.launches()[0].T[:3]
    return bool(((ranks == rank) & (groups == group) & (sequences >= sequence)).any())


def first_mismatch(job: "JobView") -> Mismatch | None:
    """A node compares its own ranks' recent calls. Across nodes, there are the last and the running ones."""
    calls, sizes = nccl_calls(job, True)
    running = np.stack([job.members.ranks, calls.group, calls.sequence, calls.function, sizes], axis=1)
    settled = (calls.group >= 0) & (calls.age_s >= SETTLED_S)
    rows = np.concatenate([job.nccl.mismatched()[:, :5], job.nccl.launches()[0][:, :5], running[settled]])
    rows = rows[np.lexsort((rows[:, 1], rows[:, 2]))]
    same_place = (rows[1:, 1:3] == rows[:-1, 1:3]).all(1) & (rows[1:, 2] > 0)
    differs = np.flatnonzero(same_place & (rows[1:, 3:] != rows[:-1, 3:]).any(1))
    if not len(differs):
        return None
    group, sequence = rows[differs[0], 1:3].tolist()
    ranks: dict[tuple[str, int], set[int]] = {}
    for rank, _, _, function, size in rows[(rows[:, 1] == group) & (rows[:, 2] == sequence)].tolist():
        ranks.setdefault((job.function_names[function], size), set()).add(rank)
    by_count = sorted(ranks.items(), key=lambda item: (-len(item[1]), min(item[1])))
    return Mismatch(group, sequence, {call: sorted(own) for call, own in by_count})
