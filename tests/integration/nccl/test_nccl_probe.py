"""The real NCCL probe under a stand-in NCCL, as its collector reads it."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from nvtop_py.collectors import probe_files
from nvtop_py.collectors.nccl import file as nccl_file
from nvtop_py.collectors.probes import probe_file
from nvtop_py.model import UNKNOWN
from nvtop_py.model.ranks import SERIES_TOTAL
from tests.support.c_structs import field_offsets
from tests.support.cuda_jobs import build_libraries
from tests.support.nccl_jobs import (
    COMPILE,
    MB,
    PROBE_SOURCES,
    STANDIN,
    NcclWatch,
    Plan,
    collected,
    rows,
    started,
)

NEWER = {"STANDIN_NCCL_VERSION": "23007"}
NONBLOCKING = {"STANDIN_NCCL_NONBLOCKING": "1"}
CALL = "AllReduce 256 ncclFloat32 -1"


def played(plan, folder, **options):
    with started(plan, folder, **options) as job:
        answers = job.played()
        assert job.end() == [0] * plan.size
    return answers


def steps(count, size=2, verb="call", plan=None):
    """Rank 1 comes 300 µs late to each."""
    plan = plan or Plan(size)
    for _ in range(count):
        plan.work(300, [1])
        plan.collective(transfer_us=100, verb=verb)
    return plan


def notes(layout):
    return [note for job, note in layout.nccl_notes if job == "torch:head:29500"]


def test_python_reads_the_layout_that_c_writes(tmp_path):
    structs = {
        "nccl_facts": (nccl_file.FACTS, nccl_file.Facts._fields),
        "communicator": (nccl_file.COMMUNICATOR, nccl_file.Communicator._fields),
        "series": (nccl_file.SERIES, nccl_file.SeriesCounts._fields),
        "peer": (nccl_file.PEER, nccl_file.Peer._fields),
        "instance": (nccl_file.INSTANCE, ("number", "series", "sequence", "weight_us")),
    }
    facts = {"NCCL_FILE_VERSION": nccl_file.VERSION, "FUNCTIONS": len(nccl_file.FUNCTIONS)}
    facts |= {"ALL_TO_ALL": nccl_file.ALL_TO_ALL, "SEND": nccl_file.SEND}
    facts |= {"RING_INSTANCES": nccl_file.RING_INSTANCES}
    facts |= {mode.name: mode.value for mode in nccl_file.Mode}
    for name, (layout, fields) in structs.items():
        facts[f"sizeof(struct {name})"] = layout.size
        for field, offset in zip(fields, field_offsets(layout), strict=True):
            facts[f"offsetof(struct {name}, {field})"] = offset
    for part in ("communicators", "series", "peers", "instances"):
        facts[f"offsetof(struct nccl_file, {part})"] = getattr(nccl_file, f"{part.upper()}_AT")
    claims = "".join(f'_Static_assert({c} == {python}, "{c}");\n' for c, python in facts.items())
    (tmp_path / "claims.c").write_text(f'#include <stddef.h>\n#include "nccl_file.h"\n{claims}')
    subprocess.run([*COMPILE, "-fsyntax-only", tmp_path / "claims.c"], check=True)


def test_sizes_are_those_of_nccl_tests_and_a_group_of_calls_counts_once(tmp_path):
    plan = Plan(3)
    calls = {
        "AllReduce 1000 ncclBfloat16 -1": ("AllReduce", 2000),
        "AllReduce 1000 ncclFloat64 -1": ("AllReduce", 8000),
        "AllGather 1000 ncclInt32 -1": ("AllGather", 12000),
        "ReduceScatter 1000 ncclFloat8e4m3 -1": ("ReduceScatter", 3000),
        "Broadcast 1000 Unknown -1": ("Broadcast", 1000),
        "Reduce 1000 ncclFloat16 -1 Reduce 500 ncclFloat16 -1": ("Reduce", 3000),
        f"Send {MB} ncclInt8 1 Send {MB} ncclInt8 2 Recv {MB} ncclInt8 1": ("SendRecv", 2 * MB),
    }
    for number, tasks in enumerate(calls):
        plan.call(0, tasks, start_us=number * 500, stop_us=number * 500 + 400)
    played(plan, tmp_path)
    layout, sample = collected()
    seen = [
        (layout.functions[layout.series[row["series"]].function], row["bytes"], row["calls"], row["time_us"])
        for row in rows(sample.series, SERIES_TOTAL)
    ]
    assert seen == [(*call, 1, approx(400, abs=1)) for call in calls.values()]
    assert [series.algorithm for series in layout.series] == ["RING/LL128"] * 6 + [""]


def totals(column):
    return [row[column] for row in rows(collected()[1].series, SERIES_TOTAL)]


@pytest.mark.parametrize("variables", [{}, NONBLOCKING], ids=["blocking", "nonblocking"])
def test_threads_lose_no_count_and_the_thread_sanitizer_finds_no_race(tmp_path, variables):
    sources = [*PROBE_SOURCES.glob("nccl/*.c"), *PROBE_SOURCES.glob("shared/*.c")]
    sanitized = [*COMPILE, "-g", "-fsanitize=thread"]
    driver = [build_libraries(tmp_path, cupti=None) / "libcuda.so.1", f"-Wl,-rpath,{tmp_path}"]
    library = ["-shared", "-fPIC", "-Wl,-z,nodelete"]
    subprocess.run([*sanitized, *library, *sources, "-o", tmp_path / "probe.so"], check=True)
    subprocess.run([*sanitized, STANDIN, *driver, "-o", tmp_path / "rank"], check=True)
    plan = Plan(2)
    communicators = [plan.communicator([0, 1], thread) for thread in (1, 2, 3)]
    for step in range(200):
        for communicator in communicators:
            plan.collective(communicator, floats=2 ** (step % 20), transfer_us=50)
            plan.send(communicator, step % 2, 1 - step % 2, transfer_us=50)
    # The sanitizer cannot start where the kernel randomizes many address bits.
    command = ["setarch", "--addr-no-randomize", tmp_path / "rank"]
    played(plan, tmp_path, command=command, NCCL_PROFILER_PLUGIN=str(tmp_path / "probe.so"), **variables)
    assert sum(totals("calls")) == 2 * 200 * 6


@pytest.mark.parametrize(
    ("function", "verb", "variables"),
    [
        ("AllReduce", "sharp", {}),
        ("AllReduce", "symmetric", {}),
        ("AllReduce", "split", {}),
        ("AllReduce", "ahead", {}),
        ("Broadcast", "call", NEWER),
        pytest.param("AllReduce", "call", NONBLOCKING, id="nonblocking"),
        pytest.param("AllReduce", "call", {"STANDIN_NCCL_NEVER_DESTROYS": "1"}, id="no ncclCommDestroy"),
    ],
)
def test_every_way_that_nccl_runs_a_collective_is_counted_and_timed(tmp_path, function, verb, variables):
    plan = Plan(2)
    for step in range(10):
        plan.work(20_000, [step % 2])
        plan.collective(function=function, transfer_us=5000, verb=verb)
    played(plan, tmp_path, **variables)
    assert totals("calls") == [10, 10]
    assert totals("time_us") == approx(plan.nccl_us, abs=10)
    assert totals("wait_us") == approx(plan.wait_us, abs=10)


def test_a_batch_of_sends_in_nested_groups_is_one_call(tmp_path):
    plan = Plan(3)
    for rank in range(3):
        tasks = (f"{way} 100 ncclInt8 {(rank + by) % 3}" for by in (1, 2) for way in ("Send", "Recv"))
        plan.call(rank, " ".join(tasks), stop_us=700, verb="nested")
    played(plan, tmp_path)
    assert (totals("calls"), totals("bytes"), totals("time_us")) == (
        [1] * 3,
        [200] * 3,
        approx([700] * 3, abs=1),
    )


def test_a_call_that_could_not_be_followed_leaves_the_later_ones_right(tmp_path):
    """The probe expects a launch for the first symmetric call, since the one before it had one."""
    plan = Plan(2)
    for step in range(30):
        for rank in range(2):
            verb = "symmetric" if (rank, step) == (1, 3) else "call"
            start_us = step * 30_000
            plan.call(rank, CALL, start_us=start_us, stop_us=start_us + 5000 + step % 2 * 20_000, verb=verb)
    played(plan, tmp_path)
    assert totals("wait_us") == approx([25_000, 0], abs=10)


@pytest.mark.parametrize("ordinary", [0, 1])
def test_times_are_unknown_where_most_calls_cannot_be_followed(tmp_path, ordinary):
    with started(
        steps(21 - ordinary, verb="symmetric", plan=steps(ordinary)), tmp_path, **NONBLOCKING
    ) as job:
        job.played()
        layout, sample = collected()
    assert set(sample.times[1::3]) == {UNKNOWN} and "cannot follow" in notes(layout)[0]
    assert totals("calls") == [21, 21]


@pytest.mark.alone
def test_a_tight_loop_is_sampled_alike_by_all_ranks_and_one_long_wait_in_it_counts_once(tmp_path):
    plan = Plan(2)
    for step in range(30_000):
        plan.work(400_000 if step == 25_000 else 40, [1 if step == 25_000 else step % 2])
        plan.collective(floats=256, transfer_us=60)
    with NcclWatch() as watch, started(plan, tmp_path) as job:
        watch.until(lambda: (jobs := watch.session.snapshot.ranks.jobs) and jobs[0].members.estimated)
        job.played()
        assert job.end() == [0, 0]
        watch.tick()
        whole = watch.whole_run()
    two_points_s = 0.02 * max(plan.now_us) / 1e6
    # However late the probe's thread runs, it keeps at most a queue's worth of pairs of each of two kinds.
    assert whole.estimated and max(job.events) <= 4096 * 2 * 2
    assert whole.totals.mpi_s == approx([us / 1e6 for us in plan.nccl_us], abs=two_points_s)
    assert whole.totals.wait_s == approx([us / 1e6 for us in plan.wait_us], abs=two_points_s)


@pytest.mark.parametrize(
    ("preload", "calls"), [("", 1), (probe_file("cuda"), 51)], ids=["alone", "beside the CUDA probe"]
)
def test_a_graph_is_left_undisturbed_its_replays_count_and_its_waiting_is_unknown(tmp_path, preload, calls):
    """Another communicator's kernel runs throughout the capture, so the probe keeps asking about it."""
    plan = steps(1)
    other = plan.communicator([0, 1])
    for rank in range(2):
        plan.call(rank, CALL, other, stop_us=200_000)
    plan.collective(verb="capture")
    played(steps(50, verb="replay", plan=plan), tmp_path, **({"LD_PRELOAD": preload} if preload else {}))
    layout, sample = collected()
    assert totals("calls") == [calls, 1] * 2 and totals("bytes")[0] == calls * 4 * MB
    assert set(sample.times[1::3] + sample.times[2::3]) == {UNKNOWN}
    assert "--trace-kernels" in notes(layout)[0]


