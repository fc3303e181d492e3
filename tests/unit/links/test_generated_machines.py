"""Over generated machines: a healthy one gets no warning, and one planted fault gets exactly its own."""

import random

import pytest
from msgspec import structs

from nvtop_py.model.wiring import classify_links
from tests.support.link_stories import GB, Story

SEEDS = range(40)
NEXT_YEARS = "NVIDIA Z900 288GB"


def switched(rng):
    name, peers = rng.choice(
        [
            ("NVIDIA A100-SXM4-80GB", "s" * 12),
            ("NVIDIA B200", "s" * 18),
            ("NVIDIA H800", "s" * 8 + "-" * 10),
            (NEXT_YEARS, "s" * 36),
            (NEXT_YEARS, "s" * 10 + "-" * 8),
        ]
    )
    return name, [peers] * rng.choice([2, 4, 8])


def direct(rng):
    """A board of four, or the part of it that a virtual machine gets."""
    name, each = rng.choice([("NVIDIA A100-SXM4-40GB", 4), ("NVIDIA GH200 120GB", 6), (NEXT_YEARS, 5)])
    kept = rng.choice([2, 3, 4, 4])
    peers = [str(gpu) if gpu < kept else "-" for gpu in range(4)]
    return name, ["".join(peers[peer] * each for peer in range(4) if peer != gpu) for gpu in range(kept)]


def bridged(rng):
    """Pairs of cards, and perhaps a card without a bridge."""
    name, links = rng.choice(
        [
            ("NVIDIA RTX A6000", "xxxx"),
            ("NVIDIA A100-PCIE-40GB", "xxxx--------"),
            ("NVIDIA H100 PCIe", "xxxx--" * 3),
            (NEXT_YEARS, "xxx-" * 2),
        ]
    )
    pairs = [links.replace("x", str(gpu ^ 1)) for gpu in range(rng.choice([2, 4]))]
    return name, pairs + ["-" * len(links)] * rng.randrange(2)


class Machine:
    """A healthy machine, on which a job keeps every working link busy."""

    def __init__(self, rng, shape):
        name, wiring = shape(rng)
        self.mig = str(rng.randrange(len(wiring))) if len(wiring) > 3 and rng.random() < 0.3 else None
        self.wiring = [
            "".join("-" if self.mig in (peer, str(gpu)) else peer for peer in peers)
            for gpu, peers in enumerate(wiring)
        ]
        self.linked = [gpu for gpu, peers in enumerate(self.wiring) if peers.strip("-")]
        self.story = Story(
            self.wiring,
            name=name,
            link_counter=rng.choice(["payload", "raw", "total", "none"]),
            fabric="done" if shape is switched else None,
            pcie_max_width=16,
        )
        if self.mig:
            self.change(int(self.mig), mig=True)
        # Only a board with switches gives all of its GPUs the same lanes.
        self.story.pcie_widths = [16 if shape is switched else rng.choice([4, 8, 16]) for _ in wiring]
        if rng.random() < 0.3:
            up = [link for link, state in self.story.states.items() if state == "u"]
            self.story.states |= {(gpu, link): "s" for gpu, link in up if link % 2}
        self.story.start(self.linked)

    def change(self, gpu, **fields):
        self.story.gpus[gpu] = structs.replace(self.story.gpus[gpu], **fields)

    def watch(self, seconds):
        """With the links classified as the collector would."""
        story = self.story
        states = ["".join(story.states[gpu.index, link.id] for link in gpu.links) for gpu in story.gpus]
        settled = "".join(own for own, _ in classify_links(story.gpus, states))
        story.states = dict(zip(story.links, settled, strict=True))
        story.watch(seconds, 5 * GB)

    def warnings(self):
        self.watch(11)
        return [(f.id, f.gpus) for f in self.story.session.findings if f.severity != "info"]


@pytest.mark.parametrize("shape", [switched, direct, bridged])
def test_nothing_warns_on_a_healthy_machine(shape):
    for seed in SEEDS:
        assert Machine(random.Random(seed), shape).warnings() == [], f"seed {seed}"


@pytest.mark.parametrize("shape", [switched, direct, bridged])
def test_a_dead_link_is_named_at_both_of_its_ends(shape):
    for seed in SEEDS:
        rng = random.Random(seed)
        machine = Machine(rng, shape)
        gpu = rng.choice(machine.linked)
        peers = machine.wiring[gpu]
        link = rng.choice([link for link, peer in enumerate(peers) if peer != "-"])
        ends = {(gpu, link)}
        if peers[link] != "s":
            back = [n for n, peer in enumerate(machine.wiring[int(peers[link])]) if peer == str(gpu)]
            ends.add((int(peers[link]), back[peers[:link].count(peers[link])]))
        # Without a whole twin to compare with, the link has to fail while it is watched.
        has_twin = len(machine.linked) > len(ends)
        machine.story.states |= dict.fromkeys(ends, "n" if has_twin else "d")
        assert machine.warnings() == [("nvlink-down", tuple(sorted(g for g, _ in ends)))], f"seed {seed}"
        assert {end for end, state in machine.story.states.items() if state == "d"} == ends, f"seed {seed}"


def all_links_dead(machine, gpu):
    machine.story.states |= {link: "n" for link in machine.story.links if link[0] == gpu}


def link_retrains(machine, gpu):
    machine.watch(1)
    machine.story.errors[gpu, 0][1] += 1


def lanes_lost(machine, gpu):
    machine.story.pcie_widths[gpu] = 8


FAULTS = {
    "nvlink-down": all_links_dead,
    "nvlink-errors": link_retrains,
    "pcie-degraded": lanes_lost,
    "fabric-down": lambda machine, gpu: machine.change(gpu, fabric="in progress"),
    "fabric-degraded": lambda machine, gpu: machine.change(gpu, fabric_faults=("bandwidth is degraded",)),
}


@pytest.mark.parametrize("finding", FAULTS)
def test_one_fault_on_a_board_with_switches_is_the_only_warning(finding):
    for seed in SEEDS[:12]:
        rng = random.Random(seed)
        machine = Machine(rng, switched)
        gpu = rng.choice(machine.linked)
        FAULTS[finding](machine, gpu)
        assert machine.warnings() == [(finding, (gpu,))], f"seed {seed}"
