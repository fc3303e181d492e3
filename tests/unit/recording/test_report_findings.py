"""Which of the findings that came and went during a run its summary lists, and how it words them."""

import re

import pytest
from msgspec import structs

from nvtop_py.reports.charts import time_charts
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.summary import summarise
from nvtop_py.reports.summary.verdict import verdict
from nvtop_py.reports.summary_html import summary_page
from nvtop_py.reports.summary_tables import full_sections
from nvtop_py.reports.summary_text import summary_lines
from nvtop_py.reports.timeline_text import timeline_lines
from nvtop_py.widgets.panes.ranks.pane import RanksPane
from tests.support.job_stories import JobStory
from tests.support.link_stories import Story
from tests.support.logged import Logged
from tests.support.simulation import arrivals, drawn


def healthy_for(seconds):
    return JobStory(4, session=Logged()).watch(seconds)


def seen_live(story):
    return {episode.finding.id for episode in story.session.log.findings.intervals}


def listed(story):
    return {finding.id for finding in summarise(story.session.log).findings}


def test_a_rank_that_writes_the_results_in_the_last_seconds_is_no_straggler():
    story = healthy_for(60).waits([1, 2, 3], 0.6, 0.55).watch(2)
    assert (seen_live(story), listed(story)) == ({"rank-imbalance"}, set())


def test_a_long_phase_of_imbalance_is_listed_though_the_whole_run_does_not_show_it():
    story = healthy_for(300).waits([1, 2, 3], 0.3, 0.25).watch(25).waits([1, 2, 3], 0.05, 0.01).watch(20)
    findings = summarise(story.session.log).findings
    assert {(finding.id, finding.overall) for finding in findings} == {("rank-imbalance", False)}


def test_what_a_hang_caused_before_it_counted_as_one_is_not_listed():
    story = healthy_for(60).stand([0, 1, 2], "Allreduce").watch(40)
    assert (seen_live(story), listed(story)) == (
        {"rank-imbalance", "rank-stalled"},
        {"rank-stalled"},
    )


def test_an_imbalance_from_long_before_a_hang_is_still_listed():
    story = healthy_for(1).waits([0, 1, 2], 0.5, 0.45).watch(300).stand([0, 1, 2], "Allreduce").watch(40)
    assert listed(story) == {"rank-imbalance", "rank-stalled"}


def test_a_long_stall_that_passed_does_not_hide_the_hang_in_which_the_job_ended():
    story = healthy_for(60).stand([0, 1, 2], "Allreduce").watch(90)
    story = story.go_on().watch(60).stand([0, 1, 3], "Allreduce").watch(40)
    summary = summarise(story.session.log)
    assert [finding.ranks for finding in summary.findings] == [(3,), (2,)]
    assert verdict(summary).startswith("3 ranks in Allreduce for 40 s; rank 2 has not arrived.")


def test_a_fabric_that_was_down_is_listed_though_no_job_ran():
    assert listed(Story(session=Logged(), fabric="not started").watch(3)) == {"fabric-down"}


def text_of(story):
    return " ".join(" ".join(summary_lines(summarise(story.session.log))).split())


def test_waiting_leads_the_verdict_with_what_curing_it_would_gain():
    story = JobStory(4, session=Logged()).waits([0, 1, 2], 0.70, 0.69).waits([3], 0.02, 0.01).watch(30)
    assert verdict(summarise(story.session.log)) == (
        "app loses most to waiting for rank 3: 52% of its time. MPI takes 53% of the time."
    )


def test_a_deadlock_is_the_headline():
    story = JobStory(2, session=Logged()).watch(60).stand([0, 1], "Recv", lambda rank: 1 - rank).watch(40)
    assert re.fullmatch(
        r"Deadlock for \d+ s: rank 0 waits in Recv for rank 1, rank 1 waits in Recv for rank 0\.",
        verdict(summarise(story.session.log)),
    )


def test_a_sampled_job_has_one_figure_for_its_waiting():
    story = JobStory(2, source="sampled", session=Logged()).waits([0], 0.7, 0).waits([1], 0.06, 0).watch(30)
    text, log = text_of(story), story.session.log
    assert "waiting for rank 1: about 32% of its time" in text
    assert re.search(r"waiting ~[\d.]+ s ~32\.0%", text)
    page = summary_page(summarise(log), log.series, None, None)
    assert ("<b>~32.0%</b>" in page, "needs the probe" in page, "Imbalance" in page) == (True, False, False)


def test_a_finding_in_the_summary_is_whole_or_only_named():
    summary = summarise(healthy_for(30).waits([1, 2, 3], 0.6, 0.55).watch(60).session.log)
    told = [f"Fault {n} {'is told at length, ' * 7}and this is its cause." for n in range(6)]
    findings = [structs.replace(summary.findings[0], summary=text) for text in told]
    lines = summary_lines(structs.replace(summary, findings=findings))
    text = " ".join(" ".join(lines).split())
    shown = text.count("Fault ")
    assert 0 < shown < 6 and len(lines) <= 23
    assert all(whole in text for whole in told[:shown])
    assert f"{6 - shown} more (report --full): rank-imbalance" in text


@pytest.mark.parametrize(("seconds", "second_tick"), [(20, "5 s"), (200, "30 s"), (400, "1 min")])
def test_charts_name_their_unit_of_time_and_keep_each_colour_to_one_meaning(seconds, second_tick):
    budget, chart = time_charts(healthy_for(20).session.log.series, seconds)
    assert chart.x_ticks[1][1] == second_tick
    assert {curve.label: curve.tone for curve in chart.curves} == {"in MPI": "transfer", "waiting": "wait"}
    assert [curve.tone for curve in budget.curves] == ["work", "transfer", "wait"]


def test_a_functions_share_is_the_same_on_screen_and_in_the_report():
    log = RunLog()
    for arrival in arrivals("straggler", 31):
        log.ingest([arrival])
    longest = summarise(log).jobs[0].functions[0]
    row = drawn(RanksPane, log.session, 78, 19, keys="c").splitlines()[3].split()
    assert [row[0], row[3]] == [longest.name, f"{longest.time_pct:.0f}%"]


def test_waiting_beside_a_perfect_load_balance_is_explained():
    story = JobStory(2, session=Logged()).waits([0, 1], 0.2, 0.19).watch(30)
    assert "no one rank is the cause: they take turns being late" in text_of(story)


def test_memory_that_gives_way_to_a_finding_is_in_the_full_report():
    log = RunLog()
    for arrival in arrivals("tour", 15):
        log.ingest([arrival])
    summary = summarise(log)
    screen = " ".join(" ".join(summary_lines(summary)).split())
    assert (summary.findings[0].summary in screen, "resident" in screen) == (True, False)
    assert "resident" in "".join(next(full_sections(summary)))
    assert "on /scratch/model.pt." in " ".join(" ".join(timeline_lines(summary, full=False)).split())


def test_a_long_note_is_wrapped_and_not_cut():
    note = "no MPI library is loaded (or it is linked statically), and no NCCL kernel was seen, so use wrap"
    lines = summary_lines(summarise(healthy_for(5).session.log, warnings=[note]))
    assert (note in " ".join(" ".join(lines).split()), max(map(len, lines))) == (True, 80)
