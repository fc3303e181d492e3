"""Sums up each job's budget and profiles over a run, since GPUs and stacks keep no totals for a job."""

from collections.abc import Collection

import numpy as np
from msgspec import structs

from nvtop_py.budget.hot import HotPlace, hot_places
from nvtop_py.budget.parts import PARTS, Budget
from nvtop_py.budget.times import JobTime, job_times
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.model.stacks import ProcessStacks

MAX_FOLLOWED, MAX_KEPT, MAX_PROFILES = 32, 1024, 48
MIN_WORK_PCT = 1.0


class JobPast:
    """A GPU job counts from its GPUs' first work to their last, since loading and leaving are no loss."""

    def __init__(self) -> None:
        self._sums, self._since_work = np.zeros((2, len(PARTS)))  # per cent times seconds
        self._settled = False
        self._profiles: dict[tuple[int, float], tuple[ProcessStacks, float]] = {}

    def add(self, job: JobTime, span_s: float) -> None:
        works = job.budget.work_pct >= MIN_WORK_PCT
        if job.gpus and (works or self._sums.any()):
            self._since_work += span_s * np.array(structs.astuple(job.budget))
        if works:
            self._sums, self._since_work = self._sums + self._since_work, 0 * self._sums
        if not self._settled and self._sums.sum() >= 100 * WINDOW_S:
            # Each budget looks some seconds back, so those until now were partly of the time before.
            self._sums, self._settled = span_s * np.array(structs.astuple(job.budget)), True
        # A profile stands for the time until the next one.
        for profile in job.profiles:
            key = profile.pid, profile.wall_s
            self._profiles[key] = profile, self._profiles.get(key, (profile, 0))[1] + span_s
        if len(self._profiles) > MAX_PROFILES + len(job.profiles):
            del self._profiles[min(list(self._profiles)[:MAX_PROFILES], key=lambda k: self._profiles[k][1])]

    @property
    def budget(self) -> Budget | None:
        """It is None without a GPU, since the totals of the ranks are then exact."""
        total = self._sums.sum()
        return Budget(*(100 * self._sums / total).round(3).tolist()) if total else None

    @property
    def profiles(self) -> list[ProcessStacks]:
        return [profile for profile, _ in self._profiles.values()]

    @property
    def hot(self) -> list[HotPlace]:
        return hot_places(self._profiles.values())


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
