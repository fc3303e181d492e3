"""One row for each link, whatever the window."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from nvtop_py.core.arrays import Floats
from nvtop_py.core.snapshot import Node
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import known
from nvtop_py.gpus.rows import whole
from nvtop_py.links.rows import LinkState, link_states, peer_name
from nvtop_py.model.gpus import GpuInfo, LinkInfo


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
