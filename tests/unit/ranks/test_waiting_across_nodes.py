"""Waiting for another node must not depend on how the nodes' samples happen to arrive.

In every job here, ranks 0 and 1 on node a spend 0.9 s of each second in one collective, and ranks 2 and 3
on node b spend 0.2 s. So a's ranks wait for 0.7 s of each second.
"""

import random

import pytest
from msgspec import structs

from nvtop_py.model import UNKNOWN
from nvtop_py.model.ranks import RankGroup, RankInfo, RankLayout, RankSample
from tests.support.rank_reports import RankReports

RANKS = {"a": (0, 1), "b": (2, 3), "c": (4, 5)}
SPENT_US = {"a": 900_000, "b": 200_000, "c": 200_000}


class Job:
    def __init__(self, size=4):
        self.size = size
        self.ranks = RankReports()
        self.told = {}  # by node: the second of its last report

    @property
    def history(self):
        return self.ranks.view.job("job")

    def layout(self, node, source="probe"):
        infos = tuple(RankInfo("job", rank, self.size, 100 + rank, source=source) for rank in RANKS[node])
        return RankLayout(infos, ("Allreduce",), (RankGroup("job", 7, (0, self.size, 1)),))

    def found_without_probe(self, node):
        self.ranks.set_layout(node, structs.replace(self.layout(node, None), teams=()))
        self.ranks.add(node, 0, 1, 0, RankSample("rr", (UNKNOWN,) * 6))

    def report(self, node, second, state="r", arrives_s=None):
        if node not in self.told:
            self.ranks.set_layout(node, self.layout(node))
        before, self.told[node] = self.told.get(node, 0), second
        spent_us = SPENT_US[node]
        instances = [n for at in range(before, second) for n in (0, at + 1, spent_us, spent_us)]
        times = (second * 10**6, second * spent_us, 0) * 2
        sample = RankSample(state * 2, times, covered=(0, before, second), instances=tuple(instances))
        span_s = second - before if before else 0
        self.ranks.add(node, second, span_s, arrives_s or second, sample)


def waited(seconds, nodes=2):
    return pytest.approx([0.7 * seconds] * 2 + [0] * (2 * nodes - 2), abs=1e-6)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("nodes", [2, 3])
def test_nodes_may_swap_their_order_in_any_tick(nodes, seed):
    job, order = Job(2 * nodes), random.Random(seed)
    for second in range(1, 13):
        for node in order.sample(list(RANKS)[:nodes], nodes):
            job.report(node, second, "e" if second == 12 else "r")
    assert job.history.totals().wait_s == waited(12, nodes)
    assert job.history.watched_s == pytest.approx(11, abs=1)


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_ranks_that_were_found_before_their_probes_reported_lose_no_waiting(order):
    job = Job()
    for node in order:
        job.found_without_probe(node)
    for second in (1, 2, 3):
        for node in order:
            job.report(node, second)
    assert job.history.totals().wait_s == waited(3)


def test_a_collector_that_starts_seconds_late_loses_no_waiting():
    job = Job()
    for second in range(1, 9):
        for node in "ab" if second > 4 else "a":
            job.report(node, second)
    assert job.history.totals().wait_s == waited(8)


def test_a_viewer_that_was_suspended_loses_no_waiting():
    job = Job()
    for second in (1, 2):
        for node in "ab":
            job.report(node, second)
    for node in "ab":
        for second in range(3, 31):
            job.report(node, second, arrives_s=30)
    assert job.history.totals().wait_s == waited(30)


def test_what_a_job_waited_before_it_was_watched_counts_in_its_total_and_in_no_window():
    job = Job()
    for second in (500, 501, 502):
        for node in "ab":
            job.report(node, second)
    job.report("a", 503)
    assert job.history.totals().wait_s == waited(503)
    assert job.history.shares().wait == waited(1)


@pytest.mark.parametrize("order", ["abab", "abba", "aabab", "aaabab"])
def test_a_look_of_one_second_at_a_running_job_finds_its_waiting(order):
    job = Job()
    for node in order:
        job.report(node, job.told[node] + 1 if node in job.told else job.told.get("a", 500))
    assert job.history.shares().wait == waited(1)


@pytest.mark.parametrize("heard_until", [0, 3], ids=["not watched", "fell silent"])
def test_the_other_nodes_do_not_wait_long_for_one_that_says_nothing(heard_until):
    job = Job(6)
    for second in range(1, 21):
        for node in "abc" if second <= heard_until else "ab":
            job.report(node, second)
    assert job.history.shares().wait[:4] == waited(1)
    assert job.history.totals().wait_s[0] == pytest.approx(0.7 * 20)


def test_a_job_keeps_its_last_waiting_when_its_nodes_no_longer_list_it():
    job = Job(6)
    for node in "ab":
        job.report(node, 1, "e")
    for node in "ab":
        job.ranks.set_layout(node, RankLayout())
    assert job.history.totals().wait_s == waited(1)
