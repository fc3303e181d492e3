"""Each link's state, peer and rates, and which GPUs of a node reach each other over NVLink."""

from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct

from nvtop_py.core.arrays import Floats
from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import known, numbered
from nvtop_py.gpus.rows import whole
from nvtop_py.links.history import NodeLinks
from nvtop_py.model.gpus import LINK_ASLEEP, LINK_DOWN, LINK_UNWIRED, GpuInfo, GpuLayout, LinkInfo

LinkState = Literal["active", "idle", "asleep", "down", "unused", "unmeasured"]


def peer_index(layout: GpuLayout, link: LinkInfo) -> int | None:
    """Returns the index in the layout of the GPU at the far end of a direct link."""
    if link.peer_kind != "gpu" or not link.peer_pci:
        return None
    return next((index for index, gpu in enumerate(layout.gpus) if gpu.pci == link.peer_pci), None)


def peer_name(layout: GpuLayout, link: LinkInfo) -> str | None:
    index = peer_index(layout, link)
    if index is not None:
        return f"GPU {layout.gpus[index].index}"
    names = {"gpu": f"GPU at {link.peer_pci}" if link.peer_pci else "GPU", "switch": "NVSwitch", "cpu": "CPU"}
    return names[link.peer_kind] if link.peer_kind else None


def gpu_remarks(gpus: Iterable[GpuInfo]) -> str:
    """Tells why links are missing or unmeasured, each reason once with the GPUs that it holds for."""
    indices: dict[tuple[str, bool], list[int]] = {}
    for gpu in gpus:
        if remark := gpu.error or gpu.link_note:
            indices.setdefault((remark.rstrip("."), bool(gpu.error)), []).append(gpu.index)
    # An error reads on from the GPU's name, and either kind of remark speaks of one GPU.
    return " ".join(
        f"{'Each of ' if len(own) > 1 else ''}{numbered('GPU', own)}{'' if error else ':'} {remark}."
        for (remark, error), own in indices.items()
    )


def link_states(links: NodeLinks, seconds: float = WINDOW_S) -> list[LinkState]:
    def state(wiring: str, rate: float, idle_below: float) -> LinkState:
        if wiring == LINK_DOWN:
            return "down"
        if wiring == LINK_UNWIRED:
            return "unused"
        if rate >= idle_below:  # a link that dozes between bursts is active
            return "active"
        return "asleep" if wiring == LINK_ASLEEP else "idle" if rate < idle_below else "unmeasured"

    if not links.states:
        return []
    return list(map(state, links.states, links.busier(seconds).tolist(), links.idle_below.tolist()))


class LinkRow(Struct, frozen=True, gc=False):
    """One link over a window: the last seconds, a part of a recording, or a whole run."""

    host: str
    gpu: int
    link: int
    id: int  # the same as `link`; both keys have been released
    state: LinkState  # "idle" only if it carried nothing in the whole window
    peer: str | None
    raw: bool  # the bytes include protocol overhead
    in_job: bool  # a job was seen to hold its GPU
    tx_bytes_per_s: float | None
    rx_bytes_per_s: float | None
    tx_bytes: int | None
    rx_bytes: int | None
    capacity_bytes_per_s: float | None


def link_rows(node: Node, seconds: float = WINDOW_S) -> list[list[LinkRow]]:
    """For each GPU of the layout, its links over the last seconds."""
    rates, span_s = node.links.mean(seconds), min(seconds, node.watched_s)
    held = [gpu.uuid for gpu in node.gpus.layout.gpus if gpu.users]
    return link_rows_from(node, link_states(node.links, seconds), rates, rates * span_s, held)


def link_rows_from(
    node: Node, states: Iterable[LinkState], rates: Floats, moved_bytes: Floats, held: Collection[str]
) -> list[list[LinkRow]]:
    """The arrays have sent and received for each of the node's links. `held` are UUIDs of GPUs."""
    layout, figures = node.links.layout, zip(states, rates.tolist(), moved_bytes.tolist(), strict=True)

    def row(gpu: GpuInfo, link: LinkInfo) -> LinkRow:
        state, (tx_rate, rx_rate), (tx_bytes, rx_bytes) = next(figures)
        wired = state != "unused"
        return LinkRow(
            host=node.name,
            gpu=gpu.index,
            link=link.id,
            id=link.id,
            state=state,
            peer=peer_name(layout, link),
            raw=gpu.link_counter == "raw",
            in_job=gpu.uuid in held,
            tx_bytes_per_s=known(tx_rate) if wired else None,
            rx_bytes_per_s=known(rx_rate) if wired else None,
            tx_bytes=whole(tx_bytes) if wired else None,
            rx_bytes=whole(rx_bytes) if wired else None,
            capacity_bytes_per_s=link.capacity_bytes_per_s,
        )

    return [[row(gpu, link) for link in gpu.links] for gpu in layout.gpus]


class LinkPath(Struct, frozen=True):
    links: int
    switched: bool  # then the traffic for one peer cannot be told from that for the others
    tx_bytes_per_s: float | None = None


def peer_groups(links: NodeLinks, gpu: int) -> dict[int | str, list[int]]:
    """A GPU's working links, as indices in the link arrays, by the GPU or kind of thing that they lead to."""
    groups: dict[int | str, list[int]] = {}
    for index, link in enumerate(links.layout.gpus[gpu].links, links.span(gpu).start):
        if links.states[index] not in (LINK_DOWN, LINK_UNWIRED):
            peer = peer_index(links.layout, link)
            key = "switch" if link.peer_kind == "switch" else link.peer_pci or "unknown"
            groups.setdefault(key if peer is None else peer, []).append(index)
    return groups


def link_paths(links: NodeLinks) -> dict[tuple[int, int], LinkPath]:
    """From each GPU to each other that it reaches, by their indices in the layout."""
    groups = [peer_groups(links, gpu) for gpu in range(len(links.layout.gpus))]
    sent = links.mean()[:, 0]
    found = {}
    for source, own in enumerate(groups):
        for target, theirs in enumerate(groups):
            if target in own:
                found[source, target] = LinkPath(len(own[target]), False, known(sent[own[target]].sum()))
            elif source != target and "switch" in own and "switch" in theirs:
                found[source, target] = LinkPath(min(len(own["switch"]), len(theirs["switch"])), True)
    return found


def share_no_link(links: NodeLinks, gpus: Iterable[int]) -> bool:
    """Returns True only if the far end of every link is known, and none joins two of these GPUs."""
    chosen = set(gpus)
    if any("unknown" in peer_groups(links, gpu) for gpu in chosen):
        return False
    return not any(chosen.issuperset(pair) for pair in link_paths(links))
