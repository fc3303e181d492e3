"""Gauges, processes, faults and NVML's traps, through the real pynvml."""

import json
import os
import re
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from nvtop_py.gpus import faults as gpu_faults
from nvtop_py.gpus import low_use as gpu_use
from nvtop_py.gpus.rows import gpu_rows
from tests.support.simulation import findings_of
from tests.support.standin_driver import StandIn, write_files
from tests.support.standin_machines import (
    DRIVER_NOT_LOADED,
    GIB,
    GPU_IS_LOST,
    GRAPHICS,
    MPS,
    NO_PERMISSION,
    UNKNOWN_ERROR,
    VERSION_MISMATCH,
    Instance,
    Machine,
    User,
    machine,
    with_traffic,
)
from tests.support.standin_watch import StandInWatch

RULES = (*gpu_faults.RULES, *gpu_use.RULES)


def watched(tmp_path, described, *flags):
    with StandInWatch(StandIn(tmp_path, described).environment, *flags) as watch:
        return watch.tick().tick()


def findings(watch):
    return [(finding.id, finding.severity, finding.gpus) for finding in findings_of(watch.session, RULES)]


def status(environment):
    command = [sys.executable, "-m", "nvtop_py", "status", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, timeout=60)
    return done.returncode, json.loads(done.stdout)


PLANTED = {
    "busy_pct": 97, "sm_active_pct": 61.5, "sm_occupancy_pct": 30.25, "tensor_pct": 44, "fp64_pct": 3,
    "fp32_pct": 12, "memory_bandwidth_pct": 52, "memory_busy_pct": 66, "memory_used_bytes": 7 * GIB,
    "power_w": 412.5, "temperature_c": 71, "sm_clock_mhz": 1755, "memory_clock_mhz": 2619, "fan_pct": 55,
    "encoder_pct": 8, "decoder_pct": 9, "pcie_tx_bytes_per_s": 2e9, "pcie_rx_bytes_per_s": 3e9,
    "pcie_generation": 4, "pcie_width": 8, "c2c_tx_bytes_per_s": 4e10, "c2c_rx_bytes_per_s": 5e10,
    "ecc_corrected": 21, "ecc_uncorrected": 2, "rows_remapped": 4, "pcie_replays": 6,
}  # fmt: skip


def test_the_second_sample_has_every_gauge_as_the_driver_gives_it(tmp_path):
    described = machine("gb200")
    vars(described.gpus[1]).update(PLANTED, throttle_bits=0x24)
    row = gpu_rows(watched(tmp_path, described).node)[1]
    assert {name: getattr(row, name) for name in PLANTED} == pytest.approx(PLANTED)
    assert (row.sm_active_source, row.throttle_reasons) == ("gpm", ("power cap", "too hot"))


def test_what_a_gpu_lacks_is_unknown_and_has_a_reason(tmp_path):
    described = machine("h100x1")
    described.gpus[0].fp64_pct = None
    watch = watched(tmp_path, described)
    (row,) = gpu_rows(watch.node)
    assert (row.fan_pct, row.fp64_pct, row.c2c_tx_bytes_per_s, row.fp32_pct) == (None, None, None, 0)
    assert set(watch.gpus[0].missing) == {"fan_pct", "fp64_pct"}


@pytest.mark.parametrize(
    ("name", "flags", "reason"), [("a100x4", [], "DCGM"), ("h100x1", ["--no-gpm"], "--no-gpm")]
)
def test_without_gpm_sm_activity_is_unknown_and_pcie_is_sampled(tmp_path, name, flags, reason):
    described = machine(name)
    described.gpus[0].work(1)
    described.gpus[0].pcie_rx_bytes_per_s = 2**33
    watch = watched(tmp_path, described, *flags)
    row = gpu_rows(watch.node)[0]
    assert (row.busy_pct, row.sm_active_pct, row.sm_active_source) == (100, None, None)
    assert (row.pcie_rx_bytes_per_s, row.pcie_sampled) == (2**33, True)
    assert reason in watch.gpus[0].missing["sm_active_pct"]


def test_a_tick_too_soon_for_gpm_costs_no_later_figure(tmp_path):
    described = machine("h100x1")
    described.gpus[0].work(1, sm_active_pct=40)
    with StandInWatch(StandIn(tmp_path, described).environment) as watch:
        watch.tick().tick().tick(0).tick()
    assert (watch.node.gpus.latest("sm_active_pct")[0], [*watch.gpus[0].missing]) == (40, ["fan_pct"])


