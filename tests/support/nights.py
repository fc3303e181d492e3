"""A recording around midnight of a node on which two users run a job each."""

from unittest.mock import Mock

from msgspec import structs

from nvtop_py.model.messages import Event, Sample
from nvtop_py.transport.stream import Arrival
from tests.support.link_stories import GB, Story
from tests.support.recordings import write_recording

MIDNIGHT_S = 1_800_057_600.0  # the start of 16 January 2027, UTC
START_WALL_S = MIDNIGHT_S - 60
_OFFSET_S = START_WALL_S - 501  # a story's first sample is at 501


def write_night(path):
    """Ada's job runs from 23:59:11 to 23:59:51. Bob's, from 00:00:11 to 00:01:01, leaves NVLink idle."""
    told = Mock()
    told.snapshot.nodes = {"node": Mock(samples=1, problem=None)}
    story = Story(session=told)

    def event(kind, **fields):
        told.ingest([Arrival("node", Event(kind, story.now_s + _OFFSET_S, **fields), story.now_s)])

    story.watch(11).start(range(4), "first", user="ada").watch(20, rate=GB)
    for pid in (100, 101):
        event("mark", text="epoch <3>\x1b", code=pid)
    story.watch(20, rate=GB).stop().watch(20).start(range(4), "second", user="bob", start_ticks=7).watch(20)
    for _ in range(3):
        event("xid", gpu="GPU-2", code=79)
    story.watch(30).stop().watch(10)
    heard = [arrival for call in told.ingest.call_args_list for arrival in call.args[0]]
    return write_recording(path, map(_on_the_clock, heard), offset_s=_OFFSET_S)


def _on_the_clock(arrival):
    if isinstance(arrival.message, Sample):
        return arrival._replace(message=structs.replace(arrival.message, wall_s=arrival.viewer_s + _OFFSET_S))
    return arrival
