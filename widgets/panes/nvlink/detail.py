"""Everything about one link."""

from nvtop_py.core.wording import DASH, duration, known, rate, volume
from nvtop_py.links.history import NodeLinks
from nvtop_py.links.rows import LinkState, gpu_remarks, peer_name
from nvtop_py.model.gpus import LINK_ERRORS
from nvtop_py.widgets.base.text import Line, fit, graph, joined, wrapped

MAX_GRAPH_ROWS = 20


def idle_for(links: NodeLinks, active_s: float) -> str:
    """`active_s` is when traffic was last seen; NaN for never."""
    if known(active_s) is None:
        return f"idle for ≥{duration(links.now_s)}"
    return f"idle for {duration(links.now_s - active_s)}"


def _errors(links: NodeLinks, index: int) -> str:
    counts = zip(LINK_ERRORS, links.errors[index], links.new_errors[index], strict=True)
    parts = [f"{kind} {n:,}" + (f" (+{new:,})" if new else "") for kind, n, new in counts if n >= 0]
    return ", ".join(parts) or f"{DASH} (the driver gives no counts)"


def _graphs(links: NodeLinks, index: int, width: int, height: int) -> list[Line]:
    cells = (width - 2) // 2
    history = links.rates.last(cells)[:, index]
    full = known(links.capacities[index]) or max(known(links.peaks[index].max()) or 1, 1)
    halves = [
        [fit([(f"{name} · scale 0-{rate(full)}", "dim")], cells), *graph(shares, cells, height - 1)]
        for name, shares in (("sent", history[:, 0] / full), ("received", history[:, 1] / full))
    ]
    return [[*left, ("  ", "plain"), *right] for left, right in zip(*halves, strict=True)]


def link_detail(links: NodeLinks, index: int, state: LinkState, width: int, height: int) -> list[Line]:
    gpu = links.layout.gpus[links.gpu_of[index]]
    link = gpu.links[index - links.span(links.gpu_of[index]).start]
    now, peak, total = links.mean()[index], links.peaks[index], links.totals()[index]
    about = [
        f"to {peer_name(links.layout, link) or DASH}",
        f"NVLink {link.version or DASH}",
        f"{rate(link.capacity_bytes_per_s)} each way",
        idle_for(links, links.active_s[index]) if state == "idle" else state,
    ]
    lines = [joined([[(f"GPU {gpu.index} link {link.id}", "strong")], *about])]
    for side, name in enumerate(("sent", "received")):
        figures = f"{rate(now[side]):>10} now {rate(peak[side]):>11} peak {volume(total[side]):>10} in all"
        lines.append([(f"{name:9}", "heading"), (figures, "plain")])
    lines.append([("errors    ", "heading"), (_errors(links, index), "plain")])
    lines += wrapped(remark, width, "dim") if (remark := gpu_remarks([gpu])) else []
    rows = min(height - len(lines), MAX_GRAPH_ROWS)
    return lines + (_graphs(links, index, width, rows) if rows >= 2 and known(peak[0]) is not None else [])
