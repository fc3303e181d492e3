"""The whole screen without a terminal, on simulated nodes and a made-up clock."""

from itertools import groupby

from nvtop_py.session.playback.live_player import LivePlayer
from nvtop_py.tui.controls import Controls
from nvtop_py.tui.viewer import Viewer
from tests.support.simulation import START_S, arrivals


class Ticks:
    """A stream that gives one tick for each poll."""

    def __init__(self, everything):
        self.expected = list(dict.fromkeys(arrival.node for arrival in everything))
        self.left = [list(tick) for _, tick in groupby(everything, lambda arrival: arrival.viewer_s)]
        self._now_s = START_S

    def now_s(self):
        return self._now_s

    def fileno(self):
        return None

    def poll(self, timeout_s):
        tick = self.left.pop(0) if self.left else []
        self._now_s = tick[0].viewer_s if tick else self._now_s
        return tick


def viewer_of(scenario, seconds, job_output=None):
    stream = Ticks(list(arrivals(scenario, seconds)))
    viewer = Viewer(LivePlayer(stream), Controls(), job_output)
    while stream.left:
        viewer.player.poll()
    viewer.update()
    return viewer


def press(viewer, keys, size):
    """As in the app, the screen is drawn before each key."""
    for key in keys:
        viewer.lines(*size)
        viewer.press(key, key if len(key) == 1 else None)
    return viewer.lines(*size)


def text_of(lines):
    return "\n".join("".join(text for text, _ in line).rstrip() for line in lines)
