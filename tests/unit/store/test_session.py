"""What the store promises to everything that reads a snapshot."""

from itertools import chain

import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.links.history import LinkHistory
from nvtop_py.model.messages import Sample
from nvtop_py.reports.prometheus import exposition
from nvtop_py.reports.status_json import status_json
from nvtop_py.session.rules import RULES
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.simulation import START_S, arrivals

MIXED = {
    "bridged": structs.replace(SCENARIOS["healthy"], gpus=2, links=12, ranks=2),
    "no-gpus": structs.replace(SCENARIOS["straggler"], gpus=0),
    "large": SCENARIOS["failed-link"],
}


def everything_in(snapshot):
    findings = [finding for rule in RULES for finding in rule.check(snapshot)]
    return status_json(snapshot, findings, 60), exposition(snapshot, findings)


def renamed(heard, node):
    return [arrival._replace(node=node) for arrival in heard]


def later(heard, seconds):
    """The same messages, as if the node had started that much later."""
    for node, message, at_s in heard:
        if isinstance(message, Sample):
            message = structs.replace(message, mono_s=message.mono_s + seconds)
        yield Arrival(node, message, at_s + seconds)


@pytest.mark.parametrize("scenario", ["underfilled", "hang", "nccl", "nccl-hang"])
def test_a_snapshot_stays_as_it_was_through_more_samples_new_layouts_and_new_nodes(scenario):
    heard = list(arrivals(scenario, 26))
    early = [arrival for arrival in heard if arrival.viewer_s <= START_S + 20]
    stopped, going_on = Session(), Session()
    stopped.ingest(early)
    going_on.ingest(early)
    snapshot = going_on.snapshot  # nothing is read from it until the end

    going_on.ingest(heard[len(early) :])
    going_on.ingest(later(renamed(arrivals(MIXED["bridged"], 3), heard[0].node), 27))
    going_on.ingest(later(renamed(arrivals("healthy", 3), "another"), 27))

    assert everything_in(going_on.snapshot) != everything_in(stopped.snapshot)
    assert everything_in(snapshot) == everything_in(stopped.snapshot)


def test_a_node_reads_the_same_alone_as_among_nodes_of_other_sizes_that_join_later():
    def figures(session, name):
        nodes = status_json(session.snapshot, [], 60)["nodes"]
        return nodes[list(session.snapshot.nodes).index(name)]

    heard = {
        name: renamed(later(arrivals(scenario, 15 - 4 * index), 4 * index), name)
        for index, (name, scenario) in enumerate(MIXED.items())
    }
    together = Session()
    together.ingest(sorted(chain(*heard.values()), key=lambda arrival: arrival.viewer_s))
    for name, own in heard.items():
        alone = Session()
        alone.ingest(own)
        assert figures(together, name) == figures(alone, name)


def test_a_bug_of_ours_is_raised_and_no_node_is_blamed(monkeypatch):
    def bug(self, batch):
        raise ValueError("operands could not be broadcast together")

    monkeypatch.setattr(LinkHistory, "ingest", bug)
    session = Session()
    with pytest.raises(ValueError, match="broadcast"):
        session.ingest(arrivals("healthy", 3))
    assert session.troubles == []
    assert [(node.problem, node.events) for node in session.statuses.values()] == [(None, ())]
