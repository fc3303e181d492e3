"""Whether an inactive NVLink is down or was never wired. The driver says 'inactive' for both.

Many healthy machines have inactive links: a card without a bridge, a bridged H100, a virtual machine with
part of a board, the neighbours of a GPU in MIG mode. So a link is down only on evidence that it should be up.
"""

import re
from collections.abc import Sequence

from nvtop_py.model.gpus import LINK_ASLEEP, LINK_DOWN, LINK_UNREAD, LINK_UNWIRED, LINK_UP, GpuInfo

# Modules are wired by their board; cards are wired by bridges, which the owner may leave off.
_MODULE = re.compile(r"SXM|HBM|\b(G?[BH]\d00|H20)$")
_CARD_WITH_BRIDGES_OF_FOUR = re.compile(r"PCIE|RTX|H100 NVL|\bA[34]0$", re.IGNORECASE)
_EIGHT_LINKS = re.compile(r"\b[AH]800\b")  # the rest of the chip's links are fused off


def _working(gpu: GpuInfo, states: str) -> set[int]:
    return {link.id for link, state in zip(gpu.links, states, strict=True) if state in (LINK_UP, LINK_ASLEEP)}


def _switched(gpu: GpuInfo) -> bool:
    return any(link.peer_kind == "switch" for link in gpu.links)


def _should_be_up(gpu: GpuInfo, working: set[int], twins: list[tuple[GpuInfo, set[int]]]) -> set[int]:
    """`twins` holds every GPU of the same model, with its working links."""
    every = {link.id for link in gpu.links}
    complete = 8 if _EIGHT_LINKS.search(gpu.name) else len(every)
    if len(working) >= complete:
        return set()
    if _switched(gpu) or _MODULE.search(gpu.name):
        # A board with switches wires every link. So does one on which a sibling has all of its links up.
        if any(_switched(other) or len(theirs) >= complete for other, theirs in twins):
            return every if complete == len(every) else max((theirs for _, theirs in twins), key=len)
    elif _CARD_WITH_BRIDGES_OF_FOUR.search(gpu.name) and gpu.compute_capability not in ((7, 0), (7, 5)):
        step = 6 if len(every) > 12 else 4  # Hopper's bridges take ids 0-3, 6-9 and 12-15
        bridges = [set(range(first, first + 4)) for first in range(0, max(every) + 1, step)]
        if len(working) % 4:
            return {link for bridge in bridges if bridge & working for link in bridge}
    return set()


def classify_links(gpus: Sequence[GpuInfo], states: Sequence[str]) -> list[tuple[str, str | None]]:
    """Each GPU's states with down and unwired settled, and a note if it has links but none is in use."""
    working = [_working(gpu, own) for gpu, own in zip(gpus, states, strict=True)]
    in_mig_mode = {gpu.pci for gpu in gpus if gpu.mig}
    classified: list[tuple[str, str | None]] = []
    for gpu, own, up in zip(gpus, states, working, strict=True):
        twins = [(other, ids) for other, ids in zip(gpus, working, strict=True) if other.name == gpu.name]
        waiting = gpu.fabric in ("not started", "in progress")
        expected = _should_be_up(gpu, up, twins) if gpu.links and not waiting else set()
        settled = ""
        for link, state in zip(gpu.links, own, strict=True):
            if state in (LINK_DOWN, LINK_UNWIRED):
                in_mig = gpu.mig or link.peer_pci in in_mig_mode
                state = (
                    LINK_DOWN if (state == LINK_DOWN or link.id in expected) and not in_mig else LINK_UNWIRED
                )
            settled += state
        unused = settled and not up and LINK_DOWN not in settled and LINK_UNREAD not in settled
        classified.append((settled, _why_unused(gpu, waiting) if unused else None))
    return classified


def _why_unused(gpu: GpuInfo, waiting: bool) -> str:
    if gpu.mig:
        return "MIG mode turns this GPU's links off"
    if waiting:
        return "its links wait for Fabric Manager"
    if _MODULE.search(gpu.name):
        return "none of its links is active, as when a virtual machine gets one GPU of a board"
    return "none of its links is active, as on a card without a bridge"
