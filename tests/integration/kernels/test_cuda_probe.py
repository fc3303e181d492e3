"""The real CUDA probe and source, on a stand-in driver and CUPTI whose kernels only take time.

Jobs run as with `--trace-kernels`, unless a test is marked for the hooks.
"""

import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from pytest import approx

from nvtop_py.collectors.kernels import file as kernel_file
from nvtop_py.collectors.probe_files import HEADER_BYTES
from nvtop_py.collectors.probes import probe_path
from nvtop_py.kernels.history import CLOCK
from nvtop_py.kernels.history import NCCL as NCCL_TIME
from nvtop_py.kernels.rows import grid_bounds, kernel_rows
from nvtop_py.model.gpus import GpuInfo, GpuLayout
from nvtop_py.model.kernels import GRAPH_KIND, IN_GRAPH_KIND
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.nccl.kernel_waiting import nccl_ranks
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.panes.kernels.pane import KernelsPane
from tests.support.commands import NVTOP_PY, status_json
from tests.support.cuda_jobs import JOB, SOURCES, KernelWatch, build_libraries, gpu_uuid
from tests.support.paths import ROOT
from tests.support.processes import eventually
from tests.support.simulation import drawn
from tests.support.standin_driver import StandIn

PROBES = ROOT / "collectors" / "probes" / "cuda"
NCCL = "_Z40ncclDevKernel_AllReduce_Sum_f32_RING_LL_v"
# 20,000 launches a second, with shares of 60, 30 and 10 %.
FREQUENT = """
for _step in steps({seconds}):
    for _i in range(40):
        launch("a", 90e-6), launch("b", 45e-6), launch("c", 15e-6)
"""


both_ways = pytest.mark.parametrize("traced", [False, True], ids=["hooks", "CUPTI"])
with_hooks = pytest.mark.parametrize("traced", [False], ids=["hooks"])


@pytest.fixture
def traced():
    return True


@pytest.fixture(scope="module")
def libraries_by_cupti(libraries, tmp_path_factory):
    return {"13.0": libraries, "13.5": build_libraries(tmp_path_factory.mktemp("cuda"), "13.5")}


def test_calls_and_times_are_exact_for_a_job_that_ran_between_two_ticks(start, watcher):
    job = start(NVTOP_PY_RUN="token", RANK="3", WORLD_SIZE="4", MASTER_ADDR="here", MASTER_PORT="1")
    job.do("for i in range(300): launch('scale', 1e-4, blocks=66, threads=256, registers=64, shared=4096)")
    job.do("launch('scale', 5e-3, blocks=66, threads=256, registers=64, shared=4096); synchronize()")
    row = watcher.after(job)["scale"]
    assert (row.calls, row.time_s, row.longest_s, row.sampled) == (301, approx(0.035), approx(5e-3), False)
    assert (row.grid, row.block, row.registers, row.dynamic_shared_bytes) == (
        (66, 1, 1),
        (256, 1, 1),
        64,
        4096,
    )
    assert (row.sms_at_most, row.sm_count, row.occupancy_pct, row.occupancy_limiter) == (
        66,
        132,
        50,
        "registers",
    )
    assert (row.pid, row.rank, row.run, row.program) == (job.pid, 3, "token", "job.py")


def test_a_job_that_ended_before_watching_began_is_left_out(start):
    job = start()
    job.do("launch('old', 1e-3); synchronize()")
    job.end()
    late = KernelWatch()
    late.tick()
    assert late.history.layout.traces == ()


@both_ways
def test_each_launch_shape_of_a_kernel_has_its_own_row(start, watcher):
    job = start()
    job.do("for blocks in (8, 8, 128): launch('gemm', 1e-3, blocks)\nsynchronize()")
    watcher.after(job)
    assert [(row.grid[0], row.calls) for row in kernel_rows(watcher.history, seconds=None)] == [
        (8, 2),
        (128, 1),
    ]


