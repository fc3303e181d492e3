"""The Kernels pane: each launch shape's time, beside the SMs that its grid can cover and those measured."""

from collections.abc import Sequence

from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import known, numbered, percent, plural
from nvtop_py.kernels.columns import LIVE_COLUMNS, gpu_column
from nvtop_py.kernels.history import KERNEL, SAMPLED_WINDOW_S
from nvtop_py.kernels.rows import KernelRow, grid_bounds, kernel_rows, unseen_remark
from nvtop_py.model.kernels import TRACE_PAUSED, TRACE_SAMPLED, TRACE_TAKEN
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.model.requests import Attach, request_name
from nvtop_py.widgets.base.pane import Copy, Key, Pane, Scene, Shell
from nvtop_py.widgets.base.table import ScrolledTable
from nvtop_py.widgets.base.text import Line, joined, sentence, wrapped
from nvtop_py.widgets.base.viewport import Viewport
from nvtop_py.widgets.panes.kernels.detail import describe
from nvtop_py.widgets.panes.kernels.profiler_commands import ncu_command, nsys_command

OVERVIEW_ROWS = 12
DETAIL_FROM_HEIGHT = 14
ATTACH_HINT = "To attach to a running process (experimental), press p, then a"
GRAPH_HINT = {
    False: "times inside graphs need --trace-kernels",
    True: "times inside graphs: --trace-kernels, or p then a",
}


