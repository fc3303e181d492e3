"""Takes in a whole run, live or recorded, and keeps what its summary needs beyond the histories."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np

from nvtop_py.analysis.cluster import Cluster
from nvtop_py.analysis.ranks.job_history import JobHistory
from nvtop_py.analysis.ranks.rows import job_rows
from nvtop_py.analysis.run.counts import JobStays
from nvtop_py.analysis.run.course import Course, reading
from nvtop_py.analysis.timeline import MOST_EPISODES, FindingLog, judging_gap_s
from nvtop_py.findings.rule import Finding
from nvtop_py.findings.rules import judge
from nvtop_py.model.messages import Event, Message, Sample
from nvtop_py.model.ranks import DIED, NO_CALL, RUNNING

MOST_TROUBLES = 50
_LONG_CALL_S = 0.5

OpenCalls = dict[int, str]  # by rank


class RunLog:
    """Its own times count from the first arrival."""

    def __init__(self, stall_s: float | None = None) -> None:
        self.cluster = Cluster()
        self.cluster.stall_s = stall_s or self.cluster.stall_s
        self.findings = FindingLog()
        self.course = Course()
        self.stays: dict[str, JobStays] = {}
        self.runs: set[str] = set()  # the marks of the jobs that `run` or `wrap` started
        self.starts: list[Event] = []
        self.exit: Event | None = None
        self.first_wall_s: float | None = None
        self.length_s = 0.0
        self.troubles: dict[str, None] = {}  # what kept data from arriving
        self.open_calls: WeakKeyDictionary[JobHistory, OpenCalls] = WeakKeyDictionary()
        # By job: from when its ranks stopped, which is before that counts as a stall, until they went on.
        self.standstills: dict[str | None, list[tuple[float, float]]] = {}
        self._origin_s: float | None = None
        self._judged_s = 0.0

    def take(self, arrivals: Iterable[tuple[str, Message, float]]) -> None:
        """One tick's arrivals, or fewer."""
        sampled = False
        for name, message, viewer_s in arrivals:
            self._origin_s = viewer_s if self._origin_s is None else self._origin_s
            self.length_s = viewer_s - self._origin_s
            self.cluster.take(name, message, viewer_s)
            node = self.cluster.nodes[name]
            stays = self.stays.get(name) or self.stays.setdefault(name, JobStays(node))
            if isinstance(message, Sample):
                sampled = True
                self.first_wall_s = self.first_wall_s or message.wall_s - self.length_s
                if not self.runs:  # those are watched for as long as they last, and no longer
                    stays.note_sample()
            elif isinstance(message, Event):
                self._note(name, message)
            if node.problem and node.state != "ended":
                self._trouble(f"{name}: {node.problem}")
        if sampled and self.length_s >= self._judged_s + judging_gap_s(self.length_s):
            self._look()

    def _note(self, name: str, event: Event) -> None:
        if event.kind == "start" and event.run and event.run not in self.runs:
            self.runs.add(event.run)
            self.starts.append(event)
        elif event.kind == "exit":
            self.exit = event
        elif event.kind == "fault":
            self._trouble(f"{name}: {event.text}")

    def _trouble(self, text: str) -> None:
        if len(self.troubles) < MOST_TROUBLES:
            self.troubles[text] = None

    def _look(self) -> None:
        span_s, self._judged_s = self.length_s - self._judged_s, self.length_s
        self.cluster.advance(self.cluster.now_s)
        findings = judge(self.cluster)
        self.findings.note(self.length_s, findings)
        for finding in findings:
            if finding.id == "rank-stalled" and finding.severity != "info":
                self._note_standstill(finding)
        self.course.add(self.length_s, span_s, reading(self.cluster, span_s, self.runs))
        for job in self.cluster.ranks.running():
            self._note_long_calls(job)

    def _note_standstill(self, stall: Finding) -> None:
        """A stall that is only suspected has no calls to date it by. Its start may be negative."""
        rows = [row for row in job_rows(self.cluster) if row.id == stall.job]
        ages_s = [age_s for row in rows for age_s in row.current.age_s.tolist() if age_s >= _LONG_CALL_S]
        start_s = self.length_s - (float(np.median(ages_s)) if ages_s else self.cluster.stall_s)
        spans = self.standstills.setdefault(stall.job, [])
        while spans and start_s <= spans[-1][1]:
            start_s = min(start_s, spans.pop()[0])
        spans.append((start_s, self.length_s))
        del spans[:-MOST_EPISODES]

    def _note_long_calls(self, job: JobHistory) -> None:
        """A rank that is killed in a call can no longer say which it was."""
        calls, states, before = job.calls(), job.states, self.open_calls.get(job, {})
        places = ((calls.function != NO_CALL) & (calls.age_s >= _LONG_CALL_S)).nonzero()[0].tolist()
        dead = {rank for rank, state in zip(job.ranks.tolist(), states, strict=True) if state == DIED}
        self.open_calls[job] = {rank: before[rank] for rank in dead & before.keys()} | {
            int(job.ranks[place]): job.function_names[calls.function[place]]
            for place in places
            if states[place] == RUNNING
        }
