"""The report that a recorder leaves in a long recording is the one that playing it gives."""

import json
import re
from unittest.mock import Mock, patch

import pytest
from msgspec import structs

from nvtop_py.cli.commands import report as command
from nvtop_py.cli.main import main
from nvtop_py.model.messages import Event, Sample
from nvtop_py.reports.summary import saved
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.transport.stream import Arrival
from tests.support.hurried_record import hurried_record
from tests.support.link_stories import GB, Story
from tests.support.recordings import text_of, without_report
from tests.support.simulation import SCENARIOS, WALL_S, arrivals


def eventful_night(quiet_s=613):
    """By default it all comes after ten quiet minutes, when a recording's rules run only every 5 s."""
    told = Mock()
    told.snapshot.nodes = {"node": Mock(samples=1, problem=None)}
    story = Story(session=told)

    def event(kind, **fields):
        told.ingest([Arrival("node", Event(kind, story.now_s, **fields), story.now_s)])

    story.watch(quiet_s).start(range(4), "first", user="ada", gpus_held=("GPU-0",)).watch(22, rate=GB)
    event("mark", text="epoch 3", code=100)
    story.states[1, 2] = "d"
    story.watch(6, rate=GB).states[1, 2] = "u"
    story.watch(21, rate=GB).stop().watch(9)
    story.now_s += 40  # the recorder stands still
    story.watch(4).start(range(4), "second", user="bob", start_ticks=7, gpus_held=("GPU-1",)).watch(33)
    event("xid", gpu="GPU-2", code=79)
    story.watch(7).stop().watch(18)
    for call in told.ingest.call_args_list:
        for node, message, at_s in call.args[0]:
            if isinstance(message, Sample | Event):
                yield Arrival(node, structs.replace(message, wall_s=WALL_S + at_s), at_s)
            else:  # a collector sends these together with the next sample
                yield Arrival(node, message, at_s + 1)


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    return hurried_record(tmp_path_factory.mktemp("saved") / "night", eventful_night(), ["node"])


@pytest.fixture(scope="module")
def short_night(tmp_path_factory):
    """It has a saved report too, and plays in a quarter of the time."""
    with patch.object(saved, "MIN_SAVED_S", 0):
        return hurried_record(tmp_path_factory.mktemp("saved") / "short", eventful_night(3), ["node"])


@pytest.fixture
def report(capsys, monkeypatch):
    """Returns the JSON, and whether the recording was played for it."""
    play = Mock(wraps=RunLog.play)
    monkeypatch.setattr(RunLog, "play", lambda *given: play(*given))

    def report(*words):
        play.reset_mock()
        capsys.readouterr()
        assert main(["report", "--json", *map(str, words)]) == 0
        return json.loads(
            capsys.readouterr().out, parse_float=lambda text: round(float(text), 3)
        ), play.called

    return report


def test_both_have_the_same_totals_and_every_finding_job_mark_and_xid(night, report, tmp_path):
    (kept, kept_was_played), (played, was_played) = (
        report(night),
        report(without_report(night, tmp_path / "x")),
    )
    assert (kept_was_played, was_played) == (False, True)
    for own in (kept, played):
        assert {each["id"] for each in own["findings"]} == {"nvlink-down", "nvlink-unused", "gpu-errors"}
        assert [each["kind"] for each in own["timeline"] if each["kind"] != "finding"] == [
            *("job", "mark", "job", "xid")
        ]
        assert (own["links"][0]["tx_bytes"], own["recorded_s"]) == (49 * GB, 772)
    # The recorder's rules ran each second, so its findings are timed more closely.
    for ours, theirs in zip(kept.pop("findings"), played.pop("findings"), strict=True):
        assert (ours["id"], ours["severity"], ours["job"]) == (
            theirs["id"],
            theirs["severity"],
            theirs["job"],
        )
        assert (ours["start_s"], ours["end_s"]) == pytest.approx((theirs["start_s"], theirs["end_s"]), abs=5)
    assert kept | {"timeline": None} == played | {"timeline": None}


@pytest.mark.parametrize("scenario", ["tour", "nccl", "hang"])
def test_every_kind_of_row_and_the_charts_are_kept(scenario, report, tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "MIN_SAVED_S", 0)
    node = next(arrivals(scenario, 0)).node
    new = hurried_record(tmp_path / "new", arrivals(SCENARIOS[scenario], 45), [node])
    old = without_report(new, tmp_path / "old")
    played, was_played = report(old)
    assert (report(new), was_played) == ((played, False), True)
    for path in (new, old):
        assert main(["report", str(path), "--html", f"{path}.html"]) == 0
    assert (tmp_path / "new.html").read_text() == (tmp_path / "old.html").read_text()


@pytest.mark.parametrize(
    "flags", ["--only=second", "--from=-2m", "--user=root", "--stall=5", "--mute=nvlink-down", "--warn-at=1"]
)
def test_another_question_is_answered_by_playing(short_night, report, flags):
    assert (report(short_night)[1], report(short_night, flags)[1]) == (False, True)


@pytest.mark.parametrize("change", ["damaged", "unpacked", "joined", "upgraded"])
def test_a_report_that_may_not_be_this_files_is_passed_over(
    short_night, report, change, tmp_path, monkeypatch
):
    data = short_night.read_bytes()
    changed = {
        "damaged": data[:-40] + b"x" * 8 + data[-32:],
        "unpacked": text_of(short_night),
        "joined": data * 2,
    }
    (tmp_path / "x").write_bytes(changed.get(change, data))
    if change == "upgraded":
        monkeypatch.setattr(saved, "__version__", "99")
    summary, was_played = report(tmp_path / "x")
    assert (was_played, summary["jobs"] != []) == (True, True)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal_and_is_wiped(night, terminal, capsys, monkeypatch):
    monkeypatch.setattr(command, "_PROGRESS_EVERY_S", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    assert main(["report", str(night), "--from=-1m"]) == 0
    shown = r"(read 00:0[01]:\d\d of 00:01:00\r){50,} {25}\r" if terminal else ""
    assert re.fullmatch(shown, capsys.readouterr().err)
