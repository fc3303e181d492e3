"""Every node at a glance, worst first: a row each, or a cell each."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import get_args

from msgspec.structs import replace

from nvtop_py.core.columns import Column, figure
from nvtop_py.core.node import NodeState
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import DASH, duration, known, number, percent, plural, rate
from nvtop_py.model.host import Network
from nvtop_py.nodes.ranking import RankedNode, node_rows
from nvtop_py.ranks.rows import job_rows
from nvtop_py.widgets.base.pane import Key, Pane, Scene, Shell
from nvtop_py.widgets.base.table import ScrolledTable
from nvtop_py.widgets.base.text import (
    Line,
    Role,
    Span,
    beside,
    fit,
    joined,
    level,
    line_of,
    selected,
    wrapped,
)
from nvtop_py.widgets.base.viewport import Viewport

_STATES: dict[NodeState, Span] = {
    "unreachable": ("✕", "critical"),
    "stale": ("?", "warning"),
    "live": ("●", "good"),
    "connecting": ("…", "dim"),
    "ended": ("·", "dim"),
}
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "busy_pct": ("busy", percent),
    "sm_active_pct": ("SMs active", percent),
    "link_bytes_per_s": ("NVLink", rate),
    "temperature_c": ("hottest GPU", lambda value: number(value, unit="°C")),
    "mpi_pct": ("MPI time", percent),
    "wait_pct": ("waiting", percent),
}
_MIN_DETAIL_LINES = 3
_LONGEST_NAME = 28


def _mark(row: RankedNode) -> Span:
    if row.node.state != "live":
        return _STATES[row.node.state]
    if row.findings:
        return "▲", "critical" if row.findings[0].severity == "critical" else "warning"
    return ("◇", "warning") if row.slow or row.differences or row.outliers else _STATES["live"]


def _remarks(row: RankedNode) -> list[Span]:
    """Lists what is wrong with a node or sets it apart, worst first."""
    node = row.node
    if node.state == "connecting":
        return [(f"connecting for {row.age_s:.0f} s", "dim")]
    if node.state != "live":
        age = f" for {duration(row.age_s)}" if node.samples and node.state != "ended" else ""
        return [(f"{node.state}{age}: {node.cause}", _STATES[node.state][1])]
    remarks: list[Span] = [
        (finding.summary, finding.severity) for finding in row.findings if finding.severity != "info"
    ]
    if row.slow:
        remarks.append(("slow as a whole: the other nodes wait for it", "warning"))
    remarks += [(difference.text, "warning") for difference in row.differences]
    for name, median in row.outliers.items():
        label, worded = _FIGURES[name]
        remarks.append(
            (f"{label} {worded(row.figures[name])}, against {worded(median)} on its peers", "warning")
        )
    return remarks


def _figure_column(name: str, title: str, meaning: str, width: int, optional: int = 0) -> Column[RankedNode]:
    def cell(row: RankedNode, _: int) -> Line:
        value = row.figures[name]
        text = _FIGURES[name][1](value)
        if name in row.outliers:
            return [(("↑" if value > row.outliers[name] else "↓") + text, "warning")]
        return [(text, "dim" if text == DASH else "plain")]

    return Column(title, meaning, width, cell, lambda row: row.figures[name], optional=optional)


def _cpu_pct(row: RankedNode) -> float | None:
    return row.node.host.mean("cpu_pct") if row.node.state == "live" else None


def _network_bytes_per_s(row: RankedNode) -> float | None:
    host = row.node.host
    rates = [host.mean(f"{network}_tx_bytes_per_s") for network in get_args(Network) if host.has(network)]
    return sum(rates) if rates and row.node.state == "live" else None


def _count_column(
    title: str, meaning: str, value: Callable[[RankedNode], int], optional: int
) -> Column[RankedNode]:
    def cell(row: RankedNode, _: int) -> str:
        return str(value(row)) if row.node.samples else DASH

    return Column(title, meaning, len(title), cell, value, optional=optional)


_NAME: Column[RankedNode] = Column(
    "  node", "the node, after a mark for its state", 6,
    lambda row, _: [_mark(row), (f" {row.node.name}", "simulated" if row.node.simulated else "plain")],
    lambda row: row.node.name, left=True,
)  # fmt: skip
_COLUMNS: tuple[Column[RankedNode], ...] = (
    _count_column("GPUs", "how many GPUs it shows", lambda row: len(row.node.gpus.layout.gpus), 4),
    _figure_column("busy_pct", "busy", "the share of time in which a kernel ran; the mean of its GPUs", 5),
    _figure_column("sm_active_pct", "SMs", "SMs active, where measured; the mean of its GPUs", 5, 2),
    _figure_column("link_bytes_per_s", "NVLink", "sent by all of its GPUs", 10, 1),
    figure("network", "sent over InfiniBand and Ethernet", 9, _network_bytes_per_s, rate, 6),
    _figure_column("temperature_c", "temp", "of its hottest GPU", 6, 5),
    figure("CPU", "the share of its cores' time in use", 4, _cpu_pct, percent, 8),
    _count_column("ranks", "how many ranks run on it", lambda row: row.ranks, 7),
    _figure_column("mpi_pct", "MPI", "its ranks' time in MPI; a slow node has the least", 5, 1),
    _figure_column("wait_pct", "waiting", "its ranks' time waiting for others", 7, 3),
    Column(
        "remarks",
        "why it is not live, its worst finding, or how it differs from its peers",
        24,
        lambda row, _: _remarks(row)[:1],
        left=True,
        grow=200,
    ),
)


def _absent_hardware(snapshot: Snapshot) -> tuple[str, ...]:
    """Returns the titles of the columns about hardware that no node has."""
    if any(gpu.links for node in snapshot.ordered for gpu in node.gpus.layout.gpus):
        return ()
    if any(node.gpus.layout.gpus for node in snapshot.ordered):
        return ("NVLink",)
    return ("GPUs", "busy", "SMs", "NVLink", "temp")


class NodesPane(Pane):
    name = "Nodes"
    hotkey = "n"

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self._table = ScrolledTable(shell, (_NAME, *_COLUMNS), lambda row: row.node.name, self._searchable)
        self._rows: list[RankedNode] = []
        self._name, self._name_width = _NAME, 4
        self._estimated = False
        self._cells = False
        self._across = 1  # cells to a line
        self._cell_width = 2
        self._cell_lines = Viewport(lambda lines: self._table.move(lines * self._across))

    @staticmethod
    def _searchable(row: RankedNode) -> str:
        return " ".join([row.node.name, row.node.state, *(text for text, _ in _remarks(row))])

    def release(self) -> None:
        self._rows = []
        self._table.fill([])

    def update(self, scene: Scene) -> None:
        self._rows = node_rows(scene.snapshot, scene.findings)
        self._estimated = any(job.estimated for job in job_rows(scene.snapshot))
        width = min(max([4, *map(len, scene.snapshot.nodes)]), _LONGEST_NAME)
        if width != self._name_width:
            self._name_width = width
            self._name = replace(_NAME, width=width + 2)
        absent = _absent_hardware(scene.snapshot)
        self._table.columns = (self._name, *(column for column in _COLUMNS if column.title not in absent))
        self._table.fill(self._rows)

    def draw(self, width: int, height: int) -> list[Line]:
        room = height - _MIN_DETAIL_LINES - 1 if height >= 10 else height
        lines = self._draw_cells(width, room) if self._cells else self._table.draw(width, room, True)
        if room == height or (row := self._table.current) is None:
            return lines
        return [*lines, [("─" * width, "border")], *self._detail(row, width, height - len(lines) - 1)]

    def _detail(self, row: RankedNode, width: int, height: int) -> list[Line]:
        """Draws in full the remarks that their column cuts. Where room is short, each gets a line."""
        layout = row.node.gpus.layout
        facts = [
            f"{len(layout.gpus)}× {layout.gpus[0].name}" if layout.gpus else (layout.note or "").rstrip("."),
            f"driver {layout.driver}" if layout.driver else "",
            f"nvtop-py {row.node.hello.version}" if row.node.hello else "",
        ]
        heading = joined(
            [line_of(row.node.name, "strong"), *(line_of(fact, "dim") for fact in facts if fact)]
        )
        remarks = _remarks(row)
        lines = [line for text, role in remarks for line in wrapped(text, width, role, hang=2)]
        if len(lines) >= height and len(remarks) > 1:
            *lines, last = ([remark] for remark in remarks[: height - 1])
            more = len(remarks) - len(lines) - 1
            lines.append(beside(last, [(f"  {more} more" if more else "", "dim")], width))
        return [heading, *lines]

    def _draw_cells(self, width: int, height: int) -> list[Line]:
        """Draws a mark for each node, with its name if all fit. A sound node's mark shows how busy it is."""
        rows, current = self._table.rows, self._table.current
        named = self._name_width + 4
        self._cell_width = next((cells for cells in (named, 2) if width // cells * height >= len(rows)), 1)
        self._across = max(width // self._cell_width, 1)
        cursor = next((index for index, row in enumerate(rows) if row is current), 0)
        self._cell_lines.resize(height, -(-len(rows) // self._across))
        self._cell_lines.reveal(cursor // self._across)
        cells = []
        for row in rows[self._cell_lines.top * self._across :][: self._across * height]:
            mark, busy = _mark(row), known(row.figures["busy_pct"] / 100)
            cell = [(level(busy), mark[1]) if mark == _STATES["live"] and busy is not None else mark]
            if self._cell_width == named:
                cell += fit(f" {row.node.name}", named - 3)
            gap: Span = (" " * min(self._cell_width - 1, 2), "plain")
            cells.append([*(selected(cell) if row is current else cell), gap])
        return [
            [span for cell in cells[first : first + self._across] for span in cell]
            for first in range(0, len(cells), self._across)
        ]

    def title(self) -> Line:
        states = Counter(row.node.state for row in self._rows)
        simulated = sum(bool(row.node.simulated) for row in self._rows)
        counts: list[tuple[int, str, Role]] = [
            *(
                (states[state], state, "plain" if state == "live" else role)
                for state, (_, role) in _STATES.items()
            ),
            (simulated, "simulated", "simulated"),
        ]
        parts: list[Line] = [[(f"{amount:,} {what}", role)] for amount, what, role in counts if amount]
        estimated = "MPI time estimated" if self._estimated else ""
        return joined([plural(len(self._rows), "node"), *parts, estimated])

    def caption(self) -> Line:
        legend = "✕ unreachable  ? stale  ▲ finding  ◇ unlike its peers"
        return joined(["" if self._cells else self._table.remark(), [(legend, "dim")]])

    def keys(self) -> Sequence[Key]:
        keys = [
            Key("enter", "open", "show this node's GPUs, links and kernels", self._open),
            Key("c", "rows" if self._cells else "cells", "a cell or a row for each node", self._switch),
        ]
        if self._cells:
            steps = {"left": -1, "right": 1, "up": -self._across, "down": self._across}
            keys += [
                Key(way, "", f"one cell {way}", partial(self._table.move, step))
                for way, step in steps.items()
            ]
        table_keys = self._table.keys()
        return [*keys, *(key for key in table_keys if all(key.keys != own.keys for own in keys))]

    def _open(self) -> None:
        if row := self._table.current:
            self.shell.open_node(row.node.name)

    def _switch(self) -> None:
        self._cells = not self._cells

    def viewport(self) -> Viewport | None:
        return self._cell_lines if self._cells else self._table

    def click(self, x: int, y: int) -> None:
        if self._cells:
            self._table.move(-len(self._rows))
            self._table.move((self._cell_lines.top + y) * self._across + x // self._cell_width)
        else:
            self._table.click(x, y)

    def terms(self) -> Sequence[tuple[str, str]]:
        return [
            *((title.strip(), meaning) for title, meaning in self._table.terms()),
            ("● … ·", "live; connecting; its job has ended"),
            ("? ✕", "stale: silent for some seconds; unreachable: silent for 15 s, or never heard"),
            ("▲", "it has a warning or a critical finding"),
            ("◇", "its GPU count, links up, driver, power limit, PCIe width or load is unlike its peers'"),
            ("↑ ↓", "far above or below the median of the nodes of its job"),
            ("▁▄█", "in cells, how busy a sound node's GPUs are"),
        ]
