"""How a job's time divides, and what is said of its largest parts."""

import random

import pytest
from msgspec.structs import replace

from nvtop_py.budget.hot import hot_places
from nvtop_py.model.stacks import Frame, OtherThread, ProcessStacks, Stack
from nvtop_py.reports.summary.summary import summarise
from nvtop_py.reports.summary.verdict import verdict
from tests.support.budget_stories import Kernel, Process, parts, told, watched
from tests.support.made_up_stacks import frames, sampled

LOADER = "torch/utils/data/dataloader.py"
COMPUTES = sampled(("solve:4 < main:9", 1, "work"))
IN_FP32 = {"busy_pct": 99, "sm_active_pct": 95, "tensor_pct": 0, "fp32_pct": 70}


def verdict_of(log):
    return verdict(summarise(log))


@pytest.mark.parametrize("seed", range(40))
def test_the_parts_add_up_to_a_hundred_whatever_is_measured(seed):
    chance = random.Random(seed)
    ranked, on_gpus = chance.random() < 0.6, chance.random() < 0.5

    def process():
        on_core, mpi = chance.random(), chance.random()
        profile = sampled(("read < load:3", chance.random(), chance.choice(["file-io", "communication"])))
        shares = on_core, chance.uniform(0, 1 - on_core), chance.uniform(0, 2)
        return Process(
            *shares, mpi if ranked else None, chance.uniform(0, mpi), chance.choice([profile, None])
        )

    gauges = {"busy_pct": chance.uniform(0, 100)} if on_gpus else None
    log = watched(*(process() for _ in range(chance.randint(1, 4))), gauges=gauges, run="run", seconds=11)
    (job,) = summarise(log).jobs
    assert sum(job.budget.by_part.values()) == pytest.approx(100, abs=0.01)
    assert min(job.budget.by_part.values()) >= 0
    assert sum(parts(log).values()) == pytest.approx(100, abs=3)


def test_a_ranks_time_is_work_transfer_waiting_and_sleep():
    log = watched(Process(0.8, mpi=0.1), Process(0.8, mpi=0.5, wait=0.4))
    assert parts(log) == {"work": 50, "communication": 10, "waiting": 20, "host": 20}


def test_a_sleep_in_file_calls_is_input():
    reads = sampled(("read < load:3", 0.3, "file-io"), ("solve:4", 0.7, "work"))
    assert parts(watched(*[Process(0.7, mpi=0.0, profile=reads)] * 2)) == {"work": 70, "input": 30}


def test_a_neighbour_on_one_ranks_core_is_contention_and_no_imbalance():
    crowded = Process(0.5, 0.5, mpi=0.02, behind=("ffmpeg (pid 812)",))
    log = watched(Process(mpi=0.51, wait=0.49), crowded)
    assert (parts(log)["queued"], told(log)) == (50, [("cores-oversubscribed", "warning", "cpu-contention")])
    (finding,) = summarise(log).findings
    assert (finding.ranks, finding.lost_pct) == ((1,), 50)
    assert finding.summary.endswith("rank 1 is behind ffmpeg (pid 812).")
    assert verdict_of(log).startswith("app loses most to waiting for a core: 50% of its time.")


def test_a_rank_that_queues_inside_its_calls_neither_hides_a_straggler_nor_makes_the_job_mpi_bound():
    """The shares are of a real job beside other programs. Its ranks sleep for 10 and 40 ms in a step."""
    log = watched(Process(0.19, 0.65, mpi=0.755, wait=0.51), Process(0.08, 0.29, mpi=0.24))
    assert {finding.id: finding.ranks for finding in log.session.findings} == {
        "cores-oversubscribed": (0,),
        "rank-imbalance": (1,),
    }


def test_ranks_that_lose_their_cores_at_different_moments_are_no_imbalance():
    """The shares are of LAMMPS with a neighbour on each core, which made it lose 87 % of its speed."""
    log = watched(*[Process(0.34, 0.66, mpi=0.64, wait=0.46)] * 2)
    assert parts(log) == {"work": 12, "queued": 88}
    assert told(log) == [("cores-oversubscribed", "warning", "cpu-contention")]


