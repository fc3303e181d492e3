"""The GPUs pane, on what the real collector reads from the stand-in driver."""

import re
from unittest.mock import Mock

from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.panes.gpus.pane import GpusPane
from tests.support.simulation import drawn
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import GIB, GPU_IS_LOST, Instance, User, machine
from tests.support.standin_watch import StandInWatch


def cluster_of(tmp_path, described):
    with StandInWatch(StandIn(tmp_path, described).environment) as watch:
        return watch.tick().tick().session


def details(session, *keys):
    shell = Mock(spec=Shell)
    drawn(GpusPane(shell), session, 78, 19, keys=[*keys, "enter"])
    return shell.show.call_args.args[1]


def test_an_a100_gets_figures_rather_than_dashes_and_is_told_how_to_get_more(tmp_path):
    described = machine("dgx-a100")
    described.gpus[0].work(1)
    session = cluster_of(tmp_path, described)
    _, *table, caption = drawn(GpusPane, session, 118, 9, zoomed=False).splitlines()
    assert "–" not in "".join(table)
    assert re.search(r"0 .*█+ +100% +40% .*4.0/80G +320 W +33°C", table[1])
    assert "SM activity unknown (press 2)" in caption
    assert re.search("SMs active, occupancy, tensor.*--dcgm", details(session))


def test_lost_and_hidden_gpus_are_told_apart(tmp_path):
    described = machine("a100x4")
    described.gpus[1].status, described.hidden = GPU_IS_LOST, 4
    text = drawn(GpusPane, cluster_of(tmp_path, described), 78, 5, zoomed=False)
    assert "✕1  has fallen off the bus" in text
    assert "4 more GPUs not visible" in text


def test_details_follow_the_cursor_and_list_mig_instances(tmp_path):
    described = machine("a100-pcie-no-bridge")
    gpu = described.gpus[1]
    gpu.mig, gpu.instances, gpu.users = True, [Instance(3, 42, 20 * GIB, 5 * GIB)], [User(9, instance=0)]
    gpu.ecc_corrected, gpu.pcie_width = 12, 8
    text = details(cluster_of(tmp_path, described), "down")
    for fact in (
        "3g.20gb · 42 SMs · 5.0 GiB of 20.0 GiB · 1 process",
        "Gen 4 x8 of Gen 4 x16",
        "12 corrected",
    ):
        assert fact in text
    assert re.search("busy.*MIG mode", text)


def test_without_gpus_it_gives_the_collectors_reason(tmp_path):
    assert "lists no GPU" in drawn(GpusPane, cluster_of(tmp_path, "no-gpu"), 78, 2)
