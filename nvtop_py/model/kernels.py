"""The kernels that probed processes launch, counted per launch shape."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from nvtop_py.model import within, wrong_lengths

# One character per trace in `KernelSample.states`.
TRACE_FULL = "f"
TRACE_SAMPLED = "s"  # its times are estimates, and so are its calls unless `Trace.exact_calls`
TRACE_BLIND = "b"  # its launches have stopped, and the last, which was not timed, may be running unseen
TRACE_TAKEN = "t"  # another tool has taken CUPTI's records
TRACE_PAUSED = "p"  # it was attached, and has paused since nobody watched
TRACE_ENDED = "e"

# `clock_us` is the probe's own time: rates over it do not depend on when the collector read it.
# `sm_us` weighs each kernel's time by the share of the SMs that its grid could cover.
TRACE_COUNTERS = ("clock_us", "kernel_us", "sm_us", "nccl_us", "sampled_us")

# What a `Shape` stands for. Without CUPTI, a graph's kernels have calls but no time. The graph itself then
# has the time, and the shape of its widest kernel.
KERNEL_KIND, IN_GRAPH_KIND, GRAPH_KIND = range(3)

Triple = tuple[int, int, int]


class Trace(Struct, frozen=True, omit_defaults=True):
    """One process on one GPU."""

    pid: int
    start_ticks: int = 0
    gpu: str = ""  # a UUID
    sm_count: int | None = None  # as CUDA sees it, so a MIG instance's own
    compute_capability: tuple[int, int] | None = None
    program: str = ""
    rank: int | None = None
    run: str | None = None  # the token of the `nvtop-py run` that started it
    user: str = ""  # the owner of its probe's file
    exact_calls: bool = False  # even while its times are estimates


class Shape(Struct, frozen=True, array_like=True):
    name: int = 0  # an index into `KernelLayout.names`
    grid: Triple = (1, 1, 1)
    block: Triple = (1, 1, 1)
    registers: int = 0  # per thread
    static_shared_bytes: int = 0
    dynamic_shared_bytes: int = 0
    kind: int = KERNEL_KIND


class Entry(Struct, frozen=True, array_like=True):
    """One launch shape in one trace, with its counts from before it was added to the layout."""

    trace: int = 0
    shape: int = 0
    earlier_calls: int = 0
    earlier_us: int = 0


class AttachReply(Struct, frozen=True, omit_defaults=True):
    """Where an `Attach` request stands. `working` and `waiting` are followed by another reply."""

    id: int
    state: Literal["working", "waiting", "ready", "needs-force", "attached", "refused"]
    text: str = ""  # `ready` and `needs-force` give the question for the user


class KernelLayout(Struct, frozen=True, omit_defaults=True):
    traces: tuple[Trace, ...] = ()
    names: tuple[str, ...] = ()  # demangled, where the job's C++ library could
    shapes: tuple[Shape, ...] = ()
    entries: tuple[Entry, ...] = ()
    note: str | None = None  # why no probe reports, or not for every process, and what to do
    attaches: tuple[AttachReply, ...] = ()  # to the latest requests
    silent_pids: tuple[int, ...] = ()  # their probes work, and have seen no launch

    def is_consistent(self) -> bool:
        return (
            within(tuple(entry.trace for entry in self.entries), 0, len(self.traces))
            and within(tuple(entry.shape for entry in self.entries), 0, len(self.shapes))
            and within(tuple(shape.name for shape in self.shapes), 0, len(self.names))
            and within(tuple(trace.pid for trace in self.traces), 0, 2**31)
        )


class KernelSample(Struct, frozen=True, omit_defaults=True):
    """Counters run from the probe's start, and include the kernel that is running."""

    states: str = ""
    counters: tuple[int, ...] = ()  # per trace, in the order of TRACE_COUNTERS
    quiet_ms: tuple[int, ...] = ()  # per trace: since a kernel was last seen to run
    running: tuple[int, ...] = ()  # per kernel that is taking long: its entry, and its age in ms
    # Per entry that is sent: its index, calls, time in µs, and longest call in ns.
    # A tick carries those with the most time unsent, and a tick with tables carries all.
    counts: tuple[int, ...] = ()
    # Tables.
    unlisted: tuple[int, ...] | None = None  # per trace: the launches that have no entry, and their µs

    def mismatches(self, layout: KernelLayout) -> Iterator[str]:
        traces = len(layout.traces)
        yield from wrong_lengths(
            self, states=traces, counters=len(TRACE_COUNTERS) * traces, quiet_ms=traces, unlisted=2 * traces
        )
        if len(self.counts) % 4 or not within(self.counts[::4], 0, len(layout.entries)):
            yield "counts"
        if len(self.running) % 2 or not within(self.running, -1, 2**63):
            yield "running"
