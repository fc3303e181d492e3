"""`status --check`, from the stand-in driver to the exit status."""

import json
import shlex
import subprocess

import pytest

from nvtop_py.reports.check import check
from tests.support.commands import NVTOP_PY
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import (
    DRIVER_NOT_LOADED,
    GPU_IS_LOST,
    INACTIVE,
    VERSION_MISMATCH,
    Machine,
    machine,
)


def run_check(*flags, environment=None):
    command = [*NVTOP_PY, "status", "--check", "--window", "0.2", *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def changed(name="dgx-h100", gpu=3, **properties):
    node = machine(name)
    vars(node.gpus[gpu]).update(properties)
    return node


def with_a_link_down():
    node = machine("dgx-h100")
    node.gpus[1].links[3].state = INACTIVE
    return node


def with_a_poor_job():
    node = machine("dgx-h100")
    for gpu in node.gpus:
        gpu.work(1, sm_active_pct=1)
    return node


def under_load(first=None, **of_all):
    node = machine("dgx-h100")
    for gpu in node.gpus:
        gpu.work(1)
        vars(gpu).update(of_all)
    vars(node.gpus[0]).update(first or {})
    return node


def with_no_link_up():
    node = machine("dgx-a100")
    for link in (link for gpu in node.gpus for link in gpu.links):
        link.state = INACTIVE
    return node


NODES = {
    "a reset is due": (lambda: changed(recovery_action=1), 2, "GPU 3 reports that it needs a reset"),
    "a reboot is due": (lambda: changed(recovery_action=2), 2, "needs a reboot"),
    "a drain and a reset are due": (lambda: changed(recovery_action=4), 2, "needs a reset"),
    "peers must be drained": (lambda: changed(recovery_action=3), 1, "traffic to its peers must stop"),
    "an action of a later driver": (lambda: changed(recovery_action=12), 1, "recovery action 12"),
    "a driver without recovery actions": (lambda: changed(recovery_action=None), 0, "8 GPUs"),
    "unrepairable memory": (lambda: changed(unrepairable_memory=True), 2, "cannot be repaired"),
    "too many SRAM errors": (lambda: changed(sram_threshold_exceeded=True), 2, "SRAM"),
    "a TPC repair pending": (lambda: changed(tpc_repair_pending=True), 1, "repair of the chip"),
    "a corrupt InfoROM": (lambda: changed(inforom_status=14), 1, "InfoROM"),
    "an uncorrectable error before": (lambda: changed(ecc_uncorrected=2), 1, "GPU 3 had uncorrectable"),
    "no page left to retire": (lambda: changed("dgx1-v100", rows_remapped=63), 2, "63 retired"),
    "as many rows remapped": (lambda: changed(rows_remapped=63), 0, "8 GPUs"),
    "too many rows remapped": (lambda: changed(rows_remapped=512), 1, "512 remapped"),
    "a hot chip": (lambda: changed(temperature_c=88), 1, "reports a temperature above"),
    "hot memory": (lambda: changed(memory_temperature_c=96), 1, "a memory temperature above"),
    "power that cannot be read": (lambda: changed(power_status=999), 1, "in place of its power"),
    "no peer access": (lambda: changed(p2p_status=5), 1, "GPU 3 reports no peer access"),
    "no peer access without a bridge": (lambda: changed("a6000-pair-plus-one", 2, p2p_status=5), 0, "3 GPUs"),
    "a board with no link up": (with_no_link_up, 1, "No NVLink is up on any of 8 GPUs"),
    "one slow clock": (lambda: under_load({"sm_clock_mhz": 345}), 1, "gpu-slow-clock"),
    "clocks locked alike": (lambda: under_load(sm_clock_mhz=345, throttle_bits=2), 0, "8 GPUs"),
    "healthy": (lambda: machine("dgx-h100"), 0, "8 GPUs (NVIDIA H100 80GB HBM3), 144 NVLinks up"),
    "bridged, with unwired links": (lambda: machine("h100-pcie-bridged"), 0, "24 NVLinks up"),
    "a job that wastes it": (with_a_poor_job, 0, "8 GPUs"),
    "no GPU": (lambda: Machine([], init_status=DRIVER_NOT_LOADED), 0, "no NVIDIA GPU"),
    "a repair pending": (lambda: changed(remap_pending=1), 1, "gpu-errors"),
    "a link down": (with_a_link_down, 2, "nvlink-down"),
    "Fabric Manager not started": (lambda: changed(fabric_state=1), 2, "fabric-down"),
    "a degraded fabric": (lambda: changed("b200", fabric_health=1), 1, "fabric-degraded"),
    "a GPU lost": (lambda: changed(status=GPU_IS_LOST), 2, "gpu-lost"),
    "GPUs with no driver": (
        lambda: Machine([], init_status=DRIVER_NOT_LOADED, driverless=4),
        2,
        "no working driver",
    ),
    "driver updated": (lambda: Machine(machine("h100x1").gpus, init_status=VERSION_MISMATCH), 2, "mismatch"),
    "a driver that is slow to start": (lambda: Machine(machine("h100x1").gpus, init_s=20), 3, "not answered"),
    "every GPU hidden": (lambda: Machine([], hidden=8), 3, "none is visible"),
}


@pytest.mark.parametrize("case", NODES)
def test_the_status_is_that_of_a_monitoring_plugin(tmp_path, case):
    node, status, said = NODES[case]
    done = run_check(environment=StandIn(tmp_path, node()).environment)
    assert done.stdout.split()[0] == ("OK", "WARNING", "CRITICAL", "UNKNOWN")[status]
    assert (done.returncode, said in done.stdout) == (status, True), done.stdout


@pytest.mark.parametrize(
    ("case", "status"), [("a repair pending", 0), ("every GPU hidden", 0), ("a GPU lost", 2)]
)
def test_with_fail_on_critical_anything_less_exits_0(tmp_path, case, status):
    environment = StandIn(tmp_path, NODES[case][0]()).environment
    assert run_check("--fail-on", "critical", environment=environment).returncode == status


@pytest.mark.parametrize(("fail_on", "status"), [(None, 3), ("critical", 0)])
def test_a_failure_of_our_own_never_drains_a_node(capsys, fail_on, status):
    def look():
        raise OSError("no more descriptors")

    assert check(look, as_json=False, fail_on=fail_on) == status
    assert capsys.readouterr().err == "nvtop-py: could not tell: OSError: no more descriptors\n"


def test_a_mistyped_flag_does_not_read_as_critical():
    assert run_check("--fail-on", "critcal").returncode == 3


def reaching(tmp_path, nodes):
    """Flags that give each host name a stand-in driver of its own. A host without a machine is down."""
    for host, node in nodes.items():
        variables = (
            [f"{name}={value}" for name, value in StandIn(tmp_path, node).variables.items()] if node else []
        )
        script = (
            f'exec env {shlex.join(variables)} "$@"'
            if node
            else "echo ssh: connect to host n3 port 22: No route to host >&2; exit 255"
        )
        (tmp_path / f"{host}.sh").write_text(script)
    return "-H", ",".join(nodes), "--via", f"sh {tmp_path}/{{host}}.sh"


def test_nodes_that_differ_from_their_peers_are_pointed_out(tmp_path):
    older, fewer = machine("a100x4"), machine("dgx-a100")
    older.driver, fewer.gpus = "550.54.15", fewer.gpus[:3]
    for gpu in fewer.gpus:
        gpu.links = machine("dgx-a100").gpus[0].links
    nodes = {
        "n1": machine("a100x4"),
        "n2": older,
        "n3": changed("a100x4", 2, power_limit_w=250, pcie_width=8),
        "n4": fewer,
        "n5": machine("a100x4"),
    }
    done = run_check("--json", *reaching(tmp_path, nodes))
    assert done.returncode == 1
    assert {
        node["host"]: (node["verdict"], node["differences"]) for node in json.loads(done.stdout)["nodes"]
    } == {
        "n1": ("ok", []),
        "n2": ("warning", ["driver 550.54.15, against 580.65.06 on 4 peers"]),
        "n3": (
            "warning",
            [
                "power limit 250 W on GPU 2, against 400 W on 4 peers",
                "PCIe width x8 on GPU 2, against x16 on 4 peers",
            ],
        ),
        "n4": ("warning", ["GPU count 3, against 4 on 4 peers"]),
        "n5": ("ok", []),
    }


def test_an_unreachable_node_is_unknown_and_the_others_are_still_judged(tmp_path):
    done = run_check(*reaching(tmp_path, {"n1": "h100x1", "n2": "h100x1", "n3": None}))
    first, down, fine = filter(None, done.stdout.splitlines())
    assert (done.returncode, first) == (3, "UNKNOWN 3 nodes: 1 unknown, 2 ok")
    assert (
        down.startswith("UNKNOWN n3:") and "No route to host" in down and fine.startswith("OK n[1-2]: 1 GPU")
    )


def test_a_reader_that_has_gone_costs_no_message_and_not_the_verdict(tmp_path):
    command = [*NVTOP_PY, "status", "--check", "--window", "0.2"]
    environment = StandIn(tmp_path, with_a_link_down()).environment
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 2)
