"""Every view of the screen, on four machines and a cluster, for snapshots and for pictures."""

from itertools import groupby

from msgspec import structs
from rich.color import ColorSystem

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.core.settings import Theme
from nvtop_py.widgets.base.palette import Palette
from tests.support.screens import press, viewer_of

SIZES = [(80, 24), (120, 40), (200, 60)]
THEMES = ["dark", "light"]
MACHINES = {
    "0_gpus": structs.replace(SCENARIOS["straggler"], gpus=0),
    "1_gpus": structs.replace(SCENARIOS["healthy"], gpus=1, links=0, ranks=1, underfilled_gpu=0),
    "8_gpus": structs.replace(SCENARIOS["underfilled"], failed_link=(1, 3)),
    "16_gpus": structs.replace(SCENARIOS["hpl"], gpus=16, ranks=16),
    "cluster": structs.replace(SCENARIOS["hang"], nodes=6, gpus=4, ranks=4),
}
# Each view, by the keys that lead there from the one before.
VIEWS = {
    "overview": "", "links": "1", "topology": "t", "GPUs": "2", "kernels": "3", "ranks": "4", "heat map": "h",
    "calls": "c", "traffic": "t", "processes": "p", "nodes": "n", "findings": "f", "jobs": "J",
    "stacks": "s", "help": "?",
}  # fmt: skip


def every_view(machine, size):
    viewer = viewer_of(MACHINES[machine], 30)
    return {view: press(viewer, keys, size) for view, keys in VIEWS.items()}


def coloured(lines, theme):
    """Each line as a terminal gets it."""
    palette = Palette(Theme(theme))
    return [
        "".join(
            style.render("".join(text for text, _ in runs), color_system=ColorSystem.TRUECOLOR)
            for style, runs in groupby(palette.runs(line), lambda run: run[1])
        )
        for line in lines
    ]
