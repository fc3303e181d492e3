"""The table of a job's ranks. A row is an index in the job's arrays, so 4,096 of them cost little."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from string import ascii_uppercase
from typing import Any

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Ints
from nvtop_py.core.columns import text_of
from nvtop_py.core.snapshot import Node
from nvtop_py.core.wording import DASH, duration, known, memory, number, percent, ranges, rate
from nvtop_py.jobs.members import gpus_by_pid
from nvtop_py.model.ranks import ANY_PEER, DIED
from nvtop_py.ranks.rows import LONG_CALL_S, JobRow
from nvtop_py.ranks.time_split import MIN_NAMED_SHARE, TimeSplit, blocked_text, split_text
from nvtop_py.widgets.base.table import Column, arrange
from nvtop_py.widgets.base.text import Line, Role, fit, joined, wrapped

WORK, WAIT, TRANSFER, INSIDE = "█", "░", "▒", "▓"
QUEUED, BLOCKED = "▄", "▁"
BLAMED = "◀"


class RankRef(Struct, frozen=True):
    job: JobRow
    index: int

    @property
    def node(self) -> Node:
        return self.job.node_of(self.index)

    @property
    def pid(self) -> int:
        return self.job.members.pids[self.index]

    @property
    def rank(self) -> int:
        return int(self.job.ranks[self.index])


class _RankRefs(Sequence[RankRef]):
    """Made when they are asked for: a page shows a few dozen of a job's tens of thousands."""

    def __init__(self, job: JobRow, order: Ints) -> None:
        self._job, self._order = job, order

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[RankRef]:
        return map(RankRef, repeat(self._job), self._order.tolist())

    def __getitem__(self, at: Any) -> Any:
        chosen = self._order[at]
        return _RankRefs(self._job, chosen) if isinstance(at, slice) else RankRef(self._job, int(chosen))


def worst_first(job: JobRow) -> Sequence[RankRef]:
    """The dead, then role by role those that the others wait for, and last the unknown."""
    role_of = np.zeros(len(job.ranks))
    for position, role in enumerate(job.roles):
        role_of[role.indices] = position
    alive = (
        np.array([state != DIED for state in job.states]) if DIED in job.states else np.ones_like(job.live)
    )
    # Whole per cent keep equal ranks from changing position with every tick.
    order = np.lexsort((np.round(job.shares.mpi * 100), role_of, np.isnan(job.shares.mpi), alive))
    return _RankRefs(job, order)


def legend(job: JobRow, shown: Sequence[RankRef]) -> Line:
    if job.source is None:
        return []
    parts: list[tuple[str, Role, str]] = [(WORK, "work", "work")]
    splits = [job.split(row.index) for row in shown]
    if any(split and split.queued >= MIN_NAMED_SHARE for split in splits):
        parts.append((QUEUED, "accent", "queued"))
    if any(split and split.blocked >= MIN_NAMED_SHARE for split in splits):
        parts.append((BLOCKED, "critical", "blocked"))
    if job.imbalance_pct is None:
        parts.append((INSIDE, "transfer", "MPI"))
    else:
        parts += [(WAIT, "wait", "waiting"), (TRANSFER, "transfer", "transfer")]
    return joined(([(glyph, role), (f" {word}", "dim")] for glyph, role, word in parts), "  ")


def _bar(row: RankRef, width: int) -> Line:
    mpi, wait = (known(shares[row.index]) for shares in row.job.shares)
    if mpi is None:
        return [(DASH, "dim")]
    split = row.job.split(row.index) or TimeSplit(1 - mpi, 0, 0)
    # Each part with the share at which it ends.
    parts: list[tuple[str, Role, float]] = [
        (WORK, "work", split.work),
        (QUEUED, "accent", split.work + split.queued),
        (BLOCKED, "critical", 1 - mpi),
    ]
    if wait is None:
        parts.append((INSIDE, "transfer", 1))
    else:
        parts += [(WAIT, "wait", 1 - mpi + wait), (TRANSFER, "transfer", 1)]
    ends = [0, *(round(end * width) for _, _, end in parts)]
    return [(glyph * (ends[n + 1] - ends[n]), role) for n, (glyph, role, _) in enumerate(parts)]


def _rank(row: RankRef, _: int) -> Line:
    blamed = row.index == row.job.blamed.straggler
    return [(str(row.rank), "warning" if blamed else "plain"), (BLAMED if blamed else " ", "warning")]


def _now(row: RankRef, width: int) -> Line:
    job, rank = row.job, row.job.rank_row(row.index)
    if rank.state != "running":
        return [("✕ died", "critical")] if rank.state == "died" else [(rank.state, "dim")]
    if rank.call is None or rank.call_s is None:
        thread, split = job.thread(row.index), job.split(row.index)
        if thread and split and split.blocked > split.work + split.queued and split.blocked > 0.5:
            text = f"blocked {blocked_text(thread)}"
            return [(text if len(text) <= width else "blocked", "warning")]
        if split and split.queued > max(split.work + split.blocked, 0.4):
            return [("queued", "warning")]
        return [("working" if job.current.seen[row.index] else DASH, "dim")]
    if rank.call_s < LONG_CALL_S:
        return [(rank.call, "plain")]
    age, peer = f" {duration(rank.call_s)}", job.current.peers[row.index]
    whom = f" for {peer}" if peer >= 0 else " for any" if peer == ANY_PEER else ""
    whom = whom if len(rank.call + age + whom) <= width else ""
    call = fit(rank.call, min(len(rank.call), width - len(age)))
    return [*call, (age, "warning"), (whom, "dim")]


def _role(row: RankRef, _: int) -> str:
    letters = (ascii_uppercase[n] for n, role in enumerate(row.job.roles) if row.index in role.indices)
    return next(letters, DASH)


