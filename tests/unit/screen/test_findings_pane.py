from nvtop_py.widgets.base.pane import Frame
from nvtop_py.widgets.panes.findings import FindingsPane, worst_lines
from tests.support.link_stories import Story
from tests.support.simulation import drawn


def test_a_stale_node_gets_no_clean_bill_of_health():
    story = Story().watch(3)
    assert "Nothing looks wrong" in drawn(FindingsPane, story.session, 78, 19)
    story.session.ingest((), story.now_s + 6)
    text = drawn(FindingsPane, story.session, 78, 19)
    assert "Nothing looks wrong" not in text
    assert "the data of node is stale" in text
    assert "stale" in worst_lines(Frame(story.session.snapshot, story.node, ()), 80, 1)[0][0][0]
