"""Idle links as a container sees them, where the driver's pids are the host's or are left out."""

import json

import pytest

from tests.support.commands import nvtop_py
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import machine

NO_SUCH_PID = 2**22 + 1  # past the kernel's limit


@pytest.mark.parametrize("pids_listed", [True, False])
def test_busy_gpus_with_no_visible_process_get_the_finding(tmp_path, pids_listed):
    node = machine("dgx-h100")
    for number, gpu in enumerate(node.gpus[2:4]):
        gpu.work(NO_SUCH_PID + number)
        gpu.users *= pids_listed
        gpu.pcie_tx_bytes_per_s = gpu.pcie_rx_bytes_per_s = 9e9
    done = nvtop_py("status", "--json", "--window", "11", env=StandIn(tmp_path, node).environment)
    found = [(f["id"], f["severity"], f["gpus"]) for f in json.loads(done.stdout)["findings"]]
    assert found == [("nvlink-unused", "warning", [2, 3])]
