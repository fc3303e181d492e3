"""A node that sends valid messages without end."""

import sys

import pytest

from nvtop_py.model.messages import Sample
from nvtop_py.transport.allowance import Allowance
from tests.support.paths import PROGRAMS
from tests.support.stream_watch import StreamWatch


@pytest.mark.parametrize("kind", ["samples", "mark", "xid", "stacks"])
def test_a_flooding_node_is_dropped_with_the_reason_and_the_other_goes_on(kind):
    flood = f"{sys.executable} {PROGRAMS / 'flooding_collector.py'} {kind}"
    via = f"""sh -c 'if [ {{host}} = bad ]; then exec {flood}; fi; exec "$@"' sh"""
    with StreamWatch("-H", "bad,good", "--via", via) as watching:
        watching.until(lambda: watching.events("bad", "lost"))
        lost = watching.events("bad", "lost")[0]
        assert "floods us" in lost.message.text
        assert sum(a.node == "bad" and a.viewer_s <= lost.viewer_s for a in watching.arrivals) < 40_000
        watching.until_samples("good")
        assert not watching.events("good", "lost")


def test_the_backlog_of_a_viewer_that_stood_still_for_an_hour_is_no_flood():
    allowance, sample = Allowance(0.0), Sample(0, 0)
    assert all(allowance.admits(sample, 2000, 3600 + number / 5000) for number in range(5 * 3600))
