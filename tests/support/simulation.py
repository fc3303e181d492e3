"""Simulated nodes on a made-up clock, and panes as plain text."""

from unittest.mock import Mock

from msgspec import structs

from nvtop_py.collectors.options import Options
from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.collectors.sources import simulated_collector
from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.ranks import RankLayout, RankSample
from nvtop_py.session.rules import ranked
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.base.pane import Scene, Shell
from nvtop_py.widgets.base.text import fit

START_S = 1000.0
WALL_S = 1_800_000_000.0


def arrivals(scenario, seconds, interval_s=1):
    """What a scenario, or its name, sends from each of its nodes."""
    scenario = SCENARIOS[scenario] if isinstance(scenario, str) else scenario
    nodes = [structs.replace(scenario, node=node) for node in range(scenario.nodes)]
    collectors = [simulated_collector(node, Options(interval_s)) for node in nodes]
    try:
        for tick in range(0, seconds + 1, interval_s):
            for collector in collectors:
                for message in collector.tick(START_S + tick, WALL_S + tick):
                    yield Arrival(collector.hello.host, decode(encode(message)), START_S + tick)
    finally:
        for collector in collectors:
            collector.close()


def simulate(scenario, seconds):
    session = Session()
    session.ingest(arrivals(scenario, seconds))
    for node in session.snapshot.nodes.values():
        assert (node.problem, list(node.events)) == (None, [])
    return session


def frame_of(session):
    return Scene(session.snapshot, session.snapshot.ordered[0], session.findings)


def plain(lines, width):
    return "\n".join("".join(text for text, _ in fit(line, width)).rstrip() for line in lines)


def drawn(pane, session, width, height, zoomed=True, keys=()):
    """The title, inside and caption of a pane or pane class, after some keys. Its shell is a `Mock`."""
    pane = pane(Mock(spec=Shell)) if isinstance(pane, type) else pane
    pane.zoomed = zoomed
    frame = frame_of(session)
    for key in keys:
        pane.update(frame)
        pane.inside(width, height)
        offered = pane.keys()
        next(choice for choice in offered if key in choice.keys.split()).action()
    pane.update(frame)
    inside = pane.inside(width, height)[:height]
    return plain(inside if pane.empty else [pane.title(), *inside, pane.caption()], width)


def findings_of(session, rules):
    """Of only these rules."""
    return ranked([(rule, finding) for rule in rules for finding in rule.check(session.snapshot)])


def decoded(decoder, data):
    return [message for message, _ in decoder.decode(data)]


def without_mpi(message):
    """The message as it would be for a job without the MPI probe."""
    """The message of a job that only its NCCL kernels time."""
    if isinstance(message, Layout) and message.ranks:
        infos = tuple(structs.replace(info, source=None) for info in message.ranks.ranks)
        return structs.replace(message, ranks=RankLayout(infos))
    if isinstance(message, Sample):
        states = message.ranks.states
        return structs.replace(message, ranks=RankSample(states, (-1,) * 3 * len(states)))
    return message
