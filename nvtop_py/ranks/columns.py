"""The columns of a job's ranks, and of its MPI functions."""

from collections.abc import Sequence
from operator import attrgetter
from string import ascii_uppercase

from msgspec.structs import replace

from nvtop_py.core.columns import Bar, BarPart, Cell, Column, Line, bar_of, figure
from nvtop_py.core.wording import DASH, count, duration, memory, number, percent, ranges, rate, volume
from nvtop_py.ranks.history.tables import FunctionRow
from nvtop_py.ranks.rows import RankRow
from nvtop_py.ranks.timing import LONG_CALL_S, Library

WORK, WAIT, TRANSFER, INSIDE = "█", "░", "▒", "▓"
QUEUED, BLOCKED = "▄", "▁"
BLAMED = "◀"


def time_bar(row: RankRow, _: int = 0) -> Bar:
    """Returns the parts of a rank's time, which add up to all of it."""
    if row.mpi_pct is None:
        return Bar([BarPart(None)])
    inside, queued, blocked = ((pct or 0) / 100 for pct in (row.mpi_pct, row.queued_pct, row.blocked_pct))
    wait = (row.wait_pct or 0) / 100
    return Bar(
        [
            BarPart(1 - inside - queued - blocked, "work", WORK),
            BarPart(queued, "accent", QUEUED),
            BarPart(blocked, "critical", BLOCKED),
            BarPart(wait, "wait", WAIT),
            BarPart(inside - wait, "transfer", INSIDE if row.wait_pct is None else TRANSFER),
        ]
    )


def time_legend(rows: Sequence[RankRow], library: Library, min_share: float) -> list[tuple[BarPart, str]]:
    """Returns the parts that show in these ranks' bars, each with its name."""
    names = {
        WORK: "work",
        QUEUED: "queued",
        BLOCKED: "blocked",
        WAIT: "waiting",
        TRANSFER: "transfer",
        INSIDE: library.name,
    }
    shown = {
        part.glyph: part
        for row in rows
        for part in time_bar(row).parts
        if part.glyph in (WORK, TRANSFER, INSIDE)
        or (part.glyph == WAIT and row.wait_pct is not None)
        or (part.share or 0) >= min_share
    }
    return [(shown[glyph], name) for glyph, name in names.items() if glyph in shown]


def _rank(row: RankRow, _: int) -> Line:
    return [
        (DASH if row.rank is None else str(row.rank), "warning" if row.straggler else "plain"),
        (BLAMED if row.straggler else " ", "warning"),
    ]


def _now(row: RankRow, width: int) -> Cell:
    if row.state != "running":
        return [("✕ died", "critical")] if row.died else [(row.state, "dim")]
    if row.call is None or row.call_s is None:
        return _outside(row, width)
    if row.call_s < LONG_CALL_S:
        return row.call
    age, whom = f" {duration(row.call_s)}", "" if row.waits_for is None else f" for {row.waits_for}"
    room = width - len(age)
    if len(row.call) > room:  # the name is the answer, and its colour still tells that it takes long
        return [(row.call, "warning")]
    return [(row.call, "plain"), (age, "warning"), (whom if len(row.call + whom) <= room else "", "dim")]


def _outside(row: RankRow, width: int) -> Cell:
    work, queued, blocked = (pct or 0 for pct in (row.work_pct, row.queued_pct, row.blocked_pct))
    if row.held_up and width > NOW.width + NOW.grow:  # text has more room than the screen ever gives
        return row.held_up
    if blocked > max(work + queued, 50):
        text = f"blocked {row.blocked_on or ''}"
        return [(text if len(text) <= width else "blocked", "warning")]
    if queued > max(work + blocked, 40):
        return [("queued", "warning")]
    return [("working" if row.call_known else DASH, "dim")]


def _host(row: RankRow, _: int) -> Cell:
    return [(f"{row.host} {BLAMED}", "warning")] if row.on_slow_node else row.host


