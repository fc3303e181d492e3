"""Follows each job from one snapshot to the next, since its usual speed may lie hours back."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import takewhile

from msgspec import Struct, structs

from nvtop_py.core.averages import fmean, median
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.model.ranks import base_job
from nvtop_py.pace import changes
from nvtop_py.pace.changes import Conditions
from nvtop_py.pace.counters import NO_COUNTERS, Counters, Loops, PaceSource, is_of_mpi
from nvtop_py.pace.gpu_rates import gpu_rates, link_rates, own_gpus, tflops_per_s
from nvtop_py.pace.memory import Leak, MemoryTrack
from nvtop_py.pace.phases import MIN_SPANS, Phase, Rates
from nvtop_py.pace.step import MIN_STEPS, WINDOWS_S, find_step, loop_step, rates_between, thinned
from nvtop_py.processes.jobs import Job, running_jobs

UPDATE_EVERY_S, OVERDUE_S = 1.9, 3.0
UPDATES_PER_S = 20  # over all jobs, so that a cluster of many jobs costs no more than one of a few
STEPS_IN_SPAN, LONG_SPAN_S = 15, 7.9
SPAN_WITHOUT_STEP_S = 3.5
LASTING_S = 13.5  # a shorter drop may be a checkpoint, or a hard iteration of a solver
SHOWN_OVER_S = 8.0  # the pace that is shown is the mean of the spans in this time
INDEPENDENT_AFTER_S = 4.0  # what holds up one short span often holds up the next too
# While a job keeps its speed, its step and its conditions are looked at only so often.
STEADY_GAP_S, STEADY_WITHIN = 15.0, 0.03
# So many of a node's samples are missing after a seek or a lost connection, or where a report skims.
GAP_TICKS = 20
MAX_SPANS, MAX_PHASES, MAX_ENDED = 120, 6, 1024
COUNTED: tuple[PaceSource, ...] = ("marks", "kernels", "calls")  # the best first


class Span(Struct, frozen=True):
    """A few seconds or a few steps of a job, over which its speed was measured."""

    start_s: float  # as `Node.watched_s` of the job's first node
    end_s: float
    phase: Phase | None  # None if nothing repeated
    pace: float | None  # 1 at the usual speed
    slow: bool


class Slowdown(Struct, frozen=True):
    since_wall_s: float
    spans: int
    lasting: bool  # it has gone on for too long, and is too deep, to be chance
    pace: float
    good: Conditions


class PaceFigures(Struct, frozen=True):
    """These are keys of a job's JSON."""

    step_s: float | None = None
    iteration_s: float | None = None  # of a solver inside the step
    pace_pct: float | None = None  # 100 at its usual speed
    pace_source: PaceSource | None = None
    tflops_per_s: float | None = None  # an estimate, over all of its GPUs
    memory_full_in_s: float | None = None


class JobPace(Struct, frozen=True):
    recently: PaceFigures = PaceFigures()
    whole_run: PaceFigures = PaceFigures()
    past_pct: Sequence[float | None] = ()  # the pace of its last spans, oldest first
    slowdown: Slowdown | None = None  # from the first slow span on, however short it may prove
    leak: Leak | None = None
    stepping: bool = False  # it has had a step or a pace, and so is past its start-up
    lacks_profile: bool = False  # it goes at its usual speed, in a phase of which there is no profile yet


class _Reading(Struct, frozen=True):
    at_s: float
    counters: dict[PaceSource, Counters]
    loops: Loops


class _Mean:
    """A mean over time, of the values that were known."""

    def __init__(self) -> None:
        self.seconds = self._sum = 0.0

    def add(self, value: float | None, seconds: float) -> None:
        if value is not None:
            self.seconds, self._sum = self.seconds + seconds, self._sum + value * seconds

    @property
    def value(self) -> float | None:
        return self._sum / self.seconds if self.seconds else None


