"""The NVLink pane: every link of every GPU, beside the other ways that data can take."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain, compress

import numpy as np

from nvtop_py.core.arrays import Floats
from nvtop_py.core.snapshot import Node
from nvtop_py.core.wording import duration, known, numbered, rate
from nvtop_py.links.detours import detour_of
from nvtop_py.links.history import NodeLinks
from nvtop_py.links.rows import LinkState, gpu_remarks, link_paths, link_states
from nvtop_py.model.host import Network
from nvtop_py.widgets.base.pane import Key, Pane, Scene, Shell
from nvtop_py.widgets.base.text import Line, fit, joined, line_of, sparkline, wrapped
from nvtop_py.widgets.base.viewport import Viewport
from nvtop_py.widgets.panes.nvlink import grid as link_grid
from nvtop_py.widgets.panes.nvlink.detail import idle_for, link_detail
from nvtop_py.widgets.panes.nvlink.grid import GLYPHS, STEPS, figure
from nvtop_py.widgets.panes.nvlink.topology import topology

DIRECTIONS = {"sent/received": [0, 1], "sent": [0], "received": [1]}
LABEL_WIDTH, SUM_WIDTH, HISTORY_WIDTH, DETAIL_ROWS = 3, 7, 16, 5
NETWORKS: dict[Network, str] = {"infiniband": "IB", "ethernet": "Eth"}
TERMS = (
    (
        "▁ to █",
        "an active link, by its share of capacity; of a pair, the left is sent and the right received",
    ),
    ("·", "idle: up, with under 1 MB/s of payload (5 MB/s where only raw bytes are counted)"),
    ("z", "asleep: up, but saving power until there is traffic"),
    ("✕", "down: this machine should have it up"),
    ("○", "unused: not wired on this machine, or turned off by MIG"),
    ("–", "unmeasured: up, but the driver has no counter for it"),
    ("tx, rx", "sent and received, summed over the GPU's links"),
    ("PCIe, C2C", "GB/s sent plus received on the GPU's PCIe bus, and on its link to a Grace CPU"),
    ("each way", "what the busiest of a job's GPUs exchanges by other ways than its links"),
    ("IB, Eth", "sent plus received by all of the node's InfiniBand, and Ethernet, adapters"),
    ("history", "what the GPU's links carried at each tick, as a share of their capacity"),
)


def _why_empty(links: NodeLinks, states: Sequence[LinkState]) -> str | None:
    layout = links.layout
    if not layout.gpus:
        return layout.note or "There are no GPUs."
    if any(state != "unused" for state in states):
        return None
    return gpu_remarks(layout.gpus) or "No GPU here has NVLink."


class NvlinkPane(Pane):
    name = "NVLink"
    hotkey = "1"
    part = "gpus"
    weight = 8

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self._direction = next(iter(DIRECTIONS))
        self._raw = self._totals = self._topology = False
        self._marks: dict[tuple[str, int, bool], Floats] = {}  # by UUID, link id (-1: the GPU) and rawness
        self._marked_s: dict[tuple[str, bool], float] = {}  # when they were read, by node and rawness
        self._gpu = self._column = 0
        self._view = Viewport(self._move_with_wheel)  # of the GPUs
        self._form = link_grid.form_of(1, 1)
        self._lines_per_gpu = 1
        self._shown = 0

    def release(self) -> None:
        del self._node, self._links

    def update(self, scene: Scene) -> None:
        self._node: Node = scene.node
        links = self._links = scene.node.links
        self._states = link_states(links)
        self.empty = _why_empty(links, self._states)
        if self.empty:
            return
        if self._marked_s.get((scene.node.name, False), 0) > links.now_s:  # a seek went back before the mark
            self._marks, self._marked_s = {}, {}
        self._ids = sorted({link for _, link in links.keys})
        self._gpu = min(self._gpu, len(links.layout.gpus) - 1)
        self._column = min(self._column, len(self._ids) - 1)
        self._values, self._sums = self._measure(links)
        largest = known(np.fmax.reduce(self._values, axis=None)) or 0
        self._unit, self._scale = "GB/s", 1e9
        if self._totals:
            leading = largest or known(np.fmax.reduce(self._sums, axis=None)) or 0
            power = min(max(int(math.log10(max(leading, 1)) // 3), 2), 5)
            self._unit, self._scale = ("MB", "GB", "TB", "PB")[power - 2], 1000.0**power
        self._largest = largest / self._scale
        self._capacities: list[float] = links.capacities.tolist()
        self._avoiding = [
            finding
            for finding in scene.findings
            if finding.id in ("nvlink-unused", "nvlink-bypassed") and finding.host == scene.node.name
        ]

    def _measure(self, links: NodeLinks) -> tuple[Floats, Floats]:
        """Returns bytes, or bytes a second, for each link and for each GPU."""
        if not self._totals:
            if self._raw:
                return links.raw_rates, links.per_gpu(links.raw_rates)
            return links.mean(), links.gpu_mean()

        def since_mark(keys: Sequence[tuple[str, int]], totals: Floats) -> Floats:
            marked: Floats = np.array([self._marks.get((*key, self._raw), (0, 0)) for key in keys])
            # Raw counts come seconds apart, and until the next nothing is known.
            return totals - marked if self._span_s() or not self._raw else totals * np.nan

        return since_mark(links.keys, links.totals(self._raw)), since_mark(*self._gpu_totals(self._raw))

    def _span_s(self) -> float:
        """Returns the time that the totals cover."""
        read_s = self._links.raw_read_s if self._raw else self._links.now_s
        return read_s - self._marked_s.get((self._node.name, self._raw), 0)

    def _gpu_totals(self, raw: bool) -> tuple[list[tuple[str, int]], Floats]:
        links = self._links
        totals = links.per_gpu(links.totals(raw)) if raw else links.gpu_totals()
        return [(gpu.uuid, -1) for gpu in links.layout.gpus], totals

    def _set_mark(self) -> None:
        for raw, read_s in ((False, self._links.now_s), (True, self._links.raw_read_s)):
            self._marked_s[self._node.name, raw] = read_s
            for keys, totals in ((self._links.keys, self._links.totals(raw)), self._gpu_totals(raw)):
                self._marks.update(zip(((*key, raw) for key in keys), np.nan_to_num(totals), strict=True))
        self._totals = True

    def _figures(self, sides: list[int]) -> tuple[list[list[float]], list[list[int]]]:
        """Returns the value to show for those sides of each link, and its step on the scale."""
        values, capacities = self._values[:, sides] / self._scale, self._links.capacities / self._scale
        full = np.where((capacities > 0) & (not self._totals), capacities, self._largest or 1)
        steps = np.fmin(np.fmax(values / full[:, None] * STEPS, 0), STEPS - 1)
        return values.tolist(), steps.astype(int).tolist()

    def _row(self, gpu: int, values: list[list[float]], steps: list[list[int]]) -> Line:
        links, span, form = self._links, self._links.span(gpu), self._form
        cells = dict.fromkeys(self._ids, line_of(" " * form.width))
        for (_, link), state, shown, own_steps in zip(
            links.keys[span], self._states[span], values[span], steps[span], strict=True
        ):
            if shown[0] != shown[0] and state in ("active", "idle", "asleep"):
                state = "asleep" if state == "asleep" else "unmeasured"
            elif self._totals and state in ("active", "idle", "asleep"):
                state = "active" if max(shown) > 0 else "idle" if state == "active" else state
            elif self._raw and state == "idle" and max(shown) > 0:
                state = "active"
            cells[link] = link_grid.cell(state, shown, own_steps, form)
        if self.zoomed and gpu == self._gpu:
            cells[self._ids[self._column]] = link_grid.with_cursor(cells[self._ids[self._column]])
        return list(chain.from_iterable(cells.values()))

    def _other_buses(self) -> dict[str, list[float]]:
        names = {"PCIe": "pcie"} | ({"C2C": "c2c"} if any(gpu.c2c for gpu in self._links.layout.gpus) else {})
        mean = self._node.gpus.mean
        return {
            title: ((mean(f"{bus}_tx_bytes_per_s") + mean(f"{bus}_rx_bytes_per_s")) / 1e9).tolist()
            for title, bus in names.items()
        }

    def _history(self, gpu: int, rates: Floats, width: int) -> Line:
        links, span = self._links, self._links.span(gpu)
        states = set(self._states[span])
        if "idle" in states and "active" not in states:
            return fit([(idle_for(links, np.fmax.reduce(links.active_s[span])), "warning")], width)
        wired = [state != "unused" for state in self._states[span]]
        capacity = known(sum(compress(self._capacities[span], wired)))
        full = capacity or known(np.fmax.reduce(rates, axis=None)) or 1
        return sparkline((rates[:, gpu] / full).tolist(), width)

    def wanted_height(self, width: int) -> int:
        return len(self._links.layout.gpus) + 1 + len(self._notes(width)[:1])

    def _notes(self, width: int) -> list[Line]:
        gpus, lines = self._links.layout.gpus, []
        for finding in self._avoiding:
            columns = [column for column, gpu in enumerate(gpus) if gpu.index in finding.gpus]
            if columns and (detour := detour_of(self._node, columns)):
                text = f"{numbered('GPU', finding.gpus)}: {detour.text}"
                lines += wrapped(text, width, "warning" if detour.is_much else "dim")
        remarks = gpu_remarks(gpus)
        return lines + wrapped(remarks, width, "dim") if remarks else lines

    def draw(self, width: int, height: int) -> list[Line]:
        if self._topology:
            self._shown = min(max(height - 1, 1), len(self._links.layout.gpus))
            self._paths = link_paths(self._links)
            return topology(self._links, self._paths, width)
        if not self.zoomed:
            return self._grid(width, height) + self._notes(width)
        lines = self._grid(width, max(height - DETAIL_ROWS, 2))
        if self._avoiding and len(lines) + DETAIL_ROWS < height:
            lines += self._notes(width)[:1]
        key = self._links.layout.gpus[self._gpu].uuid, self._ids[self._column]
        if key not in self._links.keys:
            return [*lines, [], *self._notes(width)]
        index = self._links.keys.index(key)
        detail = link_detail(self._links, index, self._states[index], width, height - len(lines) - 1)
        return [*lines, [], *detail]

    def _grid(self, width: int, height: int) -> list[Line]:
        gpus, sides, buses = self._links.layout.gpus, DIRECTIONS[self._direction], self._other_buses()
        room = width - LABEL_WIDTH - SUM_WIDTH * (2 + len(buses))
        self._form = link_grid.best_form(len(self._ids), len(sides), room, self._largest)
        # Where the two directions do not fit side by side as numbers, they may fit one below the other.
        measured = any(gpu.link_counter in ("payload", "raw") for gpu in gpus)
        stacked = self.zoomed and measured and self._form.digits < 4 and 2 * len(gpus) < height
        groups = [[side] for side in sides] if stacked else [sides]
        self._form = link_grid.best_form(len(self._ids), len(groups[0]), room, self._largest)
        self._lines_per_gpu = len(groups)
        spare = room - self._form.width * len(self._ids) - 2
        spare = spare if spare >= HISTORY_WIDTH else 0
        self._shown = min(max(height - 1, 1) // len(groups), len(gpus))
        self._view.resize(self._shown, len(gpus))
        if self.zoomed:
            self._view.reveal(self._gpu)
        top = self._view.top

        titles = "".join(title.rjust(SUM_WIDTH) for title in ("tx", "rx", *buses))
        if spare:
            titles += "  history"
        lines: list[Line] = [
            [("GPU", "heading"), *link_grid.heading(self._ids, self._form), (titles, "heading")]
        ]
        history = self._links.gpu_rates.last(spare).max(axis=2) if spare else None
        shown = [self._figures(group) for group in groups]
        sums = (self._sums / self._scale).tolist()
        warned = {gpu for finding in self._avoiding if finding.severity != "info" for gpu in finding.gpus}
        for gpu in range(top, top + self._shown):
            rows = [self._row(gpu, *each) for each in shown]
            figures = [
                "".join([figure(value, 5).rjust(SUM_WIDTH) for value in values])
                for values in (sums[gpu], [bus[gpu] for bus in buses.values()])
            ]
            line: Line = [(f"{gpus[gpu].index:3}", "critical" if gpus[gpu].error else "strong"), *rows[0]]
            line += [(figures[0], "plain"), (figures[1], "warning" if gpus[gpu].index in warned else "dim")]
            if history is not None:
                line += [("  ", "dim"), *self._history(gpu, history, spare)]
            lines.append(line)
            lines += [[(" rx", "dim"), *received] for received in rows[1:]]
        return lines

    def title(self) -> Line:
        links, host = self._links, self._node.host
        only_raw = any(gpu.link_counter == "raw" for gpu in links.layout.gpus)
        gpus = len(links.layout.gpus)
        shown: Line = [(f"{self._shown} of {gpus} GPUs", "warning")] if self._shown < gpus else []
        if self._topology:
            unit = "raw GB/s" if only_raw else "GB/s"
            return joined([shown, line_of(f"{unit} sent, from row to column", "heading")])
        raw = self._raw or only_raw
        what = f"{'raw ' if raw else ''}{self._unit} {self._direction}"
        if self._totals:
            since = "mark" if (self._node.name, False) in self._marked_s else "start"
            span = f" in the {duration(self._span_s())} since the {since}"
            what += " at the next reading" if self._raw and not self._span_s() else span
        elif capacity := known(np.fmax.reduce(links.capacities)):
            what += f" (limit {capacity / 1e9:.3g})"
        networks = [
            f"{label} {rate(host.mean(f'{kind}_tx_bytes_per_s') + host.mean(f'{kind}_rx_bytes_per_s'))}"
            for kind, label in NETWORKS.items()
            if host.has(kind)
        ]
        return joined([shown, *(line_of(text, "heading") for text in (what, *networks))])

    def caption(self) -> Line:
        if self._topology:
            switched = any(path.switched for path in self._paths.values())
            return [("sw: a switch hides the peer", "dim")] if switched else []
        present = set(self._states)
        legend: list[Line] = [
            [GLYPHS[state], (f" {state}", "dim")] for state in GLYPHS if self.zoomed or state in present
        ]
        return joined(legend, "  ")

    def terms(self) -> Sequence[tuple[str, str]]:
        return TERMS

    def keys(self) -> Sequence[Key]:
        keys: Sequence[Key] = (
            Key("d", "direction", "show sent, received or both", self._turn),
            Key("m", "mark", "set a mark, and show the totals since", self._set_mark),
            Key("c", "totals", "switch between now and the totals since the mark", self._switch("_totals")),
            Key("r", "raw", "switch between payload and raw bytes (read every 5 s)", self._switch("_raw")),
            Key("t", "topology", "switch to the GPU-to-GPU matrix", self._switch("_topology")),
            Key("left", "", "select the link before", partial(self._move, 0, -1)),
            Key("right", "", "select the next link", partial(self._move, 0, 1)),
            Key("up", "", "select the GPU above", partial(self._move, -1, 0)),
            Key("down", "", "select the GPU below", partial(self._move, 1, 0)),
        )
        if self._topology:  # the matrix has one form, and no cursor
            keys = tuple(key._replace(label="links" if key.keys == "t" else "") for key in keys)
        return () if self.empty else keys

    def _switch(self, flag: str) -> partial[None]:
        return partial(setattr, self, flag, not getattr(self, flag))

    def _turn(self) -> None:
        names = list(DIRECTIONS)
        self._direction = names[(names.index(self._direction) + 1) % len(names)]

    def _move(self, gpus: int, columns: int) -> None:
        self._gpu = (self._gpu + gpus) % len(self._links.layout.gpus)
        self._column = (self._column + columns) % len(self._ids)

    def _move_with_wheel(self, gpus: int) -> None:
        self._gpu = max(min(self._gpu + gpus, self._view.length - 1), 0)

    def viewport(self) -> Viewport | None:
        return None if self._topology else self._view

    def click(self, x: int, y: int) -> None:
        row, column = (y - 1) // self._lines_per_gpu, (x - LABEL_WIDTH) // self._form.width
        if 0 <= row < self._shown and 0 <= column < len(self._ids):
            self._gpu, self._column = self._view.top + row, column
