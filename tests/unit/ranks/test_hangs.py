"""Stalls at sizes and across nodes that no test machine has, and stalls seen without the MPI probe."""

import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS, Scenario
from nvtop_py.model.kernels import TRACE_BLIND, TRACE_FULL
from nvtop_py.model.messages import Hello, Layout, Sample
from nvtop_py.model.ranks import ANY_PEER
from nvtop_py.ranks.rows import job_rows, run_row
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.job_stories import JobStory
from tests.support.link_stories import GB, Story
from tests.support.simulation import START_S, arrivals, simulate, without_mpi

RANK_6_IS_ABSENT = "rank 6 has not arrived: it is working, in find_loss_scale (train.py:97)."


def others(size, *absent):
    return [rank for rank in range(size) if rank not in absent]


def test_a_stall_is_named_thirty_seconds_after_the_calls_start_and_hides_its_symptoms():
    story = JobStory(8, nodes=8).watch(3).stand(others(64, 17), "Allreduce")
    assert story.watch(29).findings.keys() == {"rank-imbalance"}
    assert story.watch(1).findings.keys() == {"rank-stalled"}
    finding = story.watch(10).findings["rank-stalled"]
    assert finding.summary == "63 ranks in Allreduce for 40 s; rank 17 has not arrived."
    assert finding.host == "job-node2"


def test_a_hang_that_began_before_watching_shows_at_once():
    assert simulate("hang", 1).findings[0].summary == f"7 ranks in Allreduce for 31 s; {RANK_6_IS_ABSENT}"


def test_the_ranks_of_a_silent_node_are_not_called_absent():
    story = JobStory(4, nodes=3).watch(2).stand(range(8), "Allreduce")
    story.silent.add("job-node2")
    assert story.watch(30).findings["rank-stalled"].summary == (
        "8 ranks in Allreduce for 30 s; nothing is known of ranks 8-11 (on job-node2, silent)."
    )


def test_the_ranks_of_an_unwatched_node_are_not_called_absent():
    summary = JobStory(4, size=8).stand(range(4), "Barrier").watch(30).findings["rank-stalled"].summary
    assert "nothing is known of ranks 4-7" in summary


def test_a_chain_of_receives_leads_to_its_end_and_is_no_deadlock():
    story = JobStory(5).stand(range(4), "Recv", lambda rank: rank + 1).watch(30)
    assert story.findings["rank-stalled"].summary == "4 ranks in Recv for 30 s; rank 4 has not arrived."


def test_a_small_cycle_is_a_deadlock_though_the_rest_work_on():
    finding = JobStory(16).stand([3, 9], "Send", lambda rank: 12 - rank).watch(30).findings["rank-stalled"]
    assert finding.severity == "critical"
    assert "rank 3 waits in Send for rank 9, rank 9 waits in Send for rank 3" in finding.summary


def test_a_long_cycle_still_fits_a_sentence():
    story = JobStory(64, nodes=8).stand(range(512), "Recv", lambda rank: (rank + 1) % 512).watch(30)
    summary = story.findings["rank-stalled"].summary
    assert "512 ranks" in summary and len(summary) < 140


def test_different_collectives_on_one_communicator_are_named():
    story = JobStory(4).stand([0], "Barrier").stand([1, 2, 3], "Allreduce").watch(30)
    assert "different collectives" in story.findings["rank-stalled"].summary


def test_a_rank_that_left_early_is_named():
    story = JobStory(2).stand([0], "Recv", lambda _: 1)
    story.states[1] = "e"
    assert "rank 1 has already finished" in story.watch(30).findings["rank-stalled"].summary


def test_a_dead_rank_is_named_as_soon_as_others_wait():
    story = JobStory(4).watch(3)
    story.states[2] = "d"
    assert not story.watch(3).findings
    assert (
        story.stand([0, 1, 3], "Allreduce").watch(2).findings["rank-stalled"].summary.endswith("rank 2 died.")
    )


def test_a_server_that_receives_from_anyone_is_no_stall():
    assert "rank-stalled" not in JobStory(8).stand([0], "Recv", lambda _: ANY_PEER).watch(90).findings


def rewritten(scenario, seconds, *changes):
    """A simulated node taken for a real one, with its messages changed on the way."""
    session = Session()
    for node, message, now_s in arrivals(scenario, seconds):
        if isinstance(message, Hello):
            message = structs.replace(message, simulated=())
        for change in changes:
            message = change(message)
        session.ingest([Arrival(node, message, now_s)])
    assert all(node.problem is None for node in session.snapshot.nodes.values())
    return session


def without(part):
    return lambda message: structs.replace(message, **{part: None}) if hasattr(message, part) else message


