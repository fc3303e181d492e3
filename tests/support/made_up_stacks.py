"""Sampled processes written down by hand, and a node that has them."""

from typing import NamedTuple

from msgspec.structs import replace

from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuSample, GpuUser
from nvtop_py.model.messages import Hello, Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.model.ranks import RankInfo, RankLayout, RankSample
from nvtop_py.model.stacks import Frame, ProcessStacks, Scheduling, Stack, StackLayout, StackSample, WorkDone
from nvtop_py.session.session import Session
from nvtop_py.session.stack_requester import StackRequester
from nvtop_py.transport.stream import Arrival

ALLREDUCE = "MPI_Allreduce < step:88 < main:9"


def frames(text):
    """From 'MPI_Recv < step:88 < main:9'. A frame without a line is a library's, and may have an @file."""
    found = []
    for word in text.split(" < "):
        function, _, line = word.partition(":")
        function, _, file = function.partition("@")
        found.append(Frame(function, "/src/app.c", int(line)) if line else Frame(function, file, None, True))
    return tuple(found)


def sampled(*stacks, python=(), queued=0.0, cpu=1.0, children_cpu=0.0, io_bytes=0, still_s=4.0, **fields):
    """A stack is (text, share, activity) and maybe a file; a Python one is (text, share)."""
    native = sorted((Stack(frames(text), *rest) for text, *rest in stacks), key=lambda stack: -stack.share)
    activities = {}
    for stack in native:
        activities[stack.activity] = activities.get(stack.activity, 0) + stack.share * (1 - queued)
    asleep = sum(activities.get(name, 0) for name in ("blocked", "file-io", "input"))
    defaults = {
        "pid": 100,
        "program": "app",
        "seconds": 4.0,
        "on_core": 1 - queued - asleep,
        "queued": queued,
        "activities": activities,
        "native": tuple(native),
        "python": tuple(Stack(frames(text), share) for text, share in python),
        "since": WorkDone(1000 - still_s, 0, 0, 0),
        "until": WorkDone(1000, int(1000 * cpu * still_s), int(1000 * children_cpu * still_s), io_bytes),
        "standing": len(python or native) == 1,
    }
    return ProcessStacks(**defaults | fields)


class Rank(NamedTuple):
    process: ProcessStacks  # what sampling its stacks gives
    mpi: float | None  # its share as sampled; None if nothing times it
    on_core: float = 1.0
    call: str | None = None


class FakeNode:
    """A node with one job, which answers the session's requests. With `busy_pct`, rank 0 holds a GPU."""

    def __init__(self, *ranks, busy_pct=None, pause=False, driver_pid=100, **process):
        self.ranks, self.requests, self.now_s = list(ranks), [], 0
        self.session = Session(["node"])
        self._requester = StackRequester(self.request, pause)
        self._busy_pct = busy_pct
        self._mpi_us, self._cpu_us = [0] * len(ranks), [0] * len(ranks)
        self._answers, self.suspensions = {}, ()
        self._when_asked = {}
        self._busy_s, self._idle = [1] * len(ranks), []
        size, source = len(ranks), None if ranks[0].mpi is None else "sampled"
        gpus = (GpuInfo(0, "GPU-0", "H100", users=(GpuUser(driver_pid),)),) if busy_pct else ()
        processes = [
            ProcessInfo(100 + n, command=("app",), job="job", rank=n, libraries=("cuda",), **process)
            for n in range(size)
        ]
        if driver_pid != 100:  # as inside a container
            processes.append(ProcessInfo(driver_pid, resolved=False))
        layout = Layout(
            gpus=GpuLayout(gpus=gpus, gauges=("busy_pct",)),
            processes=ProcessLayout(tuple(processes)),
            ranks=RankLayout(tuple(RankInfo("job", n, size, 100 + n, 0, "app", source) for n in range(size))),
        )
        self._send(Hello(1, "0", "node", "boot"), layout)

    def _send(self, *messages):
        self.session.ingest(Arrival("node", message, self.now_s) for message in messages)

    def request(self, node, request):
        self.requests.append((self.now_s, request))
        self._when_asked[request.id] = list(self.ranks)
        return True

    def suspend(self, *suspensions):
        self.suspensions = suspensions
        self._send_stacks()
        return self

    def _send_stacks(self):
        self._send(Layout(stacks=StackLayout(tuple(self._answers.values()), None, self.suspensions)))

    def run(self, seconds):
        for _ in range(seconds):
            self.now_s += 1
            for asked_s, request in self.requests:
                if self.now_s == asked_s + round(request.seconds) + 1:
                    self._answer(request)
            self._send(self._sample())
            self._requester.update(self.session.snapshot)
        assert self.session.troubles == []
        return self

    def _answer(self, request):
        for pid in request.pids:
            process, before = self.ranks[pid - 100].process, self._answers.get(pid)
            if self._when_asked[request.id][pid - 100].process != process:  # it was seen in both places
                process = replace(process, standing=False)
            until = WorkDone(self.now_s, self._cpu_us[pid - 100] // 1000, 0, 0)
            stood = before and before.standing and before.stacks == process.stacks
            since = before.since if stood else replace(until, mono_s=self.now_s - request.seconds)
            fields = {"pid": pid, "request": request.id, "wall_s": self.now_s, "since": since, "until": until}
            self._answers[pid] = replace(process, **fields)
        self._send_stacks()

    def _sample(self):
        times, rows, was_idle = [], [], self._idle
        for n, rank in enumerate(self.ranks):
            self._mpi_us[n] += round(1e6 * (rank.mpi or 0))
            self._cpu_us[n] += round(1e6 * rank.on_core)
            times += (-1, -1, -1) if rank.mpi is None else (self.now_s * 10**6, self._mpi_us[n], -1)
            self._busy_s[n] = self.now_s if rank.on_core >= 0.05 else self._busy_s[n]
            idle_since_s = self._busy_s[n] if self.now_s - self._busy_s[n] >= 3 else None
            rows.append(
                Scheduling(100 + n, self._cpu_us[n], 0, self._cpu_us[n], rank.call, idle_since_s=idle_since_s)
            )
        self._idle = [row.idle_since_s for row in rows]
        return Sample(
            self.now_s,
            self.now_s,
            gpus=self._busy_pct and GpuSample(mono_s=(self.now_s,), gauges=(self._busy_pct(self.now_s),)),
            ranks=RankSample("r" * len(self.ranks), tuple(times)),
            stacks=StackSample(tuple(rows))
            if self.now_s % 5 == 1 or self.now_s == 2 or self._idle != was_idle
            else None,
        )
