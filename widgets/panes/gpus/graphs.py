"""The history of one GPU and of its host, as a grid of graphs."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Floats
from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import HISTORY_TICKS
from nvtop_py.core.wording import duration, memory, number, percent, rate
from nvtop_py.widgets.base.text import Line, Role, beside, graph, joined, width_of
from nvtop_py.widgets.panes.gpus.columns import Shown

GAP = 3
NARROWEST = 36
LOWEST = 4  # a title and three lines
TALLEST = 20  # beyond which two rows of wider graphs say more


class Graph(Struct, frozen=True):
    title: str
    values: Floats
    top: float | None  # None scales it to its own peak
    worded: Callable[[float], str]
    role: Role


def series_of(node: Node, gpu: Shown) -> Iterator[Graph]:
    """Yields the graphs of which anything is known, what matters most first. Each costs a look-up."""
    return (series for series in _gpu_series(node, gpu) if _any_known(series.values))


def _gpu_series(node: Node, gpu: Shown) -> Iterator[Graph]:
    info = gpu.info
    own = node.gpus.past_of(gpu.column).__getitem__

    def both_ways(link: str) -> Floats:
        return own(f"{link}_tx_bytes_per_s") + own(f"{link}_rx_bytes_per_s")

    yield Graph("busy", own("busy_pct"), 100, percent, "accent")
    yield Graph("SMs active", own("sm_active_pct"), 100, percent, "good")
    yield Graph("memory", own("memory_used_bytes"), info.memory_bytes, memory, "transfer")
    yield Graph("power", own("power_w"), info.power_limit_w, partial(number, unit=" W"), "wait")
    yield Graph("tensor", own("tensor_pct"), 100, percent, "good")
    yield Graph("memory bandwidth", own("memory_bandwidth_pct"), 100, percent, "transfer")
    yield Graph("PCIe, sampled" if info.pcie_sampled else "PCIe", both_ways("pcie"), None, rate, "transfer")
    yield Graph("C2C", both_ways("c2c"), None, rate, "transfer")
    yield Graph("temperature", own("temperature_c"), 100, partial(number, unit=" °C"), "wait")
    yield from _host_use(node)
    yield Graph("SM clock", own("sm_clock_mhz"), info.max_sm_clock_mhz, partial(number, unit=" MHz"), "wait")
    yield Graph("occupancy", own("sm_occupancy_pct"), 100, percent, "good")
    yield Graph("memory busy", own("memory_busy_pct"), 100, percent, "transfer")
    yield Graph("FP64", own("fp64_pct"), 100, percent, "good")
    yield Graph("FP32", own("fp32_pct"), 100, percent, "good")


def host_series(node: Node) -> list[Graph]:
    """Lists the graphs of a node without GPUs."""
    every = _host_use(node)
    for kind, title in (("infiniband", "InfiniBand"), ("ethernet", "Ethernet")):
        sent, received = (node.host.last(f"{kind}_{way}_bytes_per_s", HISTORY_TICKS) for way in ("tx", "rx"))
        every.append(Graph(title, sent + received, None, rate, "good"))
    return [series for series in every if _any_known(series.values)]


def _host_use(node: Node) -> list[Graph]:
    cpu_pct, used_bytes = (node.host.last(gauge, HISTORY_TICKS) for gauge in ("cpu_pct", "memory_used_bytes"))
    return [
        Graph("host CPU", cpu_pct, 100, percent, "accent"),
        Graph("host memory", used_bytes, node.host.layout.memory_bytes, memory, "transfer"),
    ]


def _any_known(values: Floats) -> bool:
    return bool(len(values) and (values[-1] == values[-1] or not np.isnan(values).all()))


def _drawn(series: Graph, width: int, height: int, interval_s: float | None) -> list[Line]:
    """All graphs span the same time, so only the first gets `interval_s` and names it."""
    values = series.values[-width:]
    top = series.top or float(np.nanmax(values, initial=1e6))
    title: Line = [(f"{series.title} ", "heading"), (series.worded(float(values[-1])), "strong")]
    axis = f"0-{series.worded(top)}"
    span = f" · last {duration(width * interval_s)}" if interval_s else ""
    scales = (f" scale {axis}{span}", f" {axis}{span}", f" {axis}")
    scale = next((text for text in scales if len(text) <= width - width_of(title)), "")
    lines = graph(values / top, width, height - 1, series.role)
    return [beside(title, [(scale, "dim")], width), *lines]


def graphs(every: list[Graph], page: int, width: int, height: int, interval_s: float) -> list[Line]:
    """Draws as many as fit, a page at a time, in `height` lines or fewer."""
    if not every or height < 2:
        return []
    across = min(max((width + GAP) // (NARROWEST + GAP), 1), 4, len(every))
    needed = max(-(-len(every) // across), min(-(-height // TALLEST), 2, len(every)))
    down = min(max(height // (LOWEST + 1), 1), needed, 3)
    across = min(across, -(-len(every) // down))  # two by two, rather than three and one
    first = page % -(-len(every) // (across * down)) * across * down
    apart = height >= down * (LOWEST + 3)  # there is room for an empty line between rows
    cell_width, cell_height = (width + GAP) // across - GAP, (height + apart) // down - apart
    lines: list[Line] = []
    for start in range(first, min(first + across * down, len(every)), across):
        cells = [
            _drawn(series, cell_width, cell_height, interval_s if series is every[first] else None)
            for series in every[start : start + across]
        ]
        if apart and start > first:
            lines.append([])
        lines += [joined(parts, " " * GAP) for parts in zip(*cells, strict=True)]
    return lines
