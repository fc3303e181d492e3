"""Planted faults are named alike, however the nodes tick, arrive and are joined."""

import random

import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import Scenario
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.ranks import RankGroup, RankInfo, RankLayout, RankSample
from nvtop_py.ranks.rows import job_rows
from nvtop_py.recording.ticks import ticks_of
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.summary import summarise
from nvtop_py.transport.stream import Arrival
from tests.support.simulation import START_S, arrivals, without_mpi
from tests.support.staggered_nodes import in_order, taken

FOUR_NODES = Scenario("", gpus=2, ranks=2, nodes=4)
seeds = pytest.mark.parametrize("seed", range(4))


def disordered(scenario, seconds, seed):
    """Each node is joined up to 4 s late, has a phase of its own, and is delayed anew in every tick."""
    chance, by_node = random.Random(seed), {}
    for arrival in arrivals(scenario, seconds):
        by_node.setdefault(arrival.node, []).append(arrival)
    for own in by_node.values():
        joined_s, phase_s = START_S + chance.uniform(0, 4), chance.random()
        times_s = {at_s: at_s + phase_s + chance.uniform(0, 0.9) for at_s in sorted({a[2] for a in own})}
        own[:] = [
            arrival._replace(viewer_s=times_s[arrival.viewer_s])
            for arrival in own
            if arrival.viewer_s >= joined_s or not isinstance(arrival.message, Sample)
        ]
    return in_order(*by_node.values())


@seeds
@pytest.mark.parametrize("nccl", [False, True], ids=["MPI", "NCCL"])
@pytest.mark.parametrize(
    ("planted", "seconds", "words"),
    [
        ({}, 18, None),
        ({"slow_rank": 5}, 18, "Rank 5 is the straggler"),
        ({"absent_rank": 6}, 38, "; rank 6 has not arrived."),
    ],
    ids=["healthy", "straggler", "hang"],
)
def test_the_screen_and_the_report_name_the_planted_fault_and_no_other(planted, seconds, words, nccl, seed):
    heard = disordered(structs.replace(FOUR_NODES, **planted), seconds, seed)
    heard = [a._replace(message=without_mpi(a.message)) for a in heard] if nccl else heard
    log = RunLog()
    for tick in ticks_of(heard):
        log.ingest(tick)
    for findings in (taken(heard).findings, summarise(log).findings):
        summaries = [finding.summary for finding in findings if finding.id != "mpi-bound"]
        assert [words in summary for summary in summaries] == ([True] if words else [])
    assert job_rows(log.session.snapshot)[0].slow_node is None


@pytest.mark.parametrize("seed", range(12))
def test_a_job_that_ends_within_its_first_tick_is_reported_alike_in_any_order(seed):
    chance, log, heard = random.Random(seed), RunLog(), []
    for rank, spent_us in enumerate((400_000, 400_000, 50_000, 400_000)):
        node, at_s = f"n{rank}", chance.random()
        infos = (RankInfo("job", rank, 4, 100, source="probe"),)
        layout = Layout(ranks=RankLayout(infos, ("Barrier",), (RankGroup("job", 7, (0, 4, 1)),)))
        ranks = RankSample(
            "e", (500_000, spent_us, 0), covered=(0, 0, 1), instances=(0, 1, spent_us, spent_us)
        )
        log.ingest([Arrival(node, Sample(at_s, 1), 0)])
        heard.append(
            [Arrival(node, message, 1 + at_s) for message in (layout, Sample(1 + at_s, 2, ranks=ranks))]
        )
    for tick in sorted(heard, key=lambda tick: tick[0][2]):
        log.ingest(tick)
    (job,) = summarise(log).jobs
    assert (job.straggler, job.imbalance_s) == (2, pytest.approx(3 * 0.35 / 4))