def test_a_neighbour_on_the_core_of_the_rank_with_less_work_can_cost_the_job_too():
    """The straggler works for 43 % of the time, and could do so all the time."""
    log = watched(Process(0.92, 0.08, mpi=0.53, wait=0.52), Process(0.35, 0.65, mpi=0.74, wait=0.73))
    assert {f.id: (f.ranks, round(f.lost_pct)) for f in log.session.findings} == {
        "cores-oversubscribed": ((1,), pytest.approx(55, abs=3)),
        "rank-imbalance": ((0,), pytest.approx(39, abs=3)),
    }


def test_waiting_in_turns_is_not_put_down_to_a_little_queueing_of_many_ranks():
    log = watched(*[Process(0.97, 0.03, mpi=0.3, wait=0.3)] * 16)
    assert (parts(log)["queued"], [name for name, *_ in told(log)]) == (3, ["rank-imbalance"])


def test_transfers_that_cost_more_than_the_wait_for_cores_are_told_too():
    log = watched(*[Process(0.85, 0.15, mpi=0.6, wait=0.02)] * 2)
    assert [name for name, *_ in told(log)] == ["cores-oversubscribed", "mpi-bound"]


@pytest.mark.parametrize(("seconds", "severity"), [(24, "info"), (30, "warning")])
def test_a_burst_of_other_load_is_no_warning(seconds, severity):
    rank = Process(0.4, 0.6, mpi=0.02, queues_from_s=20)
    assert told(watched(rank, rank, seconds=seconds)) == [
        ("cores-oversubscribed", severity, "cpu-contention")
    ]


def test_a_rank_that_queues_while_it_would_wait_anyway_costs_nothing():
    log = watched(Process(mpi=0.0), Process(0.5, 0.5, mpi=0.6, wait=0.6))
    assert "queued" not in parts(log)
    assert [name for name, *_ in told(log)] == ["rank-imbalance"]


def test_more_threads_than_cores_are_named_with_their_setting():
    rank = Process(0.25, 0.7, other_threads=0.75, mpi=0.02)
    (finding,) = watched(rank, rank, cores=(0, 1), tuning={"OMP_NUM_THREADS": "4"}).session.findings
    assert (finding.id, finding.severity) == ("cores-oversubscribed", "warning")
    assert finding.summary.endswith("a process runs 4 threads (OMP_NUM_THREADS) on 1 core.")


def test_a_runtimes_helper_threads_are_no_warning():
    rank = Process(0.45, 0.18, other_threads=0.5, mpi=0.02)
    assert told(watched(rank, rank, cores=(0, 1))) == [("cores-oversubscribed", "info", "cpu-contention")]


@pytest.mark.parametrize(
    ("slurm_job", "other_threads", "gauges", "lost_pct"),
    [("7", 0, None, [87.5]), ("7", 7, None, []), (None, 0, None, []), ("7", 0, {"busy_pct": 98}, [])],
    ids=["one thread each", "all used", "not allocated", "on GPUs"],
)
def test_idle_cores_count_only_where_they_are_kept_for_the_job(slurm_job, other_threads, gauges, lost_pct):
    rank = Process(other_threads=other_threads, mpi=0.01)
    log = watched(rank, rank, gauges=gauges, cores=tuple(range(64)), slurm_job=slurm_job, slurm_cpus=16)
    assert [
        f.lost_pct for f in log.session.findings if (f.id, f.severity) == ("cores-idle", "info")
    ] == lost_pct


@pytest.mark.parametrize(
    ("btl", "severity"), [("self,tcp", "warning"), ("self,vader", "info"), ("^tcp", "info")]
)
def test_a_solvers_transfers_warn_only_if_a_setting_is_to_blame(btl, severity):
    log = watched(*[Process(mpi=0.6, wait=0.02)] * 2, tuning={"OMPI_MCA_btl": btl})
    assert told(log) == [("mpi-bound", severity, None)]


def test_a_nearly_balanced_job_that_waits_much_is_no_warning_and_one_story():
    log = watched(Process(mpi=0.2, wait=0.18), Process(mpi=0.26, wait=0.24), seconds=60)
    summary = summarise(log)
    assert (summary.jobs[0].load_balance, told(log)) == (
        pytest.approx(0.9625),
        [("rank-imbalance", "info", None)],
    )
    assert (summary.findings[0].ranks, summary.jobs[0].straggler) == ((), None)
    assert "take turns" in summary.findings[0].summary and "waiting for other ranks" in verdict(summary)
    assert [entry.kind for entry in summary.timeline] == ["job", "finding"]


