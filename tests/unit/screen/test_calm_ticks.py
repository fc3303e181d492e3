"""While all is well, the live screen skips its rules at two ticks of three. That must hide nothing."""

from itertools import islice

import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model.messages import Event, Sample
from nvtop_py.session.playback.live_player import LivePlayer
from nvtop_py.transport.stream import Arrival
from nvtop_py.tui.controls import Controls
from nvtop_py.tui.viewer import Viewer
from tests.support.screens import Ticks, press, text_of
from tests.support.simulation import START_S, arrivals

SIZE = (160, 50)
HEALTHY = SCENARIOS["healthy"]


def watched(messages):
    """Gives the viewer after each second, once it has drawn."""
    stream = Ticks(messages)
    viewer = Viewer(LivePlayer(stream), Controls())
    while stream.left:
        viewer.player.poll()
        viewer.update()
        viewer.lines(*SIZE)
        yield viewer


def first_second_with(finding_id, messages):
    found = ({finding.id for finding in viewer.scene.findings} for viewer in watched(messages))
    return next(second for second, ids in enumerate(found) if finding_id in ids)


@pytest.mark.parametrize("second", [20, 21, 22])
def test_an_xid_shows_at_once(second):
    messages = list(arrivals(HEALTHY, 25))
    uuid = messages[1].message.gpus.gpus[0].uuid
    last = max(index for index, each in enumerate(messages) if each.viewer_s == START_S + second)
    xid = Event("xid", messages[last].message.wall_s, "Xid 79 on GPU 0", uuid, 79)
    messages.insert(last, Arrival(messages[0].node, xid, START_S + second))
    assert first_second_with("gpu-errors", messages) == second


@pytest.mark.parametrize("second", [20, 21, 22])
def test_a_fault_that_only_the_samples_tell_shows_within_two_seconds(second):
    def with_a_link_down(arrival):
        sample = arrival.message
        if not isinstance(sample, Sample) or arrival.viewer_s < START_S + second:
            return arrival
        gpus = structs.replace(sample.gpus, link_states="d" + sample.gpus.link_states[1:])
        return arrival._replace(message=structs.replace(sample, gpus=gpus))

    messages = [with_a_link_down(arrival) for arrival in arrivals(HEALTHY, 25)]
    assert second <= first_second_with("nvlink-down", messages) <= second + 2


def test_the_line_of_a_job_is_two_ticks_old_at_most_and_up_to_date_in_a_pause():
    def job_line(viewer, keys=()):
        return text_of(press(viewer, keys, SIZE)[1:2])

    messages = list(arrivals(HEALTHY, 20))
    shown = [job_line(viewer) for viewer in watched(messages)]
    fresh = [job_line(viewer, "JJ") for viewer in watched(messages)]  # zooming draws all anew
    assert shown != fresh
    assert all(shown[second] in fresh[second - 2 : second + 1] for second in range(2, 21))
    second = next(second for second in range(21) if shown[second] != fresh[second])
    viewer = next(islice(watched(messages), second, None))
    assert job_line(viewer, ["space"]) == fresh[second]
