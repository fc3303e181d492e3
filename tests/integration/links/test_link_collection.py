"""NVLink as the collector reads it from each generation, through the real pynvml."""

import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support.requirements import capture
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import (
    ACTIVE,
    ASLEEP,
    INACTIVE,
    RAW_IDLE_BYTES_PER_S,
    RAW_PER_PAYLOAD,
    TRAFFIC_DISABLED,
    machine,
    planted_rates,
    with_traffic,
)
from tests.support.standin_watch import StandInWatch


def changed(name, **properties):
    changed = machine(name)
    for gpu in changed.gpus:
        vars(gpu).update(properties)
    return changed


def states(watch):
    links = watch.node.links
    return [links.states[links.span(gpu)] for gpu in range(len(watch.gpus))]


def first_states(tmp_path, described):
    with StandInWatch(StandIn(tmp_path, described).environment) as watch:
        return states(watch.tick())


def planted(described):
    return np.array(
        [
            planted_rates(index, number) if link.state == ACTIVE else (np.nan, np.nan)
            for index, gpu in enumerate(described.gpus)
            for number, link in enumerate(gpu.links)
        ]
    )


@pytest.mark.parametrize(
    ("name", "first_gpu", "counter", "capacity_gb_per_s", "version", "peer", "sms"),
    [
        ("dgx-a100", "u" * 12, "payload", 25, "3.0", "switch", 108),
        ("a100x4", "u" * 12, "payload", 25, "3.0", "gpu", 108),
        ("dgx-h100", "u" * 18, "payload", 25, "4.0", "switch", 132),
        ("h800", "u" * 8 + "n" * 10, "payload", 25, "4.0", "switch", 132),
        ("h100-pcie-bridged", "uuuunn" * 3, "payload", 25, "4.0", "gpu", 114),
        ("b200", "u" * 18, "raw", 50, "5.0", "switch", 148),
        ("gb200", "u" * 18, "raw", 50, "5.0", "switch", 148),
        ("a6000-pair-plus-one", "uuuu", "payload", 14.062, "3.1", "gpu", 84),
        ("rtx3090-pair", "uuuu", "raw", 14.062, "3.1", "gpu", 82),
    ],
)
def test_every_generation_gives_each_links_rate_within_one_per_cent(
    tmp_path, name, first_gpu, counter, capacity_gb_per_s, version, peer, sms
):
    driver = StandIn(tmp_path, with_traffic(machine(name)))
    with StandInWatch(driver.environment) as watch:
        watch.tick().tick(0.4)
    gpu, link = watch.gpus[0], watch.gpus[0].links[0]
    assert (states(watch)[0], gpu.link_counter, gpu.sm_count) == (first_gpu, counter, sms)
    assert (link.capacity_bytes_per_s, link.version, link.peer_kind) == (
        capacity_gb_per_s * 1e9,
        version,
        peer,
    )
    assert "d" not in watch.node.links.states
    payload = planted(driver.machine)
    raw = payload * RAW_PER_PAYLOAD + RAW_IDLE_BYTES_PER_S
    np.testing.assert_allclose(
        watch.node.links.rates.latest(), raw if counter == "raw" else payload, rtol=0.01
    )
    np.testing.assert_allclose(watch.node.links.raw_rates, raw, rtol=0.01)


def test_a_v100_has_links_and_peers_but_no_counter(tmp_path):
    with StandInWatch(StandIn(tmp_path, with_traffic(machine("dgx1-v100"))).environment) as watch:
        watch.tick().tick()
    gpu, index = watch.gpus[0], {gpu.pci: gpu.index for gpu in watch.gpus}
    assert [index[link.peer_pci] for link in gpu.links] == [1, 2, 3, 3, 4, 4]
    assert (gpu.link_counter, gpu.links[0].capacity_bytes_per_s) == ("none", 25e9)
    assert "no traffic counter" in gpu.link_note
    assert np.isnan(watch.node.links.rates.latest()).all()


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("dgx1-v100", "topo_dgx1_v100"),
        ("a100x4", "topo_a100x4_direct"),
        ("a6000-pair-plus-one", "topo_a6000_pair_plus_one"),
        ("h100-pcie-bridged", "topo_h100pcie_bridge"),
    ],
)
def test_the_stand_ins_direct_links_are_those_of_real_machines(name, topology):
    gpus = machine(name).gpus
    rows = re.findall(r"^GPU\d+\s+(.*)", capture(f"{topology}.txt").read_text(), re.MULTILINE)
    real = [[int(cell[2:]) if cell[:2] == "NV" else 0 for cell in row.split()[: len(gpus)]] for row in rows]
    assert [[sum(link.peer_bus == peer.bus for link in gpu.links) for peer in gpus] for gpu in gpus] == real


