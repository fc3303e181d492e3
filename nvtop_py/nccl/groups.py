"""Who waits for whom among an NCCL job's communicators. Ranks go by their indices in the job's arrays."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvtop_py.core.arrays import Floats, Ints, memoized
from nvtop_py.core.window import Since

if TYPE_CHECKING:
    from nvtop_py.ranks.history.job import JobView

# A communicator in which no member spends this share of its time holds nobody up.
MIN_SHARE = 0.01
MAX_SUSPECTS = 8


class _Memberships(NamedTuple):
    """A row for each rank in each communicator that is in use."""

    groups: Ints
    indices: Ints
    time: Floats  # the rank's share of time in it


@memoized
def _memberships(job: "JobView", since: Since) -> _Memberships:
    rates = job.nccl.rates(since)
    group_of = np.array([series.group for series in job.nccl.series], np.int64)
    keys, of_key = np.unique(group_of[rates.series] << 32 | rates.ranks, return_inverse=True)
    groups, time = keys >> 32, np.bincount(of_key, np.nan_to_num(rates.time), len(keys)).astype(np.float64)
    used = np.isin(groups, groups[time >= MIN_SHARE])
    return _Memberships(groups[used], job.members.ranks.searchsorted(keys[used] & 2**32 - 1), time[used])


def _least_in_group(groups: Ints, values: Floats) -> Ints:
    """Finds for each row the one of its communicator that has the least value. `groups` is sorted."""
    return np.lexsort((values, groups))[groups.searchsorted(groups)]


def compared_ranks(job: "JobView", nccl_shares: Floats, since: Since) -> list[Ints]:
    """Lists who shares a communicator with each of the ranks that stand out the most in one.

    Shares are of all NCCL time, so a rank that is late only because it waited elsewhere does not stand out.
    """
    groups, indices, _ = _memberships(job, since)
    shares = nccl_shares[indices]
    least = _least_in_group(groups, shares)
    by_lead = np.argsort(-np.nan_to_num(shares - shares[least]), kind="stable")
    suspects = list(dict.fromkeys(indices[least[by_lead]].tolist()))[:MAX_SUSPECTS]
    found = []
    for suspect in suspects:
        others = np.unique(indices[np.isin(groups, groups[indices == suspect])])
        if not (nccl_shares[others] < nccl_shares[suspect]).any():
            found.append(others)
    return found


def waiting_chain(job: "JobView", last: int, since: Since) -> list[int]:
    """Returns the longest row of ranks that each wait most for the next one, and that ends in `last`."""
    groups, indices, time = _memberships(job, since)
    least = _least_in_group(groups, time)
    beyond = time - time[least]
    rows = np.argsort(beyond)[np.count_nonzero(beyond < MIN_SHARE) :]
    awaited = dict(zip(indices[rows].tolist(), indices[least[rows]].tolist(), strict=True))
    awaited.pop(last, None)
    first, level = last, {last}
    while level := {index for index, other in awaited.items() if other in level}:
        first = min(level)
    chain = [first]
    while chain[-1] != last:
        chain.append(awaited[chain[-1]])
    return chain
