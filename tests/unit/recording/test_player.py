"""Pause, step, speed and seek, in a recording and in the live monitor's scroll-back."""

import contextlib
from functools import partial

import numpy as np
import pytest
from msgspec import structs

from nvtop_py.core.finding import Finding
from nvtop_py.model.messages import Event
from nvtop_py.recording.recording import Recording
from nvtop_py.session.playback import scrollback
from nvtop_py.session.playback.live_player import LivePlayer
from nvtop_py.session.playback.recording_player import RecordingPlayer
from nvtop_py.session.timeline import MAX_INTERVALS, FindingInterval, FindingLog, Position
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.base.text import width_of
from nvtop_py.widgets.timeline import timeline
from tests.support.processes import eventually
from tests.support.recordings import write_recording
from tests.support.simulation import SCENARIOS, START_S, WALL_S, arrivals, plain, simulate

SMALL = structs.replace(SCENARIOS["healthy"], gpus=2, ranks=2, underfilled_gpu=1)


@pytest.fixture(scope="module")
def heard():
    return list(arrivals(SMALL, 700))


class Clock:
    now_s = START_S

    def __call__(self):
        return self.now_s


class Playback:
    """A stream whose arrivals come as a made-up clock passes."""

    expected = ("sim-01",)

    def __init__(self, heard):
        self.now_s = Clock()
        self._coming = list(heard)

    def poll(self, timeout_s):
        due = [arrival for arrival in self._coming if arrival.viewer_s <= self.now_s()]
        del self._coming[: len(due)]
        return due


def second_shown(player):
    return round(player.session.snapshot.nodes["sim-01"].wall_s - WALL_S)


def let_pass(player, clock, seconds):
    for _ in range(seconds):
        clock.now_s += 1
        player.poll()


@pytest.fixture
def replay(heard, tmp_path):
    clock = Clock()
    recording = Recording(write_recording(tmp_path / "r", heard))
    with contextlib.closing(RecordingPlayer(recording, clock=clock)) as player:
        player.seek(0.5)
        yield player, clock


@pytest.fixture
def live(heard):
    stream = Playback(heard)
    player = LivePlayer(stream)
    player.poll()
    let_pass(player, stream.now_s, 100)
    return player, stream.now_s


def test_a_replay_keeps_pace_stands_still_when_paused_and_takes_other_speeds(replay):
    player, clock = replay
    let_pass(player, clock, 3)
    assert second_shown(player) == 3
    player.toggle_pause()
    let_pass(player, clock, 50)
    player.toggle_pause()
    assert second_shown(player) == 3
    player.change_speed(-1)
    let_pass(player, clock, 4)
    assert (player.position.speed, second_shown(player)) == (0.5, 5)


def test_steps_go_one_sample_either_way_and_stop_at_the_start(replay):
    player, _ = replay
    shown = []
    for direction in (1, 1, 1, -1, -1, 1, -1, -1, -1, 1):
        player.step(direction)
        shown.append(second_shown(player))
    assert (shown, player.paused) == ([1, 2, 3, 2, 1, 2, 1, 0, 0, 1], True)


def test_a_seek_gives_the_graphs_and_totals_that_playing_from_the_start_gives(replay):
    player, _ = replay
    player.session.stall_s = 5
    player.seek(690)
    player.seek(600.5)
    sought, played = player.session.snapshot.nodes["sim-01"], simulate(SMALL, 600).snapshot.nodes["sim-01"]
    assert sought.samples < 300
    assert np.array_equal(sought.gpus.last("busy_pct", 230), played.gpus.last("busy_pct", 230))
    assert np.array_equal(sought.links.totals(), played.links.totals())
    assert (sought.watched_s, player.session.stall_s) == (600, 5)


def test_a_replay_pauses_at_its_end_and_space_starts_it_again(replay):
    player, clock = replay
    player.seek(698)
    let_pass(player, clock, 5)
    assert (second_shown(player), player.paused) == (700, True)
    player.toggle_pause()
    assert (second_shown(player), player.paused) == (0, False)


def test_findings_reach_the_timeline_unplayed_and_a_leap_lands_on_one(replay):
    player, _ = replay

    def gone_beyond(before_s):
        player.poll()
        return player.position.surveyed_s > before_s

    # The survey gives way to all else, so on crowded cores it takes minutes. It must only not stand still.
    while (reached_s := player.position.surveyed_s) < 700:
        eventually(partial(gone_beyond, reached_s))
    (episode,) = player.position.intervals
    assert (episode.finding.id, episode.end_s) == ("gpu-underfilled", pytest.approx(700, abs=5))
    player.leap(1)
    assert 0 < second_shown(player) == round(episode.start_s) < 30


