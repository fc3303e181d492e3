"""What the GPUs pane shows."""

import re
from unittest.mock import Mock

import pytest
from msgspec import structs

from nvtop_py.collectors.gpu.reader import unidentified
from nvtop_py.collectors.simulated.scenarios import Scenario
from nvtop_py.model.gpus import GpuLayout, GpuSample
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.base.text import width_of
from nvtop_py.widgets.panes.gpus.pane import GpusPane
from tests.support.simulation import drawn, frame_of, simulate


def test_busy_stands_beside_sms_active_and_the_underfilled_gpu_is_marked():
    text = drawn(GpusPane, simulate("underfilled", 12), 48, 9, zoomed=False)
    assert re.search(r"▲2 +100% +\S+ +6% +0.4% +61/80G +1\d\d W", text)
    assert text.count("▲") == 1


def test_a_low_box_still_shows_every_gpu():
    lines = drawn(GpusPane, simulate("underfilled", 3), 38, 3, zoomed=False).splitlines()
    assert lines[1].split() == ["GPU", *"01234567"]
    assert (lines[2].split()[3], lines[3].split()[3]) == ("100", "6")


def test_a_bound_from_the_grids_is_marked_as_one():
    text = drawn(GpusPane, simulate(Scenario("", links=12, underfilled_gpu=1), 6), 78, 9, zoomed=False)
    assert re.search(r"1 +100% .* ≤[78]% ", text)  # 8 blocks on 108 SMs, and a little NCCL
    assert "≤ at most, going by the grids" in text


def test_zoomed_it_graphs_the_gpu_and_the_host_a_page_at_a_time():
    session = simulate("healthy", 30)
    pages = "\n".join(drawn(GpusPane, session, 78, 19, keys=["g"] * page) for page in range(8))
    for title in ("SMs active", "memory", "power", "temperature", "SM clock", "host CPU", "host memory"):
        assert re.search(rf"{title} \d.* 0-\d", pages)


def test_the_dcgm_key_asks_the_screen():
    shell = Mock(spec=Shell)
    drawn(GpusPane(shell), simulate("hpl", 1), 78, 19, keys=["d"])
    shell.toggle_dcgm.assert_called_once_with()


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


def test_a_gpu_whose_uuid_cannot_be_read_shows_no_made_up_one():
    session = Session()
    lost = structs.replace(unidentified(1), error="has fallen off the bus")
    sample = Sample(0, 0, GpuSample((0.0,)))
    session.ingest(Arrival("node", message, 0) for message in (Layout(GpuLayout((lost,))), sample))
    (finding,) = session.findings
    assert finding.evidence.startswith("NVIDIA GPU at an unknown address, UUID unknown")
    assert "address  –" in drawn(GpusPane, session, 98, 19)
