"""Tells apart ranks that do different things, such as GROMACS's PME ranks, by the calls that they make."""

import re
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Ints

# How often a rank polls says how long it waits, not what it does.
POLL = re.compile(r"Test|Iprobe|Improbe|Request_get_status|Parrived|Win_test")
COLLECTIVE = re.compile(r"(?i)barrier|bcast|gather|scatter|reduce|alltoall|scan")
_SEND, _RECEIVE = re.compile(r"(?i)send"), re.compile(r"(?i)recv")

# A rank calls a function frequently from so many calls, if they are this share of all its calls.
FREQUENT_CALLS, FREQUENT_SHARE = 20, 0.02
# A rank does not use a function if it makes less than this share of the calls of the rank with the most.
LACKING_SHARE = 0.02
MAX_ROLES = 8


class Role(Struct, frozen=True):
    indices: Ints  # in the job's arrays
    mark: str  # its program, or the functions that set it apart


def _kind(names: Sequence[str], pattern: re.Pattern[str]) -> np.ndarray:
    return np.array([bool(pattern.search(name)) for name in names], np.bool_)


def roles(programs: Sequence[str], names: Sequence[str], calls: Ints) -> list[Role]:
    """The largest comes first, and like ranks have none. `calls` counts `names` for each rank."""
    if len(set(programs)) > 1:
        distinct, labels = np.unique(programs, return_inverse=True)
        return _sorted([Role(np.flatnonzero(labels == n), str(name)) for n, name in enumerate(distinct)])
    calls = calls * ~_kind(names, POLL)
    frequent = ((calls >= FREQUENT_CALLS) & (calls >= FREQUENT_SHARE * calls.sum(1, keepdims=True))).any(0)
    uses = calls > LACKING_SHARE * calls.max(0, initial=0)
    known = calls.any(1)
    # Plain sends and receives vary with a rank's position in the grid, and someone has to be at each end.
    telling = frequent & ~uses[known].all(0) & ~np.isin(names, ("Send", "Recv"))
    if not telling.any():
        return []
    # Different collectives make a role, and so do different ways of both sending and receiving.
    sends, receives = ((uses & frequent & _kind(names, way)).any(1) for way in (_SEND, _RECEIVE))
    if not (sends & receives)[known].all():
        telling &= _kind(names, COLLECTIVE)
    if not telling.any():
        return []
    patterns, labels = np.unique(uses[known][:, telling], axis=0, return_inverse=True)
    telling_names = np.array(names)[telling]
    found = []
    for label, pattern in enumerate(patterns):
        mark = ", ".join(telling_names[pattern][:3]) or f"no {telling_names[0]}"
        found.append(Role(np.flatnonzero(known)[labels.ravel() == label], mark))
    return _sorted(found)


def _sorted(found: list[Role]) -> list[Role]:
    found.sort(key=lambda role: (-len(role.indices), role.indices[0]))
    return found if len(found) <= MAX_ROLES else []