@both_ways
def test_names_are_demangled_and_odd_ones_survive(start, watcher):
    job = start()
    job.do("launch('_Z11reduce_rowsIfEvPKT_Pfi', 1e-3); launch('bad\\udcff[/b]\\x1b', 1e-3)")
    job.do("launch('_ZN2at6native4eachI' + 'Li4E' * 2000 + 'EEvv', 1e-3); synchronize()")
    rows = watcher.after(job)
    assert rows["reduce_rows<float>"].full_name == "void reduce_rows<float>(float const*, float*, int)"
    assert {name.partition("<")[0] for name in rows} == {"reduce_rows", "bad\ufffd[/b]\x1b", "each"}


@both_ways
def test_kernels_land_on_the_gpu_that_cuda_visible_devices_chose(start, watcher):
    job = start(CUDA_VISIBLE_DEVICES="5,2")
    job.do("launch('first', 1e-3, device=0); launch('second', 1e-3, device=1); synchronize(); synchronize(1)")
    rows = watcher.after(job)
    assert (rows["first"].gpu_uuid, rows["second"].gpu_uuid) == (gpu_uuid(5), gpu_uuid(2))


def test_a_long_kernel_shows_while_it_runs_and_ends_with_its_true_duration(start, watcher):
    job = start()
    job.do(
        "launch('short', 1e-3); launch('long', 4.0); launch('queued', 1e-3); launch('other', 0.1, device=1)"
    )
    row = watcher.until(lambda: (row := watcher.now().get("long")) and row.running_s > 1.5 and row)
    assert (row.calls, row.grid, row.mean_s) == (0, (8, 1, 1), None)
    assert "queued" not in watcher.now()
    assert (watcher.run()["short"].calls, watcher.run()["other"].time_s) == (1, approx(0.1))
    gpus = Layout(gpus=GpuLayout((GpuInfo(0, gpu_uuid(0), "H100"),)))
    watcher.session.ingest([Arrival("here", gpus, watcher.session.now_s)])
    bounds = grid_bounds(watcher.node, seconds=0.1)
    assert bounds.sm_active_pct[0] == approx(100 * 8 / 132, rel=0.01)
    job.do("synchronize()")
    rows = watcher.after(job)
    assert (rows["long"].calls, rows["long"].time_s, rows["long"].longest_s) == (1, approx(4.0), approx(4.0))
    assert rows["queued"].time_s == approx(1e-3)


@both_ways
def test_a_kernel_that_never_ends_does_not_hide_other_streams_or_pile_up_buffers(start, watcher):
    job = start()
    job.do("launch('persistent', 600, stream=1)")
    job.start("for _step in steps(60): launch('work', 5e-3)")
    watcher.until(lambda: "work" in watcher.run() and watcher.run()["work"].calls > 400)
    assert watcher.now()["persistent"].running_s > 2


def test_a_record_that_never_gets_its_times_does_not_silence_the_probe(start, watcher):
    job = start(STANDIN_UNFINISHED_RECORD="100")
    job.start("for _step in steps(60): launch('early' if _step < 200 else 'late', 2e-5)")
    watcher.until(lambda: "late" in watcher.run() and watcher.run()["late"].time_s > 0.2)
    assert not watcher.now()["late"].running_s


def test_memory_stays_bounded_under_100000_shapes_and_what_is_dropped_is_counted(start, watcher):
    job = start()
    burst = """
for i in range({}):
    launch("varied", 1e-6, blocks=i + 1)
    if i % 1000 == 0:
        launch("heavy", 0.01), synchronize()
synchronize(); time.sleep(0.1)"""
    job.do(burst.format("20_000"))
    before = psutil.Process(job.pid).memory_info().rss
    job.start(burst.format("20_000, 100_000"))
    watcher.until(lambda: "heavy" in watcher.run() and watcher.run()["heavy"].calls == 100)
    job.answer()
    assert psutil.Process(job.pid).memory_info().rss - before < 8 * 2**20
    assert watcher.after(job)["heavy"].time_s == approx(1.0)
    tallies, launches = watcher.history.run_totals(), watcher.history.launches
    assert (len(launches) <= 320, len(tallies) <= 1320) == (True, True)
    unlisted = 100_100 - sum(tallies[launch].calls for launch in launches)
    assert f"{unlisted:,} launches not listed" in drawn(KernelsPane, watcher.session, 100, 20)


