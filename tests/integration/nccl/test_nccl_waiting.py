"""Planted NCCL jobs, from the real probe through real collectors to the viewer's figures and findings."""

import os
import shlex
import time

import pytest
from pytest import approx

from nvtop_py.budget.times import JobTime
from nvtop_py.collectors.nccl.file import FACTS, Facts
from nvtop_py.collectors.probe_files import HEADER_BYTES
from nvtop_py.jobs.budget_rules import budget_findings
from nvtop_py.nccl.calls import first_mismatch
from nvtop_py.ranks.rows import job_rows
from tests.support.commands import nvtop_py, report
from tests.support.mpi_installs import MPICH_5
from tests.support.nccl_jobs import MB, NcclWatch, Plan, rank_command, started

NODES = pytest.mark.parametrize("nodes", [1, 2, 4], ids=["one node", "two nodes", "a node each"])
EXTREMES = pytest.mark.parametrize("nodes", [1, 4], ids=["one node", "a node each"])
STALL_S = 0.5


def balance_findings(row):
    return budget_findings(JobTime(row.id, row.program, [row], seconds=None))


def node_folders(tmp_path, nodes):
    return [tmp_path / f"node{number}" for number in range(nodes)]


def whole_run(plan, tmp_path, nodes=1, **variables):
    folders = node_folders(tmp_path, nodes)
    with started(plan, tmp_path, folders, **variables) as job:
        job.played()
        assert job.end() == [0] * plan.size
    for path in tmp_path.glob("node*/nccl-*"):
        plant_lifetime(path, max(plan.now_us))
    with NcclWatch(*folders) as watch:
        watch.tick()
        return watch.whole_run()


def plant_lifetime(path, us):
    """The ranks' real lifetimes differ by how busy the machine is, and their shares of time would too."""
    contents = bytearray(path.read_bytes())
    facts = Facts._make(FACTS.unpack_from(contents, HEADER_BYTES))
    FACTS.pack_into(contents, HEADER_BYTES, *facts._replace(started_ns=facts.ended_ns - 1000 * us))
    path.unlink()
    path.write_bytes(contents)


def assert_waiting_is_as_planted(job, plan):
    assert job.totals.mpi_s == approx([us / 1e6 for us in plan.nccl_us], rel=0.001)
    assert job.totals.wait_s == approx([us / 1e6 for us in plan.wait_us], rel=0.01, abs=0.002)


@NODES
def test_a_late_rank_that_rotates_is_found_and_bus_bandwidth_leaves_its_waiting_out(tmp_path, nodes):
    plan = Plan(4)
    for step in range(12):
        plan.work(30_000, [step % 4])
        plan.collective(floats=25_000_000, transfer_us=5000)
    job = whole_run(plan, tmp_path, nodes)
    assert_waiting_is_as_planted(job, plan)
    assert (job.source, job.estimated) == ("nccl", False)
    (row,) = job.collectives
    assert (row.name, row.ranks, row.bytes, row.algorithm) == ("AllReduce", [0, 1, 2, 3], 10**8, "RING/LL128")
    assert row.bus_bytes_per_s == approx(10**8 / 0.005 * 2 * 3 / 4, rel=0.01)
    assert row.wait_pct / row.time_pct == approx(sum(plan.wait_us) / sum(plan.nccl_us), rel=0.01)


@NODES
def test_groups_wait_for_their_own_members_and_the_chain_leads_to_the_late_rank(tmp_path, nodes):
    plan = Plan(4)
    pairs = [plan.communicator(members) for members in ([0, 1], [2, 3], [0, 2], [1, 3])]
    for _ in range(10):
        plan.work(60_000, [3])
        for pair in pairs:
            plan.collective(pair, transfer_us=5000)
    job = whole_run(plan, tmp_path, nodes)
    assert_waiting_is_as_planted(job, plan)
    assert (job.straggler, job.waiting_chain) == (3, [0, 2, 3])
    waiting = {tuple(row.ranks): row.wait_pct > 1 for row in job.collectives}
    assert waiting == {(0, 1): False, (2, 3): True, (0, 2): True, (1, 3): True}
    assert "Rank 0 waits for rank 2, which waits for rank 3." in balance_findings(job)[0].evidence


