"""The CUDA probe as it runs by default: it counts launches in its hooks, and times some with events."""

import psutil
import pytest
from pytest import approx

from nvtop_py.kernels.rows import grid_bounds, kernel_rows, merged_rows, run_launches
from nvtop_py.model.gpus import GpuInfo, GpuLayout
from nvtop_py.model.messages import Layout
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.panes.kernels.pane import KernelsPane
from tests.support.commands import status_json
from tests.support.cuda_jobs import build_libraries, gpu_uuid
from tests.support.processes import eventually
from tests.support.simulation import drawn
from tests.support.standin_driver import StandIn

# Keeps the stream busy for a moment, so that the host's delays stay out of the next kernels' times.
AHEAD = "launch('ahead', 0.2)\n"


def in_driver(job, counter):
    return job.do(f"_ = ctypes.c_long.in_dll(driver, 'standin_{counter}').value")


def counts(watcher, job):
    watcher.after(job)
    return {(row.name, row.grid[0]): row.calls for row in kernel_rows(watcher.history, seconds=None)}


def with_gpu(watcher):
    gpus = Layout(gpus=GpuLayout((GpuInfo(0, gpu_uuid(0), "H100"),)))
    watcher.session.ingest([Arrival("here", gpus, watcher.session.now_s)])


def test_rare_launches_are_all_timed_and_no_cupti_is_loaded(start, watcher):
    job = start()
    job.do(AHEAD + "for ms in range(1, 11): launch('scale', ms / 1e3, 66, 256, registers=64, shared=4096)")
    job.do("synchronize()")
    assert not any("cupti" in mapping.path for mapping in psutil.Process(job.pid).memory_maps())
    row = watcher.after(job)["scale"]
    assert (row.calls, row.time_s, row.longest_s) == (10, approx(0.055, rel=0.01), approx(0.01, rel=0.01))
    assert (row.grid, row.block, row.dynamic_shared_bytes, row.occupancy_pct) == (
        (66, 1, 1),
        (256, 1, 1),
        4096,
        50,
    )
    assert (row.sampled, row.exact_calls) == (True, True)


def test_frequent_launches_are_counted_exactly_and_few_are_timed(start, watcher):
    job = start()
    steps = job.do("""
for _step in steps(3):
    launch("rare", 2e-3)
    for _i in range(40):
        launch("a", 100e-6), launch("b", 25e-6), launch("b", 75e-6)
_ = _step + 1""")
    assert in_driver(job, "events_recorded") < 2 * (3 * 200 + 400)
    rows = watcher.after(job)
    assert {name: row.calls / steps for name, row in rows.items()} == {"rare": 1, "a": 40, "b": 80}
    assert {name: row.time_s / steps for name, row in rows.items()} == approx(
        {"rare": 2e-3, "a": 4e-3, "b": 4e-3}, rel=0.25
    )


def test_a_long_kernel_shows_while_it_runs_and_ends_with_its_true_duration(start, watcher):
    job = start()
    job.do(AHEAD + "launch('long', 3.0); launch('queued', 1e-3)")
    row = watcher.until(lambda: (row := watcher.now().get("long")) and (row.running_s or 0) > 1.5 and row)
    assert (row.calls, row.mean_s, "queued" in watcher.run()) == (0, None, False)
    with_gpu(watcher)
    assert grid_bounds(watcher.node, seconds=0.1).sm_active_pct[0] == approx(100 * 8 / 132, rel=0.1)
    job.do("synchronize()")
    rows = watcher.after(job)
    assert (rows["long"].time_s, rows["queued"].time_s) == approx((3.0, 1e-3), rel=0.01)


def test_launches_that_run_far_ahead_of_the_gpu_count_no_faster_than_it_runs_them(start, watcher):
    job = start()
    job.do("for i in range(1000): launch('queued', 0.01)")
    row = watcher.until(lambda: (row := watcher.run().get("queued")) and row.time_s > 2 and row)
    assert row.time_s < watcher.history.totals_s()[0, 0] + 0.5
    assert (row.calls < 1000, row.mean_s) == (True, approx(0.01, rel=0.05))