def test_a_heavy_kernel_that_comes_late_pushes_out_light_ones(start, watcher):
    job = start()
    job.do("for i in range(3000): launch('varied', 1e-6, blocks=i + 1)")
    watcher.until(lambda: len(watcher.history.launches) == 320)
    job.do("for i in range(5): launch('heavy', 0.02); launch('varied', 1e-6, blocks=5000 + i)\nsynchronize()")
    rows = watcher.after(job)
    assert (rows["heavy"].calls, rows["heavy"].time_s) == (5, approx(0.1))
    listed = sum(watcher.history.run_totals()[launch].calls for launch in watcher.history.launches)
    assert listed + watcher.history.unlisted[0, 0] == 3010


@both_ways
def test_a_steady_job_sends_its_shapes_once_and_only_the_top_ones_each_tick(start, watcher):
    job = start()
    job.start("for _step in steps(60):\n for blocks in range(1, 101): launch('layer', 5e-4, blocks)")
    watcher.until(lambda: len(watcher.history.launches) == 100)
    watcher.tick(tables=True)
    seen = len(watcher.messages)
    watcher.until(lambda: len(watcher.messages) > seen + 6, tables=False)
    watcher.tick(tables=True)
    assert not any(isinstance(message, Layout) for message in watcher.messages[seen:])
    sent = [
        len(message.kernels.counts) // 4 for message in watcher.messages[seen:] if isinstance(message, Sample)
    ]
    assert (sorted(sent)[len(sent) // 2], sent[-1]) == (48, 100)


@pytest.mark.parametrize("frequent", [False, True], ids=["few launches", "many launches"])
@pytest.mark.parametrize("cupti", ["13.0", "13.5"])
def test_a_tool_that_takes_over_sees_every_kernel(start, watcher, libraries_by_cupti, cupti, frequent):
    job = start(libraries=libraries_by_cupti[cupti])
    job.do(FREQUENT.format(seconds=1.5) if frequent else "launch('a', 1e-3); synchronize()")
    watcher.until(lambda: watcher.history.layout.traces and watcher.history.quiet_s[0] > 0)
    assert (watcher.run()["a"].sampled, watcher.history.layout.note) == (False, None)
    job.do(f"cupti().standin_start_tool({cupti == '13.5'})")
    launched = job.do(FREQUENT.format(seconds=1) + "_ = 120 * (_step + 1)")
    assert job.do("cupti().cuptiActivityFlushAll(0); _ = counter('tool_records')") == launched
    watcher.until(lambda: "another tool" in (watcher.history.layout.note or ""))
    job.do("launch('hooked', 1e-3); synchronize()")
    row = watcher.after(job)["hooked"]
    assert (row.calls, row.sampled) == (1, True)


def test_a_graphs_kernels_have_their_own_times(start, watcher):
    job = start()
    job.do("graph = instantiated(captured(lambda: (launch('large', 9e-4), launch('small', 1e-4))))")
    job.do("for i in range(50): replay(graph)\nsynchronize()")
    rows = watcher.after(job)
    assert {name: (row.calls, row.mean_s) for name, row in rows.items()} == {
        "large": (50, approx(9e-4)),
        "small": (50, approx(1e-4)),
    }


def test_once_cuptis_capped_pool_is_used_up_the_hooks_go_on_and_say_so(start, watcher):
    job = start(STANDIN_RECORDS_PER_DEVICE_BUFFER="10")
    assert job.do("_ = counter('pool_limit')") == 32
    job.start(
        "graph = instantiated(captured(lambda: [launch('node', 1e-6) for i in range(1000)]))\n"
        "for _step in steps(60): replay(graph), time.sleep(0.005)"
    )
    watcher.until(lambda: "no more times from CUPTI" in (watcher.history.layout.note or ""))
    watcher.until(lambda: "CUDA graph of 1000 kernels" in watcher.now())


@pytest.mark.parametrize("binding", ["-Wl,-z,now,-z,relro", "-fno-plt"])
def test_pytorchs_profiler_can_set_its_clock_and_gets_every_kernel(
    start, watcher, libraries_by_cupti, tmp_path, binding
):
    folder, torch = libraries_by_cupti["13.5"], tmp_path / "libtorch_cpu.so"
    flags = ["-shared", "-fPIC", binding, f"-Wl,-soname,{torch.name}", "-o", torch]
    subprocess.run(["cc", *flags, SOURCES / "torch.c", folder / "libcupti.so.13"], check=True)
    job = start(f"torch = ctypes.CDLL('{torch}')", libraries=folder)
    assert job.do("launch('before', 1e-4); _ = torch.start_profiler()") == 0
    job.do("for i in range(10): launch('a', 1e-4)\nsynchronize(); cupti().cuptiActivityFlushAll(0)")
    assert job.do("_ = counter('tool_records')") == 10
    watcher.until(lambda: "another tool" in (watcher.history.layout.note or ""))


def test_a_tool_that_traces_only_kernels_is_noticed_by_the_buffer_that_it_gets(
    start, watcher, libraries_by_cupti
):
    job = start(libraries=libraries_by_cupti["13.5"])
    job.do("launch('a', 0.3); cupti().standin_start_tool(False)")
    watcher.until(lambda: "another tool" in (watcher.history.layout.note or ""))


@pytest.mark.parametrize("cupti", ["13.0", "13.5"])
def test_a_tool_that_came_first_keeps_its_callbacks(start, watcher, libraries_by_cupti, cupti):
    job = start("cupti().standin_start_tool(False)", libraries=libraries_by_cupti[cupti])
    job.do("for i in range(10): launch('a', 1e-4)\nsynchronize(); cupti().cuptiActivityFlushAll(0)")
    assert job.do("_ = counter('tool_records')") == 10
    watcher.tick()
    assert "another tool" in watcher.history.layout.note


def in_nccl(watcher, job, seconds):
    snapshot = watcher.session.snapshot
    return nccl_ranks(snapshot.kernels, snapshot.ordered, np.array([0]), np.array([job.pid]), seconds)


@with_hooks
def test_nccl_time_names_the_rank_that_waits_also_while_sampling(start, watcher):
    step = "for _step in steps(6):\n for _i in range(200): launch('a', 5e-5)\n launch({!r}, {})"
    early, late = start(), start()
    early.start(step.format(NCCL, 10e-3))
    late.start(step.format(NCCL, 1e-4))
    early.answer(), late.answer()
    watcher.tick()
    waits = [in_nccl(watcher, job, 60) for job in (early, late)]
    assert [wait.sampled for wait in waits] == [True, True]
    assert waits[0].share[0] == approx(0.5, abs=0.2)
    assert waits[1].share[0] < 0.03


@both_ways
def test_an_nccl_kernel_counts_as_waiting_until_it_ends(start, watcher, traced):
    job = start()
    job.do(f"launch({NCCL!r}, 60)")
    watcher.until(lambda: (watcher.history.totals_s()[:, NCCL_TIME] > 2).any())
    wait, total_s = in_nccl(watcher, job, 0.1), watcher.history.totals_s()[0, NCCL_TIME]
    assert wait.calls.tolist() == ["NCCL AllReduce"]
    # Sampled times are judged over a longer window, which here reaches back to the probe's start.
    share = 1 if traced else total_s / watcher.history.totals_s()[0, CLOCK]
    assert (wait.share[0], wait.age_s[0]) == approx((share, total_s), abs=0.01)


@both_ways
def test_a_killed_job_keeps_its_counts(start, watcher):
    job = start()
    job.do("launch('a', 1e-3); synchronize()")
    watcher.until(watcher.run)
    job.process.send_signal(signal.SIGKILL)
    job.process.wait()
    watcher.tick()
    assert (watcher.history.states, watcher.run()["a"].calls) == ("e", 1)


@both_ways
def test_a_forked_child_that_exits_leaves_the_probe_running(start, watcher, traced):
    job = start()
    job.do("child = os.fork()\nif not child: ctypes.CDLL(None).exit(0)\nos.waitpid(child, 0)")
    job.do("launch('after', 1e-3); synchronize()")
    assert watcher.until(watcher.run)["after"].calls == 1
    assert watcher.history.states == ("f" if traced else "s")


def test_a_cupti_that_refuses_costs_the_job_nothing_and_is_named(start, watcher):
    job = start(STANDIN_CUPTI_ERROR="15")
    job.do("launch('a', 1e-3); synchronize()")
    watcher.tick()
    assert "could not start CUPTI (error 15)" in watcher.history.layout.note
    assert job.end() == 0


def test_the_cupti_of_the_extra_is_found_by_its_variable(start, watcher, libraries, tmp_path):
    job = start(
        libraries=build_libraries(tmp_path, cupti=None), NVTOP_PY_CUPTI=str(libraries / "libcupti.so.13")
    )
    job.do("launch('a', 1e-3); synchronize()")
    assert watcher.after(job)["a"].calls == 1


@pytest.mark.parametrize("ours", ["elsewhere", "job/site-packages"])
def test_the_jobs_own_cupti_12_is_preferred_to_our_13(start, libraries, tmp_path, ours):
    theirs = tmp_path / "job/site-packages/nvidia/cuda_cupti/lib/libcupti.so.12"
    extra = tmp_path / ours / "nvidia/cu13/lib/libcupti.so.13"
    for path in (theirs, extra):
        path.parent.mkdir(parents=True)
        shutil.copy(libraries / "libcupti.so.13", path)
    module = shutil.copy(probe_path("mpi"), tmp_path / "job/site-packages/module.so")
    probe = tmp_path / "ours/site-packages/libnvtop_py_cuda.so"
    probe.parent.mkdir(parents=True)
    shutil.copy(probe_path("cuda"), probe)
    job = start(
        f"ctypes.CDLL('{module}')", probed=False, CUDA_INJECTION64_PATH=str(probe), NVTOP_PY_CUPTI=str(extra)
    )
    assert [it.path for it in psutil.Process(job.pid).memory_maps() if "libcupti" in it.path] == [str(theirs)]


@both_ways
def test_a_job_runs_on_without_a_place_for_the_probe_file(start):
    job = start(NVTOP_PY_PROBE_DIR="/proc/nowhere")
    job.do("launch('a', 1e-3); synchronize()")
    assert job.end() == 0


@pytest.mark.parametrize("seed", range(6))
def test_a_damaged_file_harms_neither_collector_nor_viewer(start, watcher, seed):
    job = start()
    job.do("launch('a', 1e-3); synchronize()")
    watcher.until(watcher.run)
    job.process.send_signal(signal.SIGSTOP)
    (path,) = Path(os.environ["NVTOP_PY_PROBE_DIR"]).glob("cuda-*")
    noise = random.Random(seed)
    with path.open("r+b", buffering=0) as file:
        for size in (kernel_file.COUNTS_OFFSET, kernel_file.SHAPES_OFFSET, kernel_file.NAMES_OFFSET + 4096):
            file.seek(HEADER_BYTES)
            file.write(
                bytes(noise.choice([0] * seed * 3 + [1, 255, noise.randrange(256)]) for _ in range(size))
            )
            watcher.tick(tables=seed % 2)
            assert all(
                0 <= (row.time_pct or 0) <= 100 for row in (*watcher.now().values(), *watcher.run().values())
            )
        file.truncate(HEADER_BYTES + 100)
    watcher.tick()
    assert watcher.history.layout.traces == ()


def test_pythons_offsets_are_those_of_the_header(tmp_path):
    expected = {
        "offsetof(struct cuda_body, devices)": kernel_file.HEAD.size,
        "offsetof(struct cuda_body, counts)": kernel_file.COUNTS_OFFSET,
        "offsetof(struct cuda_body, shapes)": kernel_file.SHAPES_OFFSET,
        "offsetof(struct cuda_body, names)": kernel_file.NAMES_OFFSET,
        "offsetof(struct cuda_body, control.is_on_request)": kernel_file.ON_REQUEST_OFFSET,
        "offsetof(struct cuda_body, control.lease_s)": kernel_file.LEASE_OFFSET,
        "offsetof(struct cuda_body, control.start)": kernel_file.START_OFFSET,
        "offsetof(struct cuda_body, control.cupti)": kernel_file.CUPTI_OFFSET,
        "CUDA_PATH_BYTES": kernel_file.PATH_BYTES,
        "sizeof(struct cuda_device)": kernel_file.DEVICE.size,
        "sizeof(struct cuda_shape)": kernel_file.SHAPE.size,
        "CUDA_BODY_VERSION": kernel_file.BODY_VERSION,
        "CUDA_NAME_BYTES": kernel_file.NAME_BYTES,
        "CUDA_LONGEST_NAME": kernel_file.MAX_NAME_BYTES,
        **{
            f"CUDA_{state}": getattr(kernel_file, state)
            for state in (
                "TRACING",
                "TAKEN",
                "NO_CUPTI",
                "REFUSED",
                "PAUSED",
                "STARTING",
                "NO_TIMES",
                "COUNTING",
                "OLD_DRIVER",
            )
        },
        "CUDA_IN_GRAPH": IN_GRAPH_KIND,
        "CUDA_GRAPH": GRAPH_KIND,
    }
    checks = "".join(f'_Static_assert({what} == {value}, "{what}");\n' for what, value in expected.items())
    source = f'#include <stddef.h>\n#include "cuda_body.h"\n{checks}'
    subprocess.run(["cc", "-fsyntax-only", "-I", PROBES, "-x", "c", "-"], input=source, text=True, check=True)


def test_run_and_status_show_a_kernel_on_its_gpu_with_a_bound_where_nothing_measures(
    start, libraries, tmp_path
):
    driver = StandIn(tmp_path, "dgx-a100")
    variables = driver.variables | {"LD_LIBRARY_PATH": f"{libraries}:{driver.variables['LD_LIBRARY_PATH']}"}
    job = start("", [*NVTOP_PY, "run", "--no-ui", "--", *JOB], CUDA_VISIBLE_DEVICES="3", **variables)
    with driver.changing() as machine:
        machine.gpus[3].work(job.pid)
    job.do("launch('spin', 600)")

    def shown():
        gpus = status_json(env=driver.environment)["nodes"][0]["gpus"]
        return gpus[3]["kernels"] and (gpus[3]["kernels"][0]["running_s"] or 0) > 3 and gpus

    gpus = eventually(shown)
    assert [gpu["index"] for gpu in gpus if gpu["kernels"]] == [3]
    kernel = gpus[3]["kernels"][0]
    assert (kernel["name"], kernel["grid"], kernel["sms_at_most"]) == ("spin", [8, 1, 1], 8)
    assert (gpus[3]["sm_active_source"], gpus[3]["sm_active_pct"]) == (
        "bound",
        approx(100 * 8 / 132, abs=0.3),
    )
    assert job.end() == 0


@with_hooks
def test_a_wait_that_begins_while_sampling_is_put_on_the_rank_whose_gpu_stays_busy(start, tmp_path):
    driver = StandIn(tmp_path, "dgx-h100")
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "here", "MASTER_PORT": str(os.getpid())}
    ranks = [start(RANK=str(rank), CUDA_VISIBLE_DEVICES=str(rank), **world) for rank in range(2)]
    with driver.changing() as machine:
        for index, job in enumerate(ranks):
            machine.gpus[index].work(job.pid)
        machine.gpus[1].busy_pct = 0
    steps = f"for _step in steps(2):\n for _i in range(200): launch('a', 5e-5)\n launch({NCCL!r}, 1e-3)\n"
    ranks[0].start(f"{steps}launch({NCCL!r}, 600)")
    ranks[1].start(steps)

    def stall():
        findings = status_json("--stall", "3", env=driver.environment)["findings"]
        return next((finding["summary"] for finding in findings if finding["id"] == "rank-stalled"), None)

    assert "rank 1 has not arrived" in eventually(stall)
