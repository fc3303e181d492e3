"""Who is blamed for a job's waiting, and when nobody is."""

import gc
import weakref

import pytest

from nvtop_py.budget.times import JobTime
from nvtop_py.collectors.simulated.scenarios import Scenario
from nvtop_py.jobs.budget_rules import budget_findings
from nvtop_py.model.messages import Event, Layout, Sample
from nvtop_py.model.ranks import RankInfo, RankLayout, RankSample
from nvtop_py.ranks.rows import job_rows, run_row
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.job_json import job_json
from tests.support.job_stories import JobStory
from tests.support.simulation import simulate


def balance_findings(row):
    return budget_findings(JobTime(row.id, row.program, [row], seconds=None))


def test_the_run_that_aps_calls_mpi_bound_gets_both_findings():
    findings = JobStory(8).waits(range(8), 0.164, 0.08).watch(10).findings
    assert {name: finding.severity for name, finding in findings.items()} == {
        "mpi-bound": "info",
        "rank-imbalance": "info",
    }
    assert (findings["mpi-bound"].lost_pct, findings["rank-imbalance"].lost_pct) == (8.4, 8.0)
    assert "16.4%" in findings["mpi-bound"].evidence and "8.0%" in findings["rank-imbalance"].evidence
    assert "no one rank" in findings["rank-imbalance"].summary
    assert "All ranks worked alike: 84% of the time outside MPI." in findings["rank-imbalance"].evidence


def test_much_transfer_without_waiting_is_only_mpi_bound():
    assert JobStory(4).waits(range(4), 0.4, 0.01).watch(10).findings.keys() == {"mpi-bound"}


@pytest.mark.parametrize(
    ("mpi", "waiting", "expected"),
    [(0.53, 0.52, {"rank-imbalance"}), (0.53, 0.30, {"rank-imbalance", "mpi-bound"})],
)
def test_mpi_time_that_is_nearly_all_waiting_gets_one_finding(mpi, waiting, expected):
    assert JobStory(4).waits(range(4), mpi, waiting).watch(10).findings.keys() == expected


def test_ranks_that_are_slow_together_are_named_in_a_sentence():
    story = JobStory(4).waits([0, 1], 0.5, 0.1).waits([2, 3], 0.9, 0.5).watch(10)
    evidence = story.findings["rank-imbalance"].evidence
    assert "Ranks 0-1 worked the most: 50% of the time outside MPI." in evidence


def test_waiting_must_hold_for_a_while_and_still_hold():
    story = JobStory(4).waits(range(3), 0.9, 0.9).watch(5)
    assert not story.findings
    assert story.watch(5).findings
    assert not story.waits(range(3), 0.05, 0.01).watch(5).findings


def test_figures_follow_their_definitions():
    story = JobStory(4)
    for rank, mpi in enumerate((0.75, 0.5, 0.25, 0.0)):
        story.waits([rank], mpi, mpi * 0.8)
    job = job_json(story.watch(10).row)
    assert (job["mpi_pct"], job["imbalance_pct"], job["load_balance"]) == pytest.approx((37.5, 30, 0.625))
    assert (job["id"], job["source"], job["straggler"]) == ("job", "probe", 3)
    assert {"rank": 1, "host": "job-node0", "pid": 101, "mpi_pct": 50, "call": None}.items() <= job["ranks"][
        1
    ].items()
    assert story.findings["rank-imbalance"].summary.startswith("Rank 3 is the straggler")


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [("healthy", []), ("straggler", ["rank-imbalance"]), ("hang", ["rank-stalled"])],
)
def test_each_demo_scenario_gets_its_findings_and_no_others(scenario, expected):
    assert [finding.id for finding in simulate(scenario, 45).findings] == expected


def test_one_slow_rank_among_many_nodes_is_named_and_its_node_is_not():
    (job,) = job_rows(simulate(Scenario("", ranks=8, nodes=4, slow_rank=21), 6).snapshot)
    assert (job.straggler, job.slow_node, job.hosts[21], job.size) == (21, None, "sim-03", 32)


def test_a_node_that_is_slow_as_a_whole_is_named_as_such():
    story = JobStory(4, nodes=3).waits(range(12), 0.4, 0.35).waits(range(4, 8), 0.05, 0).watch(10)
    assert (story.row.straggler, story.row.slow_node) == (None, "job-node1")
    assert story.findings["rank-imbalance"].summary.startswith("Node job-node1 is slow as a whole")


def test_the_ranks_of_a_silent_node_are_never_stragglers():
    story = JobStory(1, nodes=3).waits([0, 1], 0.5, 0.5).watch(10)
    assert story.row.straggler == 2
    story.silent.add("job-node2")
    job = job_json(story.watch(4).row)
    assert (job["straggler"], job["slow_node"], job["mpi_pct"]) == (None, None, 50)
    assert (job["ranks"][2]["state"], job["ranks"][2]["mpi_pct"]) == ("stale", None)


def test_a_rank_that_has_finalized_is_no_straggler():
    story = JobStory(3).waits([0, 1], 0.5, 0.5).watch(6)
    story.states[2] = "f"
    assert story.watch(1).row.straggler is None


