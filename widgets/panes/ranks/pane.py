"""The Ranks pane: who works, who waits, and for whom."""

from collections.abc import Sequence
from functools import partial
from string import ascii_uppercase
from typing import Any

from nvtop_py.core.arrays import Floats, memoized
from nvtop_py.core.columns import Column
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import numbered, percent, plural
from nvtop_py.jobs import columns as of_job
from nvtop_py.jobs.rows import JobFigures, job_figures
from nvtop_py.nccl.collectives import CollectiveRow
from nvtop_py.nccl.columns import COLLECTIVE_COLUMNS
from nvtop_py.ranks.columns import BLAMED, FUNCTION_COLUMNS
from nvtop_py.ranks.history.cluster import MAX_ROUNDS
from nvtop_py.ranks.history.tables import FunctionRow, with_shares
from nvtop_py.ranks.rows import JobRow, job_rows, run_row
from nvtop_py.ranks.timing import NCCL
from nvtop_py.stacks.job_stacks import ref_of
from nvtop_py.widgets.base.pane import Key, Pane, Scene, Shell
from nvtop_py.widgets.base.table import ScrolledTable
from nvtop_py.widgets.base.text import Line, beside, joined, line_of, sentence, whole_parts, width_of, wrapped
from nvtop_py.widgets.base.viewport import Viewport
from nvtop_py.widgets.panes.ranks.calls import HISTOGRAM, sizes_of, transport_lines
from nvtop_py.widgets.panes.ranks.maps import collective_traffic, heat_map, traffic_matrix
from nvtop_py.widgets.panes.ranks.table import (
    COLUMNS,
    RankRef,
    columns_for,
    held_up,
    left_out,
    legend,
    worst_first,
)
from nvtop_py.widgets.panes.signal_prompt import ask_signal

NO_JOB = "No MPI or NCCL job is running. Start one, best with: nvtop-py run -- mpirun -n 4 ./app"
NEEDS_PROBE = "This view needs the MPI probe or NCCL's: start the job with `nvtop-py run` or `nvtop-py wrap`."
# The key, the name and the help of each view.
VIEWS = (
    ("r", "ranks", "each rank's time and place, worst first"),
    ("h", "heat map", "each rank's time outside MPI over the last minutes"),
    ("c", "calls", "the MPI functions or NCCL collectives, with their time, calls and sizes"),
    ("t", "traffic", "the bytes that each rank has sent to each other, and NCCL's paths"),
)
MAX_OVERVIEW_RANKS = 16
MIN_EXTRA_LINES = 4
MIN_FUNCTION_LINES = 7
TERSE_BELOW_WIDTH = 44
WHOLE_TITLE_FROM_WIDTH = 70

_whole_run = memoized(run_row)


