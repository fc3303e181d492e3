"""Kernels from the messages to the pane, with no probe."""

import math
import shlex
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from pytest import approx

from nvtop_py.collectors.kernels import notes as kernel_notes
from nvtop_py.collectors.kernels.file import NO_CUPTI, Body
from nvtop_py.collectors.kernels.notes import kernel_note
from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.kernels.names import function_name, short_name
from nvtop_py.kernels.rows import cluster_grid_bounds, grid_bounds, kernel_rows, run_grid_bounds
from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuSample, GpuUser
from nvtop_py.model.kernels import Entry, KernelLayout, KernelSample, Shape, Trace
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.reports.status_json import status_json
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.panes.kernels.pane import KernelsPane
from nvtop_py.widgets.panes.kernels.profiler_commands import ncu_command, nsys_command
from tests.support.simulation import drawn, simulate

GPU = GpuInfo(0, "GPU-a", "A100", users=(GpuUser(7),))
LAYOUT = KernelLayout(
    (Trace(7, gpu="GPU-a", sm_count=108, compute_capability=(8, 0), program="app"),),
    ("void narrow<float>(int)", "wide"),
    (Shape(0, (27, 1, 1), (128, 1, 1), 32), Shape(1, (100, 20, 1), (16, 16, 1), 32)),
    (Entry(0, 0), Entry(0, 1)),
)


def sample_at(second, state="f", entries=2):
    """`narrow` takes 60 % of the time in calls of 10 ms on a quarter of the SMs, and `wide` 20 % on all."""
    counters = [second * us for us in (1_000_000, 800_000, 350_000, 0, 1_000_000 * (state == "s"))]
    counts = (0, 60 * second, 600_000 * second, 12_000_000, 1, 200 * second, 200_000 * second, 1_000_000)
    return KernelSample(state, tuple(counters), (0,), (), counts[: 4 * entries])


def watched(samples, layout=LAYOUT, busy_pct=80.0, gpu=GPU):
    session = Session()
    session.ingest([Arrival("n", Layout(GpuLayout((gpu,), ("busy_pct",)), kernels=layout), 0)])
    for second, sample in samples.items():
        if isinstance(sample, KernelLayout):
            session.ingest([Arrival("n", Layout(kernels=sample), second)])
        else:
            session.ingest(
                [
                    Arrival(
                        "n", Sample(second, second, GpuSample((second,), (busy_pct,)), kernels=sample), second
                    )
                ]
            )
    assert session.snapshot.nodes["n"].problem is None
    return session


def history_of(samples, layout=LAYOUT):
    return watched(samples, layout).snapshot.nodes["n"].kernels


