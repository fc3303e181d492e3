"""Sums up each job's budget and profiles over a run, since GPUs and stacks keep no totals for a job."""

from collections.abc import Collection

import numpy as np
from msgspec import structs

from nvtop_py.budget.hot import HotPlace, hot_places
from nvtop_py.budget.parts import PARTS, Budget, budget_from
from nvtop_py.budget.times import JobTime, job_times
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.model.stacks import ProcessStacks

MAX_FOLLOWED, MAX_KEPT, MAX_PROFILES = 32, 1024, 48
MIN_WORK_PCT = 1.0
WARM_UP_S = 3.0  # from its first work, in which it still loads and tunes its kernels


class JobPast:
    """A GPU job counts from its GPUs' first work to their last, since loading and leaving are no loss."""

    def __init__(self) -> None:
        self._warming, self._sums, self._pending = np.zeros((3, len(PARTS)))  # per cent times seconds
        self._first_work_s: float | None = None  # Unix time
        self._profiles: dict[tuple[int, float], tuple[ProcessStacks, float]] = {}

    def _add_budget(self, job: JobTime, span_s: float) -> None:
        budget = JobTime(job.id, job.program, job.rows, job.others, span_s).budget
        if budget.work_pct >= MIN_WORK_PCT:
            # The latest tick with work may be the last, and only partly of the work.
            self._sums, self._pending = self._sums + self._pending, np.zeros(len(PARTS))
            self._first_work_s = self._first_work_s or job.nodes[0].wall_s
        if self._first_work_s:
            self._pending += span_s * np.array(structs.astuple(budget))
        if not self._warming.any() and self._sums.sum() >= 100 * WARM_UP_S:
            self._warming, self._sums = self._sums, self._warming

    def add(self, job: JobTime, span_s: float) -> None:
        if job.gpus:
            self._add_budget(job, span_s)
        # A profile stands for the time until the next one.
        for profile in job.profiles:
            key = profile.pid, profile.wall_s
            self._profiles[key] = profile, self._profiles.get(key, (profile, 0))[1] + span_s
        if len(self._profiles) > MAX_PROFILES + len(job.profiles):
            del self._profiles[min(list(self._profiles)[:MAX_PROFILES], key=lambda k: self._profiles[k][1])]

    @property
    def budget(self) -> Budget | None:
        """It is None without a GPU, since the totals of the ranks are then exact."""
        sums = self._sums if self._sums.sum() >= 100 * WARM_UP_S else self._warming + self._sums
        sums = sums if sums.any() else self._pending
        return budget_from(sums) if sums.any() else None

    @property
    def profiles(self) -> list[ProcessStacks]:
        return [profile for profile, _ in self._profiles.values()]

    @property
    def hot(self) -> list[HotPlace]:
        weighted = list(self._profiles.values())
        working = [(p, weight) for p, weight in weighted if p.wall_s - p.seconds >= (self._first_work_s or 0)]
        return hot_places(working or weighted)


class BudgetLog:
    def __init__(self) -> None:
        self._by_job: dict[str, JobPast] = {}

    def add(self, snapshot: Snapshot, span_s: float, runs: Collection[str]) -> JobTime | None:
        """Follows the largest jobs of these runs, or of all, and returns the first."""
        jobs = [job for job in job_times(snapshot, WINDOW_S).values() if not runs or job.run in runs]
        for job in jobs[:MAX_FOLLOWED]:
            self._by_job[job.id] = past = self._by_job.pop(job.id, None) or JobPast()
            past.add(job, span_s)
        for job_id in list(self._by_job)[:-MAX_KEPT]:
            del self._by_job[job_id]
        return jobs[0] if jobs else None

    def of(self, job_id: str) -> JobPast:
        return self._by_job.get(job_id) or JobPast()
