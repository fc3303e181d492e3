"""The ranks of MPI and NCCL jobs. Arrays run over `RankLayout.ranks` in order; times are in microseconds."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from nvtop_py.model import within, wrong_lengths
from nvtop_py.model.times import Seconds

Via = Literal["p2p", "shm", "net"]  # how NCCL connects two GPUs

# One character per rank in `RankSample.states`.
RUNNING = "r"
FINALIZED = "f"  # past MPI_Finalize, but the process is still there
EXITED = "e"
DIED = "d"  # gone without MPI_Finalize

# Where a rank's figures come from. None: it is known to be a rank, but nothing measures it.
RankOrigin = Literal["probe", "sampled", "nccl"] | None

# The note of a rank whose probe found it to be the only one.
ALONE_IN_MPI = "to MPI, each of these ranks is rank 0 of 1"

NO_CALL = -1
NO_PEER = -1
ANY_PEER = -2
NO_GROUP = -1
ALL_SIZES = -1

# The columns of the arrays of a `RankSample`. `index` points into `RankLayout.ranks`, `function` into
# `RankLayout.functions` and `group` into `RankLayout.teams`. `peer` is a rank in MPI_COMM_WORLD.
TIMES = ("elapsed_us", "mpi_us", "wait_us")
CALL = ("function", "age_us", "peer", "group", "sequence", "calls_made")
COVERED = ("group", "after", "through")
INSTANCE = ("group", "sequence", "min_us", "worth_us")
PACE = ("index", "function", "size_class", "each_ns", "calls")
STEPS = ("index", "loop", "steps", "span_us", "age_us")
FUNCTION = ("index", "function", "calls", "time_us", "bytes")
SIZE = ("index", "function", "size_class", "calls")
PEER = ("index", "peer", "bytes")
ENTERED = ("index", "group", "sequence")
USAGE = (
    "io_us",  # inside MPI-IO
    "sent_bytes",  # point to point
    "sent_on_node_bytes",
    # The probe notes the rest as its process ends; until then they are UNKNOWN.
    "peak_resident_bytes",
    "peak_virtual_bytes",
    "threads",
    "read_bytes",
    "written_bytes",
)
TABLES = {"functions": FUNCTION, "sizes": SIZE, "peers": PEER, "entered": ENTERED, "usage": USAGE}
MAX_RANKS = 2**24

# For ranks with the NCCL probe. `group` is a communicator, and `member` a rank within that, or NO_PEER.
RUNNING_KERNEL = ("index", "group", "member", "bytes")
SERIES_TOTAL = ("index", "series", "calls", "bytes", "time_us", "wait_us")
SENT = ("index", "group", "member", "bytes")
LAUNCH = ("index", "group", "sequence", "function", "bytes", "age_us")
NCCL_TABLES = {"series": SERIES_TOTAL, "sent": SENT, "launched": LAUNCH, "mismatched": LAUNCH}
# A job that has both probes travels as two. The id of its NCCL side ends in this.
NCCL_SIDE = "+nccl"

_ROWS = {"calls": CALL, "covered": COVERED, "instances": INSTANCE, "paces": PACE, "kernels": RUNNING_KERNEL}
_ROWS |= {"counts": SIZE, "steps": STEPS, "iterations": STEPS} | TABLES | NCCL_TABLES
# For each kind of row: its width, and the columns that point into one of the layout's four lists.
_REFERRED = ("index", "function", "group", "series")
_ROW_REFERENCES = [
    (
        name,
        len(columns),
        [(columns.index(each), kind) for kind, each in enumerate(_REFERRED) if each in columns],
    )
    for name, columns in _ROWS.items()
]

# Before the id of a job that `--user` leaves out of a recording. It is never on the wire.
HIDDEN_JOB = "\0"


def base_job(job: str) -> str:
    """Returns a job's id as its processes have it."""
    return job.replace(NCCL_SIDE, "")


def size_class(message_bytes: int) -> int:
    """0 for no bytes; class n holds the sizes from 2**(n-1) up to, but not including, 2**n."""
    return message_bytes.bit_length()


