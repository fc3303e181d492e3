"""The longer interval of a large cluster, and a viewer that falls behind, on a made-up clock."""

import argparse
import functools
import select
import socket
from contextlib import closing
from itertools import pairwise

import pytest

from nvtop_py.cli.options import add_node_arguments, collector_options
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import FORMAT, Event, Hello, Layout, Sample
from nvtop_py.model.ranks import RankSample
from nvtop_py.session.session import Session
from nvtop_py.session.watch import Watch, WatchSettings
from nvtop_py.transport import live
from nvtop_py.transport.channel import Route
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival
from nvtop_py.transport.thinning import Thinner
from tests.support.job_stories import JobStory
from tests.support.link_stories import GB, Story
from tests.support.simulation import START_S, arrivals
from tests.support.staggered_nodes import Job, in_order, taken


@pytest.mark.parametrize(
    ("nodes", "flags", "interval_s", "told"),
    [
        (1024, [], 1, False),
        (1025, [], 2, True),
        (4096, [], 4, True),
        (8192, [], 4, True),
        (4096, ["--interval", "1"], 1, False),
    ],
)
def test_many_nodes_get_a_longer_interval_unless_one_is_given(capsys, nodes, flags, interval_s, told):
    add_node_arguments(parser := argparse.ArgumentParser())
    routes = [Route(tuple(map(str, range(nodes))), None)]
    assert collector_options(parser.parse_args(flags), routes).interval_s == interval_s
    assert (f"every {interval_s} s" in capsys.readouterr().err) == told


def as_a_server_thins_it(stream):
    """It gives one node's arrivals as a viewer of 4,096 servers gets them."""
    thinner = Thinner(1.0, 4)
    for node, message, at_s in stream:
        if isinstance(message, Hello):
            message = Hello(FORMAT, "0", node, "boot", 4.0, message.simulated)
        yield from (Arrival(node, kept, at_s) for kept in thinner.thinned([message]))


SLOW_STREAMS = {
    "collector": lambda scenario, seconds: arrivals(scenario, seconds, interval_s=4),
    "server": lambda scenario, seconds: as_a_server_thins_it(arrivals(scenario, seconds)),
}


def course_of(stream):
    """It gives when each warning was first told, and what holds at the end."""
    session, first_s = Session(), {}
    for _ in session.play(stream):
        holding = {(f.id, f.severity, f.ranks, f.gpus, f.cause) for f in session.findings}
        for finding in session.findings:
            if finding.severity != "info":
                first_s.setdefault((finding.id, finding.ranks, finding.gpus), session.now_s - START_S)
    return first_s, holding


@functools.cache
def usual_course(scenario):
    return course_of(arrivals(scenario, 72))


