"""The processes that hold a GPU or are ranks, or all of the machine's, with htop's keys."""

import re
from collections.abc import Callable, Sequence

from nvtop_py.core.columns import Column
from nvtop_py.core.errors import UserError
from nvtop_py.core.wording import memory, percent, plural, ranges
from nvtop_py.model.host import HostSample
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.processes.rows import ProcessRow, as_tree, process_rows
from nvtop_py.stacks.rows import ProcessRef
from nvtop_py.widgets.base.pane import Copy, Key, Pane, Scene, Shell
from nvtop_py.widgets.base.table import ScrolledTable
from nvtop_py.widgets.base.text import Line, joined, wrapped
from nvtop_py.widgets.base.viewport import Viewport
from nvtop_py.widgets.panes.processes.cores import core_lines, load_text
from nvtop_py.widgets.panes.processes.detail import (
    EXITED,
    FACT_CELLS,
    HIDDEN,
    UNRESOLVED,
    age,
    command_line,
    process_details,
    state_name,
)
from nvtop_py.widgets.panes.signal_prompt import ask_signal

MIN_DETAIL_LINES = 4
NO_PROCESS = "None holds a GPU or is a rank. Press A to list the others."


class _ProcessTable(ScrolledTable[ProcessRow]):
    """As a tree, it puts the rows below their ancestors once they are filtered and sorted."""

    tree = False

    @property
    def rows(self) -> Sequence[ProcessRow]:
        return self._shown

    @rows.setter
    def rows(self, rows: Sequence[ProcessRow]) -> None:
        tree = as_tree(rows) if self.tree else []
        self._shown = [row for _, row in tree] or rows
        self.branches: dict[int, str] = {}
        continued: set[int] = set()  # the depths at which a sibling is still to come
        for depth, row in reversed(tree):
            stems = "".join("│ " if level in continued else "  " for level in range(1, depth))
            self.branches[row.process.pid] = stems + ("├ " if depth in continued else "└ ") if depth else ""
            continued = {level for level in continued if level < depth} | {depth}