def test_a_straggler_is_found_beside_a_group_that_hardly_communicates(tmp_path):
    plan = Plan(4)
    heavy, light = plan.communicator([0, 1]), plan.communicator([2, 3])
    for _ in range(10):
        plan.work(30_000, [1])
        plan.collective(heavy, transfer_us=30_000)
        plan.work(55_000, [2, 3])
        plan.collective(light, transfer_us=5000)
    assert whole_run(plan, tmp_path).straggler == 1


@pytest.mark.parametrize("nodes", [1, 2], ids=["one node", "two nodes"])
def test_send_and_recv_show_from_rank_to_rank_and_their_waiting_is_found(tmp_path, nodes):
    plan = Plan(4)
    stages = [plan.communicator([3, 0]), plan.communicator([1, 2])]
    for _ in range(10):
        plan.work(40_000, [0, 1])
        plan.send(stages[0], 0, 3)
        plan.send(stages[1], 1, 2, floats=MB + 1)
    job = whole_run(plan, tmp_path, nodes)
    assert job.totals.wait_s == approx([us / 1e6 for us in plan.wait_us], rel=0.01, abs=0.002)
    traffic = sorted(zip(*(column.tolist() for column in job.timing.traffic()), strict=True))
    assert traffic == [(0, 3, 40 * MB), (1, 2, 40 * MB + 40)]


def test_stages_that_take_turns_wait_by_design(tmp_path):
    plan = Plan(2)
    for step in range(10):
        plan.work(30_000, [step % 2])
        plan.send(plan.world, step % 2, 1 - step % 2)
    (finding,) = balance_findings(whole_run(plan, tmp_path))
    assert (finding.severity, "as a pipeline's stages do" in finding.summary) == ("info", True)


def test_thousands_of_short_collectives_are_sampled_across_nodes(tmp_path):
    plan = Plan(2)
    for step in range(3000):
        plan.work(100, [step % 2])
        plan.collective(floats=256, transfer_us=200)
    job = whole_run(plan, tmp_path, nodes=2)
    assert job.totals.wait_s == approx(
        [us / 1e6 for us in plan.wait_us], abs=3 * 0.004
    )  # a sample stands for 4 ms


@NODES
def test_an_all_to_all_of_uneven_sizes_with_a_late_rank_that_rotates(tmp_path, nodes):
    plan = Plan(4)
    for step in range(12):
        plan.work(30_000, [step % 4])
        plan.all_to_all(lambda rank, peer, step=step: MB * (1 + rank * peer * step), 10_000 + 1000 * step)
        plan.collective(transfer_us=5000)
    job = whole_run(plan, tmp_path, nodes)
    assert_waiting_is_as_planted(job, plan)
    assert [row.name for row in job.collectives] == ["AlltoAll", "AllReduce"]


def test_all_to_alls_in_which_a_rank_leaves_out_empty_messages_give_no_false_waiting(tmp_path):
    plan = Plan(3)
    for step in range(20):
        plan.all_to_all(lambda rank, peer, step=step: 0 if step % 2 and rank == peer == 2 else MB, 10_000)
    assert whole_run(plan, tmp_path).totals.wait_s == approx([0] * 3, abs=0.002)