def test_a_graph_counts_at_each_replay_and_has_the_time_and_the_widest_grid(start, watcher):
    job = start()
    job.do("graph = instantiated(captured(lambda: [launch('node', 1e-3, blocks) for blocks in (2, 66, 2)]))")
    job.do("unused = instantiated(captured(lambda: launch('never', 1e-3)))")
    job.do(AHEAD + "for i in range(20): replay(graph)\nsynchronize()")
    watcher.until(lambda: "CUDA graph of 3 kernels" in watcher.now())
    assert "--trace-kernels" in drawn(KernelsPane, watcher.session, 120, 20)
    assert counts(watcher, job) == {
        ("ahead", 8): 1,
        ("CUDA graph of 3 kernels", 66): 20,
        ("node", 2): 40,
        ("node", 66): 20,
    }
    rows = watcher.run()
    assert rows["CUDA graph of 3 kernels"].mean_s == approx(3e-3, rel=0.01)
    assert watcher.history.unlisted[0, 0] == 0
    merged = next(row for row in merged_rows(run_launches(watcher.history)) if row.name == "node")
    for row in (rows["node"], merged):
        assert (row.time_s, row.time_pct, row.mean_s, row.longest_s) == (None, None, None, None)


def test_changes_to_a_graph_count_from_its_next_replay(start, watcher):
    job = start()
    job.do("""
outer = captured(lambda: (launch('first', 0), launch('second', 0)))
made(driver.cuGraphAddChildGraphNode, outer, None, 0, captured(lambda: launch('child', 0)))
graph = instantiated(outer); replay(graph)
driver.cuGraphGetNodes(outer, nodes := (Pointer * 3)(), ctypes.byref(ctypes.c_size_t(3)))
driver.cuGraphKernelNodeGetParams_v2(Pointer(nodes[0]), fields := (ctypes.c_uint32 * 18)()); fields[2] = 99
driver.cuGraphExecKernelNodeSetParams_v2(graph, Pointer(nodes[0]), fields); replay(graph)
driver.cuGraphNodeSetEnabled(graph, Pointer(nodes[1]), 0); replay(graph); driver.cuGraphExecDestroy(graph)
graph = instantiated(captured(lambda: launch('old', 0))); replay(graph)
driver.cuGraphExecUpdate_v2(graph, captured(lambda: launch('new', 0)), None); replay(graph); replay(graph)""")
    assert {key: calls for key, calls in counts(watcher, job).items() if "graph" not in key[0]} == {
        ("first", 8): 1, ("first", 99): 2, ("second", 8): 2, ("child", 8): 3, ("old", 8): 1, ("new", 8): 2,
    }  # fmt: skip


def test_the_nccl_probe_can_count_the_replays_of_a_capture(start):
    job = start()
    assert job.do("""
ask = ctypes.CDLL(None).nvtop_py_replays_of_capture; ask.restype = ctypes.POINTER(ctypes.c_uint64)
found = []
original = captured(lambda: (launch('a', 0), found.append(ask(stream_of(0, 0)))))
graph = instantiated(original); driver.cuGraphDestroy(original); replay(graph); replay(graph)
_ = found[0][0], bool(ask(stream_of(0, 0)))""") == [2, False]


def test_timing_beside_a_capture_leaves_it_whole(start, watcher):
    job = start()
    job.do("""
launch('before', 0.5, stream=1)
step = lambda: (launch('inside', 0), launch('beside', 1e-3, stream=2), time.sleep(0.1))
captured(lambda: [step() for i in range(4)])""")
    assert in_driver(job, "capture_faults") == 0
    assert counts(watcher, job) == {("before", 8): 1, ("beside", 8): 4}


