"""Which ranks of a job stand still, in which call, and for whom they wait."""

import re

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Flags, Floats, Ints, memoized
from nvtop_py.core.grouping import grouped
from nvtop_py.model.ranks import ANY_PEER, DIED, NO_GROUP
from nvtop_py.processes.scheduling import IDLE_SHARE
from nvtop_py.processes.suspension import is_suspended, running_s, suspensions
from nvtop_py.ranks.history.job import Calls, JobView
from nvtop_py.ranks.history.roles import POLL
from nvtop_py.ranks.rows import JobRow

# A launcher that ends a job takes its ranks down one by one. A death matters once others go on waiting.
AFTER_DEATH_S = 2.0
# A waiting rank spins. Looking up each one's CPU use is too slow for more than so many.
SPINNING_PCT = 10.0
MAX_LOOKED_UP = 512
# Helper threads of MPI and CUDA wake up now and then, but use less of a core than this.
WORKING_SHARE = 0.05
FILE_COLLECTIVE = re.compile(r"file_(open|close|sync|set_|preallocate|\w+_(all|ordered)$)", re.IGNORECASE)


class Wait(Struct, frozen=True):
    """The ranks that stand in one function."""

    call: str
    indices: Ints
    age_s: float  # all of them have been in it for at least this long
    awaited: Ints | None  # ranks of the world; None if the call does not tell
    any_source: bool


class Hang(Struct, frozen=True):
    waits: list[Wait]  # the largest first; for NCCL, before those, the ones that wait only for absent ranks
    absent: Ints  # the indices of the awaited ranks that stand in no call themselves
    ended: Ints  # the indices of the awaited ranks that have finalized or exited
    died: Ints
    unseen: Ints  # awaited ranks of the world of which nothing is known: silent, unwatched or without probe
    cycle: list[int]  # indices, each waiting for the next and the last for the first
    mismatched: bool  # ranks meet in one collective of a communicator with different functions or sizes
    frozen: list[int]  # indices that stand in a call but do not run, while others spin
    age_s: Floats  # how long each rank has been in its call, less the time that it was suspended
    threaded: list[int]  # indices in which another thread could still make the call that is missing
    working: list[int]  # those of them in which another thread runs
    finalizing: list[int]  # indices in MPI_Finalize that others still wait for
    skipped: list[int]  # indices that have gone past a collective call on a file in which the others wait

    @property
    def waiting(self) -> int:
        return sum(len(wait.indices) for wait in self.waits)


class _Edges(Struct, frozen=True):
    """For each index, the rank that it waits for, or the ranks that its collective lacks."""

    peers: dict[int, int]
    lacking: dict[int, Ints]
    any_source: set[int]
    mismatched: bool


@memoized
def hang_of(job: JobRow, stall_s: float, tables_s: float) -> Hang | None:
    """Gives None while no rank has been in one call for `stall_s`. Tables reach back as far as `tables_s`."""
    states = np.frombuffer(job.states.encode("ascii", "replace"), "S1")
    died = np.flatnonzero(states == DIED.encode())
    age_s = _running_age_s(job)
    stuck = age_s >= (min(AFTER_DEATH_S, stall_s) if len(died) else stall_s)
    history, calls = job.history if job.current.calls else None, job.current.calls
    if history and stuck.any():
        stuck &= ~((job.current.age_s > tables_s) & _other_threads_call(history))
        stuck[[index for index in np.flatnonzero(stuck).tolist() if _only_listens(job, index)]] = False
    if not stuck.any():
        return None
    edges = (
        _edges(history, calls, job.current.sizes, job.live, stuck)
        if history and calls
        else _Edges({}, {}, set(), False)
    )
    waits = _waits(job, stuck, edges, age_s)
    awaited = np.unique(np.concatenate([_awaited(job, wait) for wait in waits]))
    wanted = np.isin(job.ranks, awaited) & ~stuck
    ended = wanted & ~job.live & (states != b"r") & (states != DIED.encode())
    absent = wanted & job.current.seen
    unseen = np.setdiff1d(awaited, job.ranks[stuck | absent | ended | (states == DIED.encode())])
    if job.nccl_probe:  # the others wait only because these do
        waits.sort(key=lambda wait: not np.isin(_awaited(job, wait), job.ranks[~stuck]).all())
    # A collective may need only its root, so a cycle through one is certain only if nobody is left to move.
    closed = not (absent.any() or len(unseen))
    cycle = _cycle(job.ranks, edges, through_collectives=closed)
    frozen = _frozen(job, stuck) if history and (cycle or closed) else []
    # A rank that was stopped inside an exchange closes a cycle too, but only until it runs again.
    cycle = cycle if set(cycle).isdisjoint(frozen) else []
    threaded = [index for index in cycle if _may_call_from_another_thread(job, index)]
    finalizing = _finalizing(job, stuck, waits, edges.mismatched)
    skipped = _skipped_on_file(job, history, waits) if history and closed and stuck[job.live].all() else []
    waits.sort(key=lambda wait: wait.indices[0] in (*finalizing[:1], *skipped[:1]))
    return Hang(
        waits,
        np.flatnonzero(absent),
        np.flatnonzero(ended),
        died,
        unseen,
        cycle,
        edges.mismatched,
        frozen,
        age_s,
        threaded,
        [index for index in threaded if _another_thread_runs(job, index)],
        finalizing,
        skipped,
    )


