"""The stream decoder and the session, fed with noise, other versions and damaged messages."""

import copy
import functools
import json
from itertools import pairwise
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import FORMAT, Event, Hello, Sample
from nvtop_py.reports.prometheus import exposition
from nvtop_py.reports.status_json import status_json
from nvtop_py.session.session import Session
from nvtop_py.transport.decoder import StreamDecoder
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.panes.gpus.pane import GpusPane
from nvtop_py.widgets.panes.kernels.pane import KernelsPane
from nvtop_py.widgets.panes.nodes import NodesPane
from nvtop_py.widgets.panes.nvlink.pane import NvlinkPane
from nvtop_py.widgets.panes.processes.pane import ProcessesPane
from nvtop_py.widgets.panes.ranks.pane import RanksPane
from tests.support.simulation import arrivals, decoded, drawn

PANES = (NodesPane, NvlinkPane, GpusPane, KernelsPane, RanksPane, ProcessesPane)
ODD_VALUES = [
    None,
    -1,
    0,
    1,
    7,
    2**31,
    2**63 - 1,
    -(2**63),
    2**64 - 1,
    10**30,
    0.5,
    1e300,
    -1e300,
    "",
    "\x1b[2J界",
    [],
    {},
    True,
]


@functools.cache
def sound_messages():
    scenario = structs.replace(SCENARIOS["straggler"], gpus=2, ranks=2, slow_rank=1)
    return [arrival.message for arrival in arrivals(scenario, 6)]


def sound_bytes():
    return b"".join(map(encode, sound_messages()))


@given(st.binary(max_size=300), st.lists(st.integers(0, 20_000), max_size=20))
def test_messages_survive_any_banner_and_any_cuts(banner, cuts):
    data, feed = banner + sound_bytes(), StreamDecoder()
    edges = [0, *sorted(cuts), len(data) + 20_000]
    pieces = [data[start:end] for start, end in pairwise(edges)]
    assert [message for piece in pieces for message in decoded(feed, piece)] == sound_messages()


def test_a_newer_version_of_the_same_format_is_read_without_what_it_added():
    lines = [json.loads(encode(message)) | {"added": [1]} for message in sound_messages()]
    lines[2:2] = [{"type": "forecast"}, {"type": "event", "kind": "flood", "wall_s": 1}]
    feed = StreamDecoder()
    assert (
        decoded(feed, "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode())
        == sound_messages()
    )
    assert feed.fault is None


@pytest.mark.parametrize(
    ("hello", "advice"),
    [
        (encode(Hello(FORMAT + 1, "9.0", "a", "b")), "update nvtop-py here"),
        (b'{"type":"hello","format":99,"version":"9.0","host":{"reshaped":1}}\n', "update nvtop-py here"),
        (encode(Hello(FORMAT - 1, "0.0.1", "a", "b")), "update nvtop-py on that node"),
    ],
)
def test_another_format_is_refused_with_the_side_to_update(hello, advice):
    feed = StreamDecoder()
    assert decoded(feed, hello + sound_bytes()) == []
    assert feed.fault.endswith(advice)


def test_nothing_is_read_after_a_damaged_message_which_may_have_been_a_layout():
    hello, layout, *samples = map(encode, sound_messages())
    feed = StreamDecoder()
    assert decoded(feed, hello + layout[:200] + b"\n" + b"".join(samples)) == sound_messages()[:1]
    assert "damaged" in feed.fault


def watch_beside_a_sound_node(data):
    """Whatever the bytes, every view can be made, and the sound node is untouched."""
    session = Session()
    for place, message in enumerate(decoded(StreamDecoder(), data)):
        session.ingest([Arrival("odd", message, 100 + place)])
    if session.snapshot.nodes:
        exposition(session.snapshot, session.findings)
    for message in decoded(StreamDecoder(), sound_bytes().replace(b"slurm:4417", b"slurm:4418")):
        session.ingest([Arrival("sound", message, 110)])
    status_json(session.snapshot, session.findings)
    for pane in PANES:
        drawn(pane, session, 120, 30)
    assert (session.snapshot.nodes["sound"].state, session.snapshot.nodes["sound"].samples) == ("live", 7)


@settings(max_examples=60)
@given(st.randoms(use_true_random=False))
def test_no_change_to_the_bytes_breaks_the_viewer(random):
    data = bytearray(sound_bytes())
    for _ in range(random.randint(1, 4)):
        start = random.randrange(len(data))
        data[start : start + random.choice([0, 1, 1, 50])] = random.choice(
            [b"", b"9", b"-", b",", b"\n", b"\xff", b"[" * 5000]
        )
    watch_beside_a_sound_node(bytes(data))


def damaged(random):
    """The stream with a few of its values replaced, dropped or repeated, and still JSON."""
    lines = [json.loads(encode(message)) for message in sound_messages()]
    for _ in range(random.randint(1, 3)):
        holder, key = lines, random.choice([1, random.randrange(len(lines))])
        while isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.93:
            holder = holder[key]
            key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        alike = [value for value in ODD_VALUES if isinstance(value, type(holder[key]))]
        change = random.choice(["alike", "alike", "alike", "any", "drop", "repeat"])
        if change == "drop":
            del holder[key]
        elif change == "repeat" and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        else:
            holder[key] = copy.deepcopy(random.choice(alike if change == "alike" else ODD_VALUES))
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_no_value_in_a_message_breaks_the_viewer(seed):
    watch_beside_a_sound_node(damaged(Random(seed)))


def test_a_flood_of_xids_ends_the_feed_but_all_that_a_real_collector_can_send_does_not():
    xid = encode(Event("xid", 1.8e9, "Xid 79 on GPU 15", "GPU-0c5e71d2-9a3b-4c1d-8e2f-6b7a5d4c3e2f", 79))
    decoder = StreamDecoder()
    decoder.decode(encode(Hello(FORMAT, "0", "node", "boot")))
    for second in range(20):
        assert len(decoder.decode(xid * 16 * 16 + encode(Sample(second, 1.8e9)))) == 257
    assert len(decoder.decode(xid * 10_000)) == 256 * 1024 // (len(xid) - 1)
    assert decoder.fault == "sent more than 256 KiB of events between two samples"
