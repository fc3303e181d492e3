"""The table of a job's ranks. A row is a place in the job's arrays, so 4,096 of them cost little."""

from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np

from nvtop_py.analysis.cluster import Node
from nvtop_py.analysis.processes.jobs import gpus_by_pid
from nvtop_py.analysis.ranks.rows import JobRow
from nvtop_py.model.ranks import ANY_PEER, DIED
from nvtop_py.widgets.base.table import Column, arrange
from nvtop_py.widgets.base.text import Line, Role, fit, joined, line_of, wrapped
from nvtop_py.wording import DASH, duration, known, memory, number, percent, ranges, rate

WORK, WAIT, TRANSFER, INSIDE = "█", "░", "▒", "▓"
BLAMED = "◀"
LONG_CALL_S = 1.0


class Seat(NamedTuple):
    job: JobRow
    nodes: Mapping[str, Node]
    place: int

    @property
    def node(self) -> Node:
        return self.nodes[self.job.hosts[self.place]]

    @property
    def pid(self) -> int:
        return self.job.roster.pids[self.place]

    @property
    def rank(self) -> int:
        return int(self.job.ranks[self.place])


def worst_first(job: JobRow, nodes: Mapping[str, Node]) -> list[Seat]:
    """The dead, then role by role those that the others wait for, and last the unknown."""
    role_of = np.zeros(len(job.ranks))
    for position, role in enumerate(job.roles):
        role_of[role.places] = position
    alive = (
        np.array([state != DIED for state in job.states]) if DIED in job.states else np.ones_like(job.live)
    )
    # Whole per cent keep equal ranks from changing places with every tick.
    order = np.lexsort((np.round(job.shares.mpi * 100), role_of, np.isnan(job.shares.mpi), alive))
    return [Seat(job, nodes, place) for place in order.tolist()]


def legend(job: JobRow) -> Line:
    if job.source is None:
        return []
    parts: list[tuple[str, Role, str]] = [(WORK, "work", "work")]
    if job.imbalance_pct is None:
        parts.append((INSIDE, "wait", "MPI"))
    else:
        parts += [(WAIT, "wait", "wait"), (TRANSFER, "transfer", "transfer")]
    return joined(([(glyph, role), (f" {word}", "dim")] for glyph, role, word in parts), "  ")


def _bar(seat: Seat, width: int) -> Line:
    mpi, wait = (known(shares[seat.place]) for shares in seat.job.shares)
    if mpi is None:
        return [(DASH, "dim")]
    work = round((1 - mpi) * width)
    if wait is None:
        return [(WORK * work, "work"), (INSIDE * (width - work), "wait")]
    waiting = round((1 - mpi + wait) * width) - work
    return [
        (WORK * work, "work"),
        (WAIT * waiting, "wait"),
        (TRANSFER * (width - work - waiting), "transfer"),
    ]


def _rank(seat: Seat, _: int) -> Line:
    blamed = seat.place == seat.job.blamed.straggler
    return [(str(seat.rank), "warning" if blamed else "plain"), (BLAMED if blamed else " ", "warning")]


def _now(seat: Seat, width: int) -> Line:
    job, row = seat.job, seat.job.rank_row(seat.place)
    if row.state != "running":
        return [("✕ died", "critical")] if row.state == "died" else [(row.state, "dim")]
    if row.call is None or row.call_s is None:
        return [("working" if job.current.seen[seat.place] else DASH, "dim")]
    if row.call_s < LONG_CALL_S:
        return [(row.call, "plain")]
    age, peer = f" {duration(row.call_s)}", job.current.peers[seat.place]
    whom = f" for {peer}" if peer >= 0 else " for any" if peer == ANY_PEER else ""
    whom = whom if len(row.call + age + whom) <= width else ""
    call = fit(row.call, min(len(row.call), width - len(age)))
    return [*call, (age, "warning"), (whom, "dim")]


def _role(seat: Seat, _: int) -> str:
    letters = (ascii_uppercase[n] for n, role in enumerate(seat.job.roles) if seat.place in role.places)
    return next(letters, DASH)


def _host(seat: Seat, _: int) -> Line:
    slow = seat.node.name == seat.job.slow_node
    return [(seat.node.name + (f" {BLAMED}" if slow else ""), "warning" if slow else "plain")]


def _gpus(seat: Seat, _: int) -> str:
    layout = seat.node.gpus.layout
    return ranges(layout.gpus[place].index for place in gpus_by_pid(layout).get(seat.pid, ())) or DASH