@pytest.mark.parametrize("meter_j", [1e6, None])
def test_energy_is_power_times_time_with_or_without_a_meter(tmp_path, meter_j):
    described = machine("h100x1")
    described.gpus[0].power_w, described.gpus[0].energy_j = 600, meter_j
    with StandInWatch(StandIn(tmp_path, described).environment) as watch:
        before_j, before_s = watch.tick().tick().node.gpus.energy_j()[0], watch.node.watched_s
        watch.tick(1)
    used_j = watch.node.gpus.energy_j()[0] - before_j
    assert used_j == pytest.approx(600 * (watch.node.watched_s - before_s), rel=0.1)


def test_a_user_that_stays_listed_after_its_memory_is_freed_is_seen_to_go(tmp_path):
    driver = StandIn(tmp_path, "h100x1")
    with driver.changing() as described:
        vars(described.gpus[0]).update(memory_used_bytes=4 * GIB, users=[User(7)])
    with StandInWatch(driver.environment) as watch:
        watch.tick().tick().tick(0, tables=False)
        with driver.changing():
            described.gpus[0].memory_used_bytes = 0
        assert len(watch.tick(0, tables=False).gpus[0].users) == 1
        with driver.changing():
            described.gpus[0].users = []
        assert watch.tick(0, tables=False).gpus[0].users == ()


def test_users_come_and_go_with_their_kind_memory_and_use(tmp_path):
    driver = StandIn(tmp_path, "h100x1")
    with StandInWatch(driver.environment) as watch:
        watch.tick().tick()
        with driver.changing() as described:
            described.gpus[0].busy_pct, described.gpus[0].memory_used_bytes = 70, 6 * GIB
            described.gpus[0].users = [User(7, GIB, 70), User(8, None, kind=GRAPHICS), User(9, kind=MPS)]
        assert watch.tick(0, tables=False).node.gpus.uses[0, 7].memory_bytes == GIB
        (gpu,) = watch.tick(0).gpus
        assert [(user.pid, user.graphics, user.mps) for user in gpu.users] == [
            (7, 0, 0),
            (8, 1, 0),
            (9, 0, 1),
        ]
        assert watch.node.gpus.uses == {(0, 7): (GIB, 70), (0, 8): (None, 0), (0, 9): (4 * GIB, 0)}
        with driver.changing():
            described.gpus[0].users = [User(pid) for pid in range(1000, 1300)]
            described.gpus[0].memory_used_bytes = 70 * GIB
        assert len(watch.tick(0, tables=False).node.gpus.uses) == 300


@pytest.mark.parametrize(("used_bytes", "busy_pct"), [(4 * GIB, 90), (5 * GIB, 30)])
def test_a_lone_user_gets_all_the_use_unless_memory_betrays_a_hidden_one(tmp_path, used_bytes, busy_pct):
    described = machine("h100x1")
    vars(described.gpus[0]).update(busy_pct=90, memory_used_bytes=used_bytes, users=[User(7, 4 * GIB, 30)])
    assert watched(tmp_path, described).node.gpus.uses[0, 7].busy_pct == busy_pct


@pytest.mark.parametrize(
    ("choice", "indices"), [("0,2-3", [0, 2, 3]), ("GPU-00000006", [5]), ("7-99,GPU-00000001-5a", [0, 7])]
)
def test_gpus_can_be_chosen_by_index_range_or_the_start_of_a_uuid(tmp_path, choice, indices):
    watch = watched(tmp_path, "dgx-h100", "--gpus", choice)
    assert ([gpu.index for gpu in watch.gpus], watch.node.gpus.layout.hidden) == (indices, 0)


def test_a_choice_that_matches_nothing_names_the_gpus_there_are(tmp_path):
    layout = watched(tmp_path, "a100x4", "--gpus", "9").node.gpus.layout
    assert (layout.gpus, layout.note) == ((), "--gpus 9 matches no GPU; this node has GPUs 0-3.")


# Drivers that are absent or broken, and GPUs that are hidden.