def _finalizing(job: JobRow, stuck: Flags, waits: list[Wait], mismatched: bool) -> list[int]:
    """Ranks may finish early by design, so it counts only where another's call names them or needs all."""
    named = [wait.awaited for wait in waits if wait.call != "Finalize" and wait.awaited is not None]
    needed = np.isin(job.ranks, np.concatenate(named)) if named else np.zeros_like(stuck)
    needed |= mismatched  # the probe counts Finalize as one of the world's collectives
    indices: list[int] = np.flatnonzero(stuck & needed & (job.current.names == "Finalize")).tolist()
    return indices


def _skipped_on_file(job: JobRow, history: JobView, waits: list[Wait]) -> list[int]:
    """All ranks are in collective calls on files, and some have never entered the one that others are in.

    A slow file system also leaves them in different calls, but with equal counts, and some of them asleep.
    """
    if len(waits) < 2 or not all(FILE_COLLECTIVE.match(wait.call) for wait in waits):
        return []
    threads = [job.thread(index) for wait in waits for index in wait.indices[:MAX_LOOKED_UP].tolist()]
    names, calls = history.tables.calls_by_rank(history.members.ranks)
    counts = dict(zip(names, calls.T, strict=True))
    if not all(thread and thread.asleep < 0.5 for thread in threads) or np.ptp(counts.get("File_open", 0)):
        return []
    # Whoever closes has skipped the write, though the writers have not entered the close either.
    wait = min(waits, key=lambda wait: wait.call == "File_close")
    if (made := counts.get(wait.call)) is None:
        return []
    indices: list[int] = np.flatnonzero(job.live & (made < made[wait.indices].min())).tolist()
    return indices


def _indices_on_suspended_nodes(job: JobRow) -> list[int]:
    nodes = [node.index for node in job.nodes if suspensions(node)]
    indices: list[int] = np.flatnonzero(np.isin(job.node_indices, nodes)).tolist() if nodes else []
    return indices


def suspended_ranks(job: JobRow) -> list[int]:
    """Gives the indices of the ranks that are suspended now."""
    indices = _indices_on_suspended_nodes(job)
    return [i for i in indices if job.live[i] and is_suspended(job.node_of(i), job.members.pids[i])]


def _running_age_s(job: JobRow) -> Floats:
    age_s = job.current.age_s.copy()
    for index in _indices_on_suspended_nodes(job) if age_s.max() >= 1 else ():
        age_s[index] = running_s(job.node_of(index), job.members.pids[index], age_s[index])
    return age_s


def _only_listens(job: JobRow, index: int) -> bool:
    """The call is a second thread's, and the main thread works on."""
    thread = job.thread(index) if job.members.infos[index].listens else None
    return thread is not None and thread.on_core + thread.queued >= IDLE_SHARE


def _another_thread_runs(job: JobRow, index: int) -> bool:
    if (thread := job.thread(index)) is None:
        return False
    return thread.on_core > 0 if job.members.infos[index].listens else thread.other_threads >= WORKING_SHARE


def _may_call_from_another_thread(job: JobRow, index: int) -> bool:
    """mpi4py allows calls from all threads by default, so that permission alone says little."""
    info = job.members.infos[index]
    return info.listens or (info.threaded and (job.thread(index) is None or _another_thread_runs(job, index)))


def _frozen(job: JobRow, stuck: Flags) -> list[int]:
    indices = np.flatnonzero(stuck).tolist()
    cpu_pct = {index: job.cpu_pct(index) for index in indices} if len(indices) <= MAX_LOOKED_UP else {}
    spinning = any((pct or 0) >= SPINNING_PCT for pct in cpu_pct.values())
    return [index for index, pct in cpu_pct.items() if pct == 0 and spinning]


