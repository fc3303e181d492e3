"""Since when a finding has held, whose job it is about, and the list of those that are over."""

from unittest.mock import Mock

from nvtop_py.reports.summary.summary import summarise
from nvtop_py.reports.summary_html import summary_page
from nvtop_py.session.playback.live_player import LivePlayer
from nvtop_py.tui.controls import Controls
from nvtop_py.tui.viewer import Viewer
from nvtop_py.widgets.panes.findings import FindingsPane
from tests.support.job_stories import JobStory
from tests.support.link_stories import GB, Story
from tests.support.logged import Logged
from tests.support.screens import Ticks, press, text_of
from tests.support.simulation import START_S, WALL_S, drawn, simulate


def test_a_stall_is_dated_from_the_start_of_the_call_also_at_the_first_look():
    story = JobStory(4).watch(100).stand([0, 1, 2], "Allreduce").watch(45)
    stall = story.findings["rank-stalled"]
    assert (stall.since_s, stall.ranks, stall.job) == (100, (3,), "job")
    assert story.watch(20).findings["rank-stalled"].since_s == 100


def test_the_report_dates_a_stall_from_the_start_of_the_call():
    story = JobStory(4, session=Logged()).watch(100).stand([0, 1, 2], "Allreduce").watch(45)
    (stall,) = summarise(story.session.log).findings
    assert (stall.since_s, stall.start_s, stall.end_s) == (100, 100, 145)


def test_a_fault_is_dated_if_it_was_seen_to_come_and_otherwise_its_start_is_unknown():
    story = Story().watch(5)
    assert story.findings == {}
    story.states[1, 2] = "d"
    came_s = story.watch(1).now_s
    assert story.findings["nvlink-down"].since_s == came_s
    assert story.watch(5).findings["nvlink-down"].since_s == came_s
    (found,) = simulate("failed-link", 3).findings
    assert (found.since_s, found.job, found.user) == (None, None, None)


def test_a_finding_about_gpus_names_the_job_its_user_and_the_ranks_on_them():
    story = Story().start((0, 1), "ada's", user="ada").start((2, 3), "bob's", user="bob")
    story.watch(15, rate=lambda gpu, link: GB if gpu < 2 else 0)
    found = story.findings["nvlink-unused"]
    assert (found.job, found.user, found.ranks, found.gpus) == ("bob's", "bob", (0, 1), (2, 3))


def test_the_same_trouble_in_two_jobs_is_two_findings_with_their_own_times():
    story = Story(session=Logged())
    for job in ("first", "second"):
        story.stop().watch(30).start(range(4), job, user=f"{job}-user")
        for _ in range(30):
            story.watch(1, rate=lambda gpu, link: 0 if (gpu, link) == (0, 0) else 10 * GB)
    found = [f for f in summarise(story.session.log).findings if f.id == "nvlink-uneven"]
    assert [(f.job, f.user) for f in found] == [("first", "first-user"), ("second", "second-user")]
    assert 30 <= found[0].start_s < found[0].end_s <= 62 and found[1].start_s >= 90


def test_the_bar_of_a_finding_about_a_whole_job_covers_only_that_job():
    session = Logged()
    JobStory(2, job="early", session=session).watch(100)
    JobStory(4, job="late", session=session).waits([0, 1, 2], 0.5, 0.45).watch(100)
    summary = summarise(session.log)
    assert {(f.job, f.start_s) for f in summary.findings if f.overall} == {("late", 100)}
    page = summary_page(summary, session.log.series, None, None).partition('id="findings"')[2]
    assert "left:50.0%;width:50.0%" in page and "left:0.0%;width:100.0%" not in page


def test_the_pane_says_since_when_and_whose():
    session = simulate("hang", 5)  # it has hung for 30 s when it begins
    assert [(finding.user, finding.since_s) for finding in session.findings] == [("demo", WALL_S - 30)]
    assert "since 07:59:30, user demo, job slurm:4417.0, rank 6" in drawn(FindingsPane, session, 120, 20)


def test_a_finding_that_is_over_stays_in_the_pane_with_its_times():
    told = Mock(now_s=START_S, troubles=[])
    story = JobStory(4, session=told).watch(100).stand([0, 1, 2], "Allreduce").watch(40)
    story.states = ["e"] * 4
    story.watch(20)
    stream = Ticks([arrival for call in told.ingest.call_args_list for arrival in call.args[0]])
    viewer = Viewer(LivePlayer(stream), Controls())
    while stream.left:
        viewer.player.poll()
        viewer.update()
    assert "No findings now; f lists" in text_of(press(viewer, [], (120, 50)))
    text = text_of(press(viewer, ["f"], (120, 50)))
    assert "Nothing looks wrong" not in text
    assert "rank-stalled · 00:18:20 to 00:19:00, job job, rank 3" in text