def test_calls_that_the_window_cuts_in_two_do_not_change_the_mean():
    def back_to_back(second):
        """Calls of 30 ms; the time includes the one under way."""
        clock_us = second * 10**6
        counts = (0, clock_us // 30_000, clock_us, 30_000_000)
        return KernelSample("f", (clock_us, clock_us, 0, 0, 0), (0,), (), counts)

    for seconds in ((1, 2), (2, 3), (2, 3, 4)):
        (row,) = kernel_rows(history_of({second: back_to_back(second) for second in seconds}))
        assert row.mean_s == approx(0.03)


def test_a_viewer_that_joins_late_shows_the_window_and_the_whole_run_apart():
    history = history_of({second: sample_at(second) for second in (1000, 1001, 1002)})
    narrow, wide = kernel_rows(history)
    assert (narrow.time_pct, narrow.calls, narrow.calls_per_s, narrow.mean_s) == approx((60, 120, 60, 0.01))
    assert (wide.time_pct, wide.blocks, wide.sms_at_most, narrow.sms_at_most) == approx((20, 2000, 108, 27))
    assert [row.time_s for row in kernel_rows(history, seconds=None)] == approx([601.2, 200.4])


def test_a_lost_sample_loses_no_time():
    history = history_of({second: sample_at(second) for second in (1, 2, 5)})
    assert (kernel_rows(history)[0].time_s, kernel_rows(history)[0].time_pct) == approx((2.4, 60))


def test_a_shape_that_is_listed_late_does_not_put_its_past_into_the_window():
    later = structs.replace(LAYOUT, entries=(Entry(0, 0), Entry(0, 1, 200 * 101, 200_000 * 101)))
    samples = {
        100: sample_at(100, entries=1),
        101: sample_at(101, entries=1),
        101.5: later,
        102: sample_at(102),
    }
    history = history_of(samples, structs.replace(LAYOUT, entries=LAYOUT.entries[:1]))
    assert (kernel_rows(history)[1].time_s, kernel_rows(history, seconds=None)[1].time_s) == approx(
        (0.2, 20.4)
    )


def test_totals_outlive_their_process():
    history = history_of({1: sample_at(1), 2: sample_at(2, "e"), 2.5: KernelLayout(), 3: KernelSample()})
    assert kernel_rows(history) == []
    assert [(row.name, row.calls, row.pid) for row in kernel_rows(history, seconds=None)] == [
        ("narrow<float>", 120, 7),
        ("wide", 400, 7),
    ]


def test_the_bound_weighs_time_by_grid_and_is_unknown_where_something_runs_untraced():
    samples = {1: sample_at(1), 2: sample_at(2)}
    others = [
        structs.replace(GPU, users=(*GPU.users, GpuUser(8, graphics=True))),
        structs.replace(GPU, users=(*GPU.users, GpuUser(8))),
        structs.replace(GPU, mig=True),
        structs.replace(GPU, uuid="GPU-b"),
    ]

    def bound(samples, gpu):
        snapshot = watched(samples, gpu=gpu).snapshot
        (own,) = grid_bounds(snapshot.nodes["n"]).sm_active_pct
        assert cluster_grid_bounds(snapshot, 5).sm_active_pct[0, 0] == approx(own, nan_ok=True)
        return own

    assert [bound(samples, gpu) for gpu in (GPU, *others)] == approx(
        [35, 35, *[float("nan")] * 3], nan_ok=True
    )
    for state in "bte":
        assert math.isnan(bound({**samples, 3: sample_at(3, state)}, GPU))


def test_a_reports_bound_counts_the_kernels_that_are_not_listed_as_the_live_one_does():
    only_narrow = structs.replace(LAYOUT, entries=LAYOUT.entries[:1])
    samples = {1: sample_at(1, entries=1), 2: sample_at(2, entries=1)}
    running = watched(samples, only_narrow).snapshot.nodes["n"]
    ended = watched({**samples, 2.5: KernelLayout()}, only_narrow).snapshot.nodes["n"]
    for node in (running, ended):
        assert run_grid_bounds(node, lambda trace: True).sm_active_pct == approx([35])


@pytest.mark.parametrize(
    "damage",
    [{"states": ""}, {"counters": (1, 2)}, {"counts": (9, 1, 1, 1)}, {"quiet_ms": ()}, {"running": (1,)}],
)
def test_a_sample_that_does_not_fit_its_layout_is_refused(damage):
    session = watched({1: sample_at(1)})
    session.ingest([Arrival("n", Sample(2, 2, kernels=structs.replace(sample_at(2), **damage)), 2)])
    assert "does not fit" in session.snapshot.nodes["n"].problem
    drawn(KernelsPane, session, 100, 20)


@pytest.mark.parametrize(
    ("name", "short", "function"),
    [
        ("spin(long long)", "spin", "spin"),
        ("void reduce_rows<float>(float const*, int)", "reduce_rows<float>", "reduce_rows"),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0", "triton_poi_fused_add_0"),
        ("void ns::(anonymous namespace)::norm<c10::Half, 4>(int)", "norm<Half, 4>", "norm"),
        (
            "void at::native::each<4, at::native::AUnaryFunctor<float, at::native::MulFunctor<float> >,"
            " std::array<char*, 2ul> >(int, std::array<char*, 2ul>)",
            "each<MulFunctor>",
            "each",
        ),
        ("std::enable_if<true, void>::type internal::gemvx::kernel<int>(Params)", "kernel<int>", "kernel"),
        ("_ZN2at6native12_GLOBAL__N_14eachILi4EEEvv", "each", "each"),
        ("_Z4spinx", "spin", "spin"),
    ],
)
def test_names_are_shortened_to_what_tells_them_apart(name, short, function):
    assert (short_name(name), function_name(name)) == (short, function)


@given(st.text("_ZN12<>(): av", min_size=1))
def test_any_name_has_a_short_one(name):
    assert short_name(name) or not name.strip()


@pytest.mark.parametrize(
    ("process", "ncu_starts", "nsys_ends"),
    [
        (None, "ncu", "-o timeline app"),
        (ProcessInfo(7, command=("./app", "a b", "$(x)")), "ncu", "-o timeline ./app 'a b' '$(x)'"),
        (
            ProcessInfo(7, command=("./app",), rank=1, size=4, ancestors=((6, "sh"), (5, "prterun"))),
            "mpirun -n 4 ncu",
            "-o 'timeline-%q{OMPI_COMM_WORLD_RANK}' ./app",
        ),
        (
            ProcessInfo(7, command=("./app",), rank=1, size=4, ancestors=((5, "slurmstepd"),)),
            "srun -n 4 ncu",
            "-o 'timeline-%q{SLURM_PROCID}' ./app",
        ),
        (
            ProcessInfo(7, command=("/bin/python3", "-u", "t.py"), rank=0, size=2),
            "ncu",
            "torchrun --nproc-per-node 2 t.py",
        ),
    ],
)
def test_profiler_commands_name_the_kernel_and_start_the_job_as_it_was_started(
    process, ncu_starts, nsys_ends
):
    row = kernel_rows(history_of({1: sample_at(1), 2: sample_at(2)}))[0]
    assert ncu_command(row, process).startswith(f"{ncu_starts} ")
    assert "regex:^narrow$" in shlex.split(ncu_command(row, process))
    assert nsys_command(row, process).endswith(nsys_ends)


@pytest.mark.parametrize(
    ("facts", "says"),
    [
        (
            {"cuda_probe": "absent"},
            "app (pid 7) was started without the CUDA probe; to see its kernels, start",
        ),
        ({"cuda_probe": "absent", "run": "token"}, "switched off"),
        ({"cuda_probe": "other", "cuda_tool": "libToolsInjection64.so"}, "(libToolsInjection64.so)"),
        ({"cuda_probe": "missing", "container": "docker:3f"}, "nvtop-py run -- docker run"),
        ({"cuda_probe": "missing"}, "cannot reach"),
        ({"cuda_probe": "ours"}, "/dev/shm"),
        ({"user": "hpc"}, "watch as hpc"),
        ({"resolved": False}, "outside this container"),
        ({"resolved": False, "exited": True}, "has exited, and still holds GPU memory"),
    ],
)
def test_a_process_without_kernels_is_told_why(facts, says):
    layout = Layout(GpuLayout((GPU,)), ProcessLayout((ProcessInfo(7, command=("./app",), **facts),)))
    assert says in kernel_note(layout, {})


def test_a_machine_without_kernels_is_told_why(monkeypatch):
    idle = Layout(GpuLayout((structs.replace(GPU, users=()),)))
    assert "no NVIDIA GPU" in kernel_note(Layout(GpuLayout()), {})
    assert "driver does not work" in kernel_note(Layout(GpuLayout(broken=True)), {})
    assert "no process is using a GPU" in kernel_note(idle, {})
    assert "nvtop-py[cupti]" in kernel_note(
        idle, {7: ("app", Body(0, 0, 0, NO_CUPTI, 0, 0, {}, (), (), (), ()))}
    )
    monkeypatch.setattr(kernel_notes, "probe_path", lambda kind: None)
    assert "install a C compiler" in kernel_note(idle, {})


@pytest.fixture(scope="module")
def tour():
    return simulate("underfilled", 8)


def test_the_pane_puts_grid_bound_and_measured_activity_side_by_side(tour):
    text = drawn(KernelsPane, tour, 78, 19)
    assert text.splitlines()[2].split()[:3] == ["2", "reduce_rows<float>", "94%"]
    for fact in ("8×1×1", "8 of 132", "busy 100%", "grids allow 6% of SMs", "SMs active 6%"):
        assert fact in text


def test_the_overview_shows_a_shape_that_every_rank_runs_once(tour):
    text = drawn(KernelsPane, tour, 118, 12, zoomed=False)
    assert (text.count("flash_fwd_kernel"), "press 3" in text) == (1, True)


def test_the_pane_filters_by_any_part_of_the_whole_name(tour):
    pane = KernelsPane(Mock(spec=Shell))
    pane.shell.ask.side_effect = lambda prompt, text, answered: answered("flash::Params")
    text = drawn(pane, tour, 118, 12, keys=["/"])
    assert (text.count("flash_fwd_kernel"), "gemm" in text) == (7, False)


def test_enter_gives_the_whole_name_and_both_commands(tour):
    pane = KernelsPane(Mock(spec=Shell))
    drawn(pane, tour, 118, 20, keys=["enter"])
    page = "\n".join(pane.shell.show.call_args.args)
    for fact in ("void reduce_rows<float>(float const*, float*, int)", "regex:^reduce_rows$", "nsys profile"):
        assert fact in page


def test_sampled_figures_are_marked():
    text = drawn(KernelsPane, watched({second: sample_at(second, "s") for second in (1, 2)}), 100, 8)
    assert ("sampled" in text, "~60%" in text) == (True, True)
    assert "~" not in drawn(KernelsPane, watched({second: sample_at(second) for second in (1, 2)}), 100, 8)


def test_the_pane_says_when_another_tool_has_taken_over():
    assert "another tool has taken over pid 7" in drawn(
        KernelsPane, watched({1: sample_at(1), 2: sample_at(2, "t")}), 100, 8
    )


def test_a_busy_gpu_whose_kernel_was_not_seen_is_not_called_idle():
    stuck = {second: structs.replace(sample_at(1), states="b") for second in range(1, 9)}
    assert "busy with a kernel whose launch was not timed" in drawn(KernelsPane, watched(stuck), 200, 8)
    assert "was not timed" in status_json(watched(stuck).snapshot, [])["nodes"][0]["kernel_note"]
    assert "No kernel ran" in drawn(KernelsPane, watched(stuck, busy_pct=0.0), 200, 8)
    assert "narrow<float>" in drawn(KernelsPane, watched(stuck, busy_pct=0.0), 200, 8, keys=["t"])


def test_an_untimed_launch_is_not_blamed_for_a_gpu_that_a_process_without_the_probe_uses_too():
    stuck = {second: structs.replace(sample_at(1), states="b") for second in range(1, 9)}
    shared = structs.replace(GPU, users=(GpuUser(7), GpuUser(8)))
    assert status_json(watched(stuck, gpu=shared).snapshot, [])["nodes"][0]["kernel_note"] is None


def test_a_running_kernel_is_marked():
    text = drawn(KernelsPane, simulate("hang", 14), 118, 20)
    assert ("▶ nccl…AllReduce" in text, "running for 9.0 s" in text) == (True, True)


@pytest.mark.parametrize("gpus", [0, 1, 16])
def test_no_size_crashes_the_pane_or_overflows_it(gpus):
    session = simulate(structs.replace(SCENARIOS["healthy"], gpus=gpus, ranks=gpus), 3)
    for width, height in ((0, 0), (1, 1), (38, 3), (78, 14), (198, 55)):
        for zoomed in (False, True):
            assert len(drawn(KernelsPane, session, width, height, zoomed).splitlines()) <= height + 2
