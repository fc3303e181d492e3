"""Picks the rank among processes with the same rank number: wrappers and children inherit its variables."""

import os
from collections.abc import Collection, Container, Iterable

from nvtop_py.collectors.processes.launchers import is_launcher, is_wrapper
from nvtop_py.collectors.processes.live_process import LiveProcess


class RankChoice:
    def __init__(self) -> None:
        self.ranks: list[LiveProcess] = []
        self.mains: list[LiveProcess] = []  # the main process of each `run` that has no ranks and no GPU
        self.undecided: list[LiveProcess] = []  # wrappers that may yet exec the rank
        self._rank_children: set[LiveProcess] = set()

    def update(self, processes: Collection[LiveProcess], on_gpu: Container[int]) -> None:
        # A rank's child does not become the rank when the rank exits.
        self._rank_children.intersection_update(processes)
        orphans = {process.pid for process in processes if _is_orphan_of_hydra_rank(process)}
        if orphans:
            self._rank_children.update(p for p in processes if orphans & {p.pid, *dict(p.ancestors)})
        claims: dict[tuple[str, int | None], list[LiveProcess]] = {}
        for process in processes:
            if process.evidence and process not in self._rank_children:
                claims.setdefault((process.evidence.job, process.evidence.rank), []).append(process)
        launchers = _launchers(processes)
        self.ranks, self.mains, self.undecided = [], [], []
        for (_, rank), group in claims.items():
            if rank is not None:
                self._choose(
                    self.ranks, [p for p in group if p.pid not in launchers or p.pid in on_gpu], on_gpu
                )
        shown = {process.run for process in processes if process in self.ranks or process.pid in on_gpu}
        for (job, _), group in claims.items():
            if job.startswith("run:") and group[0].run not in shown:
                free = (p for p in group if launchers.isdisjoint([p.pid, *(pid for pid, _ in p.ancestors)]))
                self._choose(self.mains, free, on_gpu)

    def _choose(
        self, chosen: list[LiveProcess], group: Iterable[LiveProcess], on_gpu: Container[int]
    ) -> None:
        """Returns the oldest that uses MPI or a GPU; failing that, the oldest that is no known wrapper."""
        oldest_first = sorted(group, key=lambda process: (process.stat.start_ticks, process.pid))
        if len(oldest_first) == 1 and not is_wrapper(oldest_first[0].command):
            chosen += oldest_first
            return
        for process in oldest_first:
            process.measure()
            if process.pid in on_gpu or "mpi" in (process.libraries or ()):
                chosen.append(process)
                self._rank_children.update(p for p in oldest_first if process.pid in dict(p.ancestors))
                return
        programs = [process for process in oldest_first if not is_wrapper(process.command)]
        chosen += programs[:1]
        self.undecided += [] if programs else oldest_first


def _is_orphan_of_hydra_rank(process: LiveProcess) -> bool:
    """Only the proxy above it names its job, so a child that outlives its rank would look like a new job.

    Hydra makes each rank the leader of a session. An orphan is in neither its own session nor its parent's.
    """
    if not (process.evidence and process.evidence.job.startswith("hydra:") and process.stat.parent):
        return False
    try:
        return os.getsid(process.pid) not in (process.pid, os.getsid(process.stat.parent))
    except OSError:
        return False


def _launchers(processes: Collection[LiveProcess]) -> set[int]:
    """Returns the pids of known launchers, and of any process that started the ranks of a different job."""
    jobs = {process.pid: process.evidence.job for process in processes if process.evidence}
    found = {process.pid for process in processes if is_launcher(process.command)}
    for process in processes:
        if process.evidence and process.evidence.rank is not None:
            job = process.evidence.job
            found.update(pid for pid, _ in process.ancestors if jobs.get(pid, job) != job)
    return found
