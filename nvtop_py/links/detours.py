"""The traffic that goes round NVLink, and the choices of GPUs that would keep it on the links."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from msgspec import Struct

from nvtop_py.core.snapshot import Node
from nvtop_py.core.wording import known, numbered, plural, ranges, rate
from nvtop_py.links.history import HOLDS_FOR_S, NodeLinks
from nvtop_py.links.rows import link_paths
from nvtop_py.model.gpus import LINK_DOWN, LINK_UNWIRED
from nvtop_py.model.ranks import RankLayout

# In public logs of Llama-2-70B on H100s, the runs that lost little without NVLink sent at most 1.1 GB/s a
# GPU over PCIe, and those that lost much at least 7.8. `benchmarks/public_logs.py` plays them.
MUCH_BYTES_PER_S = 2.5e9
_NCCL_PATHS = {"shm": "host memory", "net": "the network"}


class Detour(Struct, frozen=True):
    """What the busiest of some GPUs exchanges by other ways than NVLink, in one direction."""

    bytes_per_s: float
    route: str
    links_bytes_per_s: float | None  # what the working links of one of these GPUs could carry

    @property
    def is_much(self) -> bool:
        return self.bytes_per_s >= MUCH_BYTES_PER_S

    @property
    def text(self) -> str:
        """Such as '11.0 GB/s each way over PCIe, where NVLink could carry 300 GB/s'."""
        could = f", where NVLink could carry {rate(self.links_bytes_per_s)}" if self.links_bytes_per_s else ""
        return f"{rate(self.bytes_per_s)} each way over {self.route}{could}"


def detour_of(node: Node, gpus: Sequence[int]) -> Detour | None:
    """Returns None if no other way is measured. The GPUs are given by their places in the layout.

    What one GPU sends, another must receive, so the smaller direction counts. That leaves out the loading of
    data and the writing of checkpoints, which go one way.
    """

    def exchanged(bus: str) -> float | None:
        ways = [node.gpus.mean(f"{bus}_{way}_bytes_per_s", HOLDS_FOR_S)[list(gpus)] for way in ("tx", "rx")]
        return known(np.fmax.reduce(ways, 1).min())

    buses = {"PCIe": exchanged("pcie"), "C2C": exchanged("c2c")}
    measured = [(moved, route) for route, moved in buses.items() if moved is not None]
    network = known(np.fmax.reduce([_network_bytes_per_s(node, k) for k in ("infiniband", "ethernet")]))
    if measured:
        moved, route = max(measured)
        # A GPU reaches the network through that bus, so the bus has counted those bytes already.
        route += " and the network" if network and network >= moved / 2 >= MUCH_BYTES_PER_S / 2 else ""
    elif network and network / len(gpus) >= MUCH_BYTES_PER_S:
        moved, route = network / len(gpus), "the network"
    else:
        return None
    links = node.links
    working = [state not in (LINK_DOWN, LINK_UNWIRED) for state in links.states]
    capacities = links.per_gpu(np.where(working, links.capacities, np.nan)[:, None])[:, 0]
    return Detour(moved, route, known(np.fmax.reduce(capacities[list(gpus)])))


def _network_bytes_per_s(node: Node, kind: str) -> float:
    return float(np.min([node.host.mean(f"{kind}_{way}_bytes_per_s", HOLDS_FOR_S) for way in ("tx", "rx")]))


def logged_detours(node: Node, job_id: str | None) -> list[str]:
    """Gives what NCCL's log says of the job's pairs of GPUs that NVLinks join, and that use another path."""
    pairs = {
        (min(each.gpu, each.peer_gpu), max(each.gpu, each.peer_gpu)): each.via
        for log in (node.layout.ranks or RankLayout()).nccl_logs
        for each in (log.transports if log.job == job_id else ())
        if each.via in _NCCL_PATHS and each.gpu is not None and each.peer_gpu is not None
    }
    columns = {gpu.index: column for column, gpu in enumerate(node.gpus.layout.gpus)}
    paths = link_paths(node.links) if pairs else {}
    return [
        f"NCCL sends between GPUs {first} and {second} through {_NCCL_PATHS[via]}, though"
        f" {plural(path.links, 'NVLink joins', 'NVLinks join')} them"
        for (first, second), via in sorted(pairs.items())
        if (path := paths.get((columns.get(first, -1), columns.get(second, -1))))
    ]


def linked_sets(gpus: Iterable[int], are_linked: Callable[[int, int], object]) -> list[list[int]]:
    """Splits GPUs into the sets that NVLinks join, directly or through each other. The largest is first."""
    sets: list[list[int]] = []
    for gpu in gpus:
        reached = [own for own in sets if any(are_linked(gpu, other) for other in own)]
        joined = sorted([gpu, *(other for own in reached for other in own)])
        sets = [*(own for own in sets if own not in reached), joined]
    return sorted(sets, key=lambda own: (-len(own), own))


def linked_gpus(links: NodeLinks, gpus: Iterable[int]) -> list[list[int]]:
    """The `linked_sets` of some places in a node's layout, by the indices that nvidia-smi gives the GPUs."""
    paths = link_paths(links)
    sets = linked_sets(gpus, lambda first, second: (first, second) in paths)
    return [[links.layout.gpus[gpu].index for gpu in own] for own in sets]


def missing_link(sets: Sequence[Sequence[int]]) -> str:
    """Such as 'GPU 2 has no link to GPUs 0-1', for two or more `linked_sets`."""
    *others, last = sets
    rest = numbered("GPU", (gpu for own in others for gpu in own))
    return f"{numbered('GPU', last)} {'has' if len(last) == 1 else 'have'} no link to {rest}"


def how_to_stay_on_nvlink(needed: int, sets_of_node: Sequence[Sequence[int]]) -> str:
    """Returns the advice for a job of so many GPUs, on a node with these `linked_sets`."""
    if roomy := [own for own in sets_of_node if len(own) >= needed]:
        return f"Run it on {needed} of {numbered('GPU', roomy[0])}, which NVLinks join."
    size = len(sets_of_node[0])
    choices = " or ".join(ranges(own) for own in sets_of_node if len(own) == size)
    return (
        f"Only groups of {size} stay on NVLink here: GPUs {choices}. Keep tensor parallelism, or whatever"
        " exchanges most, within such a group, and use pipeline stages or replicas between groups."
    )
