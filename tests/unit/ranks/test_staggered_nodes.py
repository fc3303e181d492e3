"""What is said of a job must not depend on when its nodes' collectors started, or when they were heard."""

import random

import pytest

from nvtop_py.ranks.rows import job_rows
from nvtop_py.recording.recording import Recording
from nvtop_py.session.playback.backlog import without_backlog
from nvtop_py.session.playback.recording_player import RecordingPlayer
from tests.support.recordings import write_recording
from tests.support.staggered_nodes import Job, held_up, in_order, taken

ATTACHED_S = 500.0
seeds = pytest.mark.parametrize("seed", range(8))
calls = pytest.mark.parametrize("call", ["Allreduce", "Sendrecv"])


def with_a_slow_node(nodes, seed, call="Allreduce"):
    mpi = [0.8] * nodes
    mpi[random.Random(seed).randrange(nodes)] = 0.1
    return Job(mpi, call)


def starts(job, seed, within_s):
    chance = random.Random(f"starts {seed}")
    return [ATTACHED_S + chance.uniform(0, within_s) for _ in job.mpi]


def lately(session, seconds=5):
    (row,) = job_rows(session.snapshot, seconds)
    return row.shares.wait


def in_all(session):
    return session.snapshot.ranks.job("job").totals().shares().wait


def planted(job):
    return pytest.approx(job.waiting, abs=0.02)


@seeds
@pytest.mark.parametrize("read_from_s", [0, 1.9], ids=["read at once", "read after the imports"])
def test_many_nodes_do_not_make_a_short_look_pass_for_a_long_one(seed, read_from_s):
    job = with_a_slow_node(32, seed)
    arrivals = job.watched(starts(job, seed, 1.5), ATTACHED_S + 4)
    session = taken(held_up(arrivals, 0, ATTACHED_S + read_from_s))
    assert job_rows(session.snapshot)[0].watched_s == pytest.approx(3.5, abs=1)
    assert session.findings == []


def test_a_node_with_a_longer_interval_does_not_hurry_the_jobs_clock():
    job = Job([0.8, 0.1])
    session = taken(in_order(job.collector(0, 500, 530), job.collector(1, 500.4, 530, interval_s=5)))
    assert job_rows(session.snapshot)[0].watched_s == pytest.approx(29, abs=1)


@seeds
@calls
def test_every_node_has_its_figures_as_soon_as_a_suspended_viewer_has_caught_up(seed, call):
    job = with_a_slow_node(3, seed, call)
    session = taken(held_up(job.watched(starts(job, seed, 1), 530), 510, 530))
    assert lately(session) == planted(job)
    assert in_all(session) == planted(job)


@seeds
@calls
@pytest.mark.parametrize("within_s", [0.1, 1, 4.5])
def test_collectors_that_attach_one_by_one_find_all_the_waiting_of_a_running_job(seed, call, within_s):
    job = with_a_slow_node(3, seed, call)
    session = taken(job.watched(starts(job, seed, within_s), 520))
    assert lately(session) == planted(job)
    assert in_all(session) == planted(job)
    assert {f.host for f in session.findings if f.id == "rank-imbalance"} == {f"n{job.mpi.index(0.1)}"}


@seeds
@calls
@pytest.mark.parametrize("unwatched", [0, 1])
def test_a_look_as_short_as_that_of_status_finds_the_waiting(seed, call, unwatched):
    watched = with_a_slow_node(3, seed, call)
    job = Job(watched.mpi + [0.8] * unwatched, call)
    starts_s = starts(watched, seed, 1)
    session = taken(job.watched(starts_s, max(starts_s) + 1.2))
    assert lately(session, 3) == planted(watched)
    assert in_all(session) == planted(watched)


@calls
@pytest.mark.parametrize("gap_s", [1, 4.5])
@pytest.mark.parametrize("node", [0, 1])
def test_a_collector_that_is_started_again_does_not_count_the_past_twice(call, gap_s, node):
    job = Job([0.8, 0.1], call)
    lives = (job.collector(node, 500.3, 510), job.collector(node, 509.45 + gap_s, 517))
    session = taken(in_order(job.collector(1 - node, 500, 517), *lives))
    assert lately(session, 10) == planted(job)
    assert in_all(session) == planted(job)


@calls
def test_a_viewer_that_passes_over_its_backlog_loses_no_waiting(call):
    job = with_a_slow_node(32, 0, call)
    arrivals = held_up(job.watched(starts(job, 0, 1), 522), 510, 522)
    behind = [arrival for arrival in arrivals if arrival.viewer_s == 522]
    kept = without_backlog(behind)
    assert len(kept) == 32
    assert lately(taken(arrivals[: -len(behind)] + kept)) == planted(job)


@calls
def test_a_seek_finds_the_waiting_wherever_it_lands(tmp_path, call):
    job = with_a_slow_node(3, 0, call)
    path = write_recording(tmp_path / "r", job.watched(starts(job, 0, 1), 900))
    player = RecordingPlayer(Recording(path))
    try:
        for at_s in (380.5, 3.3, 243.7, 61.2):
            player.seek(at_s)
            assert lately(player.session) == planted(job)
            assert job_rows(player.session.snapshot)[0].watched_s == pytest.approx(at_s, abs=2)
    finally:
        player.close()