class RanksPane(Pane):
    name = "Ranks"
    hotkey = "4"
    part = "ranks"

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self.preferred_run: str | None = None
        self._ranks = ScrolledTable[RankRef](shell, COLUMNS, lambda row: row.rank, _searched)
        self._functions = ScrolledTable[FunctionRow](
            shell, (*FUNCTION_COLUMNS, HISTOGRAM), lambda row: row.name
        )
        self._collectives = ScrolledTable[CollectiveRow](
            shell, COLLECTIVE_COLUMNS, lambda row: (row.communicator, row.name, row.bytes.bit_length())
        )
        self._jobs: list[JobRow] = []
        self._chosen: str | None = None  # a job's id, once the user has picked one
        self._shown: JobRow | None = None
        self._snapshot: Snapshot | None = None
        self._view = "ranks"
        self._recent = False
        self._busiest = True
        self._work: Floats | None = None
        self._functions_filled = False
        self._width = self._table_top = 0

    @property
    def _job(self) -> JobRow:
        assert self._shown
        return self._shown

    @property
    def _terse(self) -> bool:
        """The border has no room for the job's figures, so they get a line of their own."""
        return not self.zoomed and self._width < TERSE_BELOW_WIDTH

    @property
    def _has_calls(self) -> bool:
        return self._job.timing.counts_functions or self._job.nccl_probe is not None

    def release(self) -> None:
        self._jobs, self._shown, self._work, self._snapshot = [], None, None, None
        self._ranks.fill([])

    def update(self, scene: Scene) -> None:
        self._jobs, self._snapshot = job_rows(scene.snapshot), scene.snapshot
        if not self._jobs:
            layout = scene.node.layout.ranks
            self.empty = f"No ranks report: {layout.note}" if layout and layout.note else NO_JOB
            self._shown = None
            return
        job = max(
            self._jobs,
            key=lambda job: (
                job.id == self._chosen,
                job.run is not None and job.run == self.preferred_run,
                scene.node.name in job.members.node_names,
            ),
        )
        self._ranks.columns = columns_for(job, self.zoomed)
        if job is not self._shown:
            self._ranks.fill(worst_first(job))
            self._job_figures: JobFigures = job_figures(job)
            self._work, self._functions_filled = None, False
        self.empty, self._shown = None, job

    def next_job(self) -> None:
        if len(self._jobs) < 2:
            self.shell.notify("There is no other job with ranks.")
            return
        ids = [job.id for job in self._jobs]
        self._chosen = ids[(ids.index(self._chosen if self._chosen in ids else self._job.id) + 1) % len(ids)]

    def wanted_height(self, width: int) -> int:
        head = 2 if width < TERSE_BELOW_WIDTH and self._job.timing.measures else 1
        return head + min(len(self._job.ranks), MAX_OVERVIEW_RANKS) + len(self._notes(width))

    def draw(self, width: int, height: int) -> list[Line]:
        self._width = width
        notes = self._notes(width)
        if not self.zoomed:
            return self._draw_small(notes, width, height)
        head = [self._tabs(width), *self._roles(width), *notes][: max(height // 2, 1)]
        self._table_top = len(head)
        return [*head, *self._draw_view(width, height - len(head))]

    def _draw_small(self, notes: list[Line], width: int, height: int) -> list[Line]:
        # Without figures, the reason matters more than the rows.
        notes = notes[: max(height - 3, 0) if self._job.timing.measures else height]
        room = height - len(notes)
        figures = joined(line_of(figure, "heading") for figure in self._figures() if figure)
        head = [whole_parts(figures, width)] if self._terse and figures and room > 2 else []
        lines = head + self._ranks.draw(width, room - len(head), cursor=False)
        return lines[:room] + notes

    def _draw_view(self, width: int, height: int) -> list[Line]:
        if self._view == "ranks":
            return self._draw_ranks(width, height)
        if self._view == "heat map":
            return self._draw_heat(width, height)
        if self._view == "traffic":
            job = self._job
            paths = (
                [[], *transport_lines(job.transports, width)] if job.library is NCCL or job.transports else []
            )
            matrix = self._draw_traffic(width, max(height - len(paths), MIN_EXTRA_LINES))
            return [*(matrix or wrapped(NEEDS_PROBE, width, "dim")), *paths]
        if not self._has_calls:
            return wrapped(NEEDS_PROBE, width, "dim")
        lines = self._draw_calls(width, height)
        function = self._functions.current if self._calls is self._functions else None
        sizes = sizes_of(function, width) if function else []
        return [*lines, [], *sizes] if len(lines) + len(sizes) < height else lines

    def _draw_traffic(self, width: int, height: int) -> list[Line]:
        history, traffic = self._job.history, self._job.timing.traffic()
        if not (history and traffic and self._snapshot):
            return []
        above = collective_traffic(_whole_run(self._snapshot, history).functions)
        return above + traffic_matrix(history, traffic, width, height - len(above))

    def _draw_ranks(self, width: int, height: int) -> list[Line]:
        """A small job leaves room for the other views below its table."""
        row = self._ranks.current
        more = (
            [*held_up(row, width), *left_out(row, self._ranks.columns, width)][: height // 4] if row else []
        )
        lines = [*self._ranks.draw(width, height - len(more), cursor=True), *more]
        functions: list[Line] = []
        if self._has_calls and height - len(lines) > MIN_EXTRA_LINES:
            functions = [[], *self._draw_calls(width, height - len(lines) - 1)]
        # The heat map takes its rows from the rarest functions.
        room = height - len(lines) - 1 - min(len(functions), MIN_FUNCTION_LINES)
        if self._job.timing.measures and room > min(len(self._job.ranks), MIN_EXTRA_LINES):
            lines += [[], *self._draw_heat(width, min(room, len(self._job.ranks) + 1))]
        lines += functions[: height - len(lines)]
        if self._has_calls and height - len(lines) >= len(self._job.ranks) + MIN_EXTRA_LINES:
            lines += [[], *self._draw_traffic(width, height - len(lines) - 1)]
        return lines

    def _draw_heat(self, width: int, height: int) -> list[Line]:
        if self._work is None or len(self._work) < min(width, MAX_ROUNDS):
            self._work = 1 - self._job.timing.past_shares(min(width, MAX_ROUNDS))
        interval_s = self._job.node_of(0).interval_s
        return heat_map(self._job, self._work, interval_s, self._busiest, width, height)

    def _draw_calls(self, width: int, height: int) -> list[Line]:
        if not self._functions_filled:
            job = self._job
            if not self._recent and self._snapshot and job.history:
                job = _whole_run(self._snapshot, job.history)
            # The tables lag by seconds, which is much of a young job, so the shares are made to add up.
            self._calls.fill(job.collectives if job.nccl_probe else with_shares(job.functions, job.mpi_pct))
        self._functions_filled = True
        return self._calls.draw(width, height, cursor=self._view == "calls")

    @property
    def _calls(self) -> ScrolledTable[Any]:
        return self._collectives if self._shown and self._shown.nccl_probe else self._functions

    def _notes(self, width: int) -> list[Line]:
        job = self._job
        advice = "" if job.timing.measures or job.run else " Start the job with `nvtop-py run` to measure it."
        text = " ".join(map(sentence, job.notes)) + advice
        return wrapped(text.strip(), width, "dim") if text else []

    def _tabs(self, width: int) -> Line:
        job = self._job
        tabs: Line = [(f" {name} ", "selected" if name == self._view else "dim") for _, name, _ in VIEWS]
        nodes = len(job.members.node_names)
        facts = [
            plural(job.size, "rank") + (f" on {nodes:,} nodes" if nodes > 1 else ""),
            job.program,
            job.id,
        ]
        while facts and width_of(tabs) + width_of(joined(facts)) + 2 > width:
            facts.pop()
        return beside(tabs, joined(facts), width)

    def _roles(self, width: int) -> list[Line]:
        job = self._job
        return [
            beside(
                [
                    (f"role {letter}  ", "heading"),
                    (f"{role.mark}: ", "plain"),
                    (numbered("rank", job.ranks[role.indices].tolist()), "dim"),
                ],
                [(f"  MPI {percent(job.mpi_pct_of(role))}", "plain")],
                width,
            )
            for letter, role in zip(ascii_uppercase, job.roles, strict=False)
        ]

    def _figures(self) -> list[str]:
        return of_job.phrases(self._job_figures, without=(*of_job.INSIDE, of_job.STRAGGLER))

    def title(self) -> Line:
        job = self._job
        several = f"{self._jobs.index(job) + 1}/{len(self._jobs)}" if len(self._jobs) > 1 else ""
        shown = 0 if self._terse else 1 if self._width < WHOLE_TITLE_FROM_WIDTH else None
        return joined(
            [
                [("sampled", "warning")] if job.estimated else "",
                f"{job.library} {percent(job.mpi_pct)}" if job.timing.measures else "not measured",
                several and f"job {several}",
                *self._figures()[:shown],
                job.program if several else "",
            ]
        )

    def caption(self) -> Line:
        job, table = self._job, self._table()
        if self._terse:
            return line_of(self._ranks.remark())
        blamed = job.slow_node or ("" if job.straggler is None else f"rank {job.straggler}")
        parts: list[str | Line] = [
            blamed and [(f"{BLAMED} waiting for {blamed}", "warning")],
            *(self._figures()[1:] if self._width < WHOLE_TITLE_FROM_WIDTH else ()),
            table.remark() if table else "",
            ("last 5 s" if self._recent else "whole run") if table is self._calls else "",
            legend(job, self._ranks.rows[:MAX_OVERVIEW_RANKS]) if table is self._ranks else "",
            "j: next job" if len(self._jobs) > 1 else "",
        ]
        while len(parts) > 1 and width_of(joined(parts)) > self._width - 4:
            parts.pop()
        return joined(parts)

    def _table(self) -> ScrolledTable[Any] | None:
        tables: dict[str, ScrolledTable[Any]] = {"ranks": self._ranks, "calls": self._calls}
        return tables.get(self._view) if self.zoomed else self._ranks

    def keys(self) -> Sequence[Key]:
        table = self._table()
        stack = "stack" if self._view == "ranks" else ""
        signal = "signal" if self._view == "ranks" else ""
        window = "window" if self._view == "calls" else ""
        extreme = "busiest/idlest" if self._view == "heat map" else ""
        return [
            *(Key(key, name, help, partial(self._show, name)) for key, name, help in VIEWS),
            Key("right v", "", "the next view", partial(self._step, 1)),
            Key("left", "", "the view before", partial(self._step, -1)),
            Key("w", window, "calls: the whole run, or the last 5 s", self._flip_window),
            Key("x", extreme, "heat map: each row's busiest rank, or its idlest", self._flip_extreme),
            Key("enter", stack, "show the selected rank's stack", self._show_stack),
            Key("k f9", signal, "send a signal to the selected rank, after a confirmation", self._ask_signal),
            Key("g", "", "show the GPUs and links of the selected rank's node", self._open_node),
            *(table.keys() if table else ()),
        ]  # fmt: skip

    def _show(self, view: str) -> None:
        self._view = view

    def _step(self, by: int) -> None:
        names = [name for _, name, _ in VIEWS]
        self._view = names[(names.index(self._view) + by) % len(names)]

    def _flip_window(self) -> None:
        self._recent, self._functions_filled = not self._recent, False

    def _flip_extreme(self) -> None:
        self._busiest = not self._busiest

    def _open_node(self) -> None:
        if self._shown and (row := self._ranks.current):
            self.shell.open_node(row.node.name)

    def _show_stack(self) -> None:
        if self._shown and (row := self._ranks.current):
            self.shell.show_stacks(ref_of(row.job, row.index))

    def _ask_signal(self) -> None:
        row = self._ranks.current
        if row is None:
            return
        if self._view != "ranks":
            self.shell.notify("No rank is selected in this view: press r, and choose one.")
        elif not row.job.live[row.index]:
            self.shell.notify(f"No signal: rank {row.rank} is not known to be running.")
        else:
            start_ticks = row.job.members.infos[row.index].start_ticks
            ask_signal(
                self.shell, f"rank {row.rank}", node=row.node.name, pid=row.pid, start_ticks=start_ticks
            )

    def viewport(self) -> Viewport | None:
        return self._table()

    def click(self, x: int, y: int) -> None:
        if y == 0:
            for _, name, _ in VIEWS:
                x -= len(name) + 2
                if x < 0:
                    return self._show(name)
        elif y >= self._table_top and (table := self._table()):
            table.click(x, y - self._table_top)
        return None

    def terms(self) -> Sequence[tuple[str, str]]:
        columns: list[Column[Any]] = [*COLUMNS, *self._calls.columns]
        return [
            ("waiting", "in the title, the ranks' mean: what even work could save; ~ marks an estimate"),
            ("load balance", "the ranks' mean time outside MPI over the longest; 1 is perfect"),
            (
                "sampled",
                "estimated from samples, since the job runs without a probe or is timed in windows",
            ),
            *((column.title.strip(), column.help) for column in columns if column.title),
        ]


def _searched(row: RankRef) -> str:
    return f"{row.rank} {row.node.name} {row.job.current.names[row.index] or 'working'}"
