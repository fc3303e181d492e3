"""Whether an inactive NVLink is down or was never wired. The driver says 'inactive' for both.

Many healthy machines have inactive links: a card without a bridge, a bridged H100, a virtual machine with
part of a board, the neighbours of a GPU in MIG mode. So a link is down only on evidence that it should be up.
The best evidence is a twin: a GPU of the same model, with links up to the same kind of peer.
Names only add what the twins cannot show.
"""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from nvtop_py.model.gpus import LINK_ASLEEP, LINK_DOWN, LINK_UNREAD, LINK_UNWIRED, LINK_UP, GpuInfo, LinkInfo

# Modules are wired by their board; cards are wired by bridges, which the owner may leave off.
_MODULE = re.compile(r"SXM|HBM|\bG[BH]\d00\b|\b([BH]\d00|H20)$")
_CARD_WITH_BRIDGES_OF_FOUR = re.compile(r"PCIE|RTX|H100 NVL|\bA[34]0$", re.IGNORECASE)
_EIGHT_LINKS = re.compile(r"\b[AH]800\b")  # the rest of the chip's links are fused off


class _Gpu(Struct, frozen=True):
    info: GpuInfo
    working: list[LinkInfo]
    inactive: set[int]

    @property
    def working_ids(self) -> set[int]:
        return {link.id for link in self.working}

    @property
    def peer_kinds(self) -> set[str]:
        return {link.peer_kind for link in self.working if link.peer_kind}

    @property
    def links_per_peer(self) -> list[int]:
        return list(Counter(link.peer_pci for link in self.working if link.peer_kind == "gpu").values())

    @property
    def missing(self) -> int:
        """Tells how many more links the chip could have up."""
        fused_off = max(len(self.info.links) - 8, 0) if _EIGHT_LINKS.search(self.info.name) else 0
        return max(len(self.inactive) - fused_off, 0)


def classify_links(gpus: Sequence[GpuInfo], states: Sequence[str]) -> list[tuple[str, str | None]]:
    """Returns each GPU's link states, with a note if it has links but none is in use. They are of one node.

    In `states` an inactive link is LINK_DOWN if it was seen up earlier, and else LINK_UNWIRED.
    """
    described = [_describe(gpu, own) for gpu, own in zip(gpus, states, strict=True)]
    in_mig_mode = {gpu.pci for gpu in gpus if gpu.mig}
    classified: list[tuple[str, str | None]] = []
    for gpu, own in zip(described, states, strict=True):
        info = gpu.info
        waiting = info.fabric in ("not started", "in progress")
        down = {link.id for link, state in zip(info.links, own, strict=True) if state == LINK_DOWN}
        if gpu.missing and not waiting:
            others = [other for other in described if other is not gpu and other.info.name == info.name]
            down |= _should_be_up(gpu, others, known_down=down)
        down -= {link.id for link in info.links if info.mig or link.peer_pci in in_mig_mode}
        settled = "".join(
            LINK_DOWN if link.id in down else LINK_UNWIRED if link.id in gpu.inactive else state
            for link, state in zip(info.links, own, strict=True)
        )
        unused = settled and not gpu.working and LINK_DOWN not in settled and LINK_UNREAD not in settled
        classified.append((settled, _why_unused(info, waiting) if unused else None))
    return classified


def payload_capacity(speed_mb_per_s: int) -> float:
    """Volta, Hopper and Blackwell report the signalling rate, which includes the line code."""
    for signalling in (25_781.25, 26_562.5):
        lanes = round(speed_mb_per_s / signalling)
        if abs(speed_mb_per_s - lanes * signalling) < 5:
            return lanes * 25e9
    return speed_mb_per_s * 1e6


def has_uneven_mesh(name: str) -> bool:
    """Tells whether this model has one link to some of its neighbours, and two to others."""
    return bool(re.search(r"\b[PV]100-SXM", name))


def is_module(gpu: GpuInfo) -> bool:
    """Tells whether the GPU sits on a board that wires its links, and is no card that needs a bridge."""
    return bool(_MODULE.search(gpu.name))


