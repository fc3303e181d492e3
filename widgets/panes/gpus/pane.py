"""The GPUs pane: busy beside real SM activity, and zoomed, one GPU's history and details."""

from collections.abc import Sequence

from nvtop_py.core.finding import Finding
from nvtop_py.core.wording import DASH, plural
from nvtop_py.gpus.columns import short_name
from nvtop_py.gpus.rows import gpu_rows
from nvtop_py.widgets.base.pane import Key, Pane, Scene, Shell
from nvtop_py.widgets.base.table import ScrolledTable
from nvtop_py.widgets.base.text import Line, Role, fit, joined, selected, wrapped
from nvtop_py.widgets.base.viewport import Viewport
from nvtop_py.widgets.panes.gpus.across import gpus_across
from nvtop_py.widgets.panes.gpus.columns import COLUMNS, Shown, columns_for
from nvtop_py.widgets.panes.gpus.detail import UNKNOWN_LABEL, facts, host_facts
from nvtop_py.widgets.panes.gpus.graphs import LOWEST, graphs, series_of

RECENT_TICKS = 50
LABEL_CELLS = 9
TWO_COLUMNS_FROM = 160


def _flagged(findings: Sequence[Finding], host: str) -> dict[int, Role]:
    """Findings come worst first, so the worst is the last to be written."""
    return {
        index: finding.severity
        for finding in reversed(findings)
        if finding.host == host and finding.severity != "info" and finding.hardware == "gpu"
        for index in finding.gpus
    }


class GpusPane(Pane):
    name = "GPUs"
    hotkey = "2"
    part = "gpus"
    weight = 3

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self._table: ScrolledTable[Shown] = ScrolledTable(shell, [], lambda gpu: gpu.info.uuid)
        self._gpus: list[Shown] = []
        self._graph_page = 0
        self._table_lines = 0
        self._remark = ""

    def release(self) -> None:
        del self._node

    def update(self, scene: Scene) -> None:
        self._node = node = scene.node
        layout, rows = node.gpus.layout, gpu_rows(node)
        self.empty = None if rows else layout.note or "Waiting for the first sample."
        measured = any(row.sm_active_source in ("gpm", "dcgm") for row in rows)
        recent = (node.gpus.last("sm_active_pct" if measured else "busy_pct", RECENT_TICKS) / 100).T.tolist()
        flagged = _flagged(scene.findings, node.name)
        self._gpus = [
            Shown(index, info, row, recent[index], flagged.get(row.index))
            for index, (info, row) in enumerate(zip(layout.gpus, rows, strict=True))
        ]
        self._table.columns = columns_for(self._gpus)
        self._table.fill(self._gpus)

    @property
    def selected(self) -> Shown | None:
        return self._table.current

    def wanted_height(self, width: int) -> int:
        return len(self._gpus) + 1

    def draw(self, width: int, height: int) -> list[Line]:
        if not self.zoomed and height <= len(self._gpus):
            self._remark, self._table_lines = "in per cent", 0
            return gpus_across(self._gpus, width, height)
        self._table_lines = min(len(self._gpus) + 1, max(height // 2, 2)) if self.zoomed else height
        lines = self._rows(width)
        self._remark = self._table.remark()
        if self.zoomed and (gpu := self._table.current):
            lines += self._chosen(gpu, width, height - len(lines))
        return lines

    def _rows(self, width: int) -> list[Line]:
        cursor = self.zoomed and len(self._gpus) > 1
        lines = self._table.draw(width, self._table_lines, cursor)
        for line, gpu in enumerate(self._table.rows[self._table.top :][: len(lines) - 1], 1):
            if gpu.row.error:
                lost = fit([(f"{f'✕{gpu.row.index}':>3}  {gpu.row.error}", "critical")], width)
                lines[line] = selected(lost) if cursor and gpu is self._table.current else lost
        return lines

    def _chosen(self, gpu: Shown, width: int, height: int) -> list[Line]:
        """Draws a rule with the GPU's name, its graphs, and as many details as leave room for those."""
        details = self._details(gpu, width)
        series = list(series_of(self._node, gpu))
        room = max(height - 1 - LOWEST * bool(series), 0)
        heading = f"GPU {gpu.row.index} · {short_name(gpu.row.name)}"
        more = " enter: all details " if len(details) > room else ""
        rule: Line = [("── ", "border"), (heading, "strong"), (" ", "plain")]
        rule += [("─" * max(width - 4 - len(heading) - len(more), 0), "border"), (more, "dim")]
        details = details[:room]
        spare = height - 1 - len(details)
        gap: list[Line] = [[]] if spare > 2 * LOWEST else []
        drawn = graphs(series, self._graph_page, width, spare - len(gap), self._node.interval_s)
        return [rule, *details, *gap, *drawn][:height]

    def _details(self, gpu: Shown, width: int) -> list[Line]:
        columns = 2 if width >= TWO_COLUMNS_FROM else 1
        cells = width // columns
        lines: list[Line] = []
        for label, text in facts(self._node, gpu):
            role: Role = "critical" if label == "lost" else "dim" if label in (UNKNOWN_LABEL, "") else "plain"
            for index, piece in enumerate(wrapped(text, cells - LABEL_CELLS, role)):
                lines.append([*fit([("" if index else label, "heading")], LABEL_CELLS), *piece])
        down = -(-len(lines) // columns)
        return [[span for part in lines[row::down] for span in fit(part, cells)] for row in range(down)]

    def title(self) -> str | Line:
        return host_facts(self._node, self.zoomed)

    def caption(self) -> str | Line:
        hidden = self._node.gpus.layout.hidden
        sources = {gpu.row.sm_active_source for gpu in self._gpus if not gpu.row.error}
        lacking = sources == {None} and any("sm_active_pct" in gpu.info.missing for gpu in self._gpus)
        return joined(
            [
                f"{plural(hidden, 'more GPU')} not visible" if hidden else "",
                "MIG mode" if any(gpu.info.mig for gpu in self._gpus) else "",
                "≤ at most, going by the grids" if "bound" in sources else "",
                "SMs from DCGM" if "dcgm" in sources else "",
                f"SM activity unknown (press {'enter' if self.zoomed else self.hotkey})" if lacking else "",
                self._remark,
            ]
        )

    def keys(self) -> Sequence[Key]:
        keys = [
            *self._table.keys(),
            Key(
                "enter",
                "details",
                "everything about the selected GPU, and the reason for each dash",
                self._show,
            ),
            Key("g", "graphs", "the next page of graphs", self._next_graphs),
            Key("d", "DCGM", "before Hopper, read SM activity from DCGM or stop", self.shell.toggle_dcgm),
        ]
        return () if self.empty else keys

    def _show(self) -> None:
        if gpu := self._table.current:
            text = "\n".join(f"{label:{LABEL_CELLS}}{text}" for label, text in facts(self._node, gpu))
            self.shell.show(f"GPU {gpu.row.index}", text)

    def _next_graphs(self) -> None:
        self._graph_page += 1

    def terms(self) -> Sequence[tuple[str, str]]:
        return [
            *((column.title, column.help) for column in COLUMNS),
            ("✕", "the GPU is lost, or does not answer"),
            (DASH, "not measured; enter gives the reason"),
        ]

    def viewport(self) -> Viewport | None:
        return self._table if self._table_lines else None

    def click(self, x: int, y: int) -> None:
        if y < self._table_lines:
            self._table.click(x, y)
