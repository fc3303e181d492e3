"""How evenly a job's ranks work, and whom they wait for: one rank, or a whole node."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Floats, Ints, known_mean
from nvtop_py.ranks.history.times import Shares

# A straggler works this much more of the time than any other rank, and leads by this much of the spread.
CLEAR_LEAD = 0.05
CLEAR_LEAD_OF_SPREAD = 0.2
# How many standard errors a sampled rank must lead by.
SAMPLED_LEAD_ERRORS = 3.0


def mean_pct(shares: Floats) -> float | None:
    mean = known_mean(shares)
    return None if mean is None else 100 * mean


def load_balance(work: Floats) -> float | None:
    """Mean over maximum of the time outside MPI."""
    known = work[~np.isnan(work)]
    return float(known.mean() / known.max()) if len(known) and known.max() > 0 else None


def straggler(shares: Shares) -> int | None:
    """Returns the index of the rank that works the most, if it stands clear of the rest and they do wait."""
    indices = np.flatnonzero(~np.isnan(shares.mpi))
    if len(indices) < 2:
        return None
    mpi = shares.mpi[indices]
    first, second = np.argpartition(mpi, 1)[:2]
    lead = mpi[second] - mpi[first]
    if lead < max(CLEAR_LEAD, CLEAR_LEAD_OF_SPREAD * (np.median(mpi) - mpi[first])):
        return None
    # More MPI time in the others may be their own transfer or I/O, and nobody's fault.
    others_wait_pct = mean_pct(np.delete(shares.wait[indices], first))
    return int(indices[first]) if others_wait_pct is None or others_wait_pct >= 100 * lead / 2 else None


class Blame(NamedTuple):
    straggler: int | None = None  # an index in the job's arrays
    slow_node: int | None = None  # the index of its median rank

    @property
    def typical(self) -> int | None:
        """Returns the rank that shows why the others wait."""
        return self.straggler if self.slow_node is None else self.slow_node


class Uncertainty(Struct, frozen=True):
    """Why shares may differ though the ranks do not."""

    samples: float | None  # how many stand behind each share, if it is an estimate
    unseen_share: float  # of the time, for which nothing was measured

    def covers(self, lowest: float, second: float) -> bool:
        mean = (lowest + second) / 2
        error = np.sqrt(2 * mean * (1 - mean) / self.samples) if self.samples else 0
        return bool(second - lowest < max(SAMPLED_LEAD_ERRORS * error, self.unseen_share))


def _chosen(shares: Shares, indices: Ints, uncertainty: Uncertainty) -> int | None:
    among = Shares(shares.mpi[indices], shares.wait[indices])
    found = straggler(among)
    return (
        None if found is None or uncertainty.covers(*np.partition(among.mpi, 1)[:2]) else int(indices[found])
    )


def _slow_node(shares: Shares, indices: Ints, nodes: Ints, uncertainty: Uncertainty) -> int | None:
    """Nodes are compared by their median rank, so that one slow rank does not make a slow node."""
    indices = indices[~np.isnan(shares.mpi[indices])]
    if not len(indices) or (nodes[indices] == nodes[indices[0]]).all():
        return None
    indices = indices[np.lexsort((shares.mpi[indices], nodes[indices]))]
    _, starts, counts = np.unique(nodes[indices], return_index=True, return_counts=True)
    middles = indices[starts + counts // 2]
    found = _chosen(shares, middles, uncertainty)
    return found if found is not None and counts[middles == found][0] > 1 else None


def blame(shares: Shares, groups: Sequence[Ints], nodes: Ints, uncertainty: Uncertainty) -> Blame:
    """Ranks are compared only within each of `groups`. `nodes` numbers each rank's node."""

    def worst(indices: list[int | None]) -> int | None:
        return min(
            (index for index in indices if index is not None), key=shares.mpi.__getitem__, default=None
        )

    return Blame(
        worst([_chosen(shares, group, uncertainty) for group in groups]),
        worst([_slow_node(shares, group, nodes, uncertainty) for group in groups]),
    )
