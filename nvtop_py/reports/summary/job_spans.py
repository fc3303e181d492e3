"""When each job began and ended, from the layouts that list its processes and ranks."""

from msgspec import Struct

from nvtop_py.core.node import NodeStatus
from nvtop_py.model.ranks import base_job
from nvtop_py.processes.jobs import job_id_of


class JobSpan(Struct):
    """Times count from the start of the recording."""

    start_s: float  # negative if it was already running
    end_s: float | None = None  # None while it runs
    user: str | None = None
    run: str | None = None  # the mark of the `run` or `wrap` that started it
    hosts: set[str] = set()  # where it runs now


class JobSpans:
    def __init__(self) -> None:
        self._by_job: dict[str, JobSpan] = {}
        self._by_host: dict[str, set[str]] = {}

    def add(self, node: NodeStatus, at_s: float) -> None:
        """Call it after a tick in which the node sent a layout."""
        listed, present = self._by_host.get(node.name, set()), set()
        for process in node.layout.processes.processes if node.layout.processes else ():
            present.add(job := job_id_of(node.name, process))
            span = self._by_job.setdefault(job, JobSpan(at_s))
            span.user, span.run = span.user or process.user or None, span.run or process.run
            if process.started_wall_s and node.wall_s:
                span.start_s = min(span.start_s, at_s + process.started_wall_s - node.wall_s)
        for rank in node.layout.ranks.ranks if node.layout.ranks else ():
            # A rank stays in the layout for a while after its end.
            span = self._by_job.setdefault(job := base_job(rank.job), JobSpan(at_s, at_s))
            span.run = span.run or rank.run
            if rank.ended_wall_s is None:
                present.add(job)
        for job in present - listed:
            self._by_job[job].hosts.add(node.name)
            self._by_job[job].end_s = None
        for job in listed - present:
            span = self._by_job[job]
            span.hosts.discard(node.name)
            span.end_s = None if span.hosts else at_s
        self._by_host[node.name] = present

    def of(self, job: str | None) -> JobSpan:
        return self._by_job.get(base_job(job or ""), JobSpan(0.0))

    def within(self, job: str | None, length_s: float) -> tuple[float, float]:
        """Returns the part of a recording in which the job ran."""
        span = self.of(job)
        return max(span.start_s, 0.0), length_s if span.end_s is None else span.end_s
