"""What the one loop tells, on a made-up clock."""

from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model.messages import Event
from nvtop_py.model.ranks import DIED
from nvtop_py.model.requests import TakeStacks
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.session.alerts import Alerts
from nvtop_py.session.playback.live_player import LivePlayer
from nvtop_py.session.watch import Watch, WatchSettings
from nvtop_py.transport.stream import Arrival
from nvtop_py.tui.controls import Controls
from nvtop_py.tui.viewer import Viewer
from tests.support.job_stories import JobStory
from tests.support.link_stories import Story
from tests.support.screens import Ticks, press, text_of
from tests.support.simulation import arrivals


class Handed:
    """A stream that gives what it has been handed."""

    expected, coming, at_s = (), (), 0

    def now_s(self):
        return self.at_s

    def poll(self, timeout_s):
        return self.coming


class Watched:
    """Stands in for a story's session, and turns a watch as the story goes."""

    def __init__(self):
        self.lines, self.heard, self._stream = [], [], Handed()
        self.watch = Watch(self._stream, WatchSettings(stacks=False), Alerts(self.lines.append))

    def ingest(self, arrivals, now_s=None):
        stream = self._stream
        stream.coming = list(arrivals)
        stream.at_s = now_s or (stream.coming[-1].viewer_s if stream.coming else stream.at_s)
        self.heard += self.watch.turn()

    def __getattr__(self, name):
        return getattr(self.watch.session, name)

    def told(self, finding_id):
        """Lists the severity and the event of each line."""
        words = (line.split() for line in self.lines)
        return [(line[2], line[4].rstrip(":")) for line in words if line[3] == finding_id]


def test_a_stall_that_turns_critical_starts_again_and_has_not_ended_in_between():
    watched = Watched()
    story = JobStory(2, session=watched).watch(20).stand([0], "Recv", lambda rank: 1).watch(40)
    assert watched.told("rank-stalled") == [("warning", "started")]
    story.stand([1], "Recv", lambda rank: 0).watch(60)
    assert watched.told("rank-stalled") == [("warning", "started"), ("critical", "started")]


def test_a_symptom_has_not_ended_while_its_job_hangs_and_ends_once_the_job_is_gone():
    watched = Watched()
    story = JobStory(4, session=watched).waits([0, 1, 2], 0.5, 0.45).watch(20)
    story.stand(range(4), "Allreduce").watch(120)
    assert list(story.findings) == ["rank-stalled"]
    assert watched.told("rank-imbalance") == [("warning", "started")]
    story.states = ["e"] * 4
    story.watch(15)
    assert watched.told("rank-imbalance") == [("warning", "started"), ("warning", "ended")]


def test_a_straggler_that_catches_up_has_ended():
    watched = Watched()
    story = JobStory(4, session=watched).waits([0, 1, 2], 0.5, 0.45).watch(20)
    story.waits([0, 1, 2], 0.05, 0.01).watch(20)
    assert watched.told("rank-imbalance") == [("warning", "started"), ("warning", "ended")]


def test_a_fault_has_not_ended_because_its_node_falls_silent():
    watched = Watched()
    story = Story(session=watched).watch(5)
    story.states[1, 2] = "d"
    story.watch(5)
    for second in range(1, 60):
        watched.ingest((), story.now_s + second)
    watched.watch.alerts.close()
    assert watched.told("nvlink-down") == watched.told("node-unreachable") == [("critical", "started")]


def test_the_death_of_a_rank_is_told_once_and_never_ends():
    watched = Watched()
    story = JobStory(4, session=watched).watch(5)
    story.states[2] = DIED
    story.watch(2).states = [DIED] * 4
    story.watch(60)
    watched.watch.alerts.close(job_ended=True)
    (line,) = watched.lines
    assert "critical rank-died started: Rank 2 of app died." in line


def test_time_in_which_we_stood_still_is_no_silence_but_what_follows_is():
    watched = Watched()
    story = Story(session=watched).watch(5)
    for second in range(40, 50):
        watched.ingest((), story.now_s + second)
    assert watched.lines == []
    for second in range(50, 60):
        watched.ingest((), story.now_s + second)
    assert watched.told("node-unreachable") == [("critical", "started")]


def test_a_report_finds_no_silent_node_where_the_recorder_stood_still():
    """It then reads one node's backlog before the other's."""
    heard = list(arrivals(structs.replace(SCENARIOS["healthy"], nodes=2, gpus=2, ranks=2), 60))
    stop_s = heard[0].viewer_s + 10
    backlog = sorted((each for each in heard if stop_s < each.viewer_s <= stop_s + 40), key=lambda a: a.node)
    log = RunLog()
    for _ in log.play(
        [
            *(each for each in heard if each.viewer_s <= stop_s),
            *(each._replace(viewer_s=stop_s + 40) for each in backlog),
            *(each for each in heard if each.viewer_s > stop_s + 40),
        ]
    ):
        pass
    assert "node-unreachable" not in {interval.finding.id for interval in log.findings.intervals}


def test_a_report_judges_a_last_sample_that_follows_closely():
    watched = Watched()
    story = Story(session=watched).watch(5)
    story.states[1, 2] = "d"
    closely_s = story.now_s + 0.1
    story.watch(1)
    heard = [each._replace(viewer_s=min(each.viewer_s, closely_s)) for each in watched.heard]
    log = RunLog()
    for _ in log.play([*heard, Arrival(story.host, Event("ended", 0), closely_s)]):
        pass
    assert [interval.finding.id for interval in log.findings.intervals] == ["nvlink-down"]


def test_space_pauses_only_the_picture():
    watched, requests, lines = Watched(), [], []
    JobStory(4, session=watched).watch(5).stand([0, 1, 2], "Allreduce").watch(40)
    stream = Ticks(watched.heard)
    stream._now_s, stream.request = 0, lambda node, request: requests.append(request) or True
    viewer = Viewer(LivePlayer(stream, alerts=Alerts(lines.append), stacks=True), Controls())
    for tick in range(len(stream.left)):
        viewer.player.poll()
        viewer.update()
        if tick == 3:
            press(viewer, ["space"], (120, 40))
    assert (viewer.player.paused, list(viewer.scene.findings)) == (True, [])
    assert any("warning rank-stalled started" in line for line in lines)
    assert {type(request) for request in requests} == {TakeStacks}
    assert "has not arrived" in text_of(press(viewer, ["space"], (120, 40)))


def test_a_paused_picture_keeps_its_history_however_long_the_pause():
    def pictures(seconds_paused):
        stream = Ticks(
            list(arrivals(structs.replace(SCENARIOS["healthy"], gpus=2, ranks=2), 20 + seconds_paused))
        )
        viewer = Viewer(LivePlayer(stream), Controls())
        for _ in range(21):
            viewer.player.poll()
        viewer.press("space")
        while stream.left:
            viewer.player.poll()
        viewer.update()
        panes = [text_of(press(viewer, [key], (140, 45))) for key in "1234"]
        return [[line for line in pane.split("\n") if "●" not in line] for pane in panes]  # but the timeline

    assert pictures(260) == pictures(0)