@pytest.mark.parametrize(
    "ending",
    ["cuStreamDestroy_v2(stream)", "cuCtxDestroy_v2(context)", "cuDevicePrimaryCtxReset_v2(0)"],
)
def test_what_is_being_timed_may_be_destroyed(start, watcher, ending):
    job = start()
    maker = "cuCtxCreate_v2, 0" if "context" in ending else "cuDevicePrimaryCtxRetain"
    job.do(f"""
for i in range(30):
    context = made(driver.{maker}, 0)
    stream = made(driver.cuStreamCreate, 1); duration_ns.value = 50_000_000
    driver.cuLaunchKernel(function_of('doomed'), 1, 1, 1, 1, 1, 1, 0, stream, parameters, None)
    time.sleep(0.007); driver.{ending}
time.sleep(0.25)""")
    assert counts(watcher, job) == {("doomed", 1): 30}


def test_a_handle_that_comes_back_after_an_unloading_is_another_kernel(start, watcher):
    job = start()
    assert job.do("""
launch('gone', 1e-3); driver.cuModuleUnload(function_of('gone', 32)); launch('new', 1e-3); launch('new', 1e-3)
_ = function_of('gone', 32).value == function_of('new', 32).value""")
    assert counts(watcher, job) == {("gone", 8): 1, ("new", 8): 2}


def test_a_launch_that_fails_keeps_its_error_and_does_not_count(start, watcher):
    job = start()
    assert job.do(
        "_ = launch('huge', 0, threads=2048), launch('fine', 0), driver.cuLaunchKernelEx(None, 0, 0, 0)"
    ) == [1, 0, 1]
    assert counts(watcher, job) == {("fine", 8): 1}


def test_threads_that_launch_on_their_own_gpus_lose_no_count(start, watcher):
    job = start()
    job.do("""
import threading
function_of('each', 32), [stream_of(device, 0) for device in range(4)]
work = lambda device: [launch('each', 0, device + 1, device=device) for i in range(20_000)]
threads = [threading.Thread(target=work, args=[device]) for device in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]""")
    watcher.after(job)
    rows = kernel_rows(watcher.history, seconds=None)
    assert {row.gpu_uuid: (row.blocks, row.calls) for row in rows} == {
        gpu_uuid(n): (n + 1, 20_000) for n in range(4)
    }


def test_a_stream_at_the_address_of_a_destroyed_one_counts_on_its_own_gpu(start, watcher):
    job = start()
    job.do("""
[launch('each', 0) for i in range(100)], synchronize()
stream = stream_of(0, 0)
driver.cuStreamDestroy_v2(stream), stream_of(1, 0), driver.standin_reuse_stream(stream)
[launch('each', 0) for i in range(70)]""")
    watcher.after(job)
    rows = kernel_rows(watcher.history, seconds=None)
    assert {row.gpu_uuid: row.calls for row in rows} == {gpu_uuid(0): 100, gpu_uuid(1): 70}


def test_memory_and_events_stay_bounded_under_200000_shapes_and_every_launch_counts(start, watcher):
    job = start()
    job.do("for i in range(50_000): launch('varied', 0, i + 1)\ntime.sleep(0.3)")
    before = psutil.Process(job.pid).memory_info().rss
    job.do("for i in range(50_000, 200_000): launch('varied', 0, i + 1)")
    assert psutil.Process(job.pid).memory_info().rss - before < 4 * 2**20
    assert in_driver(job, "events_alive") <= 256
    watcher.after(job)
    listed = sum(watcher.history.run_totals()[launch].calls for launch in watcher.history.launches)
    assert listed + watcher.history.unlisted[0, 0] == 200_000


def test_a_driver_that_names_no_kernels_is_left_alone_and_named(start, watcher, tmp_path):
    job = start(libraries=build_libraries(tmp_path, None, ["-DOLD"]))
    assert job.do("_ = launch('a', 1e-3)") == 0
    watcher.tick()
    assert "--trace-kernels" in watcher.history.layout.note


def test_a_busy_gpu_on_which_no_launch_was_seen_is_pointed_out(start, tmp_path):
    driver, job = StandIn(tmp_path, "dgx-a100"), start()
    with driver.changing() as machine:
        machine.gpus[2].work(job.pid)

    def note():
        return status_json(env=driver.environment)["nodes"][0]["kernel_note"] or ""

    eventually(lambda: "GPU 2: busy, but the probe sees no launch" in note())
