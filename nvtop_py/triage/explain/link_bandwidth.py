"""Holds the bandwidth of nccl-tests against what the links of a pasted topology should give."""

import re
from collections.abc import Iterator, Sequence

from nvtop_py.core.finding import Finding
from nvtop_py.core.wording import numbered, percent, rate
from nvtop_py.links.detours import how_to_stay_on_nvlink, linked_sets, missing_link
from nvtop_py.triage.explain.pasted_nodes import PastedNode, node_of
from nvtop_py.triage.explain.sweep import Sweep

# Healthy links give large messages half of their capacity or more, and PCIe gives a tenth or so of it.
MIN_SHARE_OF_LINKS = 1 / 3
LARGE_BYTES = 64 * 2**20
_MAX_PCIE_BYTES_PER_S = 64e9  # Gen 5 x16
# These spread over all of a GPU's links at once. Any other may use only those to one peer.
_USES_ALL_LINKS = re.compile("all_reduce|all_gather|reduce_scatter")
NUMBERING = "CUDA's device numbers are taken for nvidia-smi's, which CUDA_VISIBLE_DEVICES can make wrong."


def against_links(sweep: Sweep, nodes: Sequence[PastedNode]) -> Iterator[Finding | str]:
    """Yields a finding or a note for a table of one node whose topology is known, and else neither."""
    hosts, gpus = {host for host, _ in sweep.devices}, sorted({gpu for _, gpu in sweep.devices})
    if len(hosts) != 1 or len(gpus) < 2:
        return
    node = node_of(hosts.pop(), nodes, sweep.host)
    top = max((row.bus_bytes_per_s or 0 for row in sweep.timings), default=0)
    of_node = linked_sets(node.nvlinks, node.links_between)
    if not top or not set(gpus) <= set(node.nvlinks) or len(of_node[0]) < 2:
        return
    sets, got = linked_sets(gpus, node.links_between), f"{sweep.title} reaches {rate(top)} (bus)"
    if len(sets) > 1:
        if top > _MAX_PCIE_BYTES_PER_S:
            yield f"{got}, more than PCIe could, so its GPUs are not those of the topology's numbers."
            return
        summary = f"{got}: {missing_link(sets)}, so the ring crosses PCIe."
        could = f"The links of {numbered('GPU', of_node[0])} could carry {rate(_capacity(node, of_node[0]))}."
        advice = how_to_stay_on_nvlink(len(gpus), of_node)
    elif sweep.timings[-1].size_bytes < LARGE_BYTES:
        return
    else:
        full = _capacity(node, gpus, bool(_USES_ALL_LINKS.match(sweep.benchmark)))
        summary = f"{got}, {percent(100 * top / full)} of the {rate(full)} that its NVLinks could carry."
        if top >= MIN_SHARE_OF_LINKS * full:
            yield summary
            return
        could = "Healthy links give large messages half of their capacity or more."
        advice = (
            "Run it with NCCL_DEBUG=INFO and give that log too: it names the path. Look for NCCL_P2P_DISABLE,"
            " also in /etc/nccl.conf, and for links that are down."
        )
    evidence = f"{could}\n{NUMBERING}\nThe table is at {sweep.origin}."
    yield Finding("nvlink-bypassed", "warning", summary, evidence, advice, sweep.host, gpus=tuple(gpus))


def _capacity(node: PastedNode, gpus: Sequence[int], all_links: bool = True) -> float:
    """Returns what the least linked GPU can send to the others. Behind switches, peers share its links."""
    rows = [[own for peer in gpus if (own := node.bytes_per_s_between(gpu, peer))] for gpu in gpus]
    return min((sum if all_links and not node.switched else min)(row) for row in rows)
