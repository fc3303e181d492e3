"""Jobs whose processes carry no rank, because one program spawned them itself."""

from collections.abc import Collection, Iterator

import numpy as np

from nvtop_py.core.snapshot import Snapshot
from nvtop_py.model.ranks import RankInfo
from nvtop_py.nccl.kernel_waiting import nccl_traces
from nvtop_py.processes.jobs import running_jobs
from nvtop_py.ranks.history.members import JobRanks, RankSlots

GUESSED_RANKS = "no launcher numbered these processes, so ranks follow the order of their pids"
NO_NUMBERS = "nothing tells these processes' ranks, so they go by their pids"


def unnumbered_jobs(snapshot: Snapshot, numbered: Collection[str]) -> Iterator[JobRanks]:
    """Their NCCL kernels show the processes to be ranks, or the collector's evidence does."""
    unnamed = [job.members for job in snapshot.ranks.running() if job.members.id.startswith("nccl:")]
    timed = {process for members in unnamed for process in zip(members.hosts, members.pids, strict=True)}
    for job in running_jobs(snapshot):
        first = job.first.process
        # Beside the demo's real job, simulated processes must not pass for another.
        if (
            job.id in numbered
            or job.size < 2
            or first.rank is not None
            or snapshot.nodes[job.first.host].simulated
        ):
            continue
        members = sorted(job.members, key=lambda member: (member.host, member.process.pid))
        if any((member.host, member.process.pid) in timed for member in members):
            continue  # the NCCL probe has them, as a job of another id
        nodes, pids = np.array([(snapshot.nodes[one.host].index, one.process.pid) for one in members]).T
        traced = [members[index] for index in np.flatnonzero(nccl_traces(snapshot.kernels, nodes, pids) >= 0)]
        ranks = traced if len(traced) > 1 else [member for member in members if member.process.job_certain]
        note, slots = GUESSED_RANKS if ranks is traced else NO_NUMBERS, RankSlots()
        for rank, member in enumerate(ranks):
            pid, start_ticks = member.process.pid, member.process.start_ticks
            info = RankInfo(job.id, rank, len(ranks), pid, start_ticks, job.program, run=first.run, note=note)
            slots.add(member.host, [info])
        if len(ranks) > 1:
            yield JobRanks(slots)
