"""The table of a job's ranks. A row is an index in the job's arrays, so 4,096 of them cost little."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Ints
from nvtop_py.core.columns import Column, Line, text_of, through
from nvtop_py.core.snapshot import Node
from nvtop_py.model.ranks import DIED
from nvtop_py.ranks import columns as of_rank
from nvtop_py.ranks.rows import JobRow, RankRow
from nvtop_py.ranks.time_split import MIN_NAMED_SHARE
from nvtop_py.widgets.base.table import arrange
from nvtop_py.widgets.base.text import SEPARATOR, joined, wrapped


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
    def figures(self) -> RankRow:
        return self.job.rank_row(self.index)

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
    """Returns the dead, then role by role those that the others wait for, and last the unknown."""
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
    parts = of_rank.time_legend([row.figures for row in shown], job.library, MIN_NAMED_SHARE)
    return joined(([(part.glyph, part.role), (f" {name}", "dim")] for part, name in parts), "  ")


def _lifted(column: Column[RankRow], **changes: Any) -> Column[RankRef]:
    return through(column, lambda row: row.figures, **changes)


def _by(column: Column[RankRow], part_of: Callable[[JobRow, int], object], field: str) -> Column[RankRef]:
    return _lifted(column, order=lambda row: getattr(part_of(row.job, row.index), field, None))


# Each order reads only its own figure, since making a whole row for every rank takes three times as long.
INSIDE_SHARE = {
    name: _lifted(column, order=lambda row: row.job.shares.mpi[row.index])
    for name, column in of_rank.INSIDE_SHARE.items()
}
ROLE, GPU = _lifted(of_rank.ROLE), _lifted(of_rank.GPU)
HOST = _lifted(of_rank.HOST, order=lambda row: row.node.name)
SPLIT = _by(of_rank.QUEUED_SHARE, JobRow.split, "queued"), _by(of_rank.BLOCKED_SHARE, JobRow.split, "blocked")
PID_AS_NAME = _lifted(of_rank.PID, optional=0)
COLUMNS = (
    _lifted(of_rank.RANK, order=lambda row: -row.rank),
    ROLE,
    _lifted(of_rank.TIME),
    *INSIDE_SHARE.values(),
    _lifted(of_rank.WAIT_SHARE, order=lambda row: row.job.shares.wait[row.index]),
    *SPLIT,
    _lifted(of_rank.NOW, order=lambda row: row.job.current.age_s[row.index]),
    HOST,
    GPU,
    _lifted(of_rank.PID),
    _lifted(of_rank.CORES),
    *(_by(column, JobRow.process, field) for field, column in of_rank.USE.items()),
)


def columns_for(job: JobRow, zoomed: bool) -> list[Column[RankRef]]:
    """Returns the columns that say something about this job. The overview leaves its room to the bars."""
    processes = zoomed and any(
        pid in job.node_of(index).processes.by_pid for index, pid in enumerate(job.members.pids)
    )
    unwanted = [
        *(column for name, column in INSIDE_SHARE.items() if name != job.library.name),
        None if job.roles else ROLE,
        *(() if job.timing.measures and any(node.stacks.tables for node in job.nodes) else SPLIT),
        None if zoomed or len(job.members.node_names) > 1 else HOST,
        None if job.node_of(0).gpus.layout.gpus else GPU,
    ]
    return [
        PID_AS_NAME if column is COLUMNS[0] and not job.numbered else column
        for column in COLUMNS
        if column not in unwanted and (processes or column.optional <= HOST.optional)
    ]


def held_up(row: RankRef, width: int) -> list[Line]:
    """Behind whom a rank queues and on what it blocks, if it does."""
    return wrapped(f"rank {row.rank}: {row.figures.held_up}", width) if row.figures.held_up else []


def left_out(row: RankRef, columns: Sequence[Column[RankRef]], width: int) -> list[Line]:
    """Returns one rank's cells of the columns that do not fit. A figure stays on the line of its title."""
    told = [
        *(column for column, _ in arrange(tuple(columns), width)),
        *(SPLIT if row.figures.held_up else ()),
    ]
    lines: list[str] = []
    for column in (column for column in columns if column not in told):
        fact = f"{column.title} {text_of(column.cell(row, column.width + column.grow))}"
        if lines and len(longer := lines[-1] + SEPARATOR + fact) <= width - 2:
            lines[-1] = longer
        else:
            lines.append(fact if lines else f"rank {row.rank}: {fact}")
    return [[(line + " ·" * (number < len(lines)), "dim")] for number, line in enumerate(lines, 1)]