def test_damage_stops_a_replay_with_its_reason_and_a_seek_gets_past_it(heard, tmp_path):
    data = bytearray(write_recording(tmp_path / "r", heard).read_bytes())
    spot = data.index(b"nvtop-py index") + 500
    data[spot : spot + 2000] = bytes(2000)
    (tmp_path / "r").write_bytes(data)
    with contextlib.closing(RecordingPlayer(Recording(tmp_path / "r"), clock=Clock())) as player:
        player.seek(100)
        assert ("is damaged" in player.position.problem, player.paused) == (True, True)
        player.seek(200.5)
        assert (player.position.problem, second_shown(player)) == (None, 200)


def test_a_paused_monitor_stands_still_and_then_returns_to_now_with_nothing_lost(live):
    player, clock = live
    player.toggle_pause()
    let_pass(player, clock, 500)
    assert (second_shown(player), player.position.following) == (100, False)
    player.toggle_pause()
    assert (second_shown(player), player.position.following) == (600, True)
    totals = [
        session.snapshot.nodes["sim-01"].links.totals() for session in (player.session, simulate(SMALL, 600))
    ]
    assert np.array_equal(*totals)


def test_an_event_during_a_long_pause_is_not_missed(heard):
    xid = Arrival("sim-01", Event("xid", WALL_S + 20, code=79), START_S + 20)
    stream = Playback(sorted([*heard, xid], key=lambda arrival: arrival.viewer_s))
    player = LivePlayer(stream)
    let_pass(player, stream.now_s, 10)
    player.toggle_pause()
    let_pass(player, stream.now_s, 400)
    player.toggle_pause()
    assert list(player.session.snapshot.nodes["sim-01"].events) == [xid.message]


def test_the_monitor_shows_a_fault_at_once_and_a_lasting_loss_within_three_seconds_without_a_flicker():
    xid = Event("xid", WALL_S + 20, gpu=SCENARIOS["straggler"].gpu_uuid(0), code=79)
    told = [*arrivals("straggler", 30), Arrival("sim-01", xid, START_S + 20)]
    stream = Playback(sorted(told, key=lambda arrival: arrival.viewer_s))
    player, seconds = LivePlayer(stream), {"gpu-errors": [], "rank-imbalance": []}
    for second in range(1, 31):
        let_pass(player, stream.now_s, 1)
        for found in player.session.findings:
            seconds[found.id].append(second)
    assert seconds["gpu-errors"] == list(range(20, 31))
    assert seconds["rank-imbalance"] in [list(range(first, 31)) for first in (9, 10, 11)]


def test_the_monitor_scrolls_back_steps_plays_on_and_rejoins_the_present(live):
    player, clock = live
    present = player.session
    player.step(-1)
    assert second_shown(player) == 99
    player.skip(-49.5)
    player.step(1)
    assert second_shown(player) == 50
    player.toggle_pause()
    let_pass(player, clock, 10)
    assert (second_shown(player), player.position.following) == (60, False)
    player.skip(1000)
    assert (second_shown(player), player.position.following, player.session) == (110, True, present)


def test_a_paused_monitor_steps_into_what_arrived_meanwhile(live):
    player, clock = live
    player.toggle_pause()
    player.step(1)
    let_pass(player, clock, 5)
    player.step(1)
    player.step(1)
    assert second_shown(player) == 102


def test_the_scroll_back_forgets_its_oldest_minutes_even_under_a_pause(live, monkeypatch):
    player, clock = live
    monkeypatch.setattr(scrollback, "MAX_BYTES", 200_000)
    player.skip(-50)
    let_pass(player, clock, 600)
    oldest_s = player.position.start_s - START_S
    assert 200 < oldest_s < 640
    player.seek(float("-inf"))
    assert second_shown(player) == round(oldest_s)
    player.seek(float("inf"))
    assert second_shown(player) == 700


def finding(name="gpu-errors", severity="warning", summary=""):
    return Finding(name, severity, summary, "", "")


def test_a_finding_that_flickers_is_one_episode_and_one_that_returns_later_is_two():
    log = FindingLog()
    for second in range(100):
        log.add(second, [finding(summary=str(second))] * (second in (5, 6, 9, 70, 71)))
    assert [(e.start_s, e.end_s, e.finding.summary) for e in log.intervals] == [(5, 9, "9"), (70, 71, "71")]


def test_endless_findings_take_bounded_memory_and_the_worst_stays():
    log = FindingLog()
    log.add(0, [finding("gpu-lost", "critical")])
    for second in range(1, 1200):
        log.add(second, [finding(f"rule-{second}")])
    assert (len(log.intervals), log.intervals[0].finding.id) == (MAX_INTERVALS, "gpu-lost")


def test_the_timeline_shows_the_place_the_findings_and_how_far_they_are_known():
    intervals = [
        FindingInterval(finding(), 100, 125, 100),
        FindingInterval(finding(severity="critical"), 120, 120, 120),
    ]
    position = Position(0, 35, 200, WALL_S, False, False, False, 4, intervals, 155, None)
    assert plain([timeline(position, 47)], 47) == "     4× 00:00:35 ━━━●──────▲═✖───···· 00:03:20"
    assert all(width_of(timeline(position, width)) == width for width in range(130))