def test_waiting_in_mpi_beside_a_busy_gpu_costs_only_what_the_gpu_idles():
    log = watched(Process(mpi=0.0), Process(mpi=0.8, wait=0.8), gauges={"busy_pct": 92})
    assert (parts(log), told(log)) == ({"work": 92, "waiting": 8}, [("rank-imbalance", "info", None)])


def test_an_idle_gpu_of_a_sleeping_process_is_unknown_until_its_stacks_tell():
    loads = sampled(python=[(f"next@{LOADER} < main:9", 0.6), ("step:3 < main:9", 0.4)])
    assert parts(watched(Process(0.1), gauges={"busy_pct": 30})) == {"work": 30, "host": 10, "unknown": 60}
    known = watched(Process(0.1, profile=loads), gauges={"busy_pct": 30})
    assert parts(known) == {"work": 30, "input": 60, "host": 10}


def test_busy_gpus_that_may_spin_in_nccl_do_not_count_as_work():
    gauges = {"busy_pct": 100, "sm_active_pct": 12, "pcie_tx_bytes_per_s": 2e9, "pcie_rx_bytes_per_s": 2e9}
    log = watched(Process(), Process(), gauges=gauges, libraries=("cuda", "nccl"))
    assert (parts(log), told(log)) == ({"work": 12, "unknown": 88}, [("communication-bound", "info", None)])
    (finding,) = log.session.findings
    assert finding.lost_pct is None and "2.0 GB/s each way over PCIe" in finding.summary


def test_a_report_leaves_out_the_time_before_a_gpus_first_work_and_after_its_last():
    log = watched(Process(profile=COMPUTES), gauges=lambda s: {"busy_pct": 80 * (20 < s < 60)}, seconds=90)
    assert summarise(log).jobs[0].budget.work_pct == 80


def test_copies_to_the_host_are_synchronizing_and_name_the_line():
    copies = sampled(
        ("cuda", 0.85, "gpu"), ("x", 0.15, "work"), python=[("log:7 < main:9", 0.8), ("main:8", 0.2)]
    )
    log = watched(Process(profile=copies), gauges={"busy_pct": 48}, seconds=30)
    (finding,) = log.session.findings
    assert (finding.id, finding.severity, finding.cause) == ("gpu-starved", "warning", "synchronizing")
    assert (finding.where.function, finding.where.line, finding.lost_pct) == ("log", 7, 52)
    assert verdict_of(log).startswith("app loses most to copies and synchronising: 52% of its time.")


def test_a_process_that_waits_only_while_its_gpu_works_does_not_synchronize():
    shares = sampled(("cuda", 0.5, "gpu"), ("prepare:3", 0.5, "work"))
    assert told(watched(Process(profile=shares), gauges={"busy_pct": 50})) == []


@pytest.mark.parametrize("seen_by", ["probe and stacks", "stacks", "probe"])
def test_many_short_kernels_are_launch_bound(seen_by):
    kernels = [Kernel("elementwise", 24_000, 0.1)] if "probe" in seen_by else []
    launches = sampled(("cuda", 0.2, "gpu"), ("x", 0.8, "work"), python=[("forward@llama.py < serve:5", 1)])
    launches = launches if "stacks" in seen_by else ProcessStacks(100, notes=("it was refused",))
    log = watched(Process(profile=launches), gauges={"busy_pct": 10}, kernels=kernels)
    assert told(log) == [("gpu-starved", "info", "launch-bound")]
    assert (
        "CUDA graphs" in log.session.findings[0].advice and "larger batch" in log.session.findings[0].advice
    )
    assert verdict_of(log).startswith("app loses most to launching kernels: 90% of its time.")
    assert "Nothing else" not in verdict_of(log)


