"""Which processes, on which nodes and GPUs, belong together."""

from functools import cached_property

from msgspec import Struct

from nvtop_py.core.arrays import memoized
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.model.processes import ProcessInfo, program_of


class Member(Struct, frozen=True):
    host: str
    process: ProcessInfo
    gpus: tuple[int, ...]  # indices in the node's `GpuLayout.gpus`


class Job:
    def __init__(self, job_id: str, by_host: dict[str, "_Members"]) -> None:
        self.id = job_id
        self.by_host = {host: own.members for host, own in by_host.items()}  # each in rank order
        self.size = sum(map(len, self.by_host.values()))
        self.first = min((own.members[0] for own in by_host.values()), key=_rank_order)
        # Short, such as "train.py" or "xhpl".
        self.program = program_of(self.first.process) or f"pid {self.first.process.pid}"
        # There is evidence of ranks, or only one process. Otherwise the processes may be unrelated.
        self.certain = self.size == 1 or any(own.certain for own in by_host.values())

    @cached_property
    def members(self) -> list[Member]:
        return sorted((member for own in self.by_host.values() for member in own), key=_rank_order)


class _Members(Struct, frozen=True):
    members: list[Member]
    certain: bool


@memoized
def running_jobs(snapshot: Snapshot) -> list[Job]:
    """The largest first. A process that shows no sign of belonging to others is a job of its own."""
    grouped: dict[str, dict[str, _Members]] = {}
    for name, node in snapshot.nodes.items():
        for job_id, members in _members_by_job(node).items() if node.state != "ended" else ():
            grouped.setdefault(job_id, {})[name] = members
    return sorted((Job(job_id, by_host) for job_id, by_host in grouped.items()), key=lambda job: -job.size)


def job_id_of(host: str, process: ProcessInfo) -> str:
    return process.job or f"pid:{host}:{process.pid}"


@per_layout
def gpus_by_pid(node: Node) -> dict[int, tuple[int, ...]]:
    """Returns the indices of the GPUs that each process holds."""
    held: dict[int, dict[int, None]] = {}
    for index, gpu in enumerate(node.gpus.layout.gpus):
        for user in gpu.users:
            held.setdefault(user.pid, {})[index] = None
    return {pid: tuple(indices) for pid, indices in held.items()}


def _rank_order(member: Member) -> tuple[bool, int]:
    return member.process.rank is None, member.process.rank or 0


@per_layout
def _members_by_job(node: Node) -> dict[str, _Members]:
    held = gpus_by_pid(node)
    by_job: dict[str, list[Member]] = {}
    for process in node.processes.layout.processes:
        member = Member(node.name, process, held.get(process.pid, ()))
        by_job.setdefault(job_id_of(node.name, process), []).append(member)
    return {
        job_id: _Members(sorted(own, key=_rank_order), any(member.process.job_certain for member in own))
        for job_id, own in by_job.items()
    }