class KernelsPane(Pane):
    name = "Kernels"
    hotkey = "3"
    part = "kernels"
    copies = True

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self._indices: dict[str | None, int] = {}
        self._table = ScrolledTable(
            shell, (gpu_column(self._indices), *LIVE_COLUMNS), _identity, self._searchable
        )
        self._live = False
        self._rows: list[KernelRow] = []
        self._whole_run = False
        self._seconds = WINDOW_S

    def release(self) -> None:
        del self._node

    def update(self, scene: Scene) -> None:
        self._node, self._live = scene.node, scene.live
        self._indices.clear()
        self._indices.update({gpu.uuid: gpu.index for gpu in scene.node.gpus.layout.gpus})
        self._refill()

    def _refill(self) -> None:
        history = self._node.kernels
        # Earlier versions estimated the calls too, which takes longer to settle.
        is_rough = TRACE_SAMPLED in history.states and not all(it.exact_calls for it in history.layout.traces)
        self._seconds = SAMPLED_WINDOW_S if is_rough else WINDOW_S
        whole_run = self._whole_run and self.zoomed
        most = None if self.zoomed else OVERVIEW_ROWS * len(history.layout.traces)
        rows = kernel_rows(history, None, None if whole_run else self._seconds, most)
        # With --gpus, the others' kernels are left out.
        self._rows = [row for row in rows if row.gpu_uuid in self._indices] if self._indices else rows
        self._table.fill(self._rows if self.zoomed else _one_of_each(self._rows))
        self.empty = None if self._rows else sentence(self._why_empty(self._node))

    def _why_empty(self, node: Node) -> str:
        history = node.kernels
        if unseen := unseen_remark(node):
            return unseen
        if not history.layout.traces or TRACE_TAKEN in history.states or TRACE_PAUSED in history.states:
            note = history.layout.note or "no kernels have been reported yet"
            return f"{note}. {ATTACH_HINT}" if self._live and _can_attach(node) else note
        later = "; t shows the whole run" if self.zoomed else ""
        return f"no kernel ran in the last {self._seconds:g} s{later}"

    def draw(self, width: int, height: int) -> list[Line]:
        row = self._table.current
        if not self.zoomed or height < DETAIL_FROM_HEIGHT:
            return self._table.draw(width, height, self.zoomed)
        note = self._node.kernels.layout.note
        below = wrapped(note, width, "warning")[:2] if note else []
        if row:
            below += [[("─" * width, "border")], *describe(row), self._beside_measured(self._node, row)]
        lines = self._table.draw(width, height - len(below), True)
        return [*lines, *[[]] * (height - len(below) - len(lines)), *below]

    def _beside_measured(self, node: Node, row: KernelRow) -> Line:
        gpus = node.gpus.layout.gpus
        index = next((index for index, gpu in enumerate(gpus) if gpu.uuid == row.gpu_uuid), None)
        if index is None:
            return []
        bound_pct = grid_bounds(node).sm_active_pct[index]
        means = {
            gauge: node.gpus.mean(gauge)[index] for gauge in ("busy_pct", "sm_active_pct", "sm_occupancy_pct")
        }
        return joined(
            [
                [
                    (f"GPU {gpus[index].index} now", "heading"),
                    (f"  busy {percent(means['busy_pct'])}", "plain"),
                ],
                f"grids allow {percent(bound_pct)} of SMs",
                [("SMs active ", "plain"), (percent(means["sm_active_pct"]), "strong")],
                f"occupancy {percent(means['sm_occupancy_pct'])}",
            ]
        )

    def wanted_height(self, width: int) -> int:
        return 1 + min(len(self._table.rows), OVERVIEW_ROWS)

    def title(self) -> str | Line:
        span = "whole run" if self._whole_run and self.zoomed else f"last {self._seconds:g} s"
        sampled: Line = [("~ sampled", "dim")] if any(row.sampled for row in self._rows) else []
        return joined([span, sampled])

    def caption(self) -> str | Line:
        history = self._node.kernels
        dropped = ""
        if launches := int(history.unlisted[:, 0].sum()):
            total_s = known(history.totals_s()[:, KERNEL].sum())
            share_pct = 100 * history.unlisted[:, 1].sum() / total_s if total_s else None
            dropped = (
                f"{plural(launches, 'launch', 'launches')} not listed, {percent(share_pct)} of kernel time"
            )
        taken = [
            trace.pid
            for trace, state in zip(history.layout.traces, history.states, strict=True)
            if state == TRACE_TAKEN
        ]
        warning = (
            f"another tool has taken over {numbered('pid', taken)}" if taken else unseen_remark(self._node)
        )
        if not warning and history.layout.note and not self.zoomed and history.layout.traces:
            warning = "not every process reports"
        merged = len(self._rows) > len(self._table.rows)
        return joined(
            [
                [(warning, "warning")] if warning else "",
                GRAPH_HINT[self._live] if any(row.is_graph for row in self._rows) else "",
                dropped,
                self._table.remark() if self.zoomed else "press 3 to see them by process" if merged else "",
            ]
        )

    def keys(self) -> Sequence[Key]:
        return [
            Key("enter", "details", "the whole name, with ncu and nsys command lines", self._show_commands),
            Key("t", "now/run", "switch between the last seconds and the whole run", self._switch_span),
            *self._table.keys(),
        ]

    def terms(self) -> Sequence[tuple[str, str]]:
        return [
            *self._table.terms(),
            ("~", "an estimate: the probe counts every launch, and times some of them"),
            ("graph:", "launched by a CUDA graph, whose own row has its time"),
            ("▶", "a call that has run for over a second and has not ended"),
        ]

    def viewport(self) -> Viewport | None:
        return self._table

    def click(self, x: int, y: int) -> None:
        self._table.click(x, y)

    def _switch_span(self) -> None:
        self._whole_run = not self._whole_run
        self._refill()

    def _process(self, row: KernelRow) -> ProcessInfo | None:
        usage = self._node.processes.usage(row.pid or 0)
        return usage.process if usage else None

    def copy(self) -> Copy | None:
        row = self._table.current
        if row is None or row.is_graph:
            return None
        return Copy("the ncu command for this kernel", ncu_command(row, self._process(row)))

    def _show_commands(self) -> None:
        row = self._table.current
        if row is None:
            return
        if row.is_graph:
            self.shell.show(row.name, f"Its kernels are the rows marked `graph:`. The {GRAPH_HINT[False]}.")
            return
        process = self._process(row)
        paragraphs = [
            row.full_name,
            f"One launch of this kernel, in Nsight Compute:\n{ncu_command(row, process)}",
            f"The whole job, in Nsight Systems:\n{nsys_command(row, process)}",
            "Do not combine these with `--trace-kernels`: a process takes one tracing tool at a time.",
        ]
        if row.nccl:
            paragraphs.append("Nsight Compute replays a kernel, and a replayed collective waits for good.")
        self.shell.show(f"A kernel of {row.program}", "\n\n".join(paragraphs))

    def _searchable(self, row: KernelRow) -> str:
        gpu = self._indices.get(row.gpu_uuid)
        return f"{row.full_name} {row.program} pid {row.pid} rank {row.rank} gpu {gpu}"


def _can_attach(node: Node) -> bool:
    """Tells whether its collector can, and some process on a GPU was started without a CUDA tool."""
    takes_requests = node.hello is not None and request_name(Attach) in node.hello.requests
    return takes_requests and any(
        it.gpus_held and it.cuda_probe == "absent" for it in node.processes.by_pid.values()
    )


def _identity(row: KernelRow) -> tuple[object, ...]:
    return row.pid, row.gpu_uuid, *_shape(row)


def _shape(row: KernelRow) -> tuple[object, ...]:
    return row.full_name, row.grid, row.block, row.registers, row.dynamic_shared_bytes, row.in_graph


def _one_of_each(rows: Sequence[KernelRow]) -> list[KernelRow]:
    """Ranks run the same kernels, so the overview shows each shape once, where it takes longest."""
    first: dict[object, KernelRow] = {}
    for row in rows:
        first.setdefault(_shape(row), row)
    return list(first.values())