def takes_bridges_of_four(gpu: GpuInfo) -> bool:
    """Tells whether it is a card each of whose bridges carries four links."""
    return bool(_CARD_WITH_BRIDGES_OF_FOUR.search(gpu.name)) and gpu.compute_capability not in (
        (7, 0),
        (7, 5),
    )


def _describe(info: GpuInfo, states: str) -> _Gpu:
    links = list(zip(info.links, states, strict=True))
    return _Gpu(
        info,
        working=[link for link, state in links if state in (LINK_UP, LINK_ASLEEP)],
        inactive={link.id for link, state in links if state in (LINK_DOWN, LINK_UNWIRED)},
    )


def _should_be_up(gpu: _Gpu, same_model: list[_Gpu], known_down: set[int]) -> set[int]:
    twins = [other for other in same_model if _is_twin(gpu, other)]
    best = max(twins, key=lambda twin: len(twin.working), default=None)
    if best is None:
        return _missing_for_its_model(gpu)
    by_model = _missing_for_its_model(gpu) if best.missing else set()
    return by_model | _missing_beside(gpu, best, known_down)


def _is_twin(gpu: _Gpu, other: _Gpu) -> bool:
    """Tells whether `gpu` should have as many links up as `other`, which is of the same model."""
    if not other.working:
        return False
    if not gpu.working:  # it may be a card without a bridge
        return other.info.switched or (is_module(gpu.info) and not other.missing)
    if gpu.peer_kinds and other.peer_kinds and not gpu.peer_kinds & other.peer_kinds:
        return False
    # In a virtual machine with part of an uneven mesh, some GPUs keep more links than others.
    uneven = has_uneven_mesh(gpu.info.name) or len(set(other.links_per_peer)) > 1
    return not (uneven and other.missing)


def _missing_beside(gpu: _Gpu, twin: _Gpu, known_down: set[int]) -> set[int]:
    """Returns as many of the inactive links as the twin has more up.

    The two may use different ids. Then we pick links that were seen up, and next those whose neighbours are
    up, since the links to one peer usually have consecutive ids.
    """
    short_by = len(twin.working) - (len(gpu.info.links) - len(gpu.inactive))  # unread links may be up
    if gpu.working_ids <= twin.working_ids:
        return gpu.inactive & twin.working_ids
    size = max(twin.links_per_peer, default=1)
    working_in_group = Counter(link // size for link in gpu.working_ids)
    likeliest_first = sorted(
        gpu.inactive,
        key=lambda link: (
            link not in known_down,
            -working_in_group[link // size],
            link in twin.inactive,
            link,
        ),
    )
    return set(likeliest_first[: max(short_by, 0)])


def _missing_for_its_model(gpu: _Gpu) -> set[int]:
    """Returns what a GPU lacks whatever its twins show: it may have none, or they may all lack the same."""
    name, links = gpu.info.name, len(gpu.info.links)
    if not gpu.working or not gpu.missing:
        return set()
    if gpu.missing < len(gpu.inactive):  # nothing says which links are the fused ones
        return set(sorted(gpu.inactive)[: gpu.missing]) if gpu.info.switched else set()
    module = is_module(gpu.info)
    if module and gpu.info.switched:
        return gpu.inactive
    if gpu.info.switched or (module and not has_uneven_mesh(name)):
        # A virtual machine that lacks one GPU of a board of four lacks a third of each GPU's links.
        # In a cube mesh it may lack a single link, so nothing is certain there.
        return gpu.inactive if 3 * len(gpu.inactive) < links else set()
    if takes_bridges_of_four(gpu.info):
        step = 6 if links > 12 else 4  # Hopper's bridges take ids 0-3, 6-9 and 12-15
        bridged = {link // step for link in gpu.working_ids}
        if len(gpu.working) % 4:
            return {link for link in gpu.inactive if link // step in bridged and link % step < 4}
    return set()


def _why_unused(gpu: GpuInfo, waiting: bool) -> str:
    if gpu.mig:
        return "MIG mode turns this GPU's links off"
    if waiting:
        return "its links wait for Fabric Manager"
    if is_module(gpu):
        return "none of its links is active, as when a virtual machine gets one GPU of a board"
    return "none of its links is active, as on a card without a bridge"