def _other_threads_call(history: JobView) -> Flags:
    """A listener thread may sit in a receive for good while the rest of its rank gets on."""
    names, calls = history.tables.calls_by_rank(history.members.ranks, recent=True)
    in_tables = (calls[:, [not POLL.match(name) for name in names]] > 0).any(1)
    # Until two tables have come there is only the count of all calls, which a rank's own polling moves too.
    now = history.calls
    polls = [number for number, name in enumerate(history.function_names) if POLL.match(name)]
    in_count = (now.calls_made > 0) & ~np.isin(now.function, polls)
    return np.where(history.tables.cover(history.members.ranks, recent=True), in_tables, in_count)


def _edges(history: JobView, calls: Calls, sizes: Ints | None, live: Flags, stuck: Flags) -> _Edges:
    indices = np.flatnonzero(stuck)
    collectives: dict[tuple[int, int], list[int]] = {}
    for index in indices[calls.group[indices] != NO_GROUP].tolist():
        collectives.setdefault((int(calls.group[index]), int(calls.sequence[index])), []).append(index)
    lacking: dict[int, Ints] = {}
    mismatched = False
    for (group, sequence), members in collectives.items():
        inside = live & (calls.group == group) & (calls.sequence >= sequence)
        # Some leave a Reduce or Bcast before the last has come.
        arrived = inside | (history.tables.entered(group, history.members.ranks) >= sequence)
        missing = np.setdiff1d(_possible_members(history, group), history.members.ranks[arrived])
        lacking |= dict.fromkeys(members, missing)
        mismatched |= len(np.unique(calls.function[members])) > 1
        mismatched |= sizes is not None and len(np.unique(sizes[members])) > 1
    peers = {index: int(calls.peer[index]) for index in indices.tolist() if index not in lacking}
    any_source = {index for index, peer in peers.items() if peer == ANY_PEER}
    return _Edges(
        {index: peer for index, peer in peers.items() if peer >= 0}, lacking, any_source, mismatched
    )


def _possible_members(history: JobView, group: int) -> Ints:
    """An NCCL communicator's members on nodes that are not watched may be any of those nodes' ranks."""
    members = np.array(history.groups[group].members(), np.int64)
    if len(members) == history.groups[group].size:
        return members
    return np.union1d(
        members, np.setdiff1d(np.arange(min(history.members.size, 2**20)), history.members.ranks)
    )


def _waits(job: JobRow, stuck: Flags, edges: _Edges, ages_s: Floats) -> list[Wait]:
    by_call = grouped((job.call_in_full(index) or "MPI", index) for index in np.flatnonzero(stuck).tolist())
    waits = []
    for call, indices in by_call.items():
        lacking = {
            id(edges.lacking[index]): edges.lacking[index] for index in indices if index in edges.lacking
        }
        peers = np.array([edges.peers[index] for index in indices if index in edges.peers], np.int64)
        awaited = np.unique(np.concatenate([peers, *lacking.values()])) if lacking or len(peers) else None
        age_s = float(ages_s[indices].min())
        waits.append(Wait(call, np.array(indices), age_s, awaited, edges.any_source.issuperset(indices)))
    return sorted(waits, key=lambda wait: -len(wait.indices))


def _awaited(job: JobRow, wait: Wait) -> Ints:
    """A call that names nobody may be waiting for any rank that is in no call, or that is not watched."""
    if wait.awaited is not None:
        return wait.awaited
    unwatched = np.setdiff1d(np.arange(min(job.size, 2**20)), job.ranks)
    return np.concatenate([job.ranks[job.current.age_s < min(AFTER_DEATH_S, wait.age_s)], unwatched])


def _cycle(ranks: Ints, edges: _Edges, through_collectives: bool) -> list[int]:
    index_of = {rank: index for index, rank in enumerate(ranks.tolist())}
    following = {index: index_of.get(peer) for index, peer in edges.peers.items()}
    if through_collectives:
        following |= {index: index_of.get(int(lack[0])) for index, lack in edges.lacking.items() if len(lack)}
    visited: set[int] = set()
    for start in following:
        path: list[int] = []
        index: int | None = start
        while index is not None and index not in visited:
            visited.add(index)
            path.append(index)
            index = following.get(index)
        if index is not None and index in path:
            return path[path.index(index) :]
    return []
