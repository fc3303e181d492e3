"""The metrics of simulated nodes."""

from nvtop_py.core.finding import Finding
from nvtop_py.reports.prometheus import exposition
from tests.support.link_stories import Story
from tests.support.serving import scraped, series
from tests.support.simulation import simulate


def test_the_failed_link_is_the_only_one_down():
    text = scraped(simulate("failed-link", 3))
    assert [(s.labels["gpu"], s.labels["link"]) for s in series(text, "nvlink_up") if not s.value] == [
        ("1", "3")
    ]
    assert [s.labels["id"] for s in series(text, "findings")] == ["nvlink-down"]


def test_what_is_unknown_or_stale_has_no_series():
    session = simulate("hpl", 3)
    assert not series(scraped(session), "gpu_sm_active_ratio")
    assert len(series(scraped(session), "gpu_sm_active_bound_ratio")) == 8
    session.ingest((), session.now_s + 10)
    assert [line for line in scraped(session).splitlines() if line[:1] != b"#"] == [
        b"nvtop_py_collector_up 0.0"
    ]


def test_a_fabric_that_is_down_shows_on_an_idle_node():
    text = scraped(Story(fabric="in progress").watch(1).session)
    assert [sample.value for sample in series(text, "gpu_fabric_up")] == [0] * 4
    assert [sample.labels["id"] for sample in series(text, "findings")] == ["fabric-down"]
    assert [sample.value for sample in series(scraped(simulate("healthy", 1)), "gpu_fabric_up")] == [1] * 8
    assert not series(scraped(simulate("hpl", 1)), "gpu_fabric_up")


def test_findings_have_their_labels_and_a_bounded_number_of_distinct_series():
    starved = [
        Finding(
            "gpu-starved", "warning", "", "", "", "n", f"j{n // 2}", (0, 1), cause="data-loader", user='a"b'
        )
        for n in range(500)
    ]
    text = exposition(simulate("healthy", 1).snapshot, starved)
    labels = [sample.labels for sample in series(text, "finding_info")]
    assert len({tuple(each.values()) for each in labels}) == len(labels) == 100
    assert labels[1] == {
        "id": "gpu-starved",
        "severity": "warning",
        "job_id": "j0",
        "user": 'a"b',
        "gpu": "1",
        "cause": "data-loader",
    }
    assert [sample.value for sample in series(text, "findings")] == [500]
