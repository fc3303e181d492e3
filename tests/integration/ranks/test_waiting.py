"""Waiting in real jobs with planted delays, against the jobs' own timers."""

import numpy as np
import pytest

from nvtop_py.model.encoding import encode
from nvtop_py.ranks.balance import straggler
from tests.support.mpi_installs import MPICH_5, OPEN_MPI_5
from tests.support.planted_waiting import run_planted
from tests.support.rank_watch import counts


def assert_within_target(measured_s, outcome, ranks=slice(None)):
    """On idle cores both truths agree. On busy ones, a rank that is kept off its core is rightly between."""
    strict_s, loose_s = outcome.until_last_arrival_s(ranks).mean(), outcome.beyond_quickest_s(ranks).mean()
    margin_s = max(0.05 * strict_s, 0.01 * outcome.window_s)
    assert min(strict_s, loose_s) - margin_s <= measured_s.mean() <= max(strict_s, loose_s) + margin_s


def assert_all_waiting(outcome):
    """Small messages take no time to speak of, so the truth lies between the late arrivals and all of it."""
    strict_s, all_s = (
        outcome.until_last_arrival_s().mean(),
        (outcome.left_s - outcome.arrived_s).sum(1).mean(),
    )
    assert 0.95 * strict_s - 0.01 * outcome.window_s <= outcome.wait_s.mean() <= 1.01 * all_s


@pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
def test_shares_match_the_ranks_own_timers_and_the_slowest_is_the_straggler(mpi, tmp_path):
    outcome = run_planted(mpi, "steps", tmp_path, ranks=4, steps=50)
    job = outcome.watch.job
    in_steps_s = (outcome.left_s - outcome.arrived_s).sum(1)
    assert job.totals().mpi_s - outcome.init_s == pytest.approx(in_steps_s, abs=0.03 * outcome.window_s)
    assert straggler(job.totals().shares()) == 3
    ticks = [
        tick for tick in outcome.live if outcome.left_s[:, 0].max() < tick[0] < outcome.arrived_s[:, -1].min()
    ]
    ticked_s, shares = zip(*ticks, strict=True)
    first_s, last_s = ticked_s[0], ticked_s[-1]
    own_s = (outcome.left_s.clip(first_s, last_s) - outcome.arrived_s.clip(first_s, last_s)).sum(1)
    live = np.average(shares[1:], axis=0, weights=np.diff(ticked_s))
    assert live == pytest.approx(own_s / (last_s - first_s), abs=0.03)
    assert_within_target(outcome.wait_s, outcome)


@pytest.mark.parametrize("apart", [False, True], ids=["one node", "two nodes"])
@pytest.mark.parametrize("case", ["allreduce", "rotating", "large"])
def test_waiting_in_collectives_is_told_from_transfer(case, apart, tmp_path):
    outcome = run_planted(MPICH_5, case, tmp_path, apart=apart)
    assert_within_target(outcome.wait_s, outcome)


@pytest.mark.parametrize("apart", [False, True], ids=["one node", "two nodes"])
@pytest.mark.parametrize("case", ["late_root", "ring", "halo", "polling"])
def test_waiting_for_a_late_peer_is_found(case, apart, tmp_path):
    outcome = run_planted(OPEN_MPI_5, case, tmp_path, apart=apart)
    assert_all_waiting(outcome)
    assert outcome.wait_s[0] > outcome.wait_s[1]


def test_each_half_of_a_split_waits_only_for_its_own_ranks(tmp_path):
    outcome = run_planted(OPEN_MPI_5, "halves", tmp_path, ranks=4, steps=50)
    split_s = next(row.mean_s for row in outcome.watch.job.tables.functions() if row.name == "Comm_split")
    for half in (slice(0, 4, 2), slice(1, 4, 2)):
        truth_s = outcome.beyond_quickest_s(half)
        assert outcome.wait_s[half] == pytest.approx(truth_s, abs=0.05 * outcome.window_s + 4 * split_s)
    assert np.argmax(outcome.wait_s) == 1


def test_a_hundred_thousand_collectives_a_second_make_small_samples(tmp_path):
    outcome = run_planted(OPEN_MPI_5, "rapid", tmp_path, apart=True, interval_s=1)
    assert counts(outcome.watch.job)["Allreduce"][0] == outcome.left_s.size
    assert max(len(encode(message)) for message in outcome.watch.messages) < 25_000
    assert outcome.wait_s.mean() == pytest.approx(
        outcome.beyond_quickest_s().mean(), abs=0.03 * outcome.window_s
    )


def test_work_between_failed_polls_is_not_waiting(tmp_path):
    outcome = run_planted(MPICH_5, "overlap", tmp_path, ranks=1, steps=500)
    assert counts(outcome.watch.job)["Iprobe"] == (500 * 100, 0)
    assert outcome.wait_s[0] < 0.15 * outcome.window_s