RANK = Column[RankRow](
    "rank ", f"its rank in the world; {BLAMED} marks the straggler", 5, _rank, lambda row: -(row.rank or 0)
)
ROLE = Column[RankRow](
    "role",
    "ranks that make different calls; each is compared only with its like",
    4,
    lambda row, _: DASH if row.group is None else ascii_uppercase[row.group],
    lambda row: None if row.group is None else -row.group,
    optional=2,
)
TIME = Column[RankRow](
    "time",
    f"the last 5 s: {WORK} work, {QUEUED} queued for a core, {BLOCKED} blocked, {WAIT} waiting,"
    f" {TRANSFER} the rest of MPI; {INSIDE} MPI as sampled",
    8,
    time_bar,
    left=True,
    grow=56,
)
INSIDE_SHARE: dict[str, Column[RankRow]] = {
    "MPI": figure("MPI", "its share of time inside MPI", 4, lambda row: row.mpi_pct, percent, 1),
    "NCCL": figure("NCCL", "its share of time in NCCL's kernels", 4, lambda row: row.mpi_pct, percent, 1),
}
WAIT_SHARE: Column[RankRow] = figure(
    "waiting",
    "its share of time waiting for other ranks, which is part of that",
    7,
    lambda row: row.wait_pct,
    percent,
    2,
)
QUEUED_SHARE: Column[RankRow] = figure(
    "queued", "its share of time outside MPI, waiting for a core", 6, lambda row: row.queued_pct, percent, 4
)
BLOCKED_SHARE: Column[RankRow] = figure(
    "blocked", "its share asleep outside MPI, while its GPU idles", 7, lambda row: row.blocked_pct, percent, 4
)
NOW = Column[RankRow](
    "now",
    "the call that it is in; if that takes long, since when and for which rank",
    14,
    _now,
    lambda row: row.call_s or 0,
    left=True,
    grow=10,
)
HOST = Column[RankRow](
    "host",
    f"its node; {BLAMED} marks one that is slow as a whole",
    10,
    _host,
    lambda row: row.host,
    left=True,
    grow=6,
    optional=3,
)
GPU = Column[RankRow]("GPU", "the GPUs that it holds", 3, lambda row, _: ranges(row.gpus) or DASH, optional=4)
PID = Column[RankRow]("pid", "its process on that node", 7, lambda row, _: str(row.pid or DASH), optional=11)
CORES = Column[RankRow](
    "cores", "the cores that it may run on", 7, lambda row, _: row.cores or DASH, grow=4, optional=5
)
# By the field that each shows, which a process's usage has too.
USE: dict[str, Column[RankRow]] = {
    field: figure(title, help, width, attrgetter(field), worded, optional)
    for field, title, help, width, worded, optional in (
        ("cpu_pct", "CPU", "100% is one core; a waiting rank usually spins", 5, percent, 10),
        ("threads", "threads", "all that it has, also those that MPI and CUDA start", 7, number, 6),
        ("resident_bytes", "memory", "its resident memory", 8, memory, 7),
        ("read_bytes_per_s", "read", "what it reads from files and pipes", 9, rate, 8),
        ("written_bytes_per_s", "written", "what it writes to files and pipes", 9, rate, 9),
    )
}


def run_columns(library: Library) -> list[Column[RankRow]]:
    """Returns what a report says of each rank."""
    return [
        RANK,
        replace(HOST, optional=0),
        replace(TIME, title=""),
        figure("elapsed", "for how long it was timed", 7, lambda row: row.elapsed_s, duration),
        figure(library.name, f"its time in {library.inside}", 7, lambda row: row.mpi_s, duration),
        figure("waiting", "the part of that in which it waited", 7, lambda row: row.wait_s, duration),
        figure("working", "its share of time at work", 7, lambda row: row.work_pct, percent, 5),
        QUEUED_SHARE,
        BLOCKED_SHARE,
        Column("", "", 4, lambda row, _: [("died", "critical")] if row.died else "", left=True, optional=1),
    ]


def size_range(size_class: int) -> str:
    if not size_class:
        return "0 B"
    least, unit = memory(2 ** (size_class - 1)).split()
    return f"{float(least):.0f}-{2 * float(least):.0f} {unit}"


def _usual_size(row: FunctionRow, _: int) -> str:
    return size_range(row.sizes.index(max(row.sizes))) if row.bytes and row.sizes else DASH


FUNCTION_COLUMNS: tuple[Column[FunctionRow], ...] = (
    Column(
        "function",
        "the MPI function, without its prefix",
        14,
        lambda row, _: row.name,
        lambda row: row.name,
        left=True,
        grow=12,
    ),
    bar_of(lambda row: row.time_pct, 6, "transfer", grow=24, optional=5),
    figure("time", "a rank's time in it, averaged over the ranks", 7, lambda row: row.mean_s, duration),
    figure("share", "the share of a rank's time that it takes", 5, lambda row: row.time_pct, percent),
    figure("calls", "its calls, summed over the ranks", 6, lambda row: row.calls, count),
    figure("each", "the mean time of a call", 7, lambda row: row.each_s, duration, 4),
    figure("bytes", "the bytes of its messages, summed over the ranks", 8, lambda row: row.bytes, volume, 1),
    Column("message size", "the range that most of its messages fall in", 12, _usual_size, optional=2),
)