def test_a_gpu_without_links_says_so_although_gpm_answers_zero_for_them(tmp_path):
    with StandInWatch(StandIn(tmp_path, changed("h100x1", link_count=None)).environment) as watch:
        (gpu,) = watch.tick().tick().gpus
    assert (gpu.links, gpu.link_counter, gpu.link_note) == ((), "none", "this GPU has no NVLink")


def test_a_link_count_that_leaves_out_the_gaps_loses_no_link(tmp_path):
    assert first_states(tmp_path, changed("h100-pcie-bridged", link_count=12)) == ["uuuunnuuuunnuuuu"] * 2


def test_rates_that_only_gpm_gives_arrive_as_counters(tmp_path):
    driver = StandIn(tmp_path, with_traffic(changed("gb200", port_fields=False)))
    with StandInWatch(driver.environment) as watch:
        watch.tick().tick(1).tick(1)
    assert watch.gpus[0].link_counter == "payload"
    np.testing.assert_allclose(watch.node.links.rates.mean(), planted(driver.machine), rtol=0.02)


def test_blackwell_payload_fields_are_passed_over_until_they_move(tmp_path):
    described = changed("b200", payload_fields=True)
    for gpu in described.gpus:
        gpu.links[0].raw_bytes = [1e12, 1e12]
    driver = StandIn(tmp_path, described)
    with StandInWatch(driver.environment) as watch:
        assert watch.tick().tick().gpus[0].link_counter == "raw"
        with driver.changing():
            with_traffic(described)
        watch.tick().tick(0.4)
    assert watch.gpus[0].link_counter == "payload"
    np.testing.assert_allclose(watch.node.links.rates.latest(), planted(described), rtol=0.01)


@pytest.mark.parametrize("quirk", ["echo_total", "total_only"])
def test_a_driver_that_only_knows_the_total_gives_the_total_and_no_link(tmp_path, quirk):
    driver = StandIn(tmp_path, changed("dgx-a100", **{quirk: True}))
    with StandInWatch(driver.environment) as watch:
        watch.tick().tick()
        with driver.changing() as described:
            with_traffic(described)
        watch.tick().tick().tick(0.4)
    links = watch.node.links
    assert watch.gpus[0].link_counter == "total"
    assert "total" in watch.gpus[0].link_note
    np.testing.assert_allclose(links.gpu_rates.latest()[0], planted(described)[:12].sum(0), rtol=0.01)
    assert np.nansum(links.totals()) == 0
    assert not np.nansum(links.peaks)


@pytest.mark.parametrize("rates", [[0] * 4, [5e9] * 4, [5e9, 0, 0, 0], [5e9, 5e9, 0, 0]])
def test_idle_even_or_lone_traffic_is_not_taken_for_an_echo_of_the_total(tmp_path, rates):
    described = machine("a6000-pair-plus-one")
    for link, rate in zip(described.gpus[0].links, rates, strict=True):
        link.tx_bytes_per_s = link.rx_bytes_per_s = rate
    with StandInWatch(StandIn(tmp_path, described).environment) as watch:
        assert [watch.tick().gpus[0].link_counter for _ in range(3)] == ["payload"] * 3


@pytest.mark.parametrize("bits", [32, 64])
def test_a_counter_that_wraps_keeps_its_rate(tmp_path, bits):
    driver = StandIn(tmp_path, changed("a6000-pair-plus-one", counter_bits=bits))
    top_bytes = 2.0**bits * 1024
    with driver.changing() as described:
        link = described.gpus[0].links[0]
        link.bytes = [top_bytes - 2**31, 0]
    with StandInWatch(driver.environment) as watch:
        watch.tick().tick()
        with driver.changing():
            link.tx_bytes_per_s = 1e10
        rates = [watch.tick().node.links.rates.latest()[0, 0] for _ in range(4)]
    assert rates[0] > 0
    assert rates[1:] == pytest.approx([1e10] * 3, rel=0.01)


