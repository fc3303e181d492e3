"""`nvtop-py attach` on real jobs. They share the GPU, so each needs --force. Needs no root."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nvtop_py.collectors.kernels.file import PAUSED, read_body
from nvtop_py.collectors.probe_files import HEADER, ProbeFile
from tests.support.commands import NVTOP_PY
from tests.support.gpu_jobs import PROGRAMS, kernels_program
from tests.support.processes import eventually, free_port

pytestmark = pytest.mark.gpu

# The slowest to start come first. An NCCL job has two ranks, so these are 200 attaches.
JOBS = {"compiled": 6, "nccl": 5, "jax": 10, "eager": 12, "graph": 12, "cupy": 20, "c": 130}
AT_ONCE = 12


def body_of(path):
    file = ProbeFile(os.open(path, os.O_RDONLY), path.name, path.read_bytes()[: HEADER.size])
    with contextlib.closing(file):
        return read_body(file)


def launches_seen(path):
    return sum(device.calls for device in body_of(path).devices.values())


def attach(jobs, folder, *flags):
    words = [*NVTOP_PY, "attach", "--yes", "--interval=0.2", *flags, *(str(job.pid) for job in jobs)]
    environment = os.environ | {"NVTOP_PY_PROBE_DIR": str(folder)}
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=60)
    return " ".join((done.stdout + done.stderr).split())


@contextlib.contextmanager
def repeating(kind, folder):
    """The processes of a job that checks its own results. It must end well."""
    command = (
        [kernels_program(), "repeat"] if kind == "c" else [sys.executable, PROGRAMS / "repeating.py", kind]
    )
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables = [{"RANK": rank, **world} for rank in "01"] if kind == "nccl" else [{}]
    environment = os.environ | {"NVTOP_PY_PROBE_DIR": str(folder)}
    jobs = [
        subprocess.Popen(
            command, env=environment | own, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        for own in variables
    ]
    try:
        assert all("ready\n" in job.stdout for job in jobs), kind
        yield jobs
        for job in jobs:
            job.stdin.close()
        assert [job.wait(30) for job in jobs] == [0] * len(jobs), kind
    finally:
        for job in jobs:
            job.kill()


def attach_to(kind, parent_folder):
    """Starts a job, attaches, waits for its kernels and ends it. Gives what `attach` said."""
    folder = Path(tempfile.mkdtemp(dir=parent_folder))
    with repeating(kind, folder) as jobs:
        said = attach(jobs, folder, "--force")
        files = list(folder.glob("cuda-*"))
        assert said.count("attached to") == len(files) == len(jobs), (kind, said)
        eventually(lambda: all(launches_seen(path) > 10 for path in files), timeout_s=10)
    return said


@pytest.mark.parametrize("kind", JOBS)
def test_only_a_job_with_a_communicator_is_warned_of_nccl(kind, tmp_path):
    said = attach_to(kind, tmp_path)
    assert ("NCCL communicator" in said, "NVSHMEM" in said, "does not say" in said) == (
        kind == "nccl",
        False,
        False,
    )


@pytest.mark.parametrize("kind", ["c", "graph"])
def test_an_unwatched_probe_pauses_and_is_woken_without_force(kind, tmp_path):
    with repeating(kind, tmp_path) as jobs:
        assert "attached to" in attach(jobs, tmp_path, "--force")
        (path,) = tmp_path.glob("cuda-*")
        eventually(lambda: body_of(path).state == PAUSED, timeout_s=20)
        paused_at = launches_seen(path)
        time.sleep(0.5)
        assert launches_seen(path) == paused_at > 0
        assert "attached to" in attach(jobs, tmp_path)
        eventually(lambda: launches_seen(path) > paused_at + 10, timeout_s=5)


def test_a_process_inside_one_long_kernel_is_not_attached_without_force(tmp_path):
    environment = os.environ | {"NVTOP_PY_PROBE_DIR": str(tmp_path)}
    with subprocess.Popen([kernels_program(), "long"], env=environment) as job:
        time.sleep(2.5)
        said = attach([job], tmp_path)
        job.kill()
    assert ("was not idle once" in said, "add --force" in said) == (True, True), said


@pytest.mark.timeout(600)
def test_200_attaches_show_kernels_and_change_no_result(tmp_path):
    kernels_program()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        jobs = [pool.submit(attach_to, kind, tmp_path) for kind, count in JOBS.items() for _ in range(count)]
    assert [repr(job.exception()) for job in jobs if job.exception()] == []
    assert sum(job.result().count("attached to") for job in jobs) == 200