@pytest.mark.parametrize(
    ("gauges", "kernel", "libraries", "unused"),
    [
        (
            IN_FP32,
            "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma",
            (),
            True,
        ),
        ({"busy_pct": 99}, "ampere_sgemm_128x64_nn", (), True),
        (IN_FP32, None, ("torch",), True),
        (IN_FP32, None, ("cuda",), False),
        (IN_FP32, "nbnxn_kernel_ElecEw_VdwLJ_F_cuda", ("torch",), False),
        (IN_FP32 | {"tensor_pct": 40}, "ampere_sgemm_128x64_nn", ("torch",), False),
    ],
    ids=["probed", "without GPM", "unprobed", "not PyTorch", "molecular dynamics", "mixed precision"],
)
def test_tensor_cores_are_missed_only_where_matrices_are_multiplied(gauges, kernel, libraries, unused):
    log = watched(
        Process(), gauges=gauges, kernels=[Kernel(kernel, 500, 0.8)] if kernel else (), libraries=libraries
    )
    assert told(log) == [("tensor-cores-unused", "info", None)] * unused
    assert verdict_of(log).startswith("app loses most to matrices in FP32") == unused


def test_ranks_that_collect_garbage_in_turns_get_that_cause():
    collects = sampled(("gc", 0.2, "garbage-collection"), ("x", 0.6, "work"), python=[("refresh:3", 1)])
    log = watched(*[Process(mpi=0.2, wait=0.2, profile=collects)] * 2)
    assert told(log) == [("rank-imbalance", "warning", "garbage-collection")]
    assert [(f.severity, f.cause) for f in summarise(log).findings] == [("warning", "garbage-collection")]


@pytest.mark.parametrize(
    ("awaited", "function"), [({"chemistry": 0.2}, "chemistry"), ({"stencil": 0.14, "chemistry": 0.06}, None)]
)
def test_turns_are_blamed_on_a_function_only_if_it_stands_out_while_others_wait(awaited, function):
    profile = sampled(("stencil:1 < main:9", 0.5, "work"), ("chemistry:1 < main:9", 0.25, "work"))
    stacks = tuple(Stack(frames(f"{name}:1 < main:9"), share) for name, share in awaited.items())
    rank = Process(mpi=0.25, wait=0.25, profile=replace(profile, while_awaited=stacks))
    (finding,) = watched(rank, rank).session.findings
    assert (finding.where and finding.where.function, finding.severity) == (
        function,
        "warning" if function else "info",
    )


def hot(profile):
    return [(place.function, round(place.time_pct)) for place in hot_places([(profile, 1)])]


def test_a_place_is_the_users_innermost_function_and_never_a_maths_routine():
    profile = sampled(
        ("exp@/lib/libm.so.6 < radiation:6 < main:9", 0.5, "work"),
        ("dgemm@/lib/libblas.so", 0.2, "work"),
        ("exp@/lib/libm.so.6", 0.1, "work"),
        ("MPI_Wait < main:9", 0.2, "communication"),
    )
    assert hot(profile) == [("radiation", 50), ("dgemm", 20)]


def test_a_place_may_be_in_any_thread_but_not_in_an_idle_one():
    waits = sampled(
        ("GOMP_parallel@/lib/libgomp.so.1 < main:9", 0.75, "work"), ("stencil:2 < main:9", 0.25, "work")
    )
    worker = OtherThread("app", 1, (Stack(frames("chemistry:3"), 0.75),), on_core=0.75)
    sleeper = OtherThread("log", 1, (Stack(frames("flush:3"), 1, "blocked"),))
    assert hot(replace(waits, threads=(worker, sleeper))) == [("chemistry", 75), ("stencil", 25)]


def test_a_worker_is_in_the_librarys_function_and_not_at_the_line_that_forked_it():
    forked = (*frames(f"adjust_hue@functional.py < __iter__@{LOADER}"), Frame("<module>", "train.py", 30))
    waits = sampled(python=[(f"next@{LOADER} < main:9", 1)], workers=4, worker_stacks=(Stack(forked, 1),))
    (finding,) = watched(Process(0.1, profile=waits), gauges={"busy_pct": 10}).session.findings
    assert (finding.cause, finding.where.function) == ("data-loader", "adjust_hue")
    assert dict(hot(waits)).keys() == {"adjust_hue", "main"}


def test_a_hot_functions_share_is_the_same_live_and_by_a_recordings_rounded_clock():
    profiles = [
        sampled(("solve:4", 0.9899, "work"), ("pack:7", 0.0101, "work")),
        sampled(("pack:7", 1, "work")),
    ]
    weights_s = (2.991 + step * 1e-7 for step in range(50))
    shares = {hot_places([(each, weight_s) for each in profiles])[1].time_pct for weight_s in weights_s}
    assert len(shares) == 1 and shares.pop() == pytest.approx(49.495, abs=0.01)