def test_a_job_that_aborts_a_communicator_and_goes_on_has_no_straggler_and_no_stall(tmp_path):
    plan = Plan(2)
    plan.call(0, "AllReduce 1000 ncclInt8 -1")
    plan.work(100_000)
    for rank in range(2):
        plan.call(rank, "", verb="abort")
    second = plan.communicator([0, 1])
    for _ in range(40):
        plan.work(20_000)
        plan.collective(second, transfer_us=5000)
    with NcclWatch(stall_s=STALL_S) as watch, started(plan, tmp_path) as job:
        job.played()
        watch.until(lambda: job_rows(watch.session.snapshot))
        watch.tick()
        before_s = watch.whole_run().totals.wait_s.sum()
        until_s = time.monotonic() + 3 * STALL_S
        watch.until(lambda: time.monotonic() > until_s)
        assert watch.whole_run().totals.wait_s.sum() == approx(before_s, abs=0.01)
        assert "rank-stalled" not in {finding.id for finding in watch.session.findings}


def test_no_rank_waits_in_an_aborted_communicator_after_a_tight_loop(tmp_path):
    plan = Plan(2)
    for _ in range(12_000):
        plan.collective(floats=256, transfer_us=100)
    plan.call(0, "AllReduce 256 ncclFloat32 -1")
    for rank in range(2):
        plan.call(rank, "", verb="abort")
    with NcclWatch(stall_s=STALL_S) as watch, started(plan, tmp_path) as job:
        job.played()
        until_s = time.monotonic() + 4 * STALL_S
        watch.until(lambda: time.monotonic() > until_s)
        assert watch.whole_run().estimated
        assert "rank-stalled" not in {finding.id for finding in watch.session.findings}


def hung(tasks_by_rank, steps=3):
    plan = Plan(len(tasks_by_rank))
    for _ in range(steps):
        plan.collective()
    for rank, tasks in enumerate(tasks_by_rank):
        if tasks:
            plan.call(rank, tasks)
    return plan


@EXTREMES
@pytest.mark.parametrize("queued", [0, 50], ids=["the last launch", "with launches behind it"])
def test_a_hang_names_the_collective_and_the_rank_that_has_not_entered_it(tmp_path, nodes, queued):
    plan, folders = hung(["AllReduce 16000000 ncclFloat32 -1"] * 3 + [None]), node_folders(tmp_path, nodes)
    for rank in [0, 1, 2] * queued:
        plan.call(rank, "AllGather 1000 ncclInt8 -1", start_us=-1, verb="ahead")
    with NcclWatch(*folders, stall_s=STALL_S) as watch, started(plan, tmp_path, folders) as job:
        job.played()
        finding = watch.finding("rank-stalled", lambda finding: finding.summary.startswith("3 ranks"))
    assert finding.summary.startswith("3 ranks in AllReduce 4 of 64.0 MB for ")
    assert finding.summary.endswith("; rank 3 has not entered it.")
    assert (finding.severity, finding.ranks) == ("warning", (3,))
    assert "collective-mismatch" not in {each.id for each in watch.session.findings}


@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_a_call_in_progress_counts_in_the_table_of_collectives(tmp_path, earlier_calls):
    plan = hung([f"AllReduce {MB} ncclFloat32 -1"] * 2, earlier_calls)
    with NcclWatch(stall_s=STALL_S) as watch, started(plan, tmp_path) as job:
        job.played()
        watch.finding("rank-stalled")
        run = watch.until(lambda: (run := watch.whole_run()).totals.mpi_s.min() > 2 and run)
    (row,) = run.collectives
    assert (row.name, row.bytes) == ("AllReduce", 4 * MB)
    assert row.time_pct == approx(run.mpi_pct, abs=15) and row.wait_pct == approx(row.time_pct, abs=1)


def test_a_hang_in_a_tight_loop_whose_calls_are_mostly_not_timed_is_named_too(tmp_path):
    plan = Plan(2)
    for _ in range(12_000):
        plan.collective(floats=256, transfer_us=100)
    plan.call(0, "AllReduce 256 ncclFloat32 -1")
    plan.call(1, "AllReduce 256 ncclFloat32 -1", start_us=-1, verb="ahead")  # behind a kernel that never ends
    with NcclWatch(stall_s=STALL_S) as watch, started(plan, tmp_path) as job:
        job.played()
        finding = watch.finding("rank-stalled", lambda finding: "AllReduce 12,001 " in finding.summary)
    assert finding.summary.startswith("Rank 0 in AllReduce 12,001 of 1.0 kB for ")
    assert "On rank 1 it has been launched, but earlier work on the GPU holds it up." in finding.evidence