def site_plugin(path, version=4):
    source = f'struct {{ const char *name; int (*calls[5])(); }} ncclProfiler_v{version} = {{"site"}};'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)


def without_calls():
    plan = Plan(1)
    plan.lines = [[]]
    return plan


@pytest.mark.parametrize(
    ("library", "setting", "variables"),
    [
        ("libnccl-profiler.so", "", {}),
        ("libnccl-profiler-site.so", "NCCL_PROFILER_PLUGIN=site", {}),
        ("mine.so", "#NCCL_PROFILER_PLUGIN=none\nNCCL_PROFILER_PLUGIN={folder}/mine.so", {}),
        ("libnccl-net.so", "", {"STANDIN_NCCL_NET_PLUGIN": "libnccl-net.so"}),
        (
            "libnccl-net-ofi.so",
            "",
            {"STANDIN_NCCL_NET_PLUGIN": "libnccl-net-ofi.so", "NCCL_NET_PLUGIN": "x,ofi"},
        ),
    ],
)
def test_nccl_is_handed_the_plugin_that_our_variable_hides(tmp_path, library, setting, variables):
    site_plugin(tmp_path / library)
    (tmp_path / "nccl.conf").write_text(setting.format(folder=tmp_path) + "\n")
    variables |= {"LD_LIBRARY_PATH": str(tmp_path), "NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}
    with started(without_calls(), tmp_path, **variables) as job:
        assert job.played() == ["site"]
        assert notes(collected(with_processes=True)[0]) == [
            f"NCCL takes one profiler plugin, and has {library}"
        ]


def test_a_network_plugin_without_a_profiler_or_not_in_use_is_no_reason_to_step_aside(tmp_path):
    site_plugin(tmp_path / "libnccl-net-used.so", version="_none")
    site_plugin(tmp_path / "libnccl-net-unused.so")
    variables = {"NCCL_NET_PLUGIN": "used,unused", "STANDIN_NCCL_NET_PLUGIN": "libnccl-net-used.so"}
    assert played(steps(1), tmp_path, LD_LIBRARY_PATH=str(tmp_path), **variables) == ["nvtop-py"] * 2


@pytest.mark.parametrize(
    ("variables", "note"),
    [
        ({"STANDIN_NCCL_INTERFACE": "4"}, "needs NCCL 2.28 or later"),
        ({"STANDIN_NCCL_INTERFACE": "11", "STANDIN_NCCL_OLDEST_INTERFACE": "7"}, "does not know version 11"),
        ({"NCCL_CONF_FILE": "{folder}/off.conf"}, "NCCL_PROFILER_PLUGIN is set to none"),
        ({"NCCL_PROFILER_PLUGIN": "/site/libinspector.so"}, "and has libinspector.so"),
        ({"NCCL_PROFILER_PLUGIN": ""}, "start the job with run or wrap"),
        ({"NVTOP_PY_PROBE_DIR": "{folder}/no/such/folder"}, "cannot reach"),
    ],
)
def test_where_the_probe_steps_aside_the_job_runs_and_the_note_says_why(tmp_path, variables, note):
    (tmp_path / "off.conf").write_text("NCCL_PROFILER_PLUGIN=none")
    variables = {name: value.format(folder=tmp_path) for name, value in variables.items()}
    with started(steps(1), tmp_path, **variables) as job:
        assert job.played() == ["none"] * 2
        layout, _ = collected(with_processes=True)
        assert job.end() == [0, 0]
    assert note in notes(layout)[0]
    assert "nccl" not in {info.source for info in layout.ranks}


@pytest.mark.parametrize(
    ("communicators", "note"),
    [([(7, 0), (7, 1)], "drives several GPUs"), ([(id, 0) for id in range(1, 258)], "has room for")],
)
def test_a_process_that_does_not_fit_the_file_is_left_alone(tmp_path, communicators, note):
    plan = without_calls()
    plan.lines[0] += (f"0 init {index} {id} 2 {rank}" for index, (id, rank) in enumerate(communicators))
    plan.call(0, CALL, stop_us=10)
    with started(plan, tmp_path) as job:
        assert job.played() == ["nvtop-py"]
        assert note in notes(collected(with_processes=True)[0])[0]


def test_ranks_that_no_launcher_numbered_take_their_place_in_the_largest_communicator(tmp_path):
    plan = Plan(3)
    plan.communicator([2, 0])
    with started(
        steps(1, plan=plan), tmp_path, per_rank=lambda rank: {"STANDIN_NCCL_RANK": str(rank)}
    ) as job:
        job.played()
        layout, _ = collected()
    assert [(info.rank, info.size, info.pid) for info in layout.ranks] == [
        (rank, 3, process.pid) for rank, process in enumerate(job.processes)
    ]
    assert [group.members() for group in layout.teams] == [[0, 1, 2], [2, 0]]


def test_a_rank_that_its_launcher_told_nothing_joins_the_job_whose_communicator_it_shares(tmp_path):
    plan = steps(1, size=3)
    played(plan, tmp_path, per_rank=lambda rank: plan.variables(rank) if rank else {})
    layout, _ = collected()
    assert [(info.job, info.rank) for info in layout.ranks] == [(layout.ranks[0].job, n) for n in range(3)]


@pytest.fixture(scope="module")
def real_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    plan = steps(40)
    plan.send(0, 0, 1)
    played(plan, folder, NVTOP_PY_PROBE_DIR=str(folder))
    return {path.name: path.read_bytes() for path in folder.glob("nccl-*")}


_STARTS = (
    0,
    *(getattr(nccl_file, f"{part}_AT") for part in ("COMMUNICATORS", "SERIES", "PEERS", "INSTANCES")),
)


@settings(max_examples=80)
@given(st.lists(st.tuples(st.sampled_from(_STARTS), st.integers(0, 40), st.binary(min_size=4, max_size=8))))
def test_a_damaged_file_costs_only_its_own_rank(real_files, damages):
    for number, (name, contents) in enumerate(real_files.items()):
        contents = bytearray(contents)
        for start, word, garbage in damages if number else ():
            at = probe_files.HEADER_BYTES + start + 4 * word
            contents[at : at + len(garbage)] = garbage
        path = Path(os.environ["NVTOP_PY_PROBE_DIR"], name)
        path.unlink(missing_ok=True)
        path.write_bytes(contents)
    layout, sample = collected()
    assert len(layout.ranks) == len(sample.states) >= 1
