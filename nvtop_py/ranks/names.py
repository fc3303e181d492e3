"""Ranks and nodes by name, in no more words than a sentence can hold."""

from collections.abc import Iterable

from nvtop_py.core.wording import capitalised, numbered, plural, ranges
from nvtop_py.ranks.rows import JobRow

LONGEST_LIST = 24


def ranks_named(ranks: Iterable[int]) -> str:
    """'rank 3', 'ranks 0-2,5', or for a scattered many '70 ranks (1,3,5, …)'."""
    distinct = set(map(int, ranks))
    listed = ranges(distinct)
    if len(listed) <= LONGEST_LIST:
        return numbered("rank", distinct)
    return f"{plural(len(distinct), 'rank')} ({listed[:LONGEST_LIST].rpartition(',')[0]}, …)"


def members_named(job: JobRow, indices: Iterable[int]) -> str:
    """Names a job's members by their ranks, or by their pids where the job has no ranks."""
    if job.numbered:
        return ranks_named(job.ranks[list(indices)])
    return numbered("pid", [job.members.pids[index] for index in indices])


def rank_located(job: JobRow, index: int) -> str:
    if not job.numbered:
        return f"Pid {job.members.pids[index]} on {job.hosts[index]}"
    return f"Rank {job.ranks[index]} (pid {job.members.pids[index] or 'unknown'} on {job.hosts[index]})"


def nodes_named(hosts: Iterable[str]) -> str:
    distinct = sorted(set(hosts))
    return ", ".join(distinct) if len(distinct) <= 3 else plural(len(distinct), "node")


def sentence(text: str) -> str:
    return f"{capitalised(text)}."
