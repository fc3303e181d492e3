"""A session over a whole run, live or recorded, with what its summary needs beyond the last snapshot."""

import signal
from collections.abc import Collection, Iterable, Sequence

from nvtop_py.core.finding import Finding
from nvtop_py.model.messages import Event, Layout, Sample
from nvtop_py.model.ranks import DIED, NO_CALL, RUNNING
from nvtop_py.ranks.history.job import JobView
from nvtop_py.reports.summary.budgets import BudgetLog
from nvtop_py.reports.summary.events import EventLog
from nvtop_py.reports.summary.gpus import JobIntervals
from nvtop_py.reports.summary.job_spans import JobSpans
from nvtop_py.reports.summary.suspended import SuspendedTime
from nvtop_py.reports.summary.time_series import TimeSeries, reading
from nvtop_py.session.session import Session
from nvtop_py.session.timeline import FindingInterval, FindingLog, evaluation_gap_s, subject
from nvtop_py.transport.stream import Arrival

_LONG_CALL_S = 0.5
SIGNAL_NAMES = {int(number): number.name for number in signal.Signals}
_NOTICED_AFTER_S = 20.0  # without a probe, a stall is timed only from when its stacks were first taken

OpenCalls = dict[int, str]  # by rank


class RunLog:
    """Follows a session tick by tick. The times that it keeps are seconds since the first message."""

    def __init__(self, stall_s: float | None = None, session: Session | None = None) -> None:
        self.session = session or Session(stall_s=stall_s)
        self.series = TimeSeries()
        self.job_intervals = JobIntervals()
        self.job_spans = JobSpans()
        self.budgets = BudgetLog()
        self.events = EventLog()
        self.suspended = SuspendedTime()
        self.runs: set[str] = set()  # the marks of the jobs that `run` or `wrap` started
        self.starts: list[Event] = []
        self.exit: Event | None = None
        self.signals: dict[int, Event] = {}  # the first of each number that `run` got
        self.output: Sequence[str] = ()
        self.first_wall_s: float | None = None
        self.length_s = 0.0
        self.open_calls: dict[int, OpenCalls] = {}  # by `JobView.number`
        self.changes = 0  # how often a finding has come or gone, or has changed in more than its figures
        self._holding: Collection[object] = set()
        self._origin_s: float | None = None
        self._evaluated_s = 0.0

    @property
    def findings(self) -> FindingLog:
        """These are the session's, with their times counted from the start."""
        log, origin_s = FindingLog(), self._origin_s or 0
        log.intervals = [
            FindingInterval(
                each.finding, each.start_s - origin_s, each.end_s - origin_s, each.began_s - origin_s
            )
            for each in self.session.log.intervals
        ]
        return log

    @property
    def stalls(self) -> dict[str | None, list[tuple[float, float]]]:
        """Gives each job's spans from when its ranks stopped until they went on."""
        stalls: dict[str | None, list[tuple[float, float]]] = {}
        for stall in self.findings.intervals:
            if stall.finding.id == "rank-stalled" and stall.finding.severity != "info":
                undated = stall.began_s > stall.start_s - _LONG_CALL_S
                start_s = (
                    stall.start_s - self.session.stall_s - _NOTICED_AFTER_S if undated else stall.began_s
                )
                spans = stalls.setdefault(stall.finding.job, [])
                while spans and start_s <= spans[-1][1]:
                    start_s = min(start_s, spans.pop()[0])
                spans.append((start_s, stall.end_s))
        return stalls

    def is_own(self, finding: Finding) -> bool:
        """Tells whether it is about one of these runs, or about their nodes."""
        return finding.job is None or self.job_spans.of(finding.job).run in self.runs

    def ingest(self, arrivals: Sequence[Arrival]) -> None:
        """Takes the arrivals of one tick, or fewer."""
        self.session.ingest(arrivals)
        self.follow(arrivals)

    def play(self, arrivals: Iterable[Arrival]) -> Iterable[float]:
        """Takes a recording, and gives the time reached after each tick."""
        for tick in self.session.play(arrivals):
            self.follow(tick)
            yield self.length_s

    def unix_time(self, at_s: float) -> float | None:
        return None if self.first_wall_s is None else round(self.first_wall_s + at_s, 3)

    def offset_of(self, host: str, wall_s: float) -> float:
        """Turns a time on that node's clock, which may be wrong, into seconds since the start."""
        node = self.session.statuses[host]
        if node.wall_s is None:
            return self.length_s
        return round(max(node.last_seen_s - (self._origin_s or 0) + wall_s - node.wall_s, 0), 3)

    def follow(self, arrivals: Sequence[Arrival]) -> None:
        """Takes note of a tick that the session has just been given."""
        sampled, rearranged = set(), set()
        for name, message, viewer_s in arrivals:
            self._origin_s = viewer_s if self._origin_s is None else self._origin_s
            self.length_s = viewer_s - self._origin_s
            if isinstance(message, Sample) and (node := self.session.statuses[name]).samples:
                sampled.add(name)
                if message.ranks and message.mono_s == node.mono_s and not node.problem:
                    self.suspended.add(node, message)
                self.first_wall_s = self.first_wall_s or message.wall_s - self.length_s
            elif isinstance(message, Event):
                self._add_event(name, message)
            elif isinstance(message, Layout) and (message.processes or message.ranks):
                rearranged.add(name)
        for name in rearranged:
            self.job_spans.add(self.session.statuses[name], self.length_s)
        if sampled and not self.runs:  # a run is watched for as long as it lasts, and no longer
            self.job_intervals.add(self.session.snapshot, sampled)
        if sampled and self.length_s >= self._evaluated_s + evaluation_gap_s(self.length_s):
            self._evaluate()

    def _add_event(self, host: str, event: Event) -> None:
        if event.kind == "mark":
            self.events.add_mark(self.session.statuses[host], event, self.offset_of(host, event.wall_s))
        elif event.kind == "xid":
            self.events.add_xid(self.session.statuses[host], event, self.offset_of(host, event.wall_s))
        elif event.kind == "start" and event.run and event.run not in self.runs:
            self.runs.add(event.run)
            self.starts.append(event)
        elif event.kind == "exit":
            self.exit = event
        elif event.kind == "signal" and event.code in SIGNAL_NAMES:
            self.signals.setdefault(event.code, event)
        elif event.kind == "output":
            self.output = event.text.split("\n")

    def _evaluate(self) -> None:
        span_s, self._evaluated_s = self.length_s - self._evaluated_s, self.length_s
        holding = {(subject(f), f.severity, f.cause, f.ranks) for f in self.session.findings}
        self.changes, self._holding = self.changes + (holding != self._holding), holding
        snapshot = self.session.snapshot
        first = self.budgets.add(snapshot, span_s, self.runs)
        self.series.add(self.length_s, span_s, reading(snapshot, span_s, self.runs, first))
        for job in snapshot.ranks.running():
            self._add_long_calls(job)

    def _add_long_calls(self, job: JobView) -> None:
        """A rank that is killed in a call can no longer say which it was."""
        calls, ranks = job.calls, job.members.ranks
        before = self.open_calls.pop(job.number, {})
        indices = ((calls.function != NO_CALL) & (calls.age_s >= _LONG_CALL_S)).nonzero()[0].tolist()
        dead = {rank: call for rank, call in before.items() if job.states[ranks.searchsorted(rank)] == DIED}
        waiting = {
            int(ranks[i]): job.function_names[calls.function[i]] for i in indices if job.states[i] == RUNNING
        }
        if dead or waiting:
            self.open_calls[job.number] = dead | waiting