def _cores(seat: Seat, _: int) -> str:
    process = seat.node.processes.by_pid.get(seat.pid)
    return ranges(process.cores) if process and process.cores else DASH


def _usage(field: str) -> Callable[[Seat], float | None]:
    def value(seat: Seat) -> float | None:
        usage = seat.node.processes.usage(seat.pid) if seat.job.live[seat.place] else None
        return getattr(usage, field) if usage else None

    return value


def _figure(
    title: str,
    help: str,
    width: int,
    value: Callable[[Seat], float | None],
    shown: Callable[[float | None], str],
    optional: int,
) -> Column[Seat]:
    return Column(title, help, width, lambda seat, _: shown(value(seat)), value, optional=optional)


def _mpi_pct(seat: Seat) -> float:
    return 100 * float(seat.job.shares.mpi[seat.place])


RANK = Column[Seat]("rank ", f"its rank in the world; {BLAMED} marks the straggler", 5, _rank,
                    lambda seat: -seat.rank)  # fmt: skip
ROLE = Column[Seat]("role", "ranks that make different calls; each is compared only with its like", 4, _role,
                    lambda seat: _role(seat, 0), optional=2)  # fmt: skip
HOST = Column[Seat]("host", f"its node; {BLAMED} marks one that is slow as a whole", 10, _host,
                    lambda seat: seat.node.name, left=True, grow=6, optional=3)  # fmt: skip
GPU = Column[Seat]("GPU", "the GPUs that it holds", 3, _gpus, optional=4)
MPI = _figure("MPI", "its share of time inside MPI", 4, _mpi_pct, percent, 1)
NCCL = _figure("NCCL", "its share of time in NCCL's kernels", 4, _mpi_pct, percent, 1)
COLUMNS: tuple[Column[Seat], ...] = (
    RANK,
    ROLE,
    Column("time", f"the last 5 s: {WORK} work, {WAIT} waiting, {TRANSFER} the rest of MPI; "
           f"{INSIDE} MPI as sampled", 8, _bar, left=True, grow=56),
    MPI,
    NCCL,
    _figure("wait", "the part of that spent waiting for other ranks", 4,
            lambda seat: 100 * seat.job.shares.wait[seat.place], percent, 2),
    Column("now", "the call that it is in; if that takes long, since when and for which rank", 14, _now,
           lambda seat: float(seat.job.current.age_s[seat.place]), left=True, grow=10),
    HOST,
    GPU,
    Column("pid", "its process on that node", 7, lambda seat, _: str(seat.pid or DASH), optional=11),
    Column("cores", "the cores that it may run on", 7, _cores, grow=4, optional=5),
    _figure("CPU", "100% is one core; a waiting rank usually spins", 5, _usage("cpu_pct"), percent, 10),
    _figure("thr", "its threads", 3, _usage("threads"), number, 6),
    _figure("memory", "its resident memory", 8, _usage("resident_bytes"), memory, 7),
    _figure("read", "what it reads from files and pipes", 9, _usage("read_bytes_per_s"), rate, 8),
    _figure("written", "what it writes to files and pipes", 9, _usage("written_bytes_per_s"), rate, 9),
)  # fmt: skip


def columns_for(job: JobRow, nodes: Mapping[str, Node], zoomed: bool) -> list[Column[Seat]]:
    """The columns that say something about this job. The overview leaves its room to the bars."""
    processes = zoomed and any(
        pid in nodes[host].processes.by_pid for host, pid in zip(job.hosts, job.roster.pids, strict=True)
    )
    unwanted = [
        MPI if job.source == "nccl" else NCCL,
        None if job.roles else ROLE,
        None if zoomed or len(job.roster.node_names) > 1 else HOST,
        None if nodes[job.hosts[0]].gpus.layout.gpus else GPU,
    ]
    return [
        column
        for column in COLUMNS
        if column not in unwanted and (processes or column.optional <= HOST.optional)
    ]


def left_out(seat: Seat, columns: Sequence[Column[Seat]], width: int) -> list[Line]:
    """One rank's cells of the columns that do not fit."""
    shown = [column for column, _ in arrange(columns, width)]
    facts = [
        f"{column.title} {''.join(text for text, _ in line_of(column.cell(seat, width)))}"
        for column in columns
        if column not in shown
    ]
    return wrapped(f"rank {seat.rank}: {' · '.join(facts)}", width, "dim") if facts else []