def _host(row: RankRef, _: int) -> Line:
    slow = row.node.name == row.job.slow_node
    return [(row.node.name + (f" {BLAMED}" if slow else ""), "warning" if slow else "plain")]


def _gpus(row: RankRef, _: int) -> str:
    layout = row.node.gpus.layout
    return ranges(layout.gpus[index].index for index in gpus_by_pid(layout).get(row.pid, ())) or DASH


def _cores(row: RankRef, _: int) -> str:
    process = row.node.processes.by_pid.get(row.pid)
    return ranges(process.cores) if process and process.cores else DASH


def _usage(field: str) -> Callable[[RankRef], float | None]:
    def value(row: RankRef) -> float | None:
        usage = row.node.processes.usage(row.pid) if row.job.live[row.index] else None
        return getattr(usage, field) if usage else None

    return value


def _split_pct(part: str) -> Callable[[RankRef], float | None]:
    return lambda row: 100 * getattr(split, part) if (split := row.job.split(row.index)) else None


def _figure(
    title: str,
    help: str,
    width: int,
    value: Callable[[RankRef], float | None],
    shown: Callable[[float | None], str],
    optional: int,
) -> Column[RankRef]:
    return Column(title, help, width, lambda row, _: shown(value(row)), value, optional=optional)


def _mpi_pct(row: RankRef) -> float:
    return 100 * float(row.job.shares.mpi[row.index])


RANK = Column[RankRef]("rank ", f"its rank in the world; {BLAMED} marks the straggler", 5, _rank,
                    lambda row: -row.rank)  # fmt: skip
ROLE = Column[RankRef]("role", "ranks that make different calls; each is compared only with its like", 4,
                       _role, lambda row: _role(row, 0), optional=2)  # fmt: skip
HOST = Column[RankRef]("host", f"its node; {BLAMED} marks one that is slow as a whole", 10, _host,
                    lambda row: row.node.name, left=True, grow=6, optional=3)  # fmt: skip
GPU = Column[RankRef]("GPU", "the GPUs that it holds", 3, _gpus, optional=4)
MPI = _figure("MPI", "its share of time inside MPI", 4, _mpi_pct, percent, 1)
NCCL = _figure("NCCL", "its share of time in NCCL's kernels", 4, _mpi_pct, percent, 1)
SPLIT = (
    _figure(
        "queued", "its share of time outside MPI, waiting for a core", 6, _split_pct("queued"), percent, 4
    ),
    _figure(
        "blocked", "its share asleep outside MPI, while its GPU idles", 7, _split_pct("blocked"), percent, 4
    ),
)
COLUMNS: tuple[Column[RankRef], ...] = (
    RANK,
    ROLE,
    Column("time", f"the last 5 s: {WORK} work, {QUEUED} queued for a core, {BLOCKED} blocked, "
           f"{WAIT} waiting, {TRANSFER} the rest of MPI; {INSIDE} MPI as sampled",
           8, _bar, left=True, grow=56),
    MPI,
    NCCL,
    _figure("waiting", "its share of time waiting for other ranks, which is part of that", 7,
            lambda row: 100 * row.job.shares.wait[row.index], percent, 2),
    *SPLIT,
    Column("now", "the call that it is in; if that takes long, since when and for which rank", 14, _now,
           lambda row: float(row.job.current.age_s[row.index]), left=True, grow=10),
    HOST,
    GPU,
    Column("pid", "its process on that node", 7, lambda row, _: str(row.pid or DASH), optional=11),
    Column("cores", "the cores that it may run on", 7, _cores, grow=4, optional=5),
    _figure("CPU", "100% is one core; a waiting rank usually spins", 5, _usage("cpu_pct"), percent, 10),
    _figure("threads", "how many it has", 7, _usage("threads"), number, 6),
    _figure("memory", "its resident memory", 8, _usage("resident_bytes"), memory, 7),
    _figure("read", "what it reads from files and pipes", 9, _usage("read_bytes_per_s"), rate, 8),
    _figure("written", "what it writes to files and pipes", 9, _usage("written_bytes_per_s"), rate, 9),
)  # fmt: skip


def columns_for(job: JobRow, zoomed: bool) -> list[Column[RankRef]]:
    """The columns that say something about this job. The overview leaves its room to the bars."""
    processes = zoomed and any(
        pid in job.node_of(index).processes.by_pid for index, pid in enumerate(job.members.pids)
    )
    unwanted = [
        MPI if job.source == "nccl" else NCCL,
        None if job.roles else ROLE,
        *(() if job.source and any(node.stacks.tables for node in job.nodes) else SPLIT),
        None if zoomed or len(job.members.node_names) > 1 else HOST,
        None if job.node_of(0).gpus.layout.gpus else GPU,
    ]
    return [
        column
        for column in COLUMNS
        if column not in unwanted and (processes or column.optional <= HOST.optional)
    ]


def held_up(row: RankRef, width: int) -> list[Line]:
    """Behind whom a rank queues and on what it blocks, if it does."""
    split = row.job.split(row.index)
    if not (split and split.is_held_up):
        return []
    return wrapped(f"rank {row.rank}: {split_text(row.job.thread(row.index), split)}", width)


def left_out(row: RankRef, columns: Sequence[Column[RankRef]], width: int) -> list[Line]:
    """One rank's cells of the columns that do not fit."""
    shown = [column for column, _ in arrange(columns, width)]
    facts = [
        f"{column.title} {text_of(column.cell(row, width))}" for column in columns if column not in shown
    ]
    return wrapped(f"rank {row.rank}: {' · '.join(facts)}", width, "dim") if facts else []