@pytest.mark.parametrize(
    ("described", "broken", "words"),
    [
        (Machine([], init_status=VERSION_MISMATCH, unlisted=1), True, "version mismatch.*580.65.06"),
        (Machine([], init_status=UNKNOWN_ERROR), True, "does not start"),
        (
            Machine([], init_status=DRIVER_NOT_LOADED, driverless=2),
            True,
            "2 NVIDIA GPUs with no working driver",
        ),
        (Machine([], unlisted=1), True, "lists none"),
        (Machine([], init_status=DRIVER_NOT_LOADED), False, "not loaded"),
        (Machine([], hidden=4), False, "4 GPUs, but none is visible"),
        (Machine([], init_status=NO_PERMISSION, hidden=4), False, "none is visible"),
    ],
)
def test_a_node_without_working_gpus_says_why_and_whether_that_is_a_fault(tmp_path, described, broken, words):
    watch = watched(tmp_path, described)
    assert re.search(words, watch.node.gpus.layout.note)
    assert findings(watch) == [("gpu-lost", "critical", ())] * broken


@pytest.mark.parametrize(
    ("described", "broken", "words"),
    [
        (Machine([]), False, "No NVIDIA driver or GPU"),
        (Machine([], driverless=1), True, "has no driver"),
        (Machine([], unlisted=1), True, "libnvidia-ml.so.1 is not found"),
        (Machine([], hidden=8), False, "none is visible"),
    ],
)
def test_without_the_library_the_pci_bus_tells_a_cpu_node_from_a_broken_one(
    tmp_path, described, broken, words
):
    driver = StandIn(tmp_path, described)
    (tmp_path / "libnvidia-ml.so.1").write_text("no library, and it hides any real one")
    switch = "sys/bus/pci/devices/0000:05:00.0"
    write_files(driver.root, {f"{switch}/vendor": "0x10de", f"{switch}/class": "0x068000"})
    with StandInWatch(driver.environment | {"LD_LIBRARY_PATH": str(tmp_path)}) as watch:
        layout = watch.tick().node.gpus.layout
    assert (layout.broken, words in layout.note) == (broken, True)


def test_gpus_that_a_cgroup_hides_are_counted_and_not_lost(tmp_path):
    described = machine("a100x4")
    described.hidden = 4
    watch = watched(tmp_path, described)
    assert (len(watch.gpus), watch.node.gpus.layout.hidden, findings(watch)) == (4, 4, [])


def test_gpus_that_the_driver_lists_but_refuses_are_hidden_too(tmp_path):
    described = machine("a100x4")
    described.gpus[0].status = described.gpus[2].status = NO_PERMISSION
    watch = watched(tmp_path, described)
    assert ([gpu.index for gpu in watch.gpus], watch.node.gpus.layout.hidden, findings(watch)) == (
        [1, 3],
        2,
        [],
    )


@pytest.mark.parametrize("kind", ["unlisted", "driverless"])
def test_a_gpu_on_the_bus_that_never_started_is_lost(tmp_path, kind):
    described = machine("a100x4")
    setattr(described, kind, 1)
    watch = watched(tmp_path, described)
    assert (watch.gpus[4].pci, findings(watch)) == ("0000:f0:00.0", [("gpu-lost", "critical", (4,))])


def test_a_driver_that_is_slow_to_start_is_waited_for_and_one_that_never_does_is_broken(tmp_path):
    described = machine("h100x1")
    described.init_s = 1e6
    driver = StandIn(tmp_path, described)
    with StandInWatch(driver.environment) as watch:
        assert (watch.tick().node.gpus.layout.starting, findings(watch)) == (True, [])
        assert not watch.tick(skip_s=30).node.gpus.layout.broken
        assert watch.tick(skip_s=30).node.gpus.layout.broken
        with driver.changing():
            described.init_s = 0
        assert findings(watch.until(lambda: watch.gpus)) == []


def test_status_names_a_version_mismatch_and_fails(tmp_path):
    code, report = status(StandIn(tmp_path, Machine([], init_status=VERSION_MISMATCH)).environment)
    assert code != 0
    assert "version mismatch" in report["findings"][0]["summary"]


# GPUs that fail.


