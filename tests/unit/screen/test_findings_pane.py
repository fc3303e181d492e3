import pytest

from nvtop_py.collectors.simulated.scenarios import Scenario
from nvtop_py.widgets.base.pane import Scene
from nvtop_py.widgets.panes.findings import FindingsPane, worst_lines
from nvtop_py.widgets.panes.nodes import NodesPane
from tests.support.link_stories import Story
from tests.support.simulation import drawn, simulate


def test_a_stale_node_gets_no_clean_bill_of_health():
    story = Story().watch(3)
    assert "Nothing looks wrong" in drawn(FindingsPane, story.session, 78, 19)
    story.session.ingest((), story.now_s + 6)
    text = drawn(FindingsPane, story.session, 78, 19)
    assert "Nothing looks wrong" not in text
    assert "the data of node is stale" in text
    assert "stale" in worst_lines(Scene(story.session.snapshot, story.node, ()), 80, 1)[0][0][0]


@pytest.mark.parametrize(
    ("hardware", "gpus", "links"),
    [({"gpus": 0}, False, False), ({"links": 0}, True, False), ({}, True, True)],
)
def test_nothing_is_said_of_hardware_that_is_not_there(hardware, gpus, links):
    session = simulate(Scenario("", **hardware), 2)
    findings, nodes = (drawn(pane, session, 200, 20) for pane in (FindingsPane, NodesPane))
    assert "rank-imbalance" in findings
    assert ("gpu-" in findings, "nvlink-" in findings) == (gpus, links)
    assert ("busy" in nodes, "NVLink" in nodes) == (gpus, links)


def test_the_tour_tells_three_stories_each_with_its_cause():
    links, gpu, rank = (finding.summary for finding in simulate("tour", 200).findings)
    assert links.startswith("xhpl leaves NVLink idle on GPUs 6-7: UCX_TLS=sm,self,cuda_copy")
    assert gpu == "GPU 2 looks 100% busy, but reduce_rows<float> launches 8 blocks for 132 SMs."
    assert rank.startswith("Rank 3 is the straggler")
    assert rank.endswith("in save_checkpoint (train.py:88), on /scratch/model.pt.")