class RankInfo(Struct, frozen=True, omit_defaults=True):
    job: str = ""  # the same on every node, and the same as `ProcessInfo.job`
    rank: int = 0
    size: int | None = None
    pid: int = 0  # 0 if its PID namespace cannot be seen from the collector's
    start_ticks: int = 0
    program: str = ""
    source: RankOrigin = None
    run: str | None = None  # the token of the `nvtop-py run` that started it
    joined_s: Seconds | None = None  # the node's monotonic time when MPI_Init returned
    note: str | None = None  # what is missing for this rank, and why
    estimated: bool = False  # the NCCL probe times only some calls, and the times are scaled up
    # How a rank with the probe ended. Each is None while it runs, and where the collector could not see it.
    ended_wall_s: Seconds | None = None  # no two of a node's ranks have the same, so it gives their order
    signal: int | None = None  # the one that killed it
    exit_code: int | None = None  # if it was not killed
    abort_code: int | None = None  # it called MPI_Abort; `ended_wall_s` is then the time of that call
    threaded: bool = False  # while one of its threads waits in MPI, another may make calls
    listens: bool = False  # its current call is a long one, and not of the thread that started MPI
    user: str = ""  # the owner of its probe's file


class RankGroup(Struct, frozen=True, omit_defaults=True):
    """The communicators that have the same ranks in the same order. They share one count of collectives."""

    job: str = ""
    id: int = 0  # the same on every node
    runs: tuple[int, ...] = ()  # its world ranks, as triples of first, count, stride
    # A node does not know an NCCL communicator's members on other nodes. `runs` then has only its own.
    full_size: int = 0
    positions: tuple[int, ...] = ()  # the ranks that those have within the communicator

    @property
    def size(self) -> int:
        return self.full_size or sum(self.runs[1::3])

    def ranges(self) -> list[range]:
        triples = zip(self.runs[::3], self.runs[1::3], self.runs[2::3], strict=False)
        return [range(first, first + count * stride, stride) for first, count, stride in triples]

    def members(self) -> list[int]:
        return [rank for run in self.ranges() for rank in run]

    def world_rank(self, position: int) -> int:
        """Of the member that has this rank within the communicator; NO_PEER if that is not known."""
        if self.full_size:
            return self.runs[3 * self.positions.index(position)] if position in self.positions else NO_PEER
        for run in self.ranges() if position >= 0 else ():
            if position < len(run):
                return run[position]
            position -= len(run)
        return NO_PEER


class Series(Struct, frozen=True, omit_defaults=True):
    """One NCCL communicator's calls of one function in one size class."""

    group: int = 0  # the communicator
    function: int = 0
    size_class: int = 0
    algorithm: str = ""  # such as "RING/LL128"
    compared_as: int = NO_GROUP  # its own group in `covered` and `instances`, if it spans nodes


class Transport(Struct, frozen=True, omit_defaults=True):
    """How a rank reaches one peer, according to NCCL's log."""

    via: Via
    peer: int | None = None  # a world rank; None if the log does not tell which
    gpu: int | None = None  # as nvidia-smi numbers them
    peer_gpu: int | None = None  # only if that is on the same node


class NcclLog(Struct, frozen=True, omit_defaults=True):
    """What one process has written to NCCL_DEBUG_FILE so far."""

    job: str = ""  # as `ProcessInfo.job`
    pid: int = 0
    rank: int | None = None
    transports: tuple[Transport, ...] = ()
    warnings: tuple[str, ...] = ()  # its first different WARN lines