def test_a_job_is_not_listed_once_it_or_the_watching_has_ended():
    finished, unwatched = JobStory(2).watch(2), JobStory(2).watch(2)
    finished.states = ["e", "e"]
    unwatched.session.ingest([Arrival("job-node0", Event("ended", 0), unwatched.now_s)])
    assert job_rows(finished.watch(1).session.snapshot) == job_rows(unwatched.session.snapshot) == []


def test_ranks_on_unwatched_nodes_are_counted():
    assert JobStory(4, size=16).watch(1).row.notes[0].startswith("12 of 16 ranks are not watched")


def test_a_short_sampled_look_blames_nobody_for_its_noise():
    story = JobStory(2, source="sampled").waits([0], 0.40, 0).waits([1], 0.32, 0)
    assert story.watch(1).row.straggler is None
    findings = story.waits([0], 0.6, 0).watch(10).findings
    assert story.row.straggler == 1
    assert all("sampling" in finding.evidence and "about" in finding.summary for finding in findings.values())
    assert findings.keys() == {"mpi-bound", "rank-imbalance"}


def test_starting_mpi_does_not_make_a_short_run_mpi_bound():
    def whole_run(function):
        story = JobStory(2).waits(range(2), 0.6, 0)
        story.habits = [{function: 1}] * 2
        return [f.id for f in balance_findings(run_row(story.watch(2).session.snapshot, story.row.history))]

    assert (whole_run("Init"), whole_run("Allreduce")) == ([], ["mpi-bound"])


def test_a_snapshot_is_freed_as_soon_as_it_is_replaced():
    """The screen seldom collects garbage, and a large cluster's snapshot has tens of megabytes."""
    session = simulate("straggler", 12)
    assert session.findings
    alive = weakref.ref(session.snapshot), weakref.ref(session.snapshot.links)
    gc.disable()
    try:
        session.ingest(())
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


PARTICLES = {"Sendrecv": 200, "Isend": 100, "Recv": 100, "Waitall": 100, "Allreduce": 10}
MESH = {"Irecv": 300, "Isend": 300, "Recv": 100, "Waitall": 200}


def two_roles():
    story = JobStory(4)
    story.habits = [PARTICLES, PARTICLES | {"Send": 90}, PARTICLES, MESH]
    return story


def test_a_rank_with_its_own_role_is_a_group_and_no_straggler():
    story = two_roles().waits(range(3), 0.3, 0.28).watch(10)
    assert [group["ranks"] for group in job_json(story.row)["groups"]] == [[0, 1, 2], [3]]
    assert story.row.straggler is None
    assert story.findings["rank-imbalance"].severity == "info"


def test_a_straggler_is_still_found_among_its_like():
    assert two_roles().waits([0, 2], 0.4, 0.38).waits([1], 0.1, 0.05).watch(10).row.straggler == 1


def test_different_programs_are_different_roles():
    row = JobStory(3, programs=["ocean", "ocean", "ice"]).waits([0, 1], 0.5, 0.5).watch(6).row
    assert ([role.mark for role in row.roles], row.straggler) == (["ocean", "ice"], None)


@pytest.mark.parametrize(
    "habits",
    [
        [{"Send": 50}, {"Recv": 50}],
        [{"Isend": 50, "Waitall": 50}, {"Irecv": 50, "Test": 90_000}],
        [{"Allreduce": 500, "Sendrecv": 1}, {"Allreduce": 500}],
    ],
    ids=["sender and receiver", "polling receiver", "a rare call"],
)
def test_ranks_that_differ_only_in_passing_have_one_role(habits):
    story = JobStory(2).waits([1], 0.7, 0.7)
    story.habits = habits
    assert (story.watch(10).row.roles, story.row.straggler) == ([], 0)


@pytest.mark.parametrize(
    ("state", "elapsed_s", "straggler"), [("d", 0.3, None), ("e", 0.3, 0), ("d", 30, 0)], ids=str
)
def test_nobody_is_blamed_for_less_than_a_killed_job_may_have_done_unseen(state, elapsed_s, straggler):
    session = Session()
    infos = tuple(RankInfo("job", rank, 2, 100 + rank, source="probe") for rank in (0, 1))
    times = tuple(round(1e6 * elapsed_s * share) for share in (1, 0.2, 0, 1, 0.6, 0.4))
    session.ingest([Arrival("node", Layout(ranks=RankLayout(infos)), 0)])
    session.ingest([Arrival("node", Sample(1, 1, ranks=RankSample(2 * state, times)), 0)])
    row = run_row(session.snapshot, session.snapshot.ranks.job("job"))
    assert row.straggler == straggler
    assert ("rank-imbalance" in [finding.id for finding in balance_findings(row)]) == (straggler is not None)


def test_a_simulated_rank_that_is_alone_waits_for_nobody():
    (row,) = job_rows(simulate(Scenario("", gpus=1, ranks=1), 10).snapshot)
    assert row.imbalance_pct == 0
