"""Jobs across nodes, from samples whose figures can be checked by hand."""

import numpy as np
import pytest

from nvtop_py.model import UNKNOWN
from nvtop_py.model.encoding import BadMessage
from nvtop_py.model.ranks import RankGroup, RankInfo, RankLayout, RankSample
from nvtop_py.ranks.balance import load_balance, mean_pct, straggler
from nvtop_py.ranks.history import cluster as rank_history
from nvtop_py.ranks.history.times import Shares
from tests.support.rank_reports import RankReports

NAN = float("nan")


def layout(*ranks, job="job", pid=100, source="probe"):
    infos = tuple(RankInfo(job, rank, 4, pid + rank, source=source) for rank in ranks)
    return RankLayout(infos, ("Allreduce", "Sendrecv"), (RankGroup(job, 7, (0, 4, 1)),))


def report(history, node, second, *seconds_of_ranks, state="r", **more):
    """Each rank is its seconds in MPI and its seconds of waiting."""
    times = [round(1e6 * s) if s >= 0 else UNKNOWN for rank in seconds_of_ranks for s in (second, *rank)]
    sample = RankSample(state * len(seconds_of_ranks), tuple(times), **more)
    history.add(node, second, 1.0 if second > 1 else 0.0, second, sample)


def two_nodes():
    history = RankReports()
    history.set_layout("b", layout(2, 3))
    history.set_layout("a", layout(0, 1))
    return history


def approx(values):
    return pytest.approx(np.array(values, float), nan_ok=True, abs=1e-6)


def test_the_window_forgets_what_totals_keep():
    history = two_nodes()
    for second in range(1, 21):
        early, late = min(second, 10), max(second - 10, 0)
        report(history, "b", second, (0.5 * second, 0), (0, 0))
        report(history, "a", second, (0.8 * early, 0.6 * early), (0.4 * late, 0.1 * late))
    job = history.view.job("job")
    assert job.members.hosts == ["a", "a", "b", "b"]
    assert job.shares(5).mpi == approx([0, 0.4, 0.5, 0])
    assert job.shares(5).mpi - job.shares(5).wait == approx([0, 0.3, 0.5, 0])
    assert job.totals().wait_s == approx([6, 1, 0, 0])
    assert job.last_mpi(12)[:, 0] == approx([0.8] * 3 + [0] * 9)


def test_the_ranks_of_a_silent_node_are_unknown_and_no_stragglers():
    history = two_nodes()
    for second in range(1, 15):
        if second < 5:
            report(history, "b", second, *[(0.5 * second, 0.4 * second)] * 2)
        report(history, "a", second, *[(0.5 * second, 0.4 * second)] * 2)
    job = history.view.job("job")
    assert job.shares().mpi == approx([0.5, 0.5, NAN, NAN])
    assert job.last_mpi(1) == approx([[0.5, 0.5, NAN, NAN]])
    assert straggler(job.shares()) is None


def test_a_long_call_that_proves_to_be_transfer_leaves_no_negative_waiting():
    history = RankReports()
    history.set_layout("a", layout(0))
    for second, wait_s in ((1, 0), (2, 1), (3, 2), (4, 0.6)):
        report(history, "a", second, (second - 1, wait_s))
    assert history.view.job("job").shares(1).wait == approx([0])
    assert history.view.job("job").shares(3).wait == approx([0.2])


def test_sampled_ranks_have_mpi_time_and_no_waiting():
    history = RankReports()
    history.set_layout("a", layout(0, 1, source="sampled"))
    for second in (1, 2, 3):
        report(history, "a", second, (0.7 * second, UNKNOWN), (0.1 * second, UNKNOWN))
    job = history.view.job("job")
    shares = job.shares()
    assert (mean_pct(shares.mpi), mean_pct(shares.wait)) == (pytest.approx(40), None)
    assert (load_balance(shares.work), straggler(shares)) == (pytest.approx(0.6 / 0.9), 1)
    assert np.isnan(job.totals().wait_s).all()


