"""The prolog of docs/triage.md under a real Slurm."""

import re
import shlex
import sys

from tests.support import namespace_lab
from tests.support.namespace_lab import SHARED, Lab
from tests.support.paths import ROOT
from tests.support.processes import eventually
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import GPU_IS_LOST, machine

PAGE = ROOT / "docs" / "triage.md"


def test_the_documented_prolog_drains_a_node_with_a_lost_gpu_but_not_one_with_a_warning(
    tmp_path, monkeypatch
):
    warned, broken = machine("a100x4"), machine("a100x4")
    warned.gpus[0].remap_pending, broken.gpus[0].status = 1, GPU_IS_LOST
    for host, node in (("node1", warned), ("node2", broken)):
        variables = StandIn(tmp_path, node).variables.items()
        (tmp_path / f"{host}.env").write_text(
            "export " + shlex.join(f"{name}={value}" for name, value in variables)
        )
    documented = re.search(r"#!/bin/sh\n(exec .*)", PAGE.read_text())[1]
    command = documented.replace("/opt/nvtop-py/bin/nvtop-py", f"{sys.executable} -m nvtop_py")
    prolog = tmp_path / "prolog"
    prolog.write_text(f"#!/bin/sh\n. {SHARED}/$SLURMD_NODENAME.env\n{command.replace('/var/log', SHARED)}\n")
    prolog.chmod(0o755)
    monkeypatch.setattr(namespace_lab, "_SLURM", f"{namespace_lab._SLURM}Prolog={SHARED}/prolog\n")
    with Lab(tmp_path) as lab:
        lab.start_slurm()
        assert lab.run("login", "srun", "-w", "node1", "--mem=10", "hostname").stdout == "node1\n"
        lab.start("login", "srun", "-w", "node2", "--mem=10", "true")
        eventually(lambda: lab.run("login", "sinfo", "-h", "-t", "drain", "-o", "%N").stdout == "node2\n")
    verdicts = re.findall(r"(?m)^[A-Z]+ node\d", (tmp_path / "nvtop-py-check.log").read_text())
    assert verdicts == ["WARNING node1", "CRITICAL node2"]
