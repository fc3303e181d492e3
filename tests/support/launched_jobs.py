"""Real PyTorch jobs on the CPU, started by the launchers that people use. None can reach a network."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.support.paths import PROGRAMS
from tests.support.processes import eventually
from tests.support.requirements import program, require_root, require_torch

JOB = PROGRAMS / "launched/job.py"
PORT = "29611"  # each job has a network namespace of its own
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
    f"--master-port={PORT}",
]
# The package that each way needs, and the words between python and the script.
WAYS = {
    "spawn": ("torch", []),
    "file": ("torch", []),
    "vllm": ("setproctitle", []),
    "sglang": ("setproctitle", []),
    "renamed": ("setproctitle", TORCHRUN),
    "lightning": ("lightning", []),
    "ray": ("ray", []),
    "accelerate": (
        "accelerate",
        [
            "-m",
            "accelerate.commands.launch",
            "--multi_gpu",
            "--main_process_ip=127.0.0.1",
            "--num_processes=2",
            f"--main_process_port={PORT}",
        ],
    ),
    "deepspeed": (
        "deepspeed",
        [
            "-m",
            "deepspeed.launcher.runner",
            "--num_gpus=2",
            "--master_addr=127.0.0.1",
            f"--master_port={PORT}",
        ],
    ),
}
UNNUMBERED = ("spawn", "file", "ray")
SHOWN_NAMES = {
    "vllm": "VLLM::Worker",
    "sglang": "sglang::scheduler",
    "renamed": "trainer",
    "ray": "ray::RayTrainWorker",
}
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray to the loopback address
    "DS_ACCELERATOR": "cpu",
}


@contextmanager
def launched(way, folder, under=(), **variables):
    """Gives the pids of ranks 0 and 1 once they train. `under` is a command to start the launcher with."""
    package, launcher = WAYS[way]
    require_torch()
    require_root()
    if not find_spec(package):
        pytest.skip(f"needs: pip install {package}")
    alone = ["unshare", "--net", "sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "-"]
    python = ["env", f"PYTHONPATH={JOB.parent}", sys.executable]
    words = [*under, *alone, *python, *launcher, JOB, way, folder, PORT]
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as short, (folder / "output").open("w") as output:
        environment = os.environ | OFFLINE | {"RAY_TMPDIR": short, "HOME": str(folder)} | variables
        job = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            files = [Path(folder, f"rank-{rank}") for rank in (0, 1)]

            def started():
                assert job.poll() is None, (folder / "output").read_text()[-3000:]
                return all(file.exists() and file.read_text() for file in files)

            eventually(started, timeout_s=300, pause_s=0.2)
            yield [int(file.read_text()) for file in files]
        finally:
            for process in (
                [*psutil.Process(job.pid).children(recursive=True), job] if job.poll() is None else ()
            ):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            job.wait()


def one_job(live, pids, way):
    job = live.until(lambda: (job := live.job_of(pids[0])) and len(job.ranks) > 1 and job)
    listed = live.session.snapshot.ordered[0].processes.layout.processes
    assert sorted(process.pid for process in listed if process.job == job.id) == sorted(pids)
    assert (job.size, job.program, job.numbered) == (2, SHOWN_NAMES.get(way, "job.py"), way not in UNNUMBERED)
    assert job.members.pids == (sorted(pids) if way in UNNUMBERED else pids)
    return job