def test_a_node_that_is_late_as_a_whole_makes_the_other_wait():
    history = two_nodes()
    for second in range(1, 6):
        covered = (0, second - 1, second)
        report(
            history,
            "a",
            second,
            *[(0.9 * second, 0)] * 2,
            covered=covered,
            instances=(0, second, 900_000, 900_000),
        )
        report(
            history,
            "b",
            second,
            *[(0.2 * second, 0)] * 2,
            covered=covered,
            instances=(0, second, 200_000, 200_000),
        )
    job = history.view.job("job")
    assert job.shares(3).wait == approx([0.7, 0.7, 0, 0])


def test_a_job_shorter_than_a_tick_has_its_waiting_across_nodes():
    history = RankReports()
    for node, ranks, spent_us in (("a", (0, 1), 900_000), ("b", (2, 3), 200_000)):
        history.set_layout(node, layout(*ranks))
        instances = (0, 1, spent_us, spent_us)
        report(
            history, node, 1, *[(spent_us / 1e6, 0)] * 2, state="e", covered=(0, 0, 1), instances=instances
        )
    assert history.view.job("job").totals().wait_s == approx([0.7, 0.7, 0, 0])


def test_a_node_that_is_not_watched_makes_nobody_wait():
    history = RankReports()
    history.set_layout("a", layout(0))
    for second in range(1, 9):
        instances = (0, second, 900_000, 900_000)
        report(history, "a", second, (0.9 * second, 0), covered=(0, second - 1, second), instances=instances)
    assert history.view.job("job").totals().wait_s == approx([0])


def test_a_node_whose_messages_take_far_longer_is_waiting():
    history = two_nodes()
    for second in range(1, 6):
        report(history, "a", second, *[(0.5 * second, 0)] * 2, paces=(0, 1, 21, 5_000_000, 200))
        report(history, "b", second, *[(0.1 * second, 0)] * 2, paces=(0, 1, 21, 1_000_000, 200))
    job = history.view.job("job")
    assert job.shares(2).wait == approx([0.4, 0.4, 0, 0])


def test_a_new_job_with_an_old_id_is_another_job():
    history = RankReports()
    for second, pid in ((1, 100), (2, 200)):
        history.set_layout("a", layout(0, pid=pid))
        report(history, "a", second, (0.5, 0), state="e")
    assert [job.totals().elapsed_s[0] for job in history.view.jobs] == [1, 2]
    assert history.view.running() == []


def test_of_many_finished_jobs_the_small_old_ones_are_forgotten():
    history = RankReports()
    for number in range(rank_history.FINISHED_KEPT + 50):
        history.set_layout("a", layout(0, job=f"job{number}"))
        report(history, "a", 1000 if number == 3 else 1, (0, 0), state="e")
    assert len(history.view.jobs) <= rank_history.FINISHED_KEPT + 1
    assert history.view.job("job3") and not history.view.job("job4")


@pytest.mark.parametrize(
    "wrong", [{"calls": (9, 0, 0, 0, 0, 0)}, {"functions": (5, 0, 1, 1, 1)}, {"functions": (0, -1, 1, 1, 1)}]
)
def test_a_sample_that_does_not_fit_its_layout_is_refused(wrong):
    history = RankReports()
    history.set_layout("a", layout(0))
    with pytest.raises(BadMessage):
        report(history, "a", 1, (0, 0), **wrong)


@pytest.mark.parametrize(
    ("mpi", "wait", "expected"),
    [
        ([0.75, 0.5, 0.25, 0], [0.75, 0.5, 0.25, 0], 3),
        ([0.3, 0.31, 0.29, 0.27], [0.1] * 4, None),  # nobody stands clear
        ([0.6, 0.6, 0.1, 0.1], [0.5, 0.5, 0, 0], None),  # two are as slow
        ([0.6, 0.6, 0.6, 0.1], [0, 0, 0, 0], None),  # the others move data, and do not wait
        ([0.2], [0], None),
    ],
)
def test_a_straggler_stands_clear_and_is_waited_for(mpi, wait, expected):
    assert straggler(Shares(np.array(mpi), np.array(wait))) == expected