@pytest.mark.parametrize("bits", [32, 64])
def test_a_counter_that_is_reset_gives_one_unknown_interval(tmp_path, bits):
    described = with_traffic(changed("a6000-pair-plus-one", counter_bits=bits))
    link = described.gpus[0].links[0]
    link.bytes = [1e12, 1e12]
    driver = StandIn(tmp_path, described)
    with StandInWatch(driver.environment) as watch:
        watch.tick().tick()
        with driver.changing():
            link.bytes = [0, 0]
        rates = [watch.tick().node.links.rates.latest()[0, 0] for _ in range(2)]
    assert rates == pytest.approx([np.nan, 1e9], rel=0.01, nan_ok=True)


def test_links_sleep_wake_and_fail_while_watched(tmp_path):
    driver = StandIn(tmp_path, "h100-pcie-bridged")
    seen = []
    with StandInWatch(driver.environment) as watch:
        watch.tick().tick()
        for state in (ASLEEP, ACTIVE, INACTIVE, TRAFFIC_DISABLED):
            with driver.changing() as described:
                for link in described.gpus[0].links[:4]:
                    link.state = state
            seen.append(states(watch.tick(0, tables=False))[0][:7])
    assert seen == ["ssssnnu", "uuuunnu", "ddddnnu", "uuuunnu"]
    assert watch.gpus[0].link_note == "the driver has disabled traffic on links 0-3"


@pytest.mark.parametrize(
    ("name", "cut", "down"),
    [
        ("dgx-a100", [(1, 3)], None),
        ("dgx-h100", [(gpu, 5) for gpu in range(8)], None),
        ("dgx-h100", [(2, link) for link in range(18)], None),
        ("h800", [(4, 7)], None),
        ("a100x4", [(0, 0), (1, 0)], None),
        ("gh200x4", [(0, 3), (1, 3)], None),
        ("dgx1-v100", [(0, 0), (1, 0)], None),
        ("h100-pcie-bridged", [(0, 7), (1, 7)], None),
        ("a6000-pair-plus-one", [(0, 2), (1, 2)], None),
        ("h100-pcie-bridged", [(gpu, link) for gpu in (0, 1) for link in range(6, 10)], []),  # two bridges
        ("a100-pcie-no-bridge", [], []),
    ],
)
def test_a_link_that_failed_before_we_started_is_down_and_no_other(tmp_path, name, cut, down):
    described = machine(name)
    for gpu, link in cut:
        described.gpus[gpu].links[link].state = INACTIVE
    found = first_states(tmp_path, described)
    found = [(gpu, link) for gpu, own in enumerate(found) for link, state in enumerate(own) if state == "d"]
    assert found == (cut if down is None else down)


@pytest.mark.parametrize(("name", "kept"), [("dgx1-v100", 4), ("a100x4", 2), ("a100x4", 1)])
def test_a_virtual_machine_with_part_of_a_board_has_no_link_down(tmp_path, name, kept):
    described = machine(name)
    described.gpus = described.gpus[:kept]
    for link in (link for gpu in described.gpus for link in gpu.links):
        link.state = ACTIVE if link.peer_bus <= described.gpus[-1].bus else INACTIVE
    assert set("".join(first_states(tmp_path, described))) == ({"u", "n"} if kept > 1 else {"n"})


@pytest.mark.parametrize("while_watched", [False, True])
def test_links_to_a_gpu_in_mig_mode_are_unwired_at_both_ends(tmp_path, while_watched):
    driver = StandIn(tmp_path, "a100x4")
    with StandInWatch(driver.environment) as watch:
        if while_watched:
            watch.tick()
        with driver.changing() as described:
            described.gpus[3].mig = True
            for link in [
                *described.gpus[3].links,
                *(link for gpu in described.gpus for link in gpu.links[8:]),
            ]:
                link.state = INACTIVE
        assert states(watch.tick()) == ["u" * 8 + "nnnn"] * 3 + ["n" * 12]
    assert "MIG" in watch.gpus[3].link_note


def test_links_that_wait_for_fabric_manager_are_measured_once_it_runs(tmp_path):
    described = with_traffic(changed("dgx-h100", fabric_state=2))
    links = [link for gpu in described.gpus for link in gpu.links]
    for link in links:
        link.state = INACTIVE
    driver = StandIn(tmp_path, described)
    with StandInWatch(driver.environment) as watch:
        assert (watch.tick().gpus[0].fabric, states(watch)[0]) == ("in progress", "n" * 18)
        with driver.changing():
            for link in links:
                link.state = ACTIVE
            described.gpus[0].fabric_state = described.gpus[1].fabric_state = 3
            described.gpus[1].fabric_status = 999
        watch.tick().tick(0.4)
    assert [gpu.fabric for gpu in watch.gpus[:2]] == ["done", "failed"]
    np.testing.assert_allclose(watch.node.links.rates.latest(), planted(described), rtol=0.01)