def test_ranks_that_wait_on_the_host_for_nccl_to_connect_them_are_a_hang_too(tmp_path):
    plan = Plan(3)
    for rank in (0, 1):
        plan.call(rank, "AllGather 1000 ncclInt8 -1", verb="connect")
    with NcclWatch(stall_s=STALL_S) as watch, started(plan, tmp_path) as job:
        job.played()
        finding = watch.finding("rank-stalled", lambda finding: finding.summary.startswith("2 ranks"))
    assert finding.summary.startswith("2 ranks in AllGather of 3.0 kB for ")
    assert finding.summary.endswith("; rank 2 has not entered it.")


def test_two_receives_across_nodes_are_a_deadlock(tmp_path):
    plan, folders = Plan(3), node_folders(tmp_path, 3)
    pair = plan.communicator([2, 0])
    plan.call(2, "Recv 1000000 ncclInt8 1", pair)
    plan.call(0, "Recv 1000000 ncclInt8 0", pair)
    with NcclWatch(*folders, stall_s=STALL_S) as watch, started(plan, tmp_path, folders):
        finding = watch.finding("rank-stalled", lambda finding: finding.severity == "critical")
    assert finding.summary.endswith("rank 0 waits in Recv for rank 2, rank 2 waits in Recv for rank 0.")


@EXTREMES
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ("AllGather 1000 ncclInt8 -1", "ranks 0-1,3 AllReduce of 4.0 kB, rank 2 AllGather of 4.0 kB."),
        ("AllReduce 4001 ncclInt8 -1", "AllReduce of 4,000 bytes, rank 2 AllReduce of 4,001 bytes."),
    ],
)
def test_ranks_that_differ_in_a_collective_or_its_size_are_named(tmp_path, nodes, odd, words):
    usual, folders = "AllReduce 1000 ncclFloat32 -1", node_folders(tmp_path, nodes)
    with (
        NcclWatch(*folders, stall_s=STALL_S) as watch,
        started(hung([usual, usual, odd, usual]), tmp_path, folders) as job,
    ):
        job.played()
        finding = watch.finding("collective-mismatch")
        stall = watch.finding("rank-stalled", lambda stall: stall.severity == "critical")
    assert stall.summary.endswith("call different collectives.")
    assert finding.summary.startswith("Ranks call different collectives in turn 4: ")
    assert finding.summary.endswith(words)
    assert (finding.severity, finding.ranks) == ("critical", (2,))


def test_a_mismatch_after_which_the_job_runs_on_is_found_too(tmp_path):
    plan = Plan(2)
    for rank in range(2):
        plan.call(rank, f"Broadcast {rank + 1} ncclInt8 -1", stop_us=0)
    for _ in range(20):
        plan.collective()
    with NcclWatch() as watch, started(plan, tmp_path) as job:
        job.played()
        assert "in turn 1: " in watch.finding("collective-mismatch").summary


def test_a_call_that_one_rank_only_simulates_is_no_mismatch_and_shifts_no_number(tmp_path):
    plan = Plan(2)
    for step in range(10):
        plan.call(0, f"{'AllGather' if step % 2 else 'AllReduce'} {MB} ncclFloat32 -1", verb="simulate")
        plan.work(30_000, [step % 2])
        plan.collective(transfer_us=5000)
    job = whole_run(plan, tmp_path)
    assert_waiting_is_as_planted(job, plan)
    assert first_mismatch(job.history) is None


def late_rank_one():
    plan = Plan(2)
    for _ in range(10):
        plan.work(50_000, [1])
        plan.collective(transfer_us=5000)
    return plan