class _Track:
    """One job. Its first node speaks for all, since ranks that work together go at one speed."""

    def __init__(self, job: Job) -> None:
        self.host = job.first.host
        self._readings: list[_Reading] = []
        self._span_start: _Reading | None = None
        self._spans: deque[Span] = deque(maxlen=MAX_SPANS)
        self._phases: list[Phase] = []
        self._slow: list[Span] = []  # the first span of the present slowdown, and its latest ones
        self._conditions: deque[Conditions] = deque(maxlen=MIN_SPANS)  # of the good spans in a row
        self._memory = MemoryTrack()
        self._steps_s: list[float] = []  # as found over the run, the later ones more densely
        self._step_source: PaceSource | None = None
        self._found: tuple[PaceSource | None, float | None] = None, None
        self._searched_s = self._conditions_s = self._gap_s = self._stepped_s = -math.inf
        self._samples = 0
        self._longest = Loops()
        self._pace, self._tflops, self._stepping = _Mean(), _Mean(), False

    def update(self, snapshot: Snapshot, job: Job) -> JobPace | None:
        node = snapshot.nodes[self.host]
        if self._readings and node.watched_s <= self._readings[-1].at_s:
            return None
        seconds = node.watched_s - self._readings[-1].at_s if self._readings else 0.0
        if seconds / node.interval_s - (node.samples - self._samples) >= GAP_TICKS:
            self._gap_s = node.watched_s
        self._samples = node.samples
        self._readings = thinned([*self._readings, _reading(snapshot, node, job)], WINDOWS_S[-1])
        loops = self._readings[-1].loops
        if loops.steps.span_us >= self._longest.steps.span_us / 2:  # a later one may be the loop around it
            self._longest = loops
        lately = self._found[1] and node.watched_s - self._searched_s < WINDOWS_S[0] / 2
        counted = loops.steps.steps and not self._found[1]
        # Almost any step fits the few readings around a gap.
        sparse = node.watched_s - self._gap_s < WINDOWS_S[1]
        if counted or not (lately or sparse or self._is_steady_since(self._searched_s)):
            self._found, self._searched_s = self._step(), node.watched_s
        source, step_s = self._found
        if source and step_s:
            self._keep_step(source, step_s, node.watched_s)
        self._end_span(snapshot, job, source, step_s)
        phase = self._spans[-1].phase if self._spans else None
        if any(stacks.latest for stacks in snapshot.stacks):
            self._keep_profiles(snapshot, job)
        gpus = own_gpus(job, node)
        tflops = tflops_per_s(node, gpus, WINDOW_S) if gpus else None
        # Its other nodes are taken to be like the first.
        held = {gpu for member in job.by_host[self.host] for gpu in member.gpus}
        tflops = tflops and tflops * len(held) * job.size / len(job.by_host[self.host])
        self._tflops.add(tflops if self._stepping else None, seconds)
        leak = self._memory.update(snapshot, job)
        pace = _mean_pace(
            [span for span in self._spans if span.end_s >= self._spans[-1].end_s - SHOWN_OVER_S]
        )
        recently = PaceFigures(
            step_s,
            loop_step([each.loops.iterations for each in self._readings]) if source == "calls" else None,
            100 * pace if phase and pace else None,
            source or (phase.source if phase and pace else None),
            tflops,
            leak and leak.full_in_s,
        )
        return JobPace(
            recently,
            self._whole_run(recently),
            [span.pace and 100 * span.pace for span in self._spans],
            self._slowdown(node),
            leak,
            self._stepping,
            lacks_profile=bool(phase and not self._slow and not (phase.good and phase.good.profiles)),
        )

    def _keep_step(self, source: PaceSource, step_s: float, now_s: float) -> None:
        if not self._steps_s and MIN_STEPS * step_s > 2 * SPAN_WITHOUT_STEP_S:
            # The spans so far held a step or two, which is too coarse for a usual speed.
            self._spans.clear()
            self._phases, self._slow, self._pace = [], [], _Mean()
        self._begin_stepping(0)
        if self._step_source in COUNTED[: COUNTED.index(source)] and now_s - self._stepped_s < WINDOWS_S[2]:
            return  # a better source has failed for a moment, which must not cost the run its steps
        kept = self._steps_s if source == self._step_source else []
        self._steps_s = [*kept[:: 2 if len(kept) > MAX_SPANS else 1], step_s]
        self._step_source, self._stepped_s = source, now_s

    def _begin_stepping(self, for_s: float) -> None:
        """What it loaded before is no leak, but it has been stepping for as long as that took to see."""
        if not self._stepping:
            self._stepping = True
            self._memory.keep_last(max(for_s, WINDOWS_S[0]))

    def _is_steady_since(self, since_s: float) -> bool:
        """Tells whether that was lately, and the job has gone at its usual speed from well before then."""
        if self._readings[-1].at_s - since_s >= STEADY_GAP_S:
            return False
        spans = [*takewhile(lambda span: span.end_s > since_s - WINDOWS_S[1], reversed(self._spans))]
        paces = [span.pace for span in spans if span.pace and span.phase is spans[0].phase]
        if len(paces) < max(len(spans), 2):
            return False
        return not any(span.slow for span in spans) and abs(fmean(paces[:2]) - 1) <= STEADY_WITHIN

    def _step(self) -> tuple[PaceSource | None, float | None]:
        now = self._readings[-1]
        for source in COUNTED:
            if source == "calls" and now.loops.steps.steps > 0:
                step_s = loop_step([each.loops.steps for each in self._readings])
                return (source, step_s) if step_s else (None, None)
            # The counts of MPI's functions do not show their order, and would give a wrong step.
            if usable := {what: count for what, count in now.counters[source].items() if not is_of_mpi(what)}:
                known = [
                    each
                    for each in self._readings
                    if not usable.keys().isdisjoint(each.counters[source].keys())
                ]
                times_s, counters = [each.at_s for each in known], [each.counters[source] for each in known]
                if step_s := find_step(times_s, [*counters[:-1], usable], source):
                    return source, step_s
        return None, None

    def _end_span(
        self, snapshot: Snapshot, job: Job, source: PaceSource | None, step_s: float | None
    ) -> None:
        """Does so if the span is long enough."""
        node, now = snapshot.nodes[self.host], self._readings[-1]
        start = self._span_start = self._span_start or now
        seconds = now.at_s - start.at_s
        if not seconds or seconds < self._span_s(step_s, bool(now.counters["calls"])):
            return
        self._span_start = now
        phase, rates, speed = self._phase_of(self._rates(node, job, start, now), seconds, source)
        pace = phase.pace_of(speed) if phase else None
        span = Span(start.at_s, now.at_s, phase, pace, bool(phase and pace and phase.is_slow(pace)))
        self._spans.append(span)
        self._pace.add(pace, seconds)
        self._follow_slowdown(span)
        if phase:
            phase.seconds += seconds
            if pace or source:
                self._begin_stepping(phase.seconds)
        if phase and not span.slow and not self._slow:
            if self._gap_s < now.at_s:  # a long span would make the job seem to waver less than it does
                phase.add_good(rates, speed, seconds)
            if pace is None and phase.pace_of(speed):
                self._pace.add(1, phase.seconds)  # the spans that have just set its usual speed
            # The last good spans may already hold the start of a slowdown, so an earlier one is kept.
            if len(self._conditions) < MIN_SPANS or now.at_s - self._conditions_s >= STEADY_GAP_S / 2:
                self._conditions.append(changes.conditions_of(snapshot, job))
                self._conditions_s = now.at_s
            phase.good = self._conditions[0]._replace(profiles=phase.good.profiles if phase.good else {})
        else:
            self._conditions.clear()

    def _span_s(self, step_s: float | None, has_calls: bool) -> float:
        """A span ends in the middle of a step, so it must hold several."""
        if step_s:
            return max(min(STEPS_IN_SPAN * step_s, LONG_SPAN_S), MIN_STEPS * step_s)
        return SPAN_WITHOUT_STEP_S if has_calls or self._steps_s else 0.0

    def _rates(self, node: Node, job: Job, start: _Reading, end: _Reading) -> dict[PaceSource, Rates]:
        # A message that grows a little may pass into the next size class, and that is no new phase.
        rates: dict[PaceSource, Rates] = {
            source: rates_between(start.counters[source], end.counters[source], by_function=source == "calls")
            for source in COUNTED
        }
        gpus, seconds = own_gpus(job, node), end.at_s - start.at_s
        rates |= {"gpu": gpu_rates(node, gpus, seconds), "links": link_rates(node, gpus, seconds)}
        return {source: found for source, found in rates.items() if any(found.values())}

    def _phase_of(
        self, rates: dict[PaceSource, Rates], seconds: float, stepping: PaceSource | None
    ) -> tuple[Phase | None, Rates, float]:
        """Gives the phase, its rates and their speed. It goes on while a change of speed hides the step."""
        self._phases.sort(key=lambda phase: -phase.seconds)
        for source, own in rates.items():
            for phase in self._phases:
                if phase.source == source and (speed := phase.speed_of(own, seconds)):
                    return phase, own, speed
            # Calls that keep their proportions give a pace even if no step can be told in them.
            if source == stepping or source not in COUNTED or (source == "calls" and "gpu" not in rates):
                self._phases[MAX_PHASES - 1 :] = [Phase(source, own)]
                return self._phases[-1], own, 1.0
        return None, {}, 0.0

    def _follow_slowdown(self, span: Span) -> None:
        """One odd span does not end a slowdown, but two in a row do."""
        same = self._slow and self._slow[0].phase is span.phase
        if span.slow or (len(self._slow) >= MIN_SPANS and self._slow[-1].slow):
            self._slow = (
                [*self._slow[:1], *self._slow[1:][-MAX_SPANS:], span] if same or not span.slow else [span]
            )
            return
        for dip in self._slow if self._slow and span.start_s - self._slow[0].start_s < 2 * LASTING_S else ():
            if dip.phase and dip.pace:
                dip.phase.add_pace(dip.pace)
        self._slow = []

    def _slowdown(self, node: Node) -> Slowdown | None:
        if not (self._slow and (phase := self._slow[0].phase) and phase.good and node.wall_s):
            return None
        spans = [span for span in self._slow if span.phase is phase]
        # It began somewhere in its first span, and may have ended somewhere in its last.
        first, last = spans[0], next(span for span in reversed(spans) if span.slow)
        seconds = (last.start_s + last.end_s - first.start_s - first.end_s) / 2
        pace = median(span.pace or 0 for span in spans if span.end_s >= spans[-1].end_s - 2 * SHOWN_OVER_S)
        independent = min(len(spans), seconds / INDEPENDENT_AFTER_S)
        lasting = seconds >= LASTING_S and len(spans) >= MIN_SPANS and phase.is_slow(pace, independent)
        return Slowdown(
            node.wall_s - node.watched_s + spans[0].start_s, len(spans), lasting, pace, phase.good
        )

    def _keep_profiles(self, snapshot: Snapshot, job: Job) -> None:
        """A profile is of the good times if the job went at its usual speed then, and just afterwards."""
        node = snapshot.nodes[self.host]
        for key, profile in changes.latest_profiles(snapshot, changes.watched_members(snapshot, job)).items():
            host = snapshot.nodes[key[0]]
            end_s = node.watched_s + profile.wall_s - (host.wall_s or 0)
            spans = [span for span in self._spans if span.end_s > end_s - profile.seconds / 2]
            # A slowdown that begins late in a span leaves that one looking good.
            spans = [span for span in spans if span.start_s < end_s + UPDATE_EVERY_S]
            covered = spans and spans[0].start_s < end_s <= spans[-1].end_s - UPDATE_EVERY_S
            if covered and not any(span.slow for span in spans) and (phase := spans[0].phase) and phase.good:
                kept = list({**phase.good.profiles, key: profile}.items())[-changes.MAX_WATCHED :]
                phase.good = phase.good._replace(profiles=dict(kept))

    def _whole_run(self, recently: PaceFigures) -> PaceFigures:
        main = max(self._phases, key=lambda phase: phase.seconds, default=None)
        steps, iterations = self._longest if self._step_source == "calls" else Loops()
        return structs.replace(
            recently,
            step_s=steps.mean_s or (median(self._steps_s) if self._steps_s else None),
            iteration_s=iterations.mean_s,
            pace_pct=self._pace.value and 100 * self._pace.value,
            pace_source=self._step_source or (main.source if main and self._pace.value else None),
            tflops_per_s=self._tflops.value,
        )