@pytest.mark.parametrize(
    ("name", "properties", "expected"),
    [
        ("dgx-a100", {}, [3, 5, 7, 11]),
        ("dgx-h100", {}, [3, 5, 7, -1]),
        ("b200", {}, [-1, 5, 7, 11]),
        ("dgx-h100", {"error_counters": 0}, [-1] * 4),
    ],
)
def test_link_errors_come_from_whichever_counters_the_generation_has(tmp_path, name, properties, expected):
    described = changed(name, **properties)
    described.gpus[0].links[1].errors = [3, 5, 7, 11]
    with StandInWatch(StandIn(tmp_path, described).environment) as watch:
        errors = watch.tick().sample.gpus.link_errors
    assert list(errors[:8]) == [min(count, 0) for count in expected] + expected


@pytest.mark.parametrize("field", [209, 210])
def test_blackwells_remote_and_general_receive_errors_are_counted(tmp_path, field):
    described = changed("gb200", other_error_field=field)
    described.gpus[0].links[0].errors = [0, 0, 0, 11]
    with StandInWatch(StandIn(tmp_path, described).environment) as watch:
        assert list(watch.tick().sample.gpus.link_errors[:4]) == [-1, 0, 0, 11]


def first_gpus(tmp_path, described):
    with StandInWatch(StandIn(tmp_path, described).environment) as watch:
        return watch.tick().gpus


@pytest.mark.parametrize(("name", "version"), [("a100x4", "3.0"), ("gh200x4", "4.0"), ("dgx1-v100", "2.0")])
def test_a_driver_before_565_numbers_link_versions_differently(tmp_path, name, version):
    described = machine(name)
    described.driver = "550.54.15"
    assert first_gpus(tmp_path, described)[0].links[0].version == version


@pytest.mark.parametrize("driver", ["525.85.12", "580.65.06"])
def test_the_fabrics_state_is_read_with_old_and_new_drivers(tmp_path, driver):
    described = machine("dgx-h100")
    described.driver = driver
    for gpu, (state, status) in zip(described.gpus, [(0, 0), (1, 0), (2, 0), (3, 999)], strict=False):
        gpu.fabric_state, gpu.fabric_status = state, status
    found = [gpu.fabric for gpu in first_gpus(tmp_path, described)]
    assert found == [None, "not started", "in progress", "failed", *["done"] * 4]


def test_the_fabrics_health_mask_is_read_as_the_header_lays_it_out(tmp_path):
    masks = {
        0x000: (),
        0x1AA: (),
        0x001: ("bandwidth is degraded",),
        0x196: ("a route is being recovered", "a route is unhealthy"),
        0x56A: ("it is recovering from an access timeout", "it is misconfigured (too few NVLinks)"),
        0x451AA: (),
        0x0A1AA: ("it is assigned to no partition", "it has lost contact with the global Fabric Manager"),
        0x851AA: ("its access to the fabric is limited",),
    }
    described = machine("b200")
    for gpu, mask in zip(described.gpus, masks, strict=False):
        gpu.fabric_health = mask
    assert [gpu.fabric_faults for gpu in first_gpus(tmp_path, described)] == list(masks.values())


@pytest.mark.parametrize(
    ("name", "mode", "words"), [("gb200", 0, None), ("gb200", 0x45, "8 links"), ("gh200x4", 3, "half")]
)
def test_a_reduced_bandwidth_mode_is_read(tmp_path, name, mode, words):
    assert first_gpus(tmp_path, changed(name, bandwidth_mode=mode))[0].link_bandwidth_mode == words


COUNT_BATCHES = """
import ctypes, time
from nvtop_py.collectors.gpu.source import GpuSource
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.source import Moment
source = GpuSource(Options())
source.read(Moment(0, 0, True, None))
calls = (ctypes.c_uint * 8).in_dll(ctypes.CDLL("libnvidia-ml.so.1"), "standin_field_calls")
before = list(calls)
for tick in range(10):
    source.read(Moment(0, 0, tick % 5 == 0, None))
print(*(now - then for now, then in zip(calls, before)))
"""


def test_each_gpu_takes_one_batched_field_call_a_tick(tmp_path):
    environment = StandIn(tmp_path, "dgx-h100").environment
    assert (
        subprocess.check_output([sys.executable, "-c", COUNT_BATCHES], env=environment).split() == [b"10"] * 8
    )
