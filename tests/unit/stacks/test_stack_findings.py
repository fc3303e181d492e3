"""From made-up scheduler counts, through the session's own requests, to findings. The clock is fake."""

from argparse import Namespace
from itertools import pairwise

import pytest
from msgspec.structs import replace

from nvtop_py.cli.options import may_pause
from nvtop_py.core.errors import UserError
from nvtop_py.core.finding import Where
from nvtop_py.model.messages import Layout
from nvtop_py.model.processes import ProcessLayout
from nvtop_py.model.ranks import RankLayout
from nvtop_py.model.stacks import Stack
from nvtop_py.ranks.rows import job_rows
from nvtop_py.stacks.rows import ProcessRef
from nvtop_py.stacks.unjudged import unjudged_text
from nvtop_py.transport.stream import Arrival
from nvtop_py.tui.controls import Controls
from tests.support.made_up_stacks import ALLREDUCE, FakeNode, Rank, frames, sampled

SMOOTH = "smooth:20 < main:9"
COMPUTES = Rank(sampled((SMOOTH, 0.7, "work"), (ALLREDUCE, 0.3, "communication")), mpi=0.3)
REFINES = Rank(sampled((SMOOTH, 0.7, "work"), ("refine_mesh:212 < main:9", 0.3, "work")), mpi=0)
SPINS = Rank(sampled((ALLREDUCE, 1, "communication")), mpi=1)
STUCK = Rank(sampled(("open < save:40 < main:9", 1, "blocked", "/data/x"), cpu=0), mpi=0, on_core=0)
LOADS = sampled(
    ("poll", 0.9, "input"),
    python=[
        ("poll@selectors.py < __next__@torch/utils/data/dataloader.py < train:30", 0.9),
        ("train:33", 0.1),
    ],
    workers=1,
    worker_stacks=(Stack(frames("decode_image:12"), 1),),
)


def gloo(rank, on_core):
    return rank._replace(mpi=None, on_core=on_core)


def only(node, finding_id):
    (finding,) = (finding for finding in node.session.findings if finding.id == finding_id)
    return finding


def test_a_straggler_has_its_cause_by_the_time_it_is_reported_from_the_stacks_of_three_ranks():
    node = FakeNode(*[COMPUTES] * 5, REFINES, *[COMPUTES] * 58).run(11)
    finding = only(node, "rank-imbalance")
    assert finding.summary == (
        "Rank 5 is the straggler: it spends 30% more of its time in refine_mesh (app.c:212) than the others."
    )
    assert (finding.ranks, finding.cause, finding.where) == (
        (5,),
        "more-work",
        Where("refine_mesh", "/src/app.c", 212),
    )
    assert [len(request.pids) for _, request in node.requests] == [3]


def test_a_healthy_job_and_a_lasting_straggler_are_looked_into_ever_more_rarely():
    healthy_s = [at_s for at_s, _ in FakeNode(COMPUTES, COMPUTES).run(360).requests]
    assert 1 <= len(healthy_s) <= 6 and healthy_s[-1] - healthy_s[-2] >= 120
    times_s = [at_s for at_s, _ in FakeNode(COMPUTES, REFINES).run(360).requests]
    assert [later - earlier for earlier, later in pairwise(times_s)] == [15, 30, 60, 120, 120]


def test_a_blocked_rank_is_not_said_to_work():
    node = FakeNode(SPINS, STUCK, SPINS).run(12)
    (job,) = job_rows(node.session.snapshot)
    assert [(row.work_pct, row.blocked_pct) for row in job.rank_rows()] == [(0, 0), (0, 100), (0, 0)]
    assert "(working 0%; blocked 100%)" in only(node, "rank-imbalance").evidence


def test_sleep_while_the_ranks_gpu_works_is_work():
    node = FakeNode(STUCK, SPINS, busy_pct=lambda _: 90).run(12)
    row = job_rows(node.session.snapshot)[0].rank_row(0)
    assert (row.work_pct, row.blocked_pct) == pytest.approx((90, 10))


@pytest.mark.parametrize("timed", [True, False], ids=["sampled MPI", "gloo"])
def test_a_hang_without_a_probe_names_the_odd_rank_of_many_and_hides_its_symptoms(timed):
    waits, stuck = (SPINS, STUCK) if timed else (gloo(SPINS, 0.001), gloo(STUCK, 0)._replace(call="openat"))
    node = FakeNode(*[waits] * 500, stuck, *[waits] * 11).run(29)
    assert "rank-stalled" not in [finding.id for finding in node.session.findings]
    (finding,) = node.run(15).session.findings
    assert (finding.id, finding.severity, finding.ranks, finding.cause) == (
        "rank-stalled",
        "warning",
        (500,),
        "blocked",
    )
    assert finding.summary.endswith("waiting for rank 500: it is blocked on /data/x, in save (app.c:40).")
    assert {len(request.pids) for _, request in node.requests} == {8}
    assert not any(request.pause or request.by_user for _, request in node.requests)


