"""A night's timeline, the parts that --from and --to cut from it, and the key that jumps in it."""

import json
import re

import pytest

from nvtop_py.cli.main import main
from nvtop_py.model.messages import Event
from nvtop_py.recording.recording import Recording
from nvtop_py.recording.time_text import offset_of
from nvtop_py.session.playback.recording_player import RecordingPlayer
from nvtop_py.tui.controls import Controls
from nvtop_py.tui.viewer import Viewer
from tests.support.nights import MIDNIGHT_S, START_WALL_S, write_night
from tests.support.processes import eventually
from tests.support.recordings import write_recording
from tests.support.screens import press, text_of
from tests.support.simulation import WALL_S, arrivals


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    return write_night(tmp_path_factory.mktemp("night") / "night.zst")


def printed(capsys, *words):
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


def test_the_report_of_a_night_opens_with_what_happened_when(night, capsys):
    opening = printed(capsys, "report", night).split("\n\n")[0].replace("\n ", " ")  # a finding may wrap
    assert [re.sub(r" +", " ", line).partition(": ")[0] for line in opening.splitlines()] == [
        "Fri 15 Jan 2027, UTC",
        "23:59:11 40 s job xhpl (ada, first)",
        "23:59:30 mark epoch <3>\\x1b (ada, first)",
        "Sat 16 Jan 2027, UTC",
        "00:00:11 50 s job xhpl (bob, second)",
        "00:00:11 49 s warning nvlink-unused",
        "00:00:30 xid Xid 79 on GPU 2",
        "00:00:30 40 s critical gpu-errors",
    ]


def test_the_page_has_the_timeline_first_and_a_mark_stays_text(night, tmp_path, capsys):
    printed(capsys, "report", night, "--html", tmp_path / "page")
    page = (tmp_path / "page").read_text()
    assert page.index('id="timeline"') < page.index('class="tiles"')
    assert "epoch &lt;3&gt;\\x1b" in page and "16 Jan 00:00:30" in page


def test_a_part_has_only_its_own_jobs_and_keeps_the_clock(night, capsys):
    part = json.loads(printed(capsys, "report", night, "--json", "--from", "00:00", "--to", "00:00:40"))
    assert [(job["id"], job["user"]) for job in part["jobs"]] == [("second", "bob")]
    assert part["recorded_s"] == 40
    assert [(e["kind"], e["wall_s"] - MIDNIGHT_S) for e in part["timeline"] if e["kind"] != "finding"] == [
        ("job", 11),
        ("xid", 30),
    ]


def test_a_part_of_a_run_is_still_about_that_run_though_its_start_is_cut_off(tmp_path, capsys):
    heard = list(arrivals("healthy", 80))
    start = Event("start", WALL_S, "./app", run="some-other-run")
    path = write_recording(tmp_path / "run.zst", [heard[0], heard[0]._replace(message=start), *heard[1:]])
    whole, part = (
        json.loads(printed(capsys, "report", path, "--json", *cut)) for cut in ([], ["--from=70s"])
    )
    assert (part["command"], part["jobs"]) == (whole["command"], whole["jobs"]) == ("./app", [])
    assert part["started_wall_s"] == whole["started_wall_s"] + 70


def test_a_part_counts_only_its_own_bytes(night, capsys):
    part = json.loads(printed(capsys, "report", night, "--json", "--from", "20s", "--to", "+00:00:30"))
    assert {link["tx_bytes"] for link in part["links"] if link["gpu"] == 1} == {10 * 10**9}


def test_a_replay_is_cut_too(night, capsys):
    lines = printed(capsys, "replay", night, "--json", "--from=-5s").splitlines()
    ticks = [(tick["at_s"], tick["wall_s"] - MIDNIGHT_S) for tick in map(json.loads, lines)]
    assert ticks == [(second, 65 + second) for second in range(6)]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--from", "yesterday"], "is not a time; try 02:30"),
        (["--to", ""], "is not a time"),
        (["--from", "25:00"], "is not a time"),
        (["--from", "0001-01-01"], "is not a time"),
        (["--from", "03:00"], "runs from 15 Jan 23:58:59 to 16 Jan 00:01:10"),
        (["--from", "1m", "--to", "30s"], "leave nothing"),
        (["--from", "1.2", "--to", "1.4"], "has no sample"),
    ],
)
def test_a_bad_part_is_refused_with_the_reason(night, capsys, flags, reason):
    assert main(["report", str(night), *flags]) != 0
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "offset_s"),
    [
        ("90", 90), ("1.5m", 90), ("1h10m", 4200), (" 10min", 600), ("+1:02:03", 3723),
        ("-10m", 2 * 86_400 - 600), ("23:59", 0), ("0:30", 1860), ("23:00", 82_860),
        ("2027-01-17 00:00", 86_460), ("2027-01-16T02:00:00+02:00", 60), ("2027-01-16T00:00Z", 60),
    ],
)  # fmt: skip
def test_times_in_a_recording_of_two_days(text, offset_s):
    assert offset_of(text, START_WALL_S, 2 * 86_400) == offset_s


def test_the_key_goes_to_a_time_or_to_the_next_finding_also_in_a_part(night):
    recording = Recording(night)
    recording.cut(5, 125)
    player = RecordingPlayer(recording, clock=lambda: 0.0)
    try:
        viewer = Viewer(player, Controls())
        viewer.update()
        eventually(lambda: player.poll() or player.position.surveyed_s == 120)

        def go_to(text):
            press(viewer, "@", (120, 40))
            viewer.answer(text)
            return text_of(viewer.lines(120, 40))

        assert "16 Jan 00:00:05" in go_to("00:00:05")
        assert "leaves NVLink idle" in go_to("")
        assert "Xid 79" in go_to("")
        assert "no later finding" in go_to("")
        assert "outside what is known" in go_to("12:00")
        assert "is not a time" in go_to("soon")
    finally:
        player.close()
