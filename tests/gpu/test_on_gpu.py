"""Kernels on a real GPU that nothing else is using. Run these one at a time."""

import collections
import importlib.util
import json
import os
import subprocess
import sys

import pytest
from pytest import approx

from nvtop_py.collectors.probes import probe_path
from nvtop_py.kernels.history import SAMPLED_WINDOW_S
from nvtop_py.kernels.rows import kernel_rows
from tests.support.commands import NVTOP_PY
from tests.support.cuda_jobs import KernelWatch
from tests.support.gpu_jobs import PROGRAMS, kernels_program, running
from tests.support.requirements import program

pytestmark = pytest.mark.gpu


@pytest.fixture
def kernels():
    program("nvcc")
    return kernels_program()


def python_with(*modules):
    for module in modules:
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    return sys.executable


def test_a_kernel_on_8_blocks_keeps_the_gpu_busy_and_its_sms_idle(kernels):
    with running(kernels, "spin", 8) as job:
        job.status()
        gpu = job.status().gpu
    print(json.dumps(gpu))
    kernel = gpu["kernels"][0]
    assert (kernel["name"], kernel["grid"], kernel["block"]) == ("spin", [8, 1, 1], [128, 1, 1])
    assert (kernel["sms_at_most"], kernel["mean_s"]) == (8, approx(0.05, rel=0.01))
    assert (gpu["busy_pct"], kernel["time_pct"]) == approx((100, 100), abs=4)
    assert gpu["sm_active_pct"] == approx(100 * 8 / gpu["sm_count"], abs=0.5)
    assert gpu["link_note"] or gpu["links"]  # without links it says so, and shows none as idle


def test_a_kernel_of_minutes_shows_while_it_runs_and_so_does_another_stream(kernels):
    with running(kernels, "long") as job:
        status = job.status(
            2, lambda status: status.named.get("spin", {}).get("running_s") and "small" in status.named
        )
        status = job.status(2)
    assert status.named["spin"]["running_s"] > 3
    assert status.named["spin"]["time_pct"] == approx(100, abs=2)
    assert status.named["small"]["mean_s"] == approx(5e-3, rel=0.05)


def test_kernels_of_two_streams_are_both_counted(kernels):
    with running(kernels, "streams") as job:
        job.status()
        named = job.status().named
    assert (named["large"]["time_pct"], named["small"]["time_pct"]) == approx((100, 25), abs=4)


@pytest.mark.parametrize("queued", [1, 6], ids=["each launch awaited", "launched in bursts"])
def test_the_kernels_of_a_graph_keep_their_durations_while_sampled(kernels, queued):
    with running(kernels, "graph", queued) as job:
        job.status()
        named = job.status(SAMPLED_WINDOW_S).named  # as the pane does: 4 s hold only a few sampled bursts
    assert named["large"]["sampled"]
    assert (named["large"]["mean_s"], named["small"]["mean_s"]) == approx((90e-6, 10e-6), abs=2.5e-6)
    assert named["large"]["time_s"] / (named["large"]["time_s"] + named["small"]["time_s"]) == approx(
        0.75, abs=0.05
    )
    assert named["large"]["time_pct"] == approx(72, abs=20)


def test_tracing_outlives_the_first_pause_in_each_of_30_jobs(kernels):
    """Whether that pause falls inside a launch is chance."""
    watcher = KernelWatch()
    probed = os.environ | {"CUDA_INJECTION64_PATH": str(probe_path("cuda"))}
    for _ in range(30):
        subprocess.run([kernels, "bursts"], env=probed, check=True)
        watcher.tick()
    late = [row for row in kernel_rows(watcher.history, seconds=None) if row.name == "large"]
    assert len({row.pid for row in late if row.sampled}) == 30


def test_occupancy_agrees_with_the_driver_for_48_shapes(kernels):
    watcher = KernelWatch()
    printed = subprocess.run(
        [*NVTOP_PY, "run", "--", kernels, "shapes"], stdout=subprocess.PIPE, check=True
    ).stdout
    watcher.tick()
    rows = kernel_rows(watcher.history, seconds=None)
    assert {row.grid[0]: row.blocks_per_sm for row in rows} == dict(
        map(int, line.split()) for line in printed.splitlines()
    )
    assert (len(rows), {row.calls for row in rows}) == (48, {1})
    assert {row.occupancy_limiter for row in rows} == {"warps", "blocks", "registers", "shared memory"}


