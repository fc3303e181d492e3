"""What the GPUs pane shows."""

import re
from unittest.mock import Mock

import pytest

from nvtop_py.collectors.simulated.scenarios import Scenario
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.base.text import width_of
from nvtop_py.widgets.panes.gpus.pane import GpusPane
from tests.support.simulation import drawn, frame_of, simulate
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


def test_busy_stands_beside_sms_active_and_the_underfilled_gpu_is_marked():
    text = drawn(GpusPane, simulate("tour", 12), 48, 9, zoomed=False)
    assert re.search(r"▲2 +100% +\S+ +6% +0.4% +61/80G +1\d\d W", text)
    assert text.count("▲") == 1


def test_a_low_box_still_shows_every_gpu():
    lines = drawn(GpusPane, simulate("tour", 3), 38, 3, zoomed=False).splitlines()
    assert lines[1].split() == ["GPU", *"01234567"]
    assert (lines[2].split()[3], lines[3].split()[3]) == ("100", "6")


def test_an_a100_gets_figures_rather_than_dashes_and_is_told_how_to_get_more(tmp_path):
    described = machine("dgx-a100")
    described.gpus[0].work(1)
    session = cluster_of(tmp_path, described)
    _, *table, caption = drawn(GpusPane, session, 118, 9, zoomed=False).splitlines()
    assert "–" not in "".join(table)
    assert re.search(r"0 .*█+ +100% +40% .*4.0/80G +320 W +33°C", table[1])
    assert "SMs active –" in caption
    assert re.search("SMs active, occupancy, tensor.*--dcgm", details(session))


def test_a_bound_from_the_grids_is_marked_as_one():
    text = drawn(GpusPane, simulate(Scenario("", links=12, underfilled_gpu=1), 6), 78, 9, zoomed=False)
    assert re.search(r"1 +100% .* ≤[78]% ", text)  # 8 blocks on 108 SMs, and a little NCCL
    assert "bound from grids" in text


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


def test_zoomed_it_graphs_the_gpu_and_the_host_a_page_at_a_time():
    session = simulate("healthy", 30)
    pages = "\n".join(drawn(GpusPane, session, 78, 19, keys=["g"] * page) for page in range(8))
    for title in ("SMs active", "memory", "power", "temperature", "SM clock", "host CPU", "host memory"):
        assert re.search(rf"{title} \d.* to ", pages)


def test_the_dcgm_key_asks_the_screen():
    shell = Mock(spec=Shell)
    drawn(GpusPane(shell), simulate("hpl", 1), 78, 19, keys=["d"])
    shell.toggle_dcgm.assert_called_once_with()


def test_without_gpus_it_gives_the_collectors_reason(tmp_path):
    assert "lists no GPU" in drawn(GpusPane, cluster_of(tmp_path, "no-gpu"), 78, 2)


@pytest.mark.parametrize("gpus", [1, 8, 16])
@pytest.mark.parametrize("seconds", [0, 3])
def test_no_size_crashes_it_and_the_usual_ones_clip_nothing(gpus, seconds):
    pane = GpusPane(Mock(spec=Shell))
    pane.update(frame_of(simulate(Scenario("", gpus=gpus), seconds)))
    for pane.zoomed in (False, True):
        for width in (0, 1, 7, 20, 38, 78, 118, 198):
            for height in (0, 1, 2, 3, 6, 19, 35, 55):
                lines = pane.inside(width, height)
                if width >= (78 if pane.zoomed else 38) and height >= (19 if pane.zoomed else 3):
                    assert len(lines) <= height
                    assert max(map(width_of, lines)) <= width
