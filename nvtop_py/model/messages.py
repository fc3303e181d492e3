"""The four messages. Every stream is a `Hello`, a `Layout`, and then samples, layouts and events."""

import re
from typing import Literal

from msgspec import Struct, structs

from nvtop_py.model.gpus import GpuLayout, GpuSample
from nvtop_py.model.host import HostLayout, HostSample
from nvtop_py.model.kernels import KernelLayout, KernelSample
from nvtop_py.model.processes import ProcessLayout, ProcessSample
from nvtop_py.model.ranks import RankLayout, RankSample
from nvtop_py.model.stacks import StackLayout, StackSample
from nvtop_py.model.times import Seconds

# Raised only when an older reader would misread the stream; added fields leave it alone.
FORMAT = 1


class Hello(Struct, frozen=True, omit_defaults=True, tag="hello"):
    format: int
    version: str
    host: str
    boot: str  # counters and monotonic times of different boots are unrelated
    interval_s: Seconds = 1.0
    simulated: tuple[str, ...] = ()  # the parts whose data is made up
    requests: tuple[str, ...] = ()  # the kinds of request that it answers
    stall_s: Seconds | None = None  # only in a recording: the --stall that it was made with
    users: tuple[str, ...] = ()  # if any are named, other users' processes are left out


class Layout(Struct, frozen=True, omit_defaults=True, tag="layout"):
    """Describes what the arrays of a `Sample` hold. A part that is left out is unchanged."""

    gpus: GpuLayout | None = None
    processes: ProcessLayout | None = None
    ranks: RankLayout | None = None
    kernels: KernelLayout | None = None
    host: HostLayout | None = None
    stacks: StackLayout | None = None

    def updated(self, newer: "Layout") -> "Layout":
        parts = {name: part for name, part in structs.asdict(newer).items() if part is not None}
        return structs.replace(self, **parts)


class Sample(Struct, frozen=True, omit_defaults=True, tag="sample"):
    """One tick. A part that is left out has no new reading."""

    mono_s: Seconds
    wall_s: Seconds
    gpus: GpuSample | None = None
    processes: ProcessSample | None = None
    ranks: RankSample | None = None
    kernels: KernelSample | None = None
    host: HostSample | None = None
    stacks: StackSample | None = None


class Event(Struct, frozen=True, omit_defaults=True, tag="event"):
    """Something that happened once.

    `xid`: a driver error, with `gpu` and `code`.
    `start`, `exit`: the job of `run` began with the command `text`, or ended with the status `code`.
    `signal`: `run` got the signal `code`, and the job got it too.
    `output`: the job's last lines, as `text`.
    `mark`: the process `code` called `nvtop_py.mark(text)`.
    `findings`: those that hold on a `serve`, as JSON in `text`.
    `fault`: the collector's source of `part` failed, or a recording has a gap.
    `behind`: the viewer has fallen another `code` ms behind its nodes, which is no silence of theirs.
    `lost`, `ended`: the stream broke, or reached its end.
    """

    kind: Literal[
        "xid", "start", "signal", "exit", "output", "mark", "findings", "fault", "behind", "lost", "ended"
    ]
    wall_s: Seconds
    text: str = ""
    gpu: str | None = None  # a UUID
    code: int | None = None
    run: str | None = None  # the NVTOP_PY_RUN that marks the job's processes
    user: str | None = None  # whose run or mark it is
    count: int | None = None  # how many marks of this `mark_form` the process has set, this one included
    part: str | None = None  # a field of `Layout`


def mark_form(text: str) -> str:
    """Returns what "step 7" and "step 8" have in common."""
    return re.sub(r"\d+", "#", text)


Message = Hello | Layout | Sample | Event