def test_a_stall_ends_as_soon_as_the_job_moves_though_its_stacks_are_still_fresh():
    node = FakeNode(SPINS, STUCK).run(45)
    # It is dated from when the ranks began to stand in MPI, also between two samplings.
    began_s = 1
    assert only(node, "rank-stalled").since_s == only(node.run(9), "rank-stalled").since_s == began_s
    node.ranks = [COMPUTES, COMPUTES]
    assert "rank-stalled" not in [finding.id for finding in node.run(3).session.findings]


def test_a_debugger_is_allowed_once_and_only_at_a_stall_if_the_user_said_so():
    paused_s = [
        at_s for at_s, request in FakeNode(SPINS, STUCK, pause=True).run(200).requests if request.pause
    ]
    assert len(paused_s) == 1 and paused_s[0] > 30
    assert not any(request.pause for _, request in FakeNode(COMPUTES, REFINES, pause=True).run(99).requests)


def test_readonly_takes_stacks_but_allows_no_debugger():
    node = FakeNode(COMPUTES, COMPUTES).run(2)
    controls, wanted = Controls(node, readonly=True), [ProcessRef("node", 100)]
    controls.take_stacks(node.session.snapshot, wanted, pause=False)
    with pytest.raises(UserError, match="--readonly"):
        controls.take_stacks(node.session.snapshot, wanted, pause=True)
    assert [(request.pids, request.pause) for _, request in node.requests] == [((100,), False)]
    assert not may_pause(Namespace(pause_for_stacks=True, readonly=True))


def test_a_straggler_on_gloo_needs_two_samplings_that_agree():
    node = FakeNode(gloo(COMPUTES, 0.7), gloo(REFINES, 1))
    assert node.run(12).session.findings == []
    finding = only(node.run(10), "rank-imbalance")
    assert (finding.ranks, finding.cause, finding.where.function) == ((1,), "more-work", "refine_mesh")
    node = FakeNode(gloo(COMPUTES, 0.7), gloo(REFINES, 1)).run(12)
    node.ranks.reverse()
    assert node.run(7).session.findings == []


def test_a_straggler_on_gloo_may_spend_all_its_time_on_one_line():
    node = FakeNode(gloo(COMPUTES, 0.7), Rank(sampled((SMOOTH, 1, "work")), None))
    assert only(node.run(22), "rank-imbalance").ranks == (1,)


def test_an_idle_server_is_left_in_peace_and_never_paused():
    listens = Rank(sampled(("epoll_wait < serve:3", 1, "input"), cpu=0), None, on_core=0)
    node = FakeNode(listens, gloo(SPINS, 0), pause=True).run(600)
    assert node.session.findings == [] and not any(request.pause for _, request in node.requests)
    assert node.requests[-1][0] - node.requests[-2][0] == 120


def test_a_job_whose_waiting_nothing_shows_is_said_not_to_be_judged():
    in_kernels = Rank(sampled(("sync < step:8", 1, "gpu")), mpi=None)
    assert "Not judged: the waiting of app" in unjudged_text(
        FakeNode(in_kernels, in_kernels).run(60).session.snapshot
    )
    assert unjudged_text(FakeNode(*[gloo(COMPUTES, 0.7)] * 2).run(12).session.snapshot) == ""


@pytest.mark.parametrize("driver_pid", [100, 98765], ids=["on the host", "in a container"])
def test_a_gpu_behind_a_slow_data_loader_is_starved(driver_pid):
    node = FakeNode(Rank(LOADS, None, 0.1), busy_pct=lambda _: 11, driver_pid=driver_pid)
    finding = only(node.run(12), "gpu-starved")
    assert (finding.severity, finding.cause, finding.gpus) == ("warning", "data-loader", (0,))
    assert finding.summary == (
        "GPU 0 is idle 89% of the time: app waits for its DataLoader, whose one worker is in "
        "decode_image (app.c:12)."
    )