@pytest.mark.parametrize("fault", [{"status": GPU_IS_LOST}, {"status": UNKNOWN_ERROR}, {"hangs": True}])
@pytest.mark.parametrize("from_the_start", [False, True])
def test_one_failed_gpu_leaves_the_others_live_and_may_come_back(tmp_path, fault, from_the_start):
    driver = StandIn(tmp_path, with_traffic(machine("gb200")))
    failing = driver.machine.gpus[2]
    with StandInWatch(driver.environment) as watch:
        if not from_the_start:
            watch.tick().tick()
        with driver.changing():
            vars(failing).update(fault)
        watch.until(lambda: watch.gpus[2].error).tick()
        assert findings(watch) == [("gpu-lost", "critical", (2,))]
        assert (watch.gpus[2].uuid, watch.gpus[2].pci) == (failing.uuid, failing.pci)
        assert [row.power_w for row in gpu_rows(watch.node)] == [70, 70, None, 70]
        assert np.isnan(watch.node.links.gpu_rates.latest()[:, 0]).tolist() == [False, False, True, False]
        assert "d" not in watch.node.links.states
        with driver.changing():
            failing.status, failing.hangs = 0, False
        watch.until(lambda: watch.node.links.gpu_rates.latest()[2, 0] > 0)
        assert findings(watch) == []


def test_status_answers_within_ten_seconds_though_a_gpu_never_does(tmp_path):
    described = machine("dgx-h100")
    described.gpus[5].hangs = True
    environment, began_s = StandIn(tmp_path, described).environment, time.monotonic()
    _, report = status(environment)
    assert time.monotonic() - began_s < 10
    assert [finding["id"] for finding in report["findings"]] == ["gpu-lost"]
    assert [gpu["busy_pct"] for gpu in report["nodes"][0]["gpus"]] == [0] * 5 + [None, 0, 0]


def test_an_xid_arrives_once_even_from_a_gpu_that_it_took_off_the_bus(tmp_path):
    driver = StandIn(tmp_path, "a100x4")
    with StandInWatch(driver.environment) as watch:
        watch.tick()
        with driver.changing() as described:
            described.gpus[1].xids, described.gpus[1].status = [79], GPU_IS_LOST
        watch.tick().tick()
    assert [(event.code, event.gpu) for event in watch.node.events] == [(79, described.gpus[1].uuid)]
    assert "Xid 79" in findings_of(watch.session, RULES)[0].evidence


def test_an_xid_belongs_to_the_gpu_that_the_driver_names_in_it(tmp_path):
    described = machine("a100x4")
    described.xids_reach_every_set = True
    driver = StandIn(tmp_path, described)
    with StandInWatch(driver.environment, "--gpus", "0-2") as watch:
        watch.tick()
        with driver.changing():
            described.gpus[1].xids, described.gpus[3].xids = [48], [63]
        watch.tick().tick()
    assert [(event.code, event.gpu) for event in watch.node.events] == [(48, described.gpus[1].uuid)]


def test_the_collector_ends_though_a_call_never_returns(tmp_path):
    driver = StandIn(tmp_path, "a100x4")
    with StandInWatch(driver.environment) as watch:
        watch.tick()
        with driver.changing() as described:
            described.gpus[0].hangs = True
        watch.tick()
    assert watch.returncode == 0


# NVML's other traps.


def test_a_pid_of_another_namespace_costs_the_gpu_none_of_its_figures(tmp_path):
    described = machine("h100x1")
    described.gpus[0].work(2**22 + 5)  # above any kernel's limit
    code, report = status(StandIn(tmp_path, described).environment)
    (gpu,) = report["nodes"][0]["gpus"]
    assert (code, gpu["pids"], gpu["memory_used_bytes"]) == (0, [2**22 + 5], 4 * GIB)


@pytest.mark.parametrize("reported_bytes", [None, GIB])
def test_unified_memory_shows_the_hosts_figures_whatever_the_driver_claims(tmp_path, reported_bytes):
    described = machine("gb10")
    described.gpus[0].memory_bytes = reported_bytes
    (row,) = gpu_rows(watched(tmp_path, described).node)
    host = psutil.virtual_memory()
    assert (row.unified_memory, row.memory_bytes) == (True, host.total)
    assert row.memory_used_bytes == pytest.approx(host.total - host.available, abs=2 * GIB)


