"""One process owns the collectors, and another reads their stream without ever holding it up."""

import contextlib
import select
import socket
import time
from types import SimpleNamespace

import msgspec
import pytest

from nvtop_py.collectors.options import Options
from nvtop_py.core.errors import UserError
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.model.messages import Event, Hello, Layout, Sample
from nvtop_py.model.ranks import RankLayout
from nvtop_py.model.requests import SampleNow
from nvtop_py.transport import shared
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.local import local_route
from nvtop_py.transport.shared import SharedStream, StreamOwner
from nvtop_py.transport.stream import Arrival
from tests.support.processes import eventually


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


def owner_on(connection):
    stream = SimpleNamespace(expected=["a", "b"], is_local="b".__eq__, options=Options(interval_s=2))
    return StreamOwner(stream, connection)


def test_a_late_reader_gets_the_nodes_and_all_that_was_sent(sockets):
    sent = [Arrival("a", Hello(1, "1", "a", "boot"), 1.0)]
    sent += [Arrival("a", Sample(second, second), second + 0.5) for second in range(20_000)]
    owner_on(sockets[0]).send(sent)
    reader = SharedStream(sockets[1])
    assert (reader.expected, reader.options.interval_s) == (["a", "b"], 2)
    assert (reader.is_local("a"), reader.is_local("b")) == (False, True)
    read = []
    while len(read) < len(sent) and (arrivals := reader.poll(20)):
        read += arrivals
    assert read == sent


def test_a_reader_far_behind_misses_samples_but_no_change_of_state(sockets, monkeypatch):
    monkeypatch.setattr(shared, "MAX_BACKLOG_BYTES", 1000)
    owner = owner_on(sockets[0])
    owner.send([Arrival("a", Event("fault", 0, "x" * 4_000_000), 0)])  # more than the socket holds
    lost, ranks = Event("lost", 1, "cut off"), RankLayout()
    for number in range(1000):
        owner.send(
            [Arrival("a", Layout(ranks=ranks) if number == 5 else Layout(GpuLayout(note=str(number))), 1)]
        )
        owner.send([Arrival("a", Sample(number, number), 1), Arrival("b", lost, 2)])
    reader, read = SharedStream(sockets[1]), []
    while not read or not isinstance(read[-1], Sample):
        read += [arrival.message for arrival in reader.poll(0.05)]
        owner.send([Arrival("a", Sample(5000, 5000), 3)])
    assert read[1:3] == [Layout(GpuLayout(note="999"), ranks=ranks), lost]
    assert (read[3].kind, read[3].code) == (
        "behind",
        4000,
    )  # from an interval before the first that it missed
    assert read[4] == Sample(5000, 5000)


def test_a_reader_with_more_to_read_keeps_the_time_of_what_it_has_read(sockets, monkeypatch):
    monkeypatch.setattr(shared, "_MAX_READS_PER_POLL", 1)
    owner, reader = owner_on(sockets[0]), SharedStream(sockets[1])
    owner.send([Arrival("a", Sample(second, second), second) for second in range(20_000)])
    assert reader.poll(20)[-1].viewer_s == reader.now_s() < 19_999
    while reader.poll(20)[-1].viewer_s < 19_999:
        pass
    assert (reader.poll(0), reader.now_s()) == ([], pytest.approx(time.monotonic(), abs=60))


def test_half_a_line_holds_the_readers_clock_only_while_lines_come(sockets):
    owner_on(sockets[0])
    reader, line = SharedStream(sockets[1]), msgspec.json.encode(Arrival("a", Sample(7, 7), 7))
    sockets[0].sendall(line + b"\n" + line[:10])
    assert (len(reader.poll(20)), reader.now_s()) == (1, 7)
    assert (reader.poll(0), reader.now_s()) == ([], pytest.approx(time.monotonic(), abs=60))


def test_when_the_owner_goes_every_node_is_lost_once(sockets):
    owner_on(sockets[0])
    reader = SharedStream(sockets[1])
    sockets[0].shutdown(socket.SHUT_RDWR)
    assert [(node, message.kind) for node, message, _ in reader.poll(20)] == [("a", "lost"), ("b", "lost")]
    assert (select.select([reader], [], [], 0)[0], reader.poll(0)) == ([], [])


def test_an_owner_that_died_before_it_spoke_is_an_error(sockets):
    sockets[0].close()
    with pytest.raises(UserError, match="does not answer"):
        SharedStream(sockets[1])


def test_a_request_reaches_the_owners_collector_and_the_answer_comes_back(sockets):
    options = Options(interval_s=3600, simulate="healthy")
    with contextlib.closing(LiveStream([local_route("a")], options)) as live:
        owner, reader = StreamOwner(live, sockets[0]), SharedStream(sockets[1])
        samples = []

        def count_samples():
            owner.send(live.poll(0.05))
            samples.extend(a for a in reader.poll(0) if isinstance(a.message, Sample))
            return len(samples)

        assert not reader.request("a", SampleNow())  # it has not said hello yet
        eventually(lambda: count_samples() == 2)  # the second comes early, and the third in an hour
        assert (reader.request("b", SampleNow()), reader.request("a", SampleNow())) == (False, True)
        owner.take_commands()
        eventually(lambda: count_samples() == 3)