class RankLayout(Struct, frozen=True, omit_defaults=True):
    ranks: tuple[RankInfo, ...] = ()
    functions: tuple[str, ...] = ()  # such as "Allreduce"
    teams: tuple[RankGroup, ...] = ()
    note: str | None = None  # why nothing reports, and what to do
    series: tuple[Series, ...] = ()
    nccl_notes: tuple[tuple[str, str], ...] = ()  # a job, and why the NCCL probe does not time it
    nccl_logs: tuple[NcclLog, ...] = ()

    def is_consistent(self) -> bool:
        return (
            within(tuple(info.rank for info in self.ranks), 0, MAX_RANKS)
            and within(
                tuple(number for info in self.ranks for number in (info.pid, info.size or 0)), 0, 2**31
            )
            and all(
                within(group.runs, -MAX_RANKS, MAX_RANKS)
                and all(group.runs[2::3])
                and group.size <= MAX_RANKS
                and (not group.full_size or 3 * len(group.positions) == len(group.runs))
                for group in self.teams
            )
            and all(
                0 <= series.function < len(self.functions)
                and 0 <= series.group < len(self.teams)
                and NO_GROUP <= series.compared_as < len(self.teams)
                for series in self.series
            )
        )


class RankSample(Struct, frozen=True, omit_defaults=True):
    states: str = ""
    # TIMES per rank, cumulative, or UNKNOWN. MPI time includes start-up and the call in progress. Waiting is
    # this node's own estimate. It includes the call in progress too, so it can fall when that call ends.
    times: tuple[int, ...] = ()
    # CALL per rank with the probe; those come first in the layout. A run of failed polls counts as one call.
    # `sequence` numbers a group's blocking collectives from 1.
    calls: tuple[int, ...] = ()
    # SIZE rows, cumulative, of each job's rank 0 alone and without failed polls. They give its pace.
    # It needs no sizes, so a function may have one row with the class ALL_SIZES.
    counts: tuple[int, ...] = ()
    # For jobs that span nodes, since the sample before; the viewer compares them across nodes.
    covered: tuple[int, ...] = ()  # COVERED rows: the range of each group's collectives that was examined
    instances: tuple[int, ...] = ()  # INSTANCE rows: sampled collectives, and their shortest time here
    paces: tuple[int, ...] = ()  # PACE rows: the time per call that was counted as transfer; index as in SIZE
    # Tables, cumulative. They also come on the tick in which a rank ends.
    functions: tuple[int, ...] | None = None  # FUNCTION rows
    sizes: tuple[int, ...] | None = None  # SIZE rows, summed over a job's ranks here; index is any of them
    peers: tuple[int, ...] | None = None  # PEER rows: the peers to which each rank sent the most bytes
    entered: tuple[int, ...] | None = None  # ENTERED rows: the last collective that a rank began in a group
    usage: tuple[int, ...] | None = None  # USAGE per rank with the probe
    # Only of ranks with the NCCL probe. All but the first are tables.
    kernels: tuple[int, ...] = ()  # RUNNING_KERNEL rows: more about the calls in `calls`
    series: tuple[int, ...] | None = None  # SERIES_TOTAL rows; the times are UNKNOWN if nothing was timed
    sent: tuple[int, ...] | None = None  # SENT rows: the members to which each rank sent the most bytes
    launched: tuple[int, ...] | None = None  # LAUNCH rows: each rank's last collective in each communicator
    mismatched: tuple[int, ...] | None = None  # LAUNCH rows: a collective in which this node's ranks differed
    # A STEPS row for each job's rank 0: the rounds of its main loop, the time that they took, and the time
    # since the last. They start afresh when `loop` changes. There are no steps while the loop is not known.
    steps: tuple[int, ...] = ()
    iterations: tuple[int, ...] = ()  # the same for a solver inside the step, if that does most of the work

    def mismatches(self, layout: RankLayout) -> Iterator[str]:
        ranks = len(layout.ranks)
        yield from wrong_lengths(self, states=ranks, times=len(TIMES) * ranks)
        if len(self.calls) > len(CALL) * ranks:
            yield "calls"
        if not self.states.isascii():
            yield "states"
        limits = ranks, len(layout.functions), len(layout.teams), len(layout.series)
        for name, width, references in _ROW_REFERENCES:
            if not (values := getattr(self, name)):
                continue
            if len(values) % width:
                yield name
            first = -1 if name == "calls" else 0  # NO_CALL and NO_GROUP
            for column, kind in references:
                if not within(values[column::width], first, limits[kind]):
                    yield name