def test_a_job_with_mpi_and_nccl_shows_both(tmp_path):
    plan = late_rank_one()
    program = rank_command(before="from mpi4py import MPI; MPI.COMM_WORLD.Barrier()")
    path = tmp_path / "run.zst"
    command = MPICH_5.command(2, "sh", "-c", f"exec {shlex.join(program)} </dev/null")
    nvtop_py(
        "run", "--no-ui", "--record", path, "--", *command, env=MPICH_5.environment(**plan.write(tmp_path))
    )
    jobs = {job["source"]: job for job in report(path)["jobs"]}
    assert jobs["nccl"]["id"] == jobs["probe"]["id"] + "+nccl"
    assert "Barrier" in {function["name"] for function in jobs["probe"]["functions"]}
    assert [function["name"] for function in jobs["nccl"]["functions"]] == ["AllReduce"]
    assert [rank["wait_s"] for rank in jobs["nccl"]["ranks"]] == approx([0.5, 0], abs=0.002)
    assert jobs["nccl"]["resident"]["per_rank"]["peak_bytes"] > 0


def test_a_rank_that_is_killed_while_the_others_wait_is_named(tmp_path):
    plan = hung(["AllReduce 1000 ncclInt8 -1", None])
    with NcclWatch(stall_s=STALL_S) as watch, started(plan, tmp_path) as job:
        job.played()
        watch.until(lambda: job_rows(watch.session.snapshot))
        job.processes[1].kill()
        finding = watch.finding("rank-stalled", lambda finding: finding.severity == "critical")
    assert finding.summary.endswith("rank 1 died.") and "MPI" not in finding.evidence


@pytest.mark.parametrize("verb", ["run", "wrap"])
def test_the_flag_or_a_users_own_plugin_keeps_the_probe_out(verb):
    def plugin(*flags, **variables):
        words = (verb, *(["--no-ui"] if verb == "run" else []), *flags, "--", "sh", "-c")
        return nvtop_py(*words, "echo $NCCL_PROFILER_PLUGIN", env=os.environ | variables).stdout.strip()

    assert plugin("--no-nccl-probe") == ""
    assert plugin(NCCL_PROFILER_PLUGIN="inspector") == "inspector"


def test_run_repeats_nccls_warnings_and_reports_its_paths(tmp_path):
    """The rank stays until the collector has seen it, which a real one's start-up takes long enough for."""
    path, plan = tmp_path / "run.zst", Plan(2)
    before = f"""
import os, subprocess, sys, time
name = os.environ["NCCL_DEBUG_FILE"].replace("%h", os.uname().nodename.partition(".")[0])
start = f"host:{{os.getpid()}}:1 [0] "
with open(name.replace("%p", str(os.getpid())), "w") as log:
    print(start + "NCCL INFO comm 0x1 rank 0 nRanks 2 nNodes 2", file=log)
    print(start + "NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0", file=log)
    print(start + "misc/socket.cc:50 NCCL WARN <b>Connection</b> closed by remote peer", file=log)
warning = b"remote" + b" peer" + b'"]'  # in parts, since this program is in the recording too
while warning not in subprocess.run(["zstd", "-dc", {str(path)!r}], capture_output=True).stdout:
    time.sleep(0.1)
"""
    variables = os.environ | plan.variables(0) | plan.write(tmp_path) | {"XDG_CACHE_HOME": str(tmp_path)}
    flags = ("--no-ui", "--nccl-log", "--interval", 0.2, "--record", path)
    done = nvtop_py("run", *flags, "--", *rank_command(before), env=variables, input="")
    assert "NCCL WARN  <b>Connection</b> closed by remote peer (rank 0 on " in done.stderr
    assert report(path)["jobs"][0]["transports"] == [{"rank": 0, "peer": 1, "via": "net"}]
    nvtop_py("report", path, "--html", tmp_path / "page.html")
    assert "&lt;b&gt;Connection" in (tmp_path / "page.html").read_text()