def test_a_dgemm_shows_both_shapes_around_an_sm_count_target_beside_the_measured_activity():
    with running(python_with("cupy"), PROGRAMS / "dgemm.py") as job:
        job.status(when=lambda status: any(kernel["calls"] > 100 for kernel in status.kernels))
        gpu = job.status(4).gpu
    print(json.dumps(gpu))
    shapes = [kernel for kernel in gpu["kernels"] if "gemm" in kernel["full_name"].lower()]
    assert len({(*kernel["grid"], kernel["registers"]) for kernel in shapes}) == 2
    for kernel in shapes:  # the target tunes; it does not limit
        assert 8 < kernel["sms_at_most"] == min(kernel["blocks"], gpu["sm_count"])
    assert 100 * 8 / gpu["sm_count"] < gpu["sm_active_pct"] <= 100


def test_pytorch_is_sampled_within_5_points_and_its_profiler_still_sees_every_kernel():
    with running(python_with("torch"), PROGRAMS / "train.py", "profile") as job:
        job.status(when=lambda status: len(status.kernels) > 20 and status.kernels[0]["sampled"])
        sampled = job.status(5).kernels
        print(file=job.process.stdin, flush=True)
        first, second = (json.loads(job.process.stdout.readline()) for _ in range(2))
        note = job.status(when=lambda status: status.node["kernel_note"]).node["kernel_note"]
    assert {name: calls for name, (calls, _) in first.items()} == {
        name: calls for name, (calls, _) in second.items()
    }
    assert "another tool" in note
    ours = collections.Counter()
    for kernel in sampled:
        ours[kernel["full_name"]] += 100 * kernel["time_s"] / sum(kernel["time_s"] for kernel in sampled)
    theirs = {
        name: 100 * time_us / sum(us for _, us in second.values()) for name, (_, time_us) in second.items()
    }
    errors = {name: ours[name] - theirs.get(name, 0) for name in {*ours, *theirs}}
    print(
        "worst error in points:",
        max(map(abs, errors.values())),
        "total time:",
        sum(k["time_pct"] for k in sampled),
    )
    print([(kernel["name"], round(kernel["time_pct"], 1)) for kernel in sampled])
    print("kernel ms per step in the full trace:", sum(us for _, us in second.values()) / 1e4)
    assert max(map(abs, errors.values())) < 5
    assert any("layer_norm" in kernel["name"] for kernel in sampled)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_profiler_that_starts_while_we_sample_gets_every_kernel_and_true_times(framework):
    with running(python_with(framework), PROGRAMS / "profiled.py", framework) as job:
        ours = job.status(when=lambda status: status.kernels and status.kernels[0]["sampled"]).kernels[0]
        print(file=job.process.stdin, flush=True)
        profiles = [json.loads(job.process.stdout.readline()) for _ in range(2)]
        print(ours["name"], ours["mean_s"], profiles)
        job.status(when=lambda status: "another tool" in (status.node["kernel_note"] or ""), timeout_s=5)
    for seen in profiles:
        assert (seen["count"], seen["inside"]) == (2000, 2000)
        assert (seen["spread"] > 0.5, 1000 < seen["median_ns"] < 10_000) == (True, True)  # 8 MiB of traffic


def test_jax_shows_its_kernels():
    with running(python_with("jax"), PROGRAMS / "jax_layers.py") as job:
        status = job.status(when=lambda status: sum(kernel["calls"] > 50 for kernel in status.kernels) > 1)
    assert any("gemm" in name or "nvjet" in name or "dot" in name for name in status.named)


def test_two_cupy_ranks_fill_the_gpu_kernels_and_ranks_at_once(monkeypatch):
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    with running(
        program("mpirun"), "-n", 2, python_with("cupy", "mpi4py"), PROGRAMS / "cupy_ranks.py"
    ) as job:
        job.status(when=lambda status: sum(kernel["calls"] > 5 for kernel in status.kernels) >= 4)
        status = job.status(2)
    ranks = status.job_of("probe")
    relaxing = {
        (kernel["rank"], kernel["pid"]) for kernel in status.kernels if kernel["name"].startswith("relax")
    }
    assert relaxing == {(rank["rank"], rank["pid"]) for rank in ranks["ranks"]}
    assert (len(relaxing), ranks["straggler"]) == (2, 1)
    assert (status.gpu["busy_pct"] > 5, status.gpu["sm_active_pct"] > 5) == (True, True)


def test_the_cuda_probe_can_be_switched_off(kernels):
    with running(kernels, "spin", flags=["--no-cuda-probe"]) as job:
        status = job.status(when=lambda status: any(gpu["pids"] for gpu in status.node["gpus"]))
    assert (status.kernels, "kernels (pid" in status.node["kernel_note"]) == ([], True)
