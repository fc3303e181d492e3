"""The GPU-to-GPU matrix, with the traffic on direct links."""

from collections.abc import Mapping

from nvtop_py.core.wording import plural
from nvtop_py.links.history import NodeLinks
from nvtop_py.links.rows import LinkPath
from nvtop_py.widgets.base.text import Line, fit, wrapped
from nvtop_py.widgets.panes.nvlink.grid import figure

SWITCH_REMARK = (
    "sw: through NVSwitch; the switch hides the traffic per peer. A link's counter does not say for which"
    " GPU its bytes are, so the last column has each GPU's total."
)


def _cell(path: LinkPath | None, roomy: bool) -> Line:
    if path is None:
        return [("○", "border")]
    if path.switched:
        return [(f"NV{path.links}·sw" if roomy else "sw", "dim")]
    bond = f"NV{path.links} " if roomy else ""
    sent = float("nan") if path.tx_bytes_per_s is None else path.tx_bytes_per_s / 1e9
    return [(bond, "dim"), (figure(sent, 4), "accent" if sent > 0 else "dim")]


def topology(links: NodeLinks, found: Mapping[tuple[int, int], LinkPath], width: int) -> list[Line]:
    gpus = links.layout.gpus
    room = (width - 11) // len(gpus)
    bond = 4 + max((len(str(path.links)) for path in found.values()), default=1)
    needed = bond + (2 if all(path.tx_bytes_per_s is None for path in found.values()) else 4)
    roomy, cells = room >= needed, max(min(room, needed + 2), 3)
    titles = "".join(str(gpu.index).rjust(cells) for gpu in gpus)
    lines: list[Line] = [[(f"GPU{titles}{'sent':>8}", "heading")]]
    for source, (gpu, sent) in enumerate(zip(gpus, links.gpu_mean()[:, 0].tolist(), strict=True)):
        line: Line = [(f"{gpu.index:3}", "strong")]
        for target in range(len(gpus)):
            line += fit(
                "" if source == target else _cell(found.get((source, target)), roomy), cells, right=True
            )
        lines.append([*line, (figure(sent / 1e9, 5).rjust(8), "plain")])
    remarks = [SWITCH_REMARK] if any(path.switched for path in found.values()) else []
    if roomy and found:
        most = max(path.links for path in found.values())
        remarks.append(f"NV{most}: the pair is joined by {plural(most, 'link')}.")
    if len(found) < len(gpus) * (len(gpus) - 1):
        remarks.append("○: no direct link; their traffic takes PCIe or other GPUs.")
    return [*lines, [], *wrapped("\n".join(remarks), width, "dim")]
