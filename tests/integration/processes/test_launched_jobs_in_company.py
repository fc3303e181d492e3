"""Launched jobs under `run`, beside each other, and on GPUs."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import NVTOP_PY, status_json
from tests.support.launched_jobs import launched, one_job
from tests.support.live_findings import live_findings
from tests.support.processes import eventually, terminate_tree
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import machine

SERVER = """
import ctypes, multiprocessing, os, setproctitle, time
def worker(rank):
    ctypes.CDLL("./libnccl.so"), ctypes.CDLL("./libcuda.so")
    setproctitle.setproctitle(f"VLLM::Worker_TP{rank}")
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)
if __name__ == "__main__":
    for rank in range(2):
        multiprocessing.get_context("spawn").Process(target=worker, args=(rank,)).start()
"""
RUN = [*NVTOP_PY, "run", "--no-ui", "--stall=3", "--"]


@pytest.mark.parametrize("way", ["spawn", "vllm", "lightning"])
def test_under_run_it_is_one_job_too(way, tmp_path):
    """Lightning imports mpi4py, so the MPI probe also sees a world of one in each of its ranks."""
    with launched(way, tmp_path, under=RUN) as pids, live_findings() as live:
        job = one_job(live, pids, way)
        (tmp_path / "hang").touch()
        eventually(lambda: "in fetch_shard" in (tmp_path / "output").read_text(), timeout_s=120)
        live.until(
            lambda: [each.members.id for each in live.session.snapshot.ranks.running()] in ([], [job.id])
        )
    assert f"job {job.id}" in (tmp_path / "output").read_text()


def test_two_jobs_side_by_side_stay_two(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    with (
        launched("spawn", tmp_path / "a") as first,
        launched("spawn", tmp_path / "b") as second,
        live_findings() as live,
    ):
        assert one_job(live, first, "spawn").id != one_job(live, second, "spawn").id


def test_idle_links_under_a_servers_spawned_workers_are_blamed_on_its_setting(tmp_path):
    """They meet nowhere, and their titles have overwritten the setting."""
    pytest.importorskip("setproctitle")
    for name in ("libnccl.so", "libcuda.so"):
        subprocess.run(["cc", "-shared", "-xc", "-o", tmp_path / name, "-"], input=b"int f;", check=True)
    (tmp_path / "serve.py").write_text(SERVER)
    driver = StandIn(tmp_path, machine("dgx-h100"))
    environment = os.environ | {"NCCL_P2P_DISABLE": "1"}
    server = subprocess.Popen([sys.executable, "serve.py"], env=environment, cwd=tmp_path, stdout=-1)
    try:
        with driver.changing() as described:
            for gpu in described.gpus[:2]:
                gpu.work(int(server.stdout.readline()))
        status = status_json("--window=12", env=driver.environment)
    finally:
        terminate_tree(server)
    (finding,) = (finding for finding in status["findings"] if finding["id"] == "nvlink-unused")
    assert (finding["severity"], finding["gpus"]) == ("warning", [0, 1])
    assert "NCCL_P2P_DISABLE=1" in finding["summary"] and f"pid {server.pid}" in finding["evidence"]