def test_nccl_kernels_name_the_straggler_of_a_job_without_mpi():
    session = rewritten("straggler", 15, without_mpi)
    (job,) = job_rows(session.snapshot)
    # The scenario's seven spend 8 % of their work, and 28 % of their time besides, in NCCL.
    assert (job.source, job.straggler) == ("nccl", 5)
    assert job.imbalance_pct == pytest.approx(7 / 8 * (28 + 0.72 * 8 - 8), abs=1)
    assert [finding.id for finding in session.findings] == ["rank-imbalance"]
    whole = run_row(session.snapshot, job.history)
    assert (whole.source, whole.straggler) == ("nccl", 5)


def test_an_even_nccl_job_gets_no_finding():
    assert rewritten("healthy", 15, without_mpi).findings == []


def unnumbered(message):
    if isinstance(message, Layout) and message.processes:
        processes = tuple(structs.replace(p, rank=None) for p in message.processes.processes)
        return structs.replace(message, processes=structs.replace(message.processes, processes=processes))
    return message


def test_processes_without_rank_numbers_are_told_by_their_nccl_kernels():
    (job,) = job_rows(rewritten("straggler", 8, without("ranks"), unnumbered).snapshot)
    assert (job.source, job.straggler) == ("nccl", 5)
    assert "order of their pids" in job.notes[0]


def test_unnumbered_ranks_are_judged_by_how_long_they_ran_and_not_by_how_long_their_node_was_watched():
    def findings(seconds):
        session = Session()
        for second in range(-60, 0):
            session.ingest([Arrival("sim-01", Sample(START_S + second, 1), START_S + second)])
        for _, message, now_s in arrivals("straggler", seconds):
            message = structs.replace(message, simulated=()) if isinstance(message, Hello) else message
            session.ingest([Arrival("sim-01", unnumbered(without("ranks")(message)), now_s)])
        return [finding.id for finding in session.findings]

    assert (findings(3), findings(12)) == ([], ["rank-imbalance"])


def test_an_nccl_kernel_counts_as_waiting_until_it_is_seen_to_end():
    (finding,) = rewritten("hang", 36, without_mpi).findings
    assert finding.summary == f"7 ranks in NCCL AllReduce for 31 s; {RANK_6_IS_ABSENT}"


def test_a_wait_in_a_launch_that_was_not_timed_is_told_by_the_busy_gpu():
    def blind(message):
        if not isinstance(message, Sample) or not message.kernels.running:
            return message
        kernels = message.kernels
        states, quiet_ms = kernels.states.replace(TRACE_FULL, TRACE_BLIND), (max(kernels.quiet_ms),) * 8
        return structs.replace(
            message, kernels=structs.replace(kernels, states=states, quiet_ms=quiet_ms, running=())
        )

    (finding,) = rewritten("hang", 36, without_mpi, blind).findings
    assert finding.summary == f"7 ranks probably in NCCL for 31 s; {RANK_6_IS_ABSENT}"


def test_without_any_probe_silent_links_and_busy_gpus_are_a_suspected_stall():
    changes = (without_mpi, without("kernels"))
    assert "rank-stalled" not in [finding.id for finding in rewritten("hang", 34, *changes).findings]
    (finding,) = rewritten("hang", 36, *changes).findings
    assert finding.summary.startswith("Suspected stall") and finding.summary.endswith("GPU 6 differs.")
    assert finding.gpus == (6,)


def test_a_suspected_stall_spans_nodes():
    scenario = structs.replace(SCENARIOS["hang"], nodes=2, absent_rank=11)
    (finding,) = rewritten(scenario, 36, without_mpi, without("kernels")).findings
    assert finding.summary.endswith("GPU 3 on sim-02 differs.")


def suspected(story):
    return [finding.summary for finding in story.session.findings if finding.id == "rank-stalled"]


def test_a_suspected_stall_names_no_gpu_when_all_are_alike():
    (summary,) = suspected(Story().start().watch(5, GB).watch(31))
    assert summary.endswith("stay busy.")


def test_bursts_are_told_from_the_idle_traffic_of_raw_counters_and_are_no_stall():
    story = Story(link_counter="raw", session=Session(stall_s=5)).start()
    story.watch(1, GB).watch(8, 2**20).watch(1, GB)
    assert not suspected(story.watch(8, 2**20))
    assert suspected(story.watch(11, 2**20))


def test_no_stall_is_suspected_of_a_checkpoint_of_bursts_or_of_links_that_never_moved():
    assert not suspected(Story().start().watch(5, GB).watch(60, busy_pct=0))
    assert not suspected(Story().start().watch(2, GB).watch(25).watch(2, GB).watch(40))
    assert not suspected(Story().start().watch(60))
    assert not suspected(Story().start().watch(3).watch(2, GB).watch(300)), "one broadcast"
    assert not suspected(Story().start().watch(5, GB).stop().watch(2).start(job="next").watch(60))
    assert rewritten(Scenario("", links=0), 40, without_mpi, without("kernels")).findings == []
