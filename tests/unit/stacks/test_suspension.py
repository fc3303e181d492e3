"""Time in which a job or its collector stood still counts towards no stall. The clock is fake."""

import os

import pytest
from msgspec.structs import replace

from nvtop_py.collectors.stacks.suspension import SuspensionReader
from nvtop_py.model.messages import Layout
from nvtop_py.model.requests import TakeStacks
from nvtop_py.model.stacks import WHOLE_NODE, StackLayout, Suspension
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.job_stories import JobStory
from tests.support.made_up_stacks import ALLREDUCE, FakeNode, Rank, sampled
from tests.support.simulation import START_S, arrivals, without_mpi

SPINS = Rank(sampled((ALLREDUCE, 1, "communication")), mpi=1)


def suspend(story, *suspensions):
    story.session.ingest(
        [Arrival("job-node0", Layout(stacks=StackLayout(suspensions=suspensions)), story.now_s)]
    )
    return story


def verdicts(session):
    return [(f.severity, f.cause) for f in session.findings if f.id == "rank-stalled"]


def receiving():
    return JobStory(2).watch(10).stand([0, 1], "Recv", lambda rank: 1 - rank)


@pytest.mark.parametrize("pids", [(100, 101), (WHOLE_NODE,)], ids=["the ranks", "the machine"])
def test_a_deadlock_needs_its_thirty_seconds_outside_a_suspension(pids):
    story = suspend(receiving().watch(110), *(Suspension(pid, "signal", 20, 120) for pid in pids))
    assert verdicts(story.watch(19).session) == []
    assert story.watch(1).findings["rank-stalled"].summary.startswith("Deadlock for 30 s")


def test_a_time_in_which_both_the_ranks_and_the_collector_stood_still_is_taken_off_once():
    story = suspend(
        receiving().watch(110), *(Suspension(p, "signal", 20, 120) for p in (100, 101, WHOLE_NODE))
    )
    assert verdicts(story.watch(20).session) == [("critical", None)]


def test_a_suspended_job_has_no_other_finding():
    story = suspend(receiving(), *(Suspension(pid, "freezer", 10) for pid in (100, 101))).watch(600)
    (finding,) = story.findings.values()
    assert finding.summary == "app has been frozen with its cgroup for 10 min."
    assert (finding.severity, finding.cause) == ("info", "suspended")


def test_a_deadlock_stays_one_when_its_job_is_suspended_afterwards():
    story = suspend(receiving().watch(40), *(Suspension(pid, "signal", 50) for pid in (100, 101)))
    assert verdicts(story.watch(60).session) == [("critical", None)]


def test_stacks_that_stand_still_in_a_suspension_are_no_stall():
    node = FakeNode(SPINS, SPINS)
    assert verdicts(node.run(60).session) == [("warning", None)]
    node = FakeNode(SPINS, SPINS)
    node.suspensions = tuple(Suspension(pid, "signal", 10) for pid in (100, 101))
    assert verdicts(node.run(60).session) == [("info", "suspended")]


def test_ranks_that_have_only_just_been_resumed_are_not_taken_for_idle():
    exchanges = Rank(SPINS.process, mpi=0.5)
    node = FakeNode(exchanges, exchanges)
    node.session.stall_s = 3
    node.run(1).request("node", TakeStacks(1, (100, 101), 4.0))
    assert verdicts(node.run(5).session) == []
    node.ranks = [exchanges._replace(mpi=0, on_core=0)] * 2
    node.suspend(*(Suspension(pid, "signal", 6) for pid in (100, 101))).run(4)
    node.suspend(*(Suspension(pid, "signal", 6, 10) for pid in (100, 101)))
    assert verdicts(node.session) == [("info", "suspended")]


@pytest.mark.parametrize("sources", [(), ("kernels",)], ids=["NCCL's kernels", "silent links"])
def test_a_gpu_job_is_in_no_stall_while_it_is_suspended(sources):
    session = Session()
    for node, message, now_s in arrivals("hang", 40):
        message = without_mpi(message)
        message = replace(message, simulated=()) if hasattr(message, "simulated") else message
        if hasattr(message, "stacks"):
            message = replace(message, stacks=None, **dict.fromkeys(sources))
        session.ingest([Arrival(node, message, now_s)])
    assert [severity for severity, _ in verdicts(session)] == ["warning"]
    processes = session.snapshot.nodes[node].processes.layout.processes
    sent = tuple(Suspension(process.pid, "signal", START_S + 20) for process in processes)
    session.ingest([Arrival(node, Layout(stacks=StackLayout(suspensions=sent)), now_s)])
    assert verdicts(session) == [("info", "suspended")]


def test_a_collector_notes_that_it_stood_still_and_keeps_a_bounded_list_that_loses_none_of_it():
    reader = SuspensionReader(interval_s=1)
    assert [reader.read([os.getpid()], now_s) for now_s in (100, 101, 102.5)] == [(), (), ()]
    assert reader.read([], 150) == (Suspension(WHOLE_NODE, "machine", 102.5, 150),)
    *_, kept = (reader.read([], now_s) for now_s in range(200, 5000, 50))
    assert (len(kept), sum(each.until_s - each.since_s for each in kept)) == (8, 4950 - 102.5)
