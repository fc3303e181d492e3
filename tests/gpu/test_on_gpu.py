"""Kernels on a real GPU that nothing else is using. Run these one at a time."""

import contextlib
import importlib.util
import itertools
import json
import sqlite3
import subprocess
import sys

import pytest
from pytest import approx

from nvtop_py.kernels.rows import kernel_rows
from tests.support.commands import NVTOP_PY
from tests.support.cuda_jobs import KernelWatch
from tests.support.gpu_jobs import PROGRAMS, Conversation, kernels_program, running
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


@pytest.mark.parametrize("flags", [[], ["--trace-kernels"]], ids=str)
def test_a_kernel_of_minutes_shows_while_it_runs_and_so_does_another_stream(kernels, flags):
    with running(kernels, "long", flags=flags) as job:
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


def test_a_graph_has_its_time_as_a_whole_and_its_kernels_their_counts(kernels):
    with running(kernels, "graph", 6) as job:
        job.status()
        named = job.status(2).named
    graph = named["CUDA graph of 100 kernels"]
    assert (graph["mean_s"], graph["time_pct"]) == approx((3e-3, 100), rel=0.1)
    assert (named["large"]["calls"], named["small"]["calls"]) == approx(
        (25 * graph["calls"], 75 * graph["calls"]), rel=0.03
    )
    assert (graph["grid"], named["large"]["mean_s"]) == ([16, 1, 1], None)


def test_tracing_gives_the_kernels_of_a_graph_their_durations(kernels):
    with running(kernels, "graph", 6, flags=["--trace-kernels"]) as job:
        job.status()
        named = job.status(2).named
    assert (named["large"]["mean_s"], named["small"]["mean_s"]) == approx((90e-6, 10e-6), abs=2.5e-6)
    assert (named["large"]["time_pct"], named["large"]["sampled"]) == (approx(72, abs=5), False)


def wrapped(*command):
    """Runs it to its end. Gives the process, and the rows of its kernels by their grids."""
    watcher = KernelWatch()
    done = subprocess.run([*NVTOP_PY, "wrap", "--", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    watcher.tick()
    return done, {row.grid[0]: row for row in kernel_rows(watcher.history, seconds=None) if not row.is_graph}


def numbers_by_grid(done):
    return dict(map(int, line.split()) for line in done.stdout.splitlines())


@pytest.mark.parametrize(
    "flags",
    [(), ("-cudart=shared", "-default-stream=per-thread"), ("-Xcompiler=-fsanitize=address",)],
    ids=str,
)
def test_captures_resets_forks_and_what_is_destroyed_go_as_bare_and_every_launch_counts(flags, monkeypatch):
    program("nvcc")
    monkeypatch.setenv("ASAN_OPTIONS", "protect_shadow_gap=0:detect_leaks=0")  # as CUDA needs it
    command = [kernels_program(*flags), "awkward"]
    bare = subprocess.run(command, capture_output=True, text=True, check=True)
    probed, rows = wrapped(*command)
    assert probed.stderr == bare.stderr
    assert {grid: row.calls for grid, row in rows.items()} == numbers_by_grid(probed)
    assert rows[4].mean_s >= 0.009  # timed, though its stream is gone; beside others it takes longer


def test_a_graph_that_changes_counts_what_each_replay_runs(kernels):
    done, rows = wrapped(kernels, "updates")
    assert {grid: row.calls for grid, row in rows.items()} == numbers_by_grid(done)


def test_a_gpu_that_is_busy_with_launches_past_the_hooks_says_so(kernels):
    with running(kernels, "unseen") as job:
        status = job.status(when=lambda status: status.gpu["busy_pct"] > 95)
    assert (status.kernels, "sees no launch" in status.node["kernel_note"]) == ([], True)


def test_nsight_systems_gets_every_kernel_and_so_do_we(kernels, tmp_path):
    report = tmp_path / "report"
    _, rows = wrapped(
        program("nsys"), "profile", "--trace=cuda", "--export=sqlite", "-o", report, kernels, "shapes"
    )
    with contextlib.closing(sqlite3.connect(report.with_suffix(".sqlite"))) as tables:
        grids = [grid for (grid,) in tables.execute("select gridX from CUPTI_ACTIVITY_KIND_KERNEL")]
    assert sorted(grids) == [*range(1, 49)]
    assert {grid: row.calls for grid, row in rows.items()} == dict.fromkeys(grids, 1)


@pytest.mark.parametrize(
    ("tool", "said", "times"),
    [
        ("ncu --clock-control=none --metrics=launch__grid_size", "launch__grid_size", 48),
        ("compute-sanitizer", "0 errors", 1),
    ],
)
def test_nvidias_other_tools_work_beside_us(kernels, tool, said, times):
    name, *flags = tool.split()
    done, rows = wrapped(program(name), *flags, kernels, "shapes")
    assert done.stdout.count(said) == times
    assert {grid: row.calls for grid, row in rows.items()} == dict.fromkeys(range(1, 49), 1)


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


@pytest.mark.parametrize("work", ["small", "compiled", "graph"])
def test_pytorchs_counts_are_those_of_its_profiler_before_during_and_after_it(work):
    job = Conversation(python_with("torch"), PROGRAMS / "train.py", work)
    job.ask("steps")
    counts, profile = [job.counted()[0]], {}
    for line in ("steps", "profile", "steps"):
        profile = job.ask(line) or profile
        counts.append(job.counted()[0])
    job.end()
    for before, after in itertools.pairwise(counts):
        assert after - before == {name: calls for name, (calls, _) in profile.items()}


@pytest.mark.parametrize("flags", [[], ["--trace-kernels"]], ids=str)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_profiler_that_starts_beside_us_gets_every_kernel_and_true_times(framework, flags):
    with running(python_with(framework), PROGRAMS / "profiled.py", framework, flags=flags) as job:
        ours = job.status(when=lambda status: status.kernels and status.kernels[0]["calls"] > 2000).kernels[0]
        print(file=job.process.stdin, flush=True)
        profiles = [json.loads(job.process.stdout.readline()) for _ in range(2)]
        print(ours["name"], ours["mean_s"], profiles)
        assert ("another tool" in (job.status(when=bool).node["kernel_note"] or "")) == bool(flags)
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