@pytest.mark.parametrize(("started_wall_s", "severity"), [(0, "info"), (-3600, "warning")])
def test_a_gpu_that_idles_while_a_young_job_loads_its_weights_is_no_warning(started_wall_s, severity):
    reads = Rank(sampled(("read < load_shard:4", 1, "file-io")), None)
    node = FakeNode(reads, busy_pct=lambda _: 4, started_wall_s=started_wall_s)
    assert only(node.run(20), "gpu-starved").severity == severity


@pytest.mark.parametrize(
    ("process", "busy_pct"),
    [
        (LOADS, lambda _: 85),
        (LOADS, lambda _: 0),
        (sampled(("epoll_wait < serve:3", 1, "input")), lambda _: 5),
        (sampled((SMOOTH, 1, "work")), lambda _: 35),
        (sampled(("write < save:4", 1, "file-io")), lambda at_s: 0 if 20 < at_s < 60 else 100),
        (replace(SPINS.process, standing=False), lambda _: 10),
    ],
    ids=["fed", "not started", "idle server", "shares its work", "checkpoint", "waits for a peer"],
)
def test_these_gpus_are_never_starved(process, busy_pct):
    node = FakeNode(Rank(process, None), busy_pct=busy_pct)
    assert "gpu-starved" not in {finding.id for _ in range(90) for finding in node.run(1).session.findings}


@pytest.mark.parametrize("stall_s", [10, 30, 60])
@pytest.mark.parametrize("healthy_s", [20, 22, 24])
@pytest.mark.parametrize("timed", [True, False], ids=["sampled MPI", "gloo"])
def test_a_hang_without_a_probe_is_told_within_five_seconds_of_the_stall_time(timed, healthy_s, stall_s):
    node = FakeNode(*[COMPUTES if timed else gloo(COMPUTES, 0.7)] * 2)
    node.session.stall_s = stall_s
    node.run(healthy_s).ranks = [SPINS, STUCK] if timed else [gloo(SPINS, 0), gloo(STUCK, 0)]
    assert "rank-stalled" not in [finding.id for finding in node.run(stall_s - 1).session.findings]
    assert only(node.run(6), "rank-stalled").where.function == "save"


@pytest.mark.parametrize(
    "worker",
    [
        sampled(("nanosleep < serve:3", 1, "blocked"), cpu=0),
        sampled(("read < serve:3", 1, "blocked", "pipe:[7]"), cpu=0),
    ],
    ids=["sleeps", "reads a pipe"],
)
def test_a_server_all_of_whose_workers_idle_is_in_no_stall(worker):
    assert FakeNode(*[Rank(worker, None, on_core=0)] * 2).run(120).session.findings == []


def test_ranks_that_all_stand_on_a_file_are_stalled():
    stuck = Rank(sampled(("open < load:3", 1, "file-io", "/nfs/data"), cpu=0), None, on_core=0)
    assert "in file I/O on /nfs/data" in only(FakeNode(stuck, stuck).run(40), "rank-stalled").summary


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({}, "2 processes of app share no rendezvous that we can see"),
        (
            {"libraries": None, "user": "ada"},
            "app is closed to us, so its ranks are unknown (watch as ada or root)",
        ),
        ({"resolved": False}, "pid 100 cannot be seen from here"),
    ],
)
def test_busy_gpu_processes_in_no_job_of_ranks_are_said_not_to_be_judged(fields, why):
    def text(busy_pct):
        node = FakeNode(COMPUTES, COMPUTES, busy_pct=lambda _: busy_pct).run(6)
        listed = node.session.snapshot.ordered[0].processes.layout.processes
        loose = tuple(replace(process, job="pool", rank=None, **fields) for process in listed)
        node.session.ingest([Arrival("node", Layout(processes=ProcessLayout(loose), ranks=RankLayout()), 6)])
        return unjudged_text(node.session.snapshot)

    assert (text(90), text(1)) == (f"Not judged: on GPU 0, {why}.", "")


@pytest.mark.parametrize(("call", "found"), [("broadcast", []), ("all_reduce", ["rank-imbalance"])])
def test_the_rank_that_polls_for_an_idle_servers_requests_is_no_straggler(call, found):
    def rank(waiting):
        python = [
            (f"{call}@torch/distributed/distributed_c10d.py < loop:3", waiting),
            ("loop:2", 1 - waiting),
        ]
        native = ("futex", waiting, "communication"), ("poll", 1 - waiting, "work")
        return Rank(sampled(*native, python=python), None, on_core=0.5)

    assert [finding.id for finding in FakeNode(rank(0.1), rank(0.8)).run(40).session.findings] == found
