"""Each link's state, peer and rates, and which GPUs of a node reach each other over NVLink."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import known, numbered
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

    return list(map(state, links.states, links.busier(seconds).tolist(), links.idle_below.tolist()))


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