@pytest.mark.parametrize("slowly", SLOW_STREAMS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_at_4_s_the_same_is_found_no_sooner_and_little_later(scenario, slowly):
    usual_s, usual = usual_course(scenario)
    slow_s, slow = course_of(SLOW_STREAMS[slowly](scenario, 72))
    assert slow == usual
    assert slow_s.keys() <= usual_s.keys()
    assert all(-1 <= at_s - usual_s[key] <= 12 for key, at_s in slow_s.items()), (slow_s, usual_s)


def test_at_4_s_a_node_is_stale_and_unreachable_when_it_is_as_overdue_as_at_1_s():
    session = taken(arrivals("healthy", 20, interval_s=4))
    states = []
    for overdue_s in (2.4, 2.6, 14.9, 15.1):
        session.ingest([], START_S + 24 + overdue_s)
        states.append(session.snapshot.ordered[0].state)
    assert states == ["live", "stale", "stale", "unreachable"]


class EveryFourth(Session):
    """It takes a story that is told each second as if the nodes ticked every 4 s, out of step."""

    def ingest(self, arrivals, now_s=None):
        for node, message, at_s in arrivals:
            if node not in self.statuses:
                super().ingest([Arrival(node, Hello(FORMAT, "0", node, "first", 4.0), at_s)])
            due = isinstance(message, Sample) and (at_s + self.statuses[node].index) % 4 == 0
            if due or isinstance(message, Layout):
                super().ingest([Arrival(node, message, at_s)])
        super().ingest([], now_s)


@pytest.mark.parametrize("healthy_s", range(20, 24))
def test_at_4_s_a_hang_is_told_no_sooner_than_the_stall_time_and_within_an_interval_of_it(healthy_s):
    story = JobStory(2, nodes=4, session=EveryFourth()).watch(healthy_s).stand(range(7), "Allreduce")
    assert "rank-stalled" not in story.watch(29).findings
    told = [story.watch(1).findings.get("rank-stalled") for _ in range(5)]
    assert told[-1].severity == "warning"
    assert {finding.ranks for finding in told if finding} == {(7,)}


def test_at_4_s_one_broadcast_is_no_stall_but_links_that_fall_silent_after_steady_traffic_are():
    def stalled(talk_s):
        story = Story(session=EveryFourth()).start().watch(10).watch(talk_s, GB).watch(40)
        return "rank-stalled" in [finding.id for finding in story.session.findings]

    assert (stalled(2), stalled(20)) == (False, True)


@pytest.mark.parametrize("call", ["Allreduce", "Sendrecv"])
@pytest.mark.parametrize("thinned", [False, True])
def test_at_4_s_the_waiting_between_nodes_that_tick_out_of_step_is_whole(call, thinned):
    job = Job([0.1, 0.5, 0.6], call)
    streams = [job.collector(node, 1 + 1.3 * node, 61, 1.0 if thinned else 4.0) for node in range(3)]
    session = taken(in_order(*(map(as_a_server_thins_it, streams) if thinned else streams)))
    (view,) = session.snapshot.ranks.jobs
    assert view.shares().wait.tolist() == pytest.approx(job.waiting, abs=0.02)


def test_a_node_that_sends_extra_samples_leaves_no_holes_in_the_history_of_the_others():
    job = Job([0.5] * 4)
    streams = [job.collector(node, 1 + 0.9 * node, 61, 4.0) for node in range(3)]
    eager = (
        arrival._replace(message=Hello(FORMAT, "0", "n3", "boot", 4.0)) if number == 0 else arrival
        for number, arrival in enumerate(job.collector(3, 1, 61, 0.5))
    )
    (view,) = taken(in_order(*streams, eager)).snapshot.ranks.jobs
    assert view.last_mpi(10).ravel().tolist() == pytest.approx([0.5] * 80)


def test_thinning_keeps_the_samples_around_a_layout_and_the_one_in_which_a_rank_ends():
    samples = [Sample(at_s, at_s, ranks=RankSample("r" if at_s < 14 else "e")) for at_s in range(20)]
    sent = [*samples[:7], Layout(), *samples[7:9], Event("mark", 9), *samples[9:]]
    kept = [getattr(each, "mono_s", type(each)) for each in Thinner(1.0, 4).thinned(sent)]
    assert kept == [0, 4, 6, Layout, 7, Event, 11, 14, 18]


class SlowViewer(LiveStream):
    """Its nodes are on real sockets. Each read takes `read_s` of its clock, and each start `open_s`."""

    def __init__(self, nodes, interval_s, read_s, open_s=0.0):
        self.at_s, self.read_s, self.open_s, self.nodes = 0.0, read_s, open_s, {}
        routes = [Route((f"n{number}",), self._open_node) for number in range(nodes)]
        super().__init__(routes, Options(interval_s))

    def now_s(self):
        return self.at_s

    def _open_node(self, names, options, watch):
        self.at_s += self.open_s
        self.nodes[names[0]] = SocketNode(self, names[0], options.interval_s, watch)
        return self.nodes[names[0]]

    def poll(self, timeout_s):
        self.at_s += 0.05
        for node in self.nodes.values():
            node.send()
        return super().poll(0)


class SocketNode:
    failing = silent = False

    def __init__(self, viewer, name, interval_s, watch):
        self._viewer, self._name, self._interval_s, self._watch = viewer, name, interval_s, watch
        self._due_s = viewer.at_s + int(name[1:]) % 10 / 10 * interval_s
        self._ours, self._theirs = socket.socketpair()
        self._theirs.sendall(encode(Hello(FORMAT, "0", name, "boot", interval_s)))
        watch(self._ours.fileno(), select.EPOLLIN)

    def send(self):
        while self._due_s <= self._viewer.at_s and not self.silent:
            self._theirs.sendall(encode(Sample(self._due_s, self._due_s)))
            self._due_s += self._interval_s

    def receive(self, descriptor):
        self._viewer.at_s += self._viewer.read_s
        return [(self._name, self._ours.recv(2**16))]

    def close(self):
        self._watch(self._ours.fileno(), 0)
        self.silent = True
        self._ours.close()
        self._theirs.close()


def not_live(session):
    return {
        node.name: node.state for node in session.snapshot.ordered if node.state in ("stale", "unreachable")
    }


@pytest.mark.parametrize("interval_s", [1.0, 4.0])
def test_a_viewer_that_is_far_behind_blames_only_the_node_that_is_silent_and_so_does_its_recording(
    monkeypatch,
    interval_s,
):
    monkeypatch.setattr(live, "READS_AT_ONCE", 4)
    with closing(SlowViewer(40, interval_s, read_s=0.3)) as stream:
        watch, heard, blamed = Watch(stream, WatchSettings(stacks=False)), [], set()
        while stream.at_s < 100:
            heard += watch.turn()
            stream.nodes["n7"].silent = stream.at_s > 30
            blamed |= not_live(watch.session).keys()
    times_s = [a.viewer_s for a in heard if a.node == "n1" and isinstance(a.message, Sample)]
    assert max(after - before for before, after in pairwise(times_s)) > 12
    assert blamed == {"n7"}
    replay = Session()
    assert {name for _ in replay.play(heard) for name in not_live(replay)} == {"n7"}


def test_nodes_that_wait_their_turn_to_be_started_are_not_blamed():
    with closing(SlowViewer(60, 1.0, read_s=0.0, open_s=0.5)) as stream:
        watch = Watch(stream, WatchSettings(stacks=False))
        assert watch.await_answers(
            lambda: not_live(watch.session) or all(node.samples for node in watch.session.statuses.values())
        )
        assert stream.at_s > 30
        assert not_live(watch.session) == {}
