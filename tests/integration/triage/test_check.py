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


NODES = {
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
