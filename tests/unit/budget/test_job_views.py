"""A job's pace and budget on the screen, in JSON, in Prometheus and on the report's page."""

import re

import pytest
from msgspec import to_builtins

from nvtop_py.budget.losses import shown_parts
from nvtop_py.budget.parts import Claim, budget_of
from nvtop_py.reports.status_json import status_json
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.summary import summarise
from nvtop_py.reports.summary_html import summary_page
from nvtop_py.session.session import Session
from nvtop_py.widgets.panes.jobs import JobsPane
from tests.support.budget_stories import Process, watched
from tests.support.made_up_stacks import sampled
from tests.support.screens import press, text_of, viewer_of
from tests.support.serving import scraped, series
from tests.support.simulation import arrivals, drawn, simulate, without_mpi

PARTS = {"work", "communication", "waiting", "input", "host", "queued", "unknown"}


def single_process():
    return watched(Process(profile=sampled(("train:4 < main:9", 1, "work"))), gauges={"busy_pct": 75})


def test_a_single_gpu_process_is_a_job_with_the_same_keys_live_and_in_the_report():
    log = single_process()
    (live,), (whole,) = status_json(log.session.snapshot, [])["jobs"], to_builtins(summarise(log))["jobs"]
    assert (
        live.keys()
        == whole.keys()
        >= {"step_s", "pace_pct", "pace_source", "tflops_per_s", "memory_full_in_s"}
    )
    for job in (live, whole):
        assert job["budget"] == dict.fromkeys((f"{part}_pct" for part in PARTS), 0) | {
            "work_pct": 75,
            "host_pct": 25,
        }
        assert job["hot"] == [{"function": "train", "file": "/src/app.c", "line": 4, "time_pct": 100}]
        assert (job["user"], job["processes"], list(job["ranks"])) == ("ada", 1, [])


def test_prometheus_has_each_part_and_each_price():
    text = scraped(simulate("straggler", 15))
    shares = {sample.labels["part"]: sample.value for sample in series(text, "job_time_ratio")}
    assert (shares.keys(), sum(shares.values())) == (PARTS, pytest.approx(1, abs=1e-4))
    (price,) = series(text, "finding_lost_ratio")
    assert (price.labels["id"], price.value) == ("rank-imbalance", pytest.approx(shares["waiting"], abs=0.05))
    assert series(text, "job_step_seconds")


def test_the_pane_has_a_row_for_each_job_and_the_chosen_ones_functions():
    lines = drawn(JobsPane, simulate("tour", 30), 118, 24).splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["job", "train.py", "xhpl"]
    assert re.search(r"train.py +demo +6 +6 +\d+ ms .* 100%.*█+.* small kernels", lines[2])
    assert "train (app.c:4)" in drawn(JobsPane, single_process().session, 78, 20)


@pytest.mark.parametrize("size", [(30, 10), (40, 19), (80, 24)], ids=str)
def test_the_pane_fits_a_small_screen(size):
    assert "train.py" in text_of(press(viewer_of("straggler", 12), "J", size))


def test_the_overview_leads_with_the_job_and_a_click_there_opens_the_pane():
    viewer = viewer_of("straggler", 15)
    lines = text_of(viewer.lines(120, 40)).splitlines()
    assert "loses most to waiting for rank 5" in lines[1] and "1 NVLink" in lines[2]
    viewer.dashboard.click(5, 1)
    assert "J Jobs" in text_of(viewer.lines(120, 40))


def test_a_hang_is_what_its_job_loses_most_to():
    assert "a hang" in drawn(JobsPane, simulate("hang", 40), 98, 3)


def test_the_page_charts_pace_and_budget():
    log = RunLog()
    for _ in log.play(arrivals("straggler", 30)):
        pass
    page = summary_page(summarise(log), log.series, None, None)
    assert 'aria-label="Pace over time"' in page and 'aria-label="Where the time goes over time"' in page


def test_a_job_whose_ranks_have_no_numbers_has_its_row_and_its_budget():
    waits = Process(profile=sampled(("recv < step:3", 0.4, "communication"), ("step:2", 0.6, "work")))
    session = watched(waits, waits, numbered=False, job_certain=True).session
    (job,) = status_json(session.snapshot, [])["jobs"]
    assert [(rank["rank"], rank["pid"]) for rank in job["ranks"]] == [(None, 100), (None, 101)]
    assert (job["budget"]["work_pct"], job["budget"]["communication_pct"]) == (60, 40)
    assert "communication 40%" in drawn(JobsPane, session, 98, 20)


def test_kernel_times_that_are_alike_leave_waiting_unknown():
    session = Session()
    session.ingest(each._replace(message=without_mpi(each.message)) for each in arrivals("healthy", 25))
    (job,) = status_json(session.snapshot, [])["jobs"]
    assert job["mpi_pct"] > 5 and job["imbalance_pct"] is None
    assert "kernel times cannot show waiting for ranks that take turns" in job["notes"]


def test_the_pane_and_the_finding_give_one_price_for_an_underfilled_gpu():
    session = simulate("underfilled", 15)
    (finding,) = (each for each in session.findings if each.id == "gpu-underfilled")
    (job,) = status_json(session.snapshot, [])["jobs"]
    assert finding.lost_pct == pytest.approx(job["budget"]["work_pct"], abs=0.01)
    assert f"small kernels ({finding.lost_pct:.0f}%)" in drawn(JobsPane, session, 150, 24)


@pytest.mark.parametrize(
    ("shares", "texts"),
    [
        ((0.336, 0.337, 0.327), ["work 33%", "communication 34%", "waiting 33%"]),
        ((1 / 3, 1 / 3, 1 / 3), ["work 34%", "communication 33%", "waiting 33%"]),
        ((0.992, 0.0045, 0.0035), ["work 99%", "communication 1%"]),
    ],
)
def test_rounded_parts_add_up_to_100(shares, texts):
    budget = budget_of(map(Claim, ("work", "communication", "waiting"), shares))
    assert [text for _, text in shown_parts(budget)] == texts
    assert sum(to_builtins(budget).values()) == pytest.approx(100, abs=1e-9)
