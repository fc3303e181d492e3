"""Which of the findings that came and went during a run its summary lists."""

from nvtop_py.reports.summary.summary import summarise
from tests.support.job_stories import JobStory
from tests.support.link_stories import Story
from tests.support.logged import Logged


def healthy_for(seconds):
    return JobStory(4, session=Logged()).watch(seconds)


def seen_live(story):
    return {episode.finding.id for episode in story.session.log.findings.intervals}


def listed(story):
    return {finding.id for finding in summarise(story.session.log).findings}


def test_a_rank_that_writes_the_results_in_the_last_seconds_is_no_straggler():
    story = healthy_for(60).waits([1, 2, 3], 0.6, 0.55).watch(2)
    assert (seen_live(story), listed(story)) == ({"rank-imbalance", "mpi-bound"}, set())


def test_a_long_phase_of_imbalance_is_listed_though_the_whole_run_does_not_show_it():
    story = healthy_for(300).waits([1, 2, 3], 0.3, 0.25).watch(25).waits([1, 2, 3], 0.05, 0.01).watch(20)
    findings = summarise(story.session.log).findings
    assert {(finding.id, finding.overall) for finding in findings} == {
        ("rank-imbalance", False),
        ("mpi-bound", False),
    }


def test_what_a_hang_caused_before_it_counted_as_one_is_not_listed():
    story = healthy_for(60).stand([0, 1, 2], "Allreduce").watch(40)
    assert (seen_live(story), listed(story)) == (
        {"rank-imbalance", "mpi-bound", "rank-stalled"},
        {"rank-stalled"},
    )


def test_an_imbalance_from_long_before_a_hang_is_still_listed():
    story = healthy_for(1).waits([0, 1, 2], 0.5, 0.45).watch(300).stand([0, 1, 2], "Allreduce").watch(40)
    assert listed(story) == {"rank-imbalance", "mpi-bound", "rank-stalled"}


def test_a_fabric_that_was_down_is_listed_though_no_job_ran():
    assert listed(Story(session=Logged(), fabric="not started").watch(3)) == {"fabric-down"}
