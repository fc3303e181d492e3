"""What is, and what is not, evidence that real processes work together."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.job_watch import JobWatch
from tests.support.mpi_installs import MPICH_5
from tests.support.process_watch import ProcessWatch
from tests.support.processes import free_port, terminate_tree

# It has what marks a GPU process of NCCL, and then does what its argument says.
WORKER = """
import ctypes, mmap, os, socket, sys, time
ctypes.CDLL(sys.argv[1])
exec(sys.argv[2])
print(flush=True)
time.sleep(300)
"""


@pytest.fixture
def start(tmp_path):
    for name in ("libnccl.so", "libcuda.so"):
        subprocess.run(["cc", "-shared", "-xc", "-o", tmp_path / name, "-"], input=b"int f;", check=True)
    with ProcessWatch() as watch:

        def start(code, below=(), **variables):
            words = [*below, sys.executable, "-c", WORKER, tmp_path / "libnccl.so", code]
            child = watch.start(words, {"LD_PRELOAD": str(tmp_path / "libcuda.so")} | variables, stdout=-1)
            child.stdout.readline()
            return child

        start.watch = watch
        yield start


def verdict(watch, *children):
    processes = watch.on_gpus(*children)
    return len({process.job for process in processes}), any(process.job_certain for process in processes)


@pytest.mark.parametrize(("name", "certain"), [("nccl-", True), ("plasma", False), ("torch_", False)])
def test_of_shared_memory_only_a_communicators_counts(name, certain, start):
    with open(path := f"/dev/shm/{name}{os.getpid():06}", "wb") as file:
        file.write(bytes(4096))
    try:
        workers = [start(f"kept = mmap.mmap(os.open('{path}', os.O_RDWR), 4096)") for _ in range(2)]
    finally:
        os.unlink(path)
    assert verdict(start.watch, *workers) == (1, certain)


def test_the_children_of_one_parent_are_an_uncertain_job_even_with_an_exported_address(start):
    assert verdict(start.watch, start(""), start("")) == (1, False)
    sweep = [start("", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500") for _ in range(2)]
    assert verdict(start.watch, *sweep) == (1, False)


def test_a_connection_joins_kin_but_not_a_server_and_its_client(start):
    address = ("127.0.0.1", free_port())
    serves = (
        f"import threading; server, kept = socket.create_server({address}), []\n"
        "threading.Thread(target=lambda: [kept.append(server.accept()) for _ in range(2)]).start()"
    )
    server = start(serves)
    shell = start(f"kept = socket.create_connection({address})", below=["sh", "-c", '"$@"; true', "-"])
    assert verdict(start.watch, server, *psutil.Process(shell.pid).children()) == (2, False)
    sibling = start(f"kept = socket.create_connection({address})")
    start.watch.on_gpus(server, sibling)
    start.watch.until(
        lambda seen: [(p.pid, p.job_certain) for p in seen] == [(server.pid, True), (sibling.pid, True)]
    )


def test_a_job_that_follows_a_probed_one_on_the_same_port_is_a_new_job():
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    with JobWatch() as watch:
        program = MPICH_5.compile("stories.c")
        script = f"TORCHELASTIC_RUN_ID=1 RANK=$PMI_RANK exec {program} absent"
        watch.processes.append(MPICH_5.start(2, "sh", "-c", script, **rendezvous, **watch.variables))
        first = watch.until(
            lambda: [job for job in watch.jobs() if job.timing.exact and len(job.ranks) == 2]
        )[0]
        terminate_tree(watch.processes[0])
        for attempt in range(2):  # and the third follows the second within one tick
            for process in watch.processes[1:]:
                terminate_tree(process)
            variables = [watch.environment | rendezvous | {"RANK": rank} for rank in "01"]
            watch.processes += (ranks := [subprocess.Popen(["sleep", "300"], env=each) for each in variables])
            pids = [rank.pid for rank in ranks]
            job = watch.until(lambda: [job for job in watch.jobs() if job.members.pids == pids])[0]  # noqa: B023
            assert (job.id, job.history.number) == (first.id, first.history.number + attempt + 1)
