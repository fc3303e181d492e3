"""How a node is set up differently from the nodes that have the same model of GPU."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.wording import numbered, plural
from nvtop_py.model.gpus import LINK_ASLEEP, LINK_UNREAD, LINK_UP

Trait = Literal["gpus", "links", "driver", "power_limit", "pcie_width"]

_WORDING: dict[Trait, tuple[str, str]] = {
    "gpus": ("GPU count", "{:g}"),
    "links": ("NVLinks up", "{:g}"),
    "driver": ("driver", "{}"),
    "power_limit": ("power limit", "{:g} W"),
    "pcie_width": ("PCIe width", "x{:g}"),
}


class Difference(Struct, frozen=True):
    host: str
    trait: Trait
    value: str
    usual: str
    peers: int  # how many nodes have the usual value
    gpus: tuple[int, ...] = ()  # the indices of the GPUs that differ, where the trait is a GPU's

    @property
    def text(self) -> str:
        """Returns a text such as 'PCIe width x8 on GPU 3, against x16 on 7 peers'."""
        where = f" on {numbered('GPU', self.gpus)}" if self.gpus else ""
        against = f"against {self.usual} on {plural(self.peers, 'peer')}"
        return f"{_WORDING[self.trait][0]} {self.value}{where}, {against}"


def differences(snapshot: Snapshot) -> list[Difference]:
    """Finds the live nodes that differ from the majority. In a tie, the lower or older value is named."""
    by_model = grouped(
        (model, node) for node in snapshot.where(snapshot.live) if (model := _model(node)) is not None
    )
    # A node with no GPU has no model. It counts as having lost them, unless such nodes are the rule.
    bare = by_model.pop("", [])
    if by_model and len(bare) <= len(largest := max(by_model.values(), key=len)):
        largest += bare
    return [
        difference
        for peers in by_model.values()
        if len(peers) > 1
        for difference in _compare(snapshot, peers)
    ]


@per_layout
def _model(node: Node) -> str | None:
    """Names the node's GPU model. It is empty without a working GPU, and None while the driver starts."""
    layout = node.gpus.layout
    return None if layout.starting else next((gpu.name for gpu in layout.gpus if not gpu.error), "")


def _compare(snapshot: Snapshot, peers: list[Node]) -> Iterable[Difference]:
    # Nodes with equal keys have equal traits, and a key is far quicker to work out.
    widths = snapshot.gpus.latest("pcie_width")
    keys = [(_setup(node), snapshot.links.states[node.index], widths[node.index].tobytes()) for node in peers]
    by_key = {key: _traits(node) for key, node in dict(zip(keys, peers, strict=True)).items()}
    if len(by_key) == 1:
        return
    traits = {node.name: by_key[key] for key, node in zip(keys, peers, strict=True)}
    for trait, (_, form) in _WORDING.items():
        values = {host: tuple(sorted(set(of[trait].values()))) for host, of in traits.items() if of[trait]}
        counts = Counter(values.values())
        if len(counts) < 2:
            continue
        usual = max(counts, key=lambda own: (counts[own], _size(own)))
        for host in (host for host, own in values.items() if own != usual):
            odd = {gpu: value for gpu, value in traits[host][trait].items() if value not in usual}
            shown = [
                "/".join(map(form.format, group))
                for group in (sorted(set(odd.values())) or values[host], usual)
            ]
            gpus = tuple(gpu for gpu in odd if gpu is not None)
            yield Difference(host, trait, shown[0], shown[1], counts[usual], gpus)


@per_layout
def _setup(node: Node) -> str:
    layout = node.gpus.layout
    gpus = [(gpu.index, gpu.power_limit_w, gpu.error, gpu.mig, len(gpu.links)) for gpu in layout.gpus]
    return repr((layout.driver, layout.hidden, gpus))


def _size(values: tuple[float | str, ...]) -> list[float]:
    if isinstance(values[0], str):
        return [float(part) for part in re.findall(r"[0-9]+", values[0])]
    return [float(value) for value in values]


def _traits(node: Node) -> dict[Trait, dict[int | None, float | str]]:
    """Returns each trait's known values, by GPU index, or under None for the node as a whole."""
    layout = node.gpus.layout
    working = [(column, gpu) for column, gpu in enumerate(layout.gpus) if not gpu.error]
    widths = node.gpus.latest("pcie_width").tolist()
    links = {gpu.index: node.links.states[node.links.span(column)] for column, gpu in working if not gpu.mig}
    return {
        "gpus": {None: len(working) + layout.hidden},
        "links": {
            index: states.count(LINK_UP) + states.count(LINK_ASLEEP)
            for index, states in links.items()
            if LINK_UNREAD not in states
        },
        "driver": {None: layout.driver} if layout.driver else {},
        "power_limit": {gpu.index: round(gpu.power_limit_w) for _, gpu in working if gpu.power_limit_w},
        "pcie_width": {gpu.index: widths[column] for column, gpu in working if math.isfinite(widths[column])},
    }