def _mean_pace(spans: Sequence[Span]) -> float | None:
    paces = [span.pace for span in spans if span.pace and span.phase is spans[-1].phase]
    return fmean(paces) if paces else None


def _marks_of_lowest_pids(found: Sequence[Counters]) -> Counters:
    """The collector passes on another rank's mark only if a tick falls between the two, which is rare."""
    marks = {what: count for own in found for what, count in own.items()}
    lowest = {form: pid for pid, form in sorted(marks, reverse=True)}
    return {(pid, form): marks[pid, form] for form, pid in lowest.items()}


def _reading(snapshot: Snapshot, node: Node, job: Job) -> _Reading:
    known, loops = snapshot.counters.get(node.index, NO_COUNTERS)
    counters: dict[PaceSource, Counters] = {}
    for source in COUNTED:
        found = [
            known[key] for member in job.by_host[node.name] if (key := (member.process.pid, source)) in known
        ]
        counters[source] = _marks_of_lowest_pids(found) if source == "marks" else next(iter(found), {})
    counted = (loops.get(member.process.pid) for member in job.by_host[node.name])
    return _Reading(node.watched_s, counters, next(filter(None, counted), Loops()))


class PaceTracks:
    """A session has one. What it gives for a snapshot is not changed by later ones."""

    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}
        self._paces: dict[str, JobPace] = {}  # of the jobs that have ended too
        self._due_s = float("-inf")

    def is_overdue(self, now_s: float) -> bool:
        """Tells whether it needs a snapshot, although nobody else has asked for one."""
        return now_s >= self._due_s + OVERDUE_S

    def update(self, snapshot: Snapshot) -> Mapping[str, JobPace]:
        if snapshot.now_s < self._due_s:
            return self._paces
        jobs = running_jobs(snapshot)
        self._due_s = snapshot.now_s + (max(UPDATE_EVERY_S, len(jobs) / UPDATES_PER_S) if jobs else 0)
        before, self._tracks = self._tracks, {}
        self._paces = dict(list(self._paces.items())[-len(jobs) - MAX_ENDED :])
        for job in jobs:
            track = before.get(job.id)
            track = self._tracks[job.id] = track if track and track.host in job.by_host else _Track(job)
            if pace := track.update(snapshot, job):
                self._paces.pop(job.id, None)
                self._paces[job.id] = pace
        return self._paces


def pace_of(snapshot: Snapshot, job_id: str) -> JobPace:
    """Takes the id of a job, or of its NCCL side. The job may have ended."""
    return snapshot.paces.get(base_job(job_id), _UNKNOWN)


_UNKNOWN = JobPace()