def test_mig_instances_have_memory_and_processes_but_no_utilization(tmp_path):
    described = machine("a100-pcie-no-bridge")
    gpu = described.gpus[0]
    gpu.mig, gpu.instances = True, [Instance(3, 42, 20 * GIB, 5 * GIB), Instance(1, 14, 5 * GIB)]
    gpu.users = [User(77, 5 * GIB, instance=0)]
    watch = watched(tmp_path, described)
    info = watch.gpus[0]
    assert [(part.profile, part.sm_count) for part in info.mig_instances] == [("3g.20gb", 42), ("1g.5gb", 14)]
    assert list(watch.node.gpus.mig_used_bytes.values()) == [5 * GIB, 0]
    assert (info.users[0].mig_instance, watch.node.gpus.uses) == (1, {(0, 77): (5 * GIB, None)})
    assert (gpu_rows(watch.node)[0].busy_pct, "MIG" in info.missing["busy_pct"]) == (None, True)


def test_a_garbage_process_sample_is_unknown(tmp_path):
    described = machine("h100x1")
    described.gpus[0].busy_pct, described.gpus[0].users = 90, [User(5, busy_pct=37100), User(6, busy_pct=40)]
    assert [use.busy_pct for use in watched(tmp_path, described).node.gpus.uses.values()] == [None, 40]


def test_a_name_that_is_not_utf8_keeps_its_readable_part(tmp_path):
    described = machine("h100x1")
    described.gpus[0].name = "NVIDIA \udcf8\udc95 H100"
    assert watched(tmp_path, described).gpus[0].name == "NVIDIA \ufffd\ufffd H100"


def test_gpus_keep_their_uuid_and_address_however_cuda_numbers_them(tmp_path):
    driver = StandIn(tmp_path, "a100x4")
    with StandInWatch(driver.environment | {"CUDA_VISIBLE_DEVICES": "3,1"}) as watch:
        named = [(gpu.uuid, gpu.pci) for gpu in watch.tick().gpus]
    assert named == [(gpu.uuid, gpu.pci) for gpu in driver.machine.gpus]


def test_an_old_driver_that_lacks_symbols_gives_all_that_it_has(tmp_path):
    described = machine("dgx1-v100")
    described.old_driver, described.driver = True, "470.82.01"
    described.gpus[0].work(5, 6)
    described.gpus[0].rows_remapped = 3
    row = gpu_rows(watched(tmp_path, described).node)[0]
    assert (row.pids, row.busy_pct, row.throttle_reasons, row.rows_remapped) == ((5, 6), 100, (), 3)
    assert (row.sm_count, row.memory_bytes) == (None, 32 * GIB)


@pytest.mark.parametrize(
    ("version", "entry_bytes"), [("535.54.03", 32), ("535.86.10", 32), ("535.104.05", 24)]
)
def test_the_longer_process_struct_of_early_535_drivers_is_read_right(tmp_path, version, entry_bytes):
    described = machine("h100x1")
    described.driver, described.process_entry_bytes = version, entry_bytes
    described.gpus[0].users = [User(pid, pid * GIB) for pid in (3, 4, 5)]
    uses = watched(tmp_path, described).node.gpus.uses
    assert {pid: use.memory_bytes for (_, pid), use in uses.items()} == {3: 3 * GIB, 4: 4 * GIB, 5: 5 * GIB}


def test_peers_are_found_with_a_pynvml_whose_p2p_constant_is_a_tuple(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import pynvml\npynvml.NVML_P2P_CAPS_INDEX_READ = (0,)\n")
    environment = StandIn(tmp_path, "rtx3090-pair").environment
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    with StandInWatch(environment | {"PYTHONPATH": search_path}) as watch:
        first, second = watch.tick().gpus
    assert {link.peer_pci for link in first.links} == {second.pci}


def test_where_only_a_mig_instance_answers_its_memory_stands_for_the_gpus(tmp_path):
    described = machine("h100x1")
    gpu = described.gpus[0]
    gpu.mig, gpu.only_instances_answer, gpu.instances = True, True, [Instance(3, 60, 40 * GIB, 5 * GIB)]
    (row,) = gpu_rows(watched(tmp_path, described).node)
    assert (row.memory_used_bytes, row.memory_bytes, row.unified_memory) == (5 * GIB, 40 * GIB, False)
    assert [(part.profile, part.memory_used_bytes) for part in row.mig_instances] == [("3g.40gb", 5 * GIB)]


def test_a_utilization_of_billions_is_unknown(tmp_path):
    described = machine("h100x1")
    described.gpus[0].busy_pct, described.gpus[0].memory_busy_pct = 2_000_000_000, 7
    (row,) = gpu_rows(watched(tmp_path, described).node)
    assert (row.busy_pct, row.memory_busy_pct) == (None, 7)
