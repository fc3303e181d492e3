"""A made-up job of two ranks that goes through stretches, each with its own step, calls and stacks."""

import math
import random
from collections import Counter
from typing import NamedTuple

from nvtop_py.model.host import CgroupMemory, HostLayout, HostSample
from nvtop_py.model.messages import Event, Hello, Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout, ProcessSample
from nvtop_py.model.ranks import ALL_SIZES, RankInfo, RankLayout, RankSample
from nvtop_py.model.stacks import Frame, ProcessStacks, Scheduling, Stack, StackLayout, StackSample
from nvtop_py.session.session import Session
from nvtop_py.session.stack_requester import StackRequester
from nvtop_py.transport.stream import Arrival

WALL_S = 1_800_000_000.0
GIB = 2**30
PIDS = (100, 101)
FUNCTIONS = ("Allreduce", "Isend", "Irecv", "Waitall", "Bcast", "Alltoall", "Gather", "Reduce")
SOLVER = {"Allreduce": 2, "Isend": 6, "Irecv": 6, "Waitall": 3, "Bcast": 1}


def doing(**shares):
    """Gives stacks from the share of each function. Two names stand for ways of waiting."""
    kinds = {"allreduce": "communication", "receive_request": "input"}
    main = Frame("main", "job.c", 9)
    return tuple(
        Stack((Frame(name, "job.c", 20), main), share, kinds.get(name, "work"))
        for name, share in shares.items()
    )


class Stretch(NamedTuple):
    seconds: int
    step_s: float = 0.1
    calls: dict = SOLVER  # in each step
    stacks: tuple = (doing(solve=1),) * 2  # of each rank
    queued: tuple = (0, 0)
    jitter: float = 0.02  # the deviation of each step
    marking: tuple = ()  # the pids whose mark of each step the collector passes on


class PacedJob:
    """Stacks are answered only as the real requester asks for them."""

    def __init__(self, *stretches, libraries=("mpi",), held_bytes=lambda at_s: GIB, limit_bytes=None, seed=0):
        self.session, self.requests, self.told = Session(), [], []
        self._random, self._held_bytes, self._limit_bytes = random.Random(seed), held_bytes, limit_bytes
        self._counts, self._queued_us, self._next_step_s = Counter(), [0, 0], 0.0
        self._steps, self._stepped_s, self._first_step_s = -1, 0.0, math.inf
        requester = StackRequester(
            lambda _, request: self.requests.append((self.session.now_s, request)) or True
        )
        processes = tuple(
            ProcessInfo(pid, command=("job",), job="j", job_certain=True, rank=rank, libraries=libraries,
                        started_wall_s=WALL_S)
            for rank, pid in enumerate(PIDS)
        )  # fmt: skip
        ranks = RankLayout(
            tuple(RankInfo("j", n, 2, pid, source="probe") for n, pid in enumerate(PIDS)), FUNCTIONS
        )
        layout = Layout(
            processes=ProcessLayout(processes),
            ranks=ranks,
            host=HostLayout(4, 64 * GIB),
            stacks=StackLayout(),
        )
        self.session.ingest(Arrival("n", message, 0) for message in (Hello(1, "0", "n", "boot"), layout))
        for at_s, stretch in enumerate(each for each in stretches for _ in range(each.seconds)):
            messages = [*self._answers(at_s, stretch), self._sample(at_s, stretch)]
            for pid in stretch.marking:
                messages.append(Event("mark", WALL_S + self._stepped_s, "step", code=pid, count=self._steps))
            self.session.ingest(Arrival("n", message, at_s) for message in messages)
            self.told += [(at_s, finding) for finding in self.session.findings]
            requester.update(self.session.snapshot)

    @property
    def pace(self):
        return self.session.snapshot.paces["j"]

    def times_of(self, finding_id):
        return [at_s for at_s, finding in self.told if finding.id == finding_id]

    def finding(self, finding_id):
        return next((finding for finding in self.session.findings if finding.id == finding_id), None)

    def _answers(self, at_s, stretch):
        if self.requests and self.requests[-1][0] == at_s - 5:
            profiles = []
            for pid, stacks in zip(PIDS, stretch.stacks, strict=True):
                activities = {
                    s.activity: sum(o.share for o in stacks if o.activity == s.activity) for s in stacks
                }
                profiles.append(
                    ProcessStacks(
                        pid, wall_s=WALL_S + at_s, seconds=4, on_core=1, activities=activities, native=stacks
                    )
                )
            yield Layout(stacks=StackLayout(tuple(profiles)))

    def _sample(self, at_s, stretch):
        while self._next_step_s <= at_s:
            self._counts.update(stretch.calls)
            if stretch.calls:
                self._steps, self._stepped_s = self._steps + 1, self._next_step_s
                self._first_step_s = min(self._first_step_s, self._stepped_s)
            self._next_step_s += stretch.step_s * max(self._random.gauss(1, stretch.jitter), 0.1)
        counts = [
            value
            for name, calls in self._counts.items()
            for value in (0, FUNCTIONS.index(name), ALL_SIZES, calls)
        ]
        self._queued_us = [
            us + int(1e6 * share) for us, share in zip(self._queued_us, stretch.queued, strict=True)
        ]
        scheduling = tuple(
            Scheduling(
                pid, at_s * 10**6 - us, us, at_s * 10**6 - us, behind=("ffmpeg (pid 7)",) if us else ()
            )
            for pid, us in zip(PIDS, self._queued_us, strict=True)
        )
        held = int(self._held_bytes(at_s))
        cgroups = tuple(CgroupMemory(pid, held, self._limit_bytes) for pid in PIDS if self._limit_bytes)
        tables = at_s % 5 == 0
        times_s = self._stepped_s - self._first_step_s, at_s - self._stepped_s
        steps = (0, 1, self._steps, *(round(1e6 * each) for each in times_s)) if self._steps > 3 else ()
        return Sample(
            at_s,
            WALL_S + at_s,
            processes=ProcessSample(
                (at_s * 1000,) * 2, (1, held // 2, 0, 0, 0, 0, 0) * 2 if tables else None
            ),
            ranks=RankSample("rr", (at_s * 10**6, at_s * 10**4, 0) * 2, counts=tuple(counts), steps=steps),
            host=HostSample(
                memory_used_bytes=held, load=(1, 1, 1) if tables else (), cgroups=cgroups if tables else ()
            ),
            stacks=StackSample(scheduling) if tables else None,
        )