class ProcessesPane(Pane):
    name = "Processes"
    hotkey = "p"
    part = "processes"
    copies = True

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self._columns = self._all_columns()
        self._table = _ProcessTable(shell, self._columns, _identity, _searchable)
        self._rows: list[ProcessRow] = []
        self._node = ""
        self._cores = HostSample()
        self._table_top = 0
        self._real_ranks = 0  # among the demo's simulated processes
        self.lists_all = False
        self._refusal = ""  # why all cannot be listed just now

    def list_all(self, wanted: bool) -> None:
        if wanted:
            self.shell.all_processes()  # a refusal leaves the pane as it is
        self.lists_all = wanted

    def _with_all_others(self, rows: list[ProcessRow]) -> list[ProcessRow]:
        """The busiest come first, as in htop."""
        try:
            others = self.shell.all_processes()
        except UserError as error:
            self._refusal = str(error)
            return rows
        followed = {row.process.pid for row in rows if row.process.resolved}
        rows = [*rows, *(row for row in others if row.process.pid not in followed)]
        return sorted(rows, key=lambda row: -round((row.usage.cpu_pct or 0) if row.usage else 0))

    def update(self, scene: Scene) -> None:
        self._node = scene.node.name
        self._cores = scene.node.host.cores
        self._rows, self._refusal = process_rows(scene.node), ""
        if self.lists_all:
            self._rows = self._with_all_others(self._rows)
        mixed = scene.node.simulated and "ranks" not in scene.node.simulated
        self._real_ranks = sum(row.process.rank is not None for row in self._rows) if mixed else 0
        self.empty = None if self._rows or (self.zoomed and self._cores.core_tenths) else NO_PROCESS
        present = {
            "GPU": any(row.gpus for row in self._rows),
            "rank": any(row.process.rank is not None for row in self._rows),
            "Slurm": any(row.process.slurm_job for row in self._rows),
            "container": any(row.process.container for row in self._rows),
        }
        self._table.columns = [
            column for column in self._columns if present.get(column.title.split()[0], True)
        ]
        self._table.fill(self._rows)

    def draw(self, width: int, height: int) -> list[Line]:
        cores = core_lines(self._cores.core_tenths, width, height // 4) if self.zoomed else []
        self._table_top = len(cores)
        return cores + self._draw_table(width, height - len(cores))

    def _draw_table(self, width: int, height: int) -> list[Line]:
        if not self._rows:
            return wrapped(NO_PROCESS, width, "dim")
        lines = self._table.draw(width, height, cursor=self.zoomed)
        row, spare = self._table.current, height - len(lines) - 1
        if row is None:
            return [*lines, [("No process matches the filter.", "dim")]]
        if not (self.zoomed and row.usage and spare >= MIN_DETAIL_LINES):
            return lines
        details = wrapped(process_details(row.usage, row.followed), width, hang=FACT_CELLS)
        if len(details) > spare:
            details[spare - 1 :] = [[("e: all details", "dim")]]
        return [*lines, [("─" * width, "border")], *details]

    def wanted_height(self, width: int) -> int:
        return 1 + max(len(self._table.rows), 1)

    def title(self) -> Line:
        total, on_gpus = len(self._rows), sum(bool(row.gpus) for row in self._rows)
        some = f"{on_gpus} on GPUs" if 0 < on_gpus < total else ""
        if self._real_ranks:
            some = f"the {self._real_ranks} ranks are real"
        amount = "all " * (self.lists_all and not self._refusal) + plural(total, "process", "processes")
        return joined([amount, some, load_text(self._cores.load)])

    def caption(self) -> Line:
        return joined([self._refusal, self._table.remark()])

    def keys(self) -> Sequence[Key]:
        return [
            *self._table.keys(),
            Key("t f5", "tree", "show each process below its parents", self._toggle_tree),
            Key("P", "", "sort by CPU", lambda: self._sort("CPU")),
            Key("M", "", "sort by memory", lambda: self._sort("memory")),
            Key("G", "", "sort by GPU memory", lambda: self._sort("GPU mem")),
            Key("T", "", "sort by time", lambda: self._sort("time")),
            Key("N", "", "sort by pid", lambda: self._sort("pid")),
            Key("u", "", "show only the selected process's user, or all again", self._toggle_user),
            Key("enter", "stack", "show the selected process's stack", self._show_stack),
            Key(
                "k f9",
                "signal",
                "send a signal to the selected process, after a confirmation",
                self._ask_signal,
            ),
            Key("a", "attach", "show its kernels by loading the CUDA probe (experimental)", self._attach),
            Key("e w", "details", "the whole command, job, probes and tuning variables", self._show),
        ]

    def terms(self) -> Sequence[tuple[str, str]]:
        return [
            ("cores", "how busy each of the node's cores was over the last 5 s"),
            ("load", "the node's load average over 1, 5 and 15 minutes"),
            *((column.title, column.help) for column in self._columns),
        ]

    def viewport(self) -> Viewport | None:
        return self._table

    def click(self, x: int, y: int) -> None:
        if y >= self._table_top:
            self._table.click(x, y - self._table_top)

    def _all_columns(self) -> list[Column[ProcessRow]]:
        return [
            Column("pid", "as this node's collector sees it; ? marks one that only the driver knows", 8,
                   _pid, lambda row: -row.process.pid),
            _text("user", "who owns it", 8, lambda process: process.user, optional=3),
            Column("GPU", "the GPUs that it holds", 3,
                   lambda row, _: ranges(row.gpus), lambda row: -row.gpus[0] if row.gpus else None, grow=3),
            _measure("GPU mem", "its memory on all its GPUs", 8, lambda row: row.gpu_memory_bytes, memory),
            _measure("GPU use", "the share of time in which its kernels ran", 7,
                     lambda row: row.gpu_busy_pct, percent, optional=1),
            Column("state", "of its main thread, every 5 s; disk: asleep in a file system or driver", 8,
                   _state, lambda row: row.usage.state if row.usage else None, left=True, optional=5),
            _measure("CPU", "of one core; a waiting MPI rank spins at 100%", 6,
                     lambda row: row.usage.cpu_pct if row.usage else None, percent, optional=1),
            _measure("memory", "resident in the host's memory", 8,
                     lambda row: row.usage.resident_bytes if row.usage else None, memory, optional=6),
            _measure("time", "since it started", 8, lambda row: row.age_s, age, optional=7),
            Column("rank", "in its MPI or torchrun job", 4,
                   lambda row, _: "" if row.process.rank is None else str(row.process.rank),
                   lambda row: None if row.process.rank is None else -row.process.rank, optional=4),
            _text("Slurm", "its Slurm job", 8, lambda process: process.slurm_job, optional=8),
            _text("container", "its engine and id", 10, lambda process: process.container, 7, grow=18),
            Column("command", "as it was started, less any secrets", 10, self._command,
                   lambda row: " ".join(row.process.command), left=True, grow=100),
        ]  # fmt: skip

    def _command(self, row: ProcessRow, width: int) -> Line:
        if not row.process.resolved:
            return [(EXITED if row.process.exited else HIDDEN if row.process.hidden else UNRESOLVED, "dim")]
        program, *arguments = row.process.command or ("",)
        program = program.rpartition("/")[2] if program.startswith("/") else program
        branch = self._table.branches.get(row.process.pid, "")
        text = " ".join([program, *arguments])
        if len(branch + text) > width:  # a file's name says more than its folders
            text = re.sub(r"(?<= )/(?:[^ /]+/)+", "…/", text)
        return [(branch, "border"), (text, "plain" if row.usage else "dim")]

    def _toggle_tree(self) -> None:
        self._table.tree = not self._table.tree
        self._table.fill(self._rows)

    def _sort(self, title: str) -> None:
        self._table.sort(next(column for column in self._columns if column.title == title))

    def _toggle_user(self) -> None:
        row = self._table.current
        self._table.filter = f"user:{row.process.user} " if row and not self._table.filter else ""
        self._table.fill(self._rows)

    def _show(self) -> None:
        if (row := self._table.current) and row.usage:
            details = process_details(row.usage, row.followed)
            self.shell.show(f"Process {row.process.pid} on {self._node}", details)

    def copy(self) -> Copy | None:
        row = self._table.current
        return Copy(f"the command line of {row.process.pid}", command_line(row.process)) if row else None

    def _followed(self) -> ProcessInfo | None:
        """Returns the selected process, or raises `UserError` if its collector cannot look into it."""
        row = self._table.current
        if row and not row.process.resolved:
            raise UserError(f"Pid {row.process.pid} is the driver's, and may name another process here.")
        if row and not (row.usage and row.followed):
            raise UserError(f"Pid {row.process.pid} holds no GPU and is no rank, so it is not looked into.")
        return row.process if row else None

    def _show_stack(self) -> None:
        if process := self._followed():
            self.shell.show_stacks(ProcessRef(self._node, process.pid, process.rank, process.job))

    def _attach(self) -> None:
        if process := self._followed():
            self.shell.attach(self._node, process.pid)

    def _ask_signal(self) -> None:
        row, node = self._table.current, self._node
        if row is None:
            return
        process = row.process
        if not process.resolved:
            self.shell.notify(
                f"No signal: pid {process.pid} is the driver's, and may name another process here."
            )
            return
        if row.usage is None:
            self.shell.notify(f"No signal: pid {process.pid} is shown only as a parent, and is not followed.")
            return
        ask_signal(self.shell, str(process.pid), node=node, pid=process.pid, start_ticks=process.start_ticks)


def _text(
    title: str,
    help: str,
    width: int,
    value: Callable[[ProcessInfo], str | None],
    optional: int,
    grow: int = 0,
) -> Column[ProcessRow]:
    def order(row: ProcessRow) -> str | None:
        return value(row.process) or None

    return Column(title, help, width, lambda row, _: order(row) or "", order, True, grow, optional)


def _measure(
    title: str,
    help: str,
    width: int,
    value: Callable[[ProcessRow], float | None],
    worded: Callable[[float | None], str],
    optional: int = 0,
) -> Column[ProcessRow]:
    def cell(row: ProcessRow, _: int) -> str:
        applies = row.gpus if title.startswith("GPU") else row.usage
        return worded(value(row)) if applies else ""

    return Column(title, help, width, cell, value, optional=optional)


def _pid(row: ProcessRow, _: int) -> Line:
    return [(f"{'' if row.process.resolved else '?'}{row.process.pid}", "plain" if row.usage else "dim")]


def _state(row: ProcessRow, _: int) -> Line:
    if row.usage is None:
        return []
    return [(state_name(row.usage), "warning" if row.usage.state in ("D", "T", "t") else "plain")]


def _identity(row: ProcessRow) -> tuple[int, int]:
    return row.process.pid, row.process.start_ticks


def _searchable(row: ProcessRow) -> str:
    process = row.process
    words = (str(process.pid), f"user:{process.user}", process.job, process.slurm_job, process.container)
    return " ".join(filter(None, (*words, *process.command)))
