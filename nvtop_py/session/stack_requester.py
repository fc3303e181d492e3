"""Asks for stacks as soon as a finding seems to be on its way, so that it can say why.

That costs the collector CPU time, so it is done for a few ranks, and ever more rarely while nothing changes.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from nvtop_py.core.snapshot import Snapshot
from nvtop_py.jobs.rules import is_imbalanced
from nvtop_py.model.requests import Request, TakeStacks
from nvtop_py.pace.profiles import wanted_profiles
from nvtop_py.ranks.rows import JobRow, job_rows
from nvtop_py.stacks import job_stacks, job_stalls
from nvtop_py.stacks.rows import ProcessRef

SAMPLING_S = 4.0
CHECK_EVERY_S = 1.0
CHECK_WITHOUT_RANKS_S = 2.8  # nothing can stall then
MIN_WATCHED_S = 4.0
MAX_RANKS = 8
PEERS = 2
# From one request to the next for the same job, even if its reason has changed.
MIN_GAP_S = SAMPLING_S + 3.0
EXPLAINING_GAPS_S = (15.0, 120.0)
ROUTINE_GAPS_S = (10.0, 300.0)
FINDING_GAP_S = 30.0
MIN_ASLEEP = 0.1

Send = Callable[[str, Request], bool]


class _Suspicion(Struct, frozen=True):
    reason: Hashable
    processes: Callable[[], Sequence[ProcessRef]]
    gaps_s: tuple[float, float]  # the gap between requests doubles from the first to the second
    pause: bool = False
    seconds: float = SAMPLING_S
    urgent: bool = False  # it does not wait for the gap after a request for another reason


class _Asked(Struct, frozen=True):
    reason: Hashable
    at_s: float
    times: int


def send_requests(send: Send, processes: Sequence[ProcessRef], request: TakeStacks) -> bool:
    """`request` to each node, for its own processes. False if no node would take it."""
    by_node = groupby(sorted(processes, key=lambda process: process.host), key=lambda process: process.host)
    sent = [send(host, replace(request, pids=tuple(p.pid for p in own))) for host, own in by_node]
    return any(sent)


def request_id(snapshot: Snapshot) -> int:
    """Later requests have higher ids."""
    return round(snapshot.now_s * 1000)


class StackRequester:
    def __init__(self, send: Send, pause: bool = False, run: str | None = None) -> None:
        """`pause`: at a stall, ranks may be paused once. With `run`, all other jobs are left alone."""
        self._send = send
        self._pause = pause
        self._run = run
        self._asked: dict[str, _Asked] = {}  # by job
        self._due_s = 0.0

    def is_due(self, now_s: float) -> bool:
        return now_s >= self._due_s

    def update(self, snapshot: Snapshot) -> None:
        now_s = snapshot.now_s
        self._due_s = now_s + (CHECK_EVERY_S if job_rows(snapshot) else CHECK_WITHOUT_RANKS_S)
        suspicions = dict(_starved_gpus(snapshot, self._run))
        for job in job_rows(snapshot):
            if job.watched_s >= MIN_WATCHED_S and not job.simulated and self._run in (None, job.run):
                suspicion = self._stall(job, snapshot.stall_s) or _straggler(job)
                if suspicion := suspicion or suspicions.get(job.id) or _untimed(job):
                    suspicions[job.id] = suspicion
        for job_id, occasion, processes in wanted_profiles(snapshot, self._run):
            # Other samplings serve as profiles too, but they may be minutes apart.
            if job_id not in suspicions or (
                occasion != "routine" and suspicions[job_id].gaps_s == EXPLAINING_GAPS_S
            ):
                suspicions[job_id] = _Suspicion(occasion, processes.copy, ROUTINE_GAPS_S)
        self._asked = {
            job: asked for job, asked in self._asked.items() if now_s - asked.at_s < ROUTINE_GAPS_S[1] * 2
        }
        for job_id, suspicion in suspicions.items():
            asked, times, gap_s = self._asked.get(job_id), 0, MIN_GAP_S
            if asked and asked.reason == suspicion.reason:
                first_s, last_s = suspicion.gaps_s
                times, gap_s = asked.times, max(min(first_s * 2 ** min(asked.times - 1, 16), last_s), gap_s)
            elif asked and suspicion.urgent:
                gap_s = 0.0
            if asked is None or now_s - asked.at_s >= gap_s:
                pause = suspicion.pause and not times
                send_requests(
                    self._send,
                    suspicion.processes(),
                    TakeStacks(request_id(snapshot), (), suspicion.seconds, pause),
                )
                self._asked[job_id] = _Asked(suspicion.reason, now_s, times + 1)

    def _stall(self, job: JobRow, stall_s: float) -> _Suspicion | None:
        if not job_stalls.looks_stalled(job, for_s=stall_s / 3):
            return None
        sampled = job_stacks.latest_stacks(job, job_stacks.EXPLAINS_FOR_S)
        stood_s = job_stalls.stood_s(job, sampled)
        stalled = bool(job.current.age_s.max() >= stall_s or job_stalls.unprobed_stall(job, stall_s))
        if stalled:
            gaps_s = FINDING_GAP_S, FINDING_GAP_S
        elif stood_s >= stall_s:  # an idle server, or one long kernel
            gaps_s = FINDING_GAP_S, EXPLAINING_GAPS_S[1]
        elif stood_s:  # the next sampling ends just before that becomes a stall
            gaps_s = (min(stall_s - stood_s - 2, EXPLAINING_GAPS_S[1]),) * 2
        else:  # a benchmark, a long checkpoint, or not yet sampled
            gaps_s = ROUTINE_GAPS_S[0], FINDING_GAP_S + SAMPLING_S
        pause = self._pause and stalled
        seconds = min(max(stall_s / 3, 1), SAMPLING_S)  # a short stall time leaves no room for a long look
        return _Suspicion(
            ("stall", pause), lambda: _a_few(job), gaps_s, pause, seconds, urgent=stall_s < FINDING_GAP_S / 2
        )


def _a_few(job: JobRow) -> list[ProcessRef]:
    return [job_stacks.ref_of(job, index) for index in job_stacks.representatives(job, MAX_RANKS)]


def _straggler(job: JobRow) -> _Suspicion | None:
    late = job.blamed.typical
    if late is None or not is_imbalanced(job):
        return None

    def processes() -> list[ProcessRef]:
        return [
            job_stacks.ref_of(job, index) for index in (late, *job_stacks.typical_peers(job, late, PEERS))
        ]

    return _Suspicion(("straggler", job.slow_node or late), processes, EXPLAINING_GAPS_S)


def _untimed(job: JobRow) -> _Suspicion | None:
    """Ranks that wait asleep, as gloo's do, show a straggler only in their stacks."""
    if job.timing.measures or len(job.ranks) < 2 or not any(t.asleep >= MIN_ASLEEP for t in job.threads):
        return None
    found = [
        job_stacks.least_waiting(sampled) for sampled in job_stacks.profiles(job, job_stacks.FRESH_S)[:2]
    ]
    if not found or found[0] is None:
        return _Suspicion("untimed", lambda: _a_few(job), ROUTINE_GAPS_S)
    gap_s = FINDING_GAP_S - MIN_GAP_S if found[1:] == found[:1] else MIN_GAP_S  # a second sampling must agree
    return _Suspicion("untimed", lambda: _a_few(job), (gap_s, gap_s))


def _starved_gpus(snapshot: Snapshot, run: str | None) -> Iterator[tuple[str, _Suspicion]]:
    """The GPUs of one job starve for the same reason, so a few of its processes are enough."""
    by_job: dict[str, list[ProcessRef]] = {}
    for idle in job_stacks.idle_gpus(snapshot):
        if (
            idle.node.watched_s >= MIN_WATCHED_S
            and not idle.node.simulated
            and run in (None, idle.job.first.process.run)
        ):
            pids = dict.fromkeys(idle.feeders.values())
            by_job.setdefault(idle.job.id, []).extend(ProcessRef(idle.node.name, pid) for pid in pids)
    for job_id, processes in by_job.items():
        yield job_id, _Suspicion("starved", processes[: 1 + PEERS].copy, EXPLAINING_GAPS_S)
