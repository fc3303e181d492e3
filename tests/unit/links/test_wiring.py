"""Which inactive links count as down. A GPU is written as where its links lead: a GPU's index, "s" for a
switch, "u" for a peer that is unknown, "?" for a link that was not read, and "-" for an inactive link."""

import pytest

from nvtop_py.model.gpus import GpuInfo, LinkInfo
from nvtop_py.model.wiring import classify_links

NEW = "NVIDIA Next"


def down(name, wiring, mig=()):
    def link(number, peer):
        if peer.isdecimal():
            return LinkInfo(number, "gpu", f"pci-{peer}")
        return LinkInfo(number, "switch" if peer == "s" else None)

    gpus = [
        GpuInfo(n, f"GPU-{n}", name, f"pci-{n}", mig=n in mig, links=tuple(map(link, range(99), peers)))
        for n, peers in enumerate(wiring)
    ]
    states = ["".join({"-": "n", "?": "?"}.get(peer, "u") for peer in peers) for peers in wiring]
    classified = [own for own, _ in classify_links(gpus, states)]
    return [
        (gpu, link) for gpu, own in enumerate(classified) for link, state in enumerate(own) if state == "d"
    ]


@pytest.mark.parametrize(
    ("name", "wiring", "expected"),
    [
        (NEW, ["1-2233", "0-2233", "001133", "001122"], [(0, 1), (1, 1)]),
        (NEW, ["ssss----", "s-ss----"], [(1, 1)]),
        (NEW, ["ssss", "----"], [(1, link) for link in range(4)]),
        (NEW, ["1111--", "0000--", "3-33--", "2-22--"], [(2, 1), (3, 1)]),
        (NEW, ["uuuuuu", "u-uuuu"], [(1, 1)]),
        (NEW, ["sss-ssss"], [(0, 3)]),
        ("Tesla V100-SXM3-32GB", ["ss-sss"], [(0, 2)]),
        ("NVIDIA A100-SXM4-40GB", ["uu-uuuuuuuuu"], [(0, 2)]),
        ("NVIDIA H800", ["sssssss-----"], [(0, 7)]),
        ("NVIDIA B200", ["ss--"] * 2, [(0, 2), (0, 3), (1, 2), (1, 3)]),  # one of two switches is dead
        ("NVIDIA H100 80GB HBM3", ["uuuuuu", "------"], [(1, link) for link in range(6)]),
    ],
)
def test_a_gpu_with_fewer_links_up_than_it_should_have_is_named(name, wiring, expected):
    assert down(name, wiring) == expected


@pytest.mark.parametrize(
    ("name", "wiring"),
    [
        (NEW, ["1111", "0000", "----"]),
        (NEW, ["--11", "--00", "33", "22"]),  # some drivers leave out the last inactive links
        (NEW, ["ssss-----"] * 4),  # an export model, with links fused off
        (NEW, ["ssssss", "22----", "11----"]),  # other kinds of peer
        (NEW, ["1233--", "0223--", "01133-", "00122-"]),  # half of a cube mesh
        ("Tesla V100-SXM2-16GB", ["uuuu--", "uuuu--", "uuuuu-", "uuuuu-"]),
        ("Tesla V100-SXM2-32GB", ["uu-uuu"]),  # its guest may lack a neighbour that has one link to it
        ("NVIDIA A100-SXM4-40GB", ["uuuuuuuu----"]),  # one GPU of a guest that has three
        ("NVIDIA H100 80GB HBM3", ["------"]),
        ("NVIDIA H100 80GB HBM3", ["uuuuuu", "uu????"]),
    ],
)
def test_links_that_a_healthy_machine_leaves_inactive_are_not_down(name, wiring):
    assert down(name, wiring) == []


def test_a_dead_link_is_told_from_those_that_lead_to_a_gpu_in_mig_mode():
    assert down(NEW, ["----22333", "---------", "0-0---333", "000---222"], mig=[1]) == [(0, 3), (2, 1)]
