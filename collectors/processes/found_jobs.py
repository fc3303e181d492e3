"""Gives a job and a number to the processes whose environment names neither."""

import re
from collections.abc import Collection, Container, Iterable, Sequence

from nvtop_py.collectors.processes.connections import socket_inodes
from nvtop_py.collectors.processes.job_evidence import Evidence
from nvtop_py.collectors.processes.launchers import is_launcher
from nvtop_py.collectors.processes.live_process import LiveProcess
from nvtop_py.collectors.processes.rendezvous import Team, find_teams

# vLLM's and SGLang's workers carry their place in each dimension in their title, the outermost first.
_PLACE_IN_TITLE = re.compile(r"_(?:DP|PP|PCP|TP)(\d{1,5})(?![^\W_])")
_TORCHRUN = ("pt_elastic", "torchrun")
# Ids that span nodes or outlast a process. A team keeps one, unless another team there has it already.
_SCOPE = re.compile(r"torch:|run:|slurm:\d+\.")


class FoundJobs:
    """A process keeps its job for life: when a rank dies, the ties of the others go with it."""

    def __init__(self, host: str) -> None:
        self.members: dict[LiveProcess, Evidence] = {}
        self._host = host
        # Each process without a team as it was last seen: its sockets, its threads and whether it has a GPU.
        self._strangers: dict[LiveProcess, tuple[frozenset[int], int, bool]] = {}

    def update(
        self, loose: Iterable[LiveProcess], ranks: Collection[LiveProcess], on_gpu: Container[int]
    ) -> None:
        """`loose` processes hold a GPU or have a communication library, and are none of the known `ranks`."""
        loose = set(loose)
        self.members = {process: found for process, found in self.members.items() if process in loose}
        known = [rank for rank in ranks if rank.belongs.job.startswith("torch:")]
        # A DataLoader's forked worker has its rank's libraries, sockets and memory, at the same addresses.
        images = {process.pid: process.stat.image for process in (*ranks, *self.members)}
        strangers = [
            process
            for process in loose - self.members.keys()
            if process.pid in on_gpu
            or not (images.get(process.stat.parent) == process.stat.image or is_launcher(process.command))
        ]
        if len(candidates := [*strangers, *self.members, *known]) < 2:
            self._strangers = {}
            return
        seen = {each: (socket_inodes(each.pid), each.stat.threads, each.pid in on_gpu) for each in strangers}
        unchanged, self._strangers = seen.items() <= self._strangers.items(), seen
        if not unchanged:
            for team in find_teams(candidates, on_gpu):
                self._add(team._replace(members=_without_forks(team.members, on_gpu)), known)

    def _add(self, team: Team, known: Container[LiveProcess]) -> None:
        if len(team.members) < 2:
            return
        job, numbers = self._job_id(team, known), _numbers(team, known)
        sizes = [
            process.belongs.size
            for process, number in zip(team.members, numbers, strict=True)
            if process.belongs.job.startswith("torch:")
            or (None not in numbers and process.belongs.rank == number)
        ]
        size = max(filter(None, sizes), default=len(team.members) if team.whole else None)
        for process, number in zip(team.members, numbers, strict=True):
            if process not in known:
                self.members[process] = Evidence(job, number, size, certain=True)

    def _job_id(self, team: Team, known: Container[LiveProcess]) -> str:
        first = team.members[0]
        taken = {found.job for process, found in self.members.items() if process not in team.members}
        own = [process.belongs for process in team.members]
        scope = {evidence.job for evidence in own}
        choices = (
            *(process.belongs.job for process in team.members if process in known),
            *(self.members[process].job for process in team.members if process in self.members),
            *(job for job in sorted(scope) if job.startswith("torch:")),
            *(evidence.job for evidence in own if evidence.certain and evidence.rank is None),
            *(job for job in scope if len(scope) == 1 and _SCOPE.match(job)),
            *([f"torch:{first.network_scope}:{team.store_port}"] if team.store_port else []),
        )
        return next((job for job in choices if job not in taken), f"group:{self._host}:{first.pid}")


def _without_forks(members: Sequence[LiveProcess], on_gpu: Container[int]) -> list[LiveProcess]:
    """A fork that has made no connection of its own only inherited a communicator's memory."""
    images = {process.pid: process.stat.image for process in members}
    return [
        process
        for process in members
        if images.get(process.stat.parent) != process.stat.image
        or process.pid in on_gpu
        or not socket_inodes(process.pid) <= socket_inodes(process.stat.parent)
    ]


def _numbers(team: Team, known: Container[LiveProcess]) -> Sequence[int | None]:
    """Gives each member's rank, or none at all unless they all have a different one."""
    members, count = team.members, len(team.members)
    numbers = [
        process.belongs.rank if process in known else process.rank_on_node(count) for process in members
    ]
    if len({process.belongs.rank for process in members} - {None}) == count:  # such as Slurm's tasks
        return [process.belongs.rank for process in members]
    places = [tuple(map(int, _PLACE_IN_TITLE.findall(" ".join(p.command[:1])))) for p in members]
    if None in numbers and all(places) and len(set(map(len, places))) == 1:
        numbers = [_flattened(place, places) for place in places]
    elif numbers.count(None) == 1:
        # Lightning's first process is a rank as well, though only the others are told their numbers.
        first = min(number for number in numbers if number is not None) // count * count
        missing = min(set(range(first, first + count)).difference(numbers))
        numbers = [missing if number is None else number for number in numbers]
    elif (
        None in numbers
        and team.whole
        and all(p.ancestors and p.ancestors[0][1] in _TORCHRUN for p in members)
    ):
        numbers = list(range(count))  # torchrun starts its ranks in order
    return numbers if len(set(numbers) - {None}) == count else [None] * count


def _flattened(place: tuple[int, ...], places: Sequence[tuple[int, ...]]) -> int:
    number = 0
    for position, used in zip(place, zip(*places, strict=True), strict=True):
        number = number * (max(used) + 1) + position
    return number
