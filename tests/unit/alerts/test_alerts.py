"""When a warning is told, and what a viewer takes from a server."""

from msgspec import structs

from nvtop_py.core.finding import Finding
from nvtop_py.model.messages import Event
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.session.alerts import Alerts
from nvtop_py.session.served import FindingSender
from nvtop_py.session.session import Session
from nvtop_py.session.timeline import FindingLog
from nvtop_py.transport.stream import Arrival
from tests.support.simulation import START_S, WALL_S, arrivals, simulate

STALL = Finding(
    "rank-stalled", "warning", "It hangs.", "", "", "n1", "j", (), (3,), user="ada", since_s=WALL_S
)


def told(findings_at, seconds, **close):
    lines = []
    alerts, log = Alerts(lines.append), FindingLog()
    for second in range(seconds):
        log.add(second, findings_at(second), WALL_S + second)
        alerts.update(log, WALL_S + second)
    alerts.close(**close)
    return lines


def test_one_line_when_a_warning_starts_and_one_when_it_ends():
    assert told(lambda second: [STALL] if 30 <= second <= 50 else [], 100) == [
        "2027-01-15 08:00:30 warning rank-stalled started: It hangs."
        " (since 08:00:00, on n1, user ada, job j, rank 3)",
        "2027-01-15 08:01:03 warning rank-stalled ended at 08:00:50 after 50 s"
        " (on n1, user ada, job j, rank 3)",
    ]


def test_a_note_is_not_told_and_a_warning_that_turns_critical_is_told_again():
    severities = ["info", "warning", "critical", "warning", "critical"]
    lines = told(lambda second: [structs.replace(STALL, severity=severities[second])], 5)
    assert [line.split()[1:3] for line in lines] == [["08:00:01", "warning"], ["08:00:02", "critical"]]


def test_a_finding_that_flaps_for_an_hour_gives_few_lines_at_any_pace():
    for period_s in (2, 8, 30, 100, 300):
        lines = told(lambda second, period_s=period_s: [] if second % period_s else [STALL], 3600)
        assert 1 <= len(lines) <= 14


def test_a_job_with_the_same_trouble_on_many_nodes_is_told_once_and_another_job_too():
    findings = [structs.replace(STALL, host=f"n{node}", job=job) for job in "jk" for node in range(100)]
    assert len(told(lambda second: findings, 3)) == 2


def test_what_still_holds_ends_only_with_its_job():
    fault = Finding("nvlink-down", "critical", "Down.", "", "", "n1")
    assert not [line for line in told(lambda second: [fault, STALL], 3) if " ended " in line]
    (ended,) = (line for line in told(lambda second: [fault, STALL], 3, job_ended=True) if " ended " in line)
    assert "rank-stalled" in ended


def test_text_from_outside_stays_on_one_line_and_is_no_escape():
    (line,) = told(lambda second: [structs.replace(STALL, summary="a\n\x1b[2J", user="\x07")], 1)
    assert line.isprintable()


def test_run_is_not_told_of_the_stall_of_another_job():
    log = RunLog()
    list(
        log.play([Arrival("sim-01", Event("start", WALL_S, "ours", run="r"), START_S), *arrivals("hang", 5)])
    )
    assert [(finding.id, log.is_own(finding)) for finding in log.session.findings] == [
        ("rank-stalled", False)
    ]


def joined(event, scenario, seconds):
    """A viewer that calls the node by another name, and is sent the event again with each tick."""
    session = Session()
    for _, message, viewer_s in arrivals(scenario, seconds):
        again = structs.replace(event, wall_s=WALL_S + viewer_s - START_S)
        session.ingest([Arrival("alias", message, viewer_s), Arrival("alias", again, viewer_s)])
        findings = session.findings
    return findings


def event_of(findings):
    return FindingSender().events(findings, simulate("healthy", 1).snapshot)[0]


def test_a_viewer_has_the_servers_findings_at_once_and_keeps_their_start():
    served = [structs.replace(f, since_s=WALL_S - 500) for f in simulate("straggler", 15).findings]
    for seconds in (0, 30):
        assert [(f.id, f.host, f.since_s) for f in joined(event_of(served), "straggler", seconds)] == [
            ("rank-imbalance", "alias", WALL_S - 500),
        ]


def test_a_viewer_that_has_watched_for_long_judges_jobs_itself_but_keeps_an_earlier_xid():
    xid = Finding("gpu-errors", "critical", "GPU 1 reports Xid 79.", "", "", "sim-01", gpus=(1,))
    event = event_of([xid, *simulate("straggler", 15).findings])
    assert [finding.id for finding in joined(event, "healthy", 30)] == ["gpu-errors"]


def test_findings_that_cannot_be_read_are_passed_over():
    unknown = '[{"id":"new-rule","severity":"warning","summary":"","evidence":"","advice":""}]'
    far_future = unknown.replace("new-rule", "gpu-lost").replace("}", ',"since_s":1e300}')
    for text in ("", "{", "[1]", "[" * 10_000, unknown, far_future):
        assert joined(Event("findings", WALL_S, text), "healthy", 0) == []


def test_a_cause_that_comes_later_is_one_update_and_a_rise_with_a_cause_is_a_start():
    caused = structs.replace(STALL, summary="It reads a file.", cause="file-io")
    story = [STALL, STALL, caused, caused, STALL, caused, structs.replace(caused, severity="critical")]
    assert [
        line.partition(" (")[0].split(maxsplit=2)[2]
        for line in told(lambda second: [story[second]], len(story))
    ] == [
        "warning rank-stalled started: It hangs.",
        "warning rank-stalled updated: It reads a file.",
        "critical rank-stalled started: It reads a file.",
    ]
    assert len(told(lambda second: [caused], 5)) == 1


def test_a_warning_that_lives_on_as_a_note_has_not_ended():
    note = structs.replace(STALL, severity="info", host=None)
    assert len(told(lambda second: [STALL if second < 5 else note], 100)) == 1
