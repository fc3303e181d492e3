"""What a process is doing: from the scheduler always, and from its stacks on request."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from nvtop_py.model.times import Seconds

# Shorter samplings show where a process is, but are too noisy to compare its time with another's.
MIN_PROFILE_S = 3.0
# Threads that only keep watch, as Ray's and NCCL's do, use less than this share of a core.
BUSY_THREAD_SHARE = 0.05

Activity = Literal[
    "work",
    "communication",  # waiting in MPI, NCCL or gloo
    "transfer",  # copying data for one of those
    "gpu",  # waiting for its GPU
    "garbage-collection",
    "file-io",
    "input",  # asleep until a socket, a terminal or an event loop has something
    "blocked",  # asleep for any other reason
    "running",  # on a core, but it could not be sampled there
    "asleep",  # likewise
]


class Frame(Struct, frozen=True, array_like=True):
    function: str  # "?" where the binary is stripped
    file: str = ""  # the source file or, without debug information, the binary
    line: int | None = None
    library: bool = False  # not the program's own code
    offset: int | None = None  # of code without a name: the address that `addr2line -e FILE` takes


class Stack(Struct, frozen=True, omit_defaults=True):
    frames: tuple[Frame, ...]  # the innermost first; most frames inside libraries are left out
    share: float  # of the time for which the process was sampled
    activity: Activity = "work"  # only a native stack tells
    file: str | None = None  # the file that it sleeps on

    @property
    def place(self) -> tuple[Frame, ...]:
        """Returns the frames down to the first of the program's own."""
        own = next((depth for depth, frame in enumerate(self.frames) if not frame.library), len(self.frames))
        # Stripped code has no lines, and a loop moves from one address to the next.
        return tuple(
            replace(f, offset=None) if not depth else f for depth, f in enumerate(self.frames[: own + 1])
        )


class WorkDone(Struct, frozen=True, array_like=True):
    """Counters that move while a process gets something done."""

    mono_s: Seconds
    cpu_ms: int  # of all its threads
    children_cpu_ms: int  # of all its descendants, such as compilers and data loaders
    io_bytes: int  # read and written


class OtherThread(Struct, frozen=True, omit_defaults=True):
    """Threads of one process that are in the same place."""

    name: str  # of the first
    count: int
    stacks: tuple[Stack, ...]  # their shares are of one thread's time
    on_core: float = 0.0  # the share of the time that each runs; of a busy one, with its queueing


class Holder(Struct, frozen=True, array_like=True):
    pid: int
    program: str
    busy: bool  # it, or a process below it, used the CPU meanwhile


class Awaited(Struct, frozen=True, omit_defaults=True):
    """A pipe or a lock that a process stands still on."""

    kind: Literal["pipe", "lock"]
    file: str | None
    holders: tuple[Holder, ...] = ()  # of the lock or the other end, among the processes that we may inspect


class Raised(Struct, frozen=True):
    """The exception that ended a Python program."""

    type: str
    frame: Frame


class ProcessStacks(Struct, frozen=True, omit_defaults=True):
    """One process, sampled for a short while. Stacks are sorted by share, and the rarest are left out.

    The stacks and shares are those of the thread that leads: the main one, unless `thread` names another.
    """

    pid: int
    start_ticks: int = 0
    request: int = 0
    program: str = ""
    wall_s: Seconds = 0.0  # when the sampling ended
    seconds: float = 0.0  # how long it took; 0 if the process could not be looked into at all
    on_core: float = 0.0  # shares of the time; for the rest it was asleep
    queued: float = 0.0
    activities: dict[Activity, float] = {}  # shares of the time, not counting the time queued
    native: tuple[Stack, ...] = ()
    python: tuple[Stack, ...] = ()
    paused: tuple[Frame, ...] = ()  # the native stack that was taken during a pause
    workers: int = 0  # how many DataLoader workers it has
    worker_stacks: tuple[Stack, ...] = ()
    # `since` goes back to the first of the samplings in a row that all found it standing in one place.
    since: WorkDone | None = None
    until: WorkDone | None = None
    standing: bool = False
    notes: tuple[str, ...] = ()  # what is missing, and how to get it
    thread: str | None = None
    threads: tuple[OtherThread, ...] = ()  # the others that work or run the program's own code
    idle_threads: int = 0  # how many more there are
    awaited: Awaited | None = None
    raised: Raised | None = None
    while_awaited: tuple[Stack, ...] = ()  # native, from when most others of the same request waited

    @property
    def stacks(self) -> tuple[Stack, ...]:
        """In the language that the program is written in."""
        return self.python or self.native

    @property
    def activity(self) -> Activity | None:
        """Returns what it did most."""
        return max(self.activities, key=lambda activity: self.activities[activity], default=None)


SuspendedBy = Literal["signal", "debugger", "freezer", "machine"]
WHOLE_NODE = 0  # in place of a pid: the collector stood still, so nothing is known of that time


class Suspension(Struct, frozen=True, array_like=True):
    """A time for which a process could not run, by the node's monotonic clock."""

    pid: int
    by: SuspendedBy
    since_s: Seconds  # 0 if it began before the process was first seen
    until_s: Seconds | None = None  # None while it lasts


class StackLayout(Struct, frozen=True, omit_defaults=True):
    """The latest stacks are state, like a layout, so a viewer that joins or seeks has them too."""

    processes: tuple[ProcessStacks, ...] = ()
    note: str | None = None  # why this collector takes none
    suspensions: tuple[Suspension, ...] = ()  # the last few of each process


class Scheduling(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The scheduler's cumulative counts for a main thread, and what held it up since the table before."""

    pid: int
    on_core_us: int
    queued_us: int
    cpu_us: int  # of all the process's threads
    call: str | None = None  # the system call that it was seen asleep in
    file: str | None = None  # and the file of that call
    behind: tuple[str, ...] = ()  # the busiest other processes on its cores, such as "ffmpeg (pid 812)"
    throttled: bool = False  # its cgroup has run out of CPU time
    idle_since_s: Seconds | None = None  # the process has hardly used the CPU since, by the monotonic clock
    by_monitor_us: int = 0  # the most of `queued_us` that the monitor itself can have caused


class StackSample(Struct, frozen=True, omit_defaults=True):
    scheduling: tuple[Scheduling, ...] = ()  # a table, also sent while a process is young
