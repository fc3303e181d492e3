"""planted_causes.py mpi|gloo|nccl CASE: the last rank is late, or stands still, for a known reason."""

import gc
import os
import select
import subprocess
import sys
import time

library, planted = sys.argv[1:]
BLOCK = b"x" * 2**24


def smooth():
    return sum(range(1_500_000))


def refine_mesh():
    return sum(range(1_200_000))


def wait_for_licence():
    time.sleep(0.04)


def write_checkpoint(path):
    with open(path, "wb") as file:
        file.write(BLOCK)
        os.fsync(file.fileno())


def tidy_up():
    gc.collect()


def be_late():
    if planted == "more-work":
        refine_mesh()
    elif planted == "blocked":
        wait_for_licence()
    elif planted == "file-io":
        write_checkpoint("checkpoint")
    elif planted == "garbage-collection":
        tidy_up()
    elif planted == "stuck":
        os.mkfifo("pipe")
        write_checkpoint("pipe")
    elif planted == "compiling":
        subprocess.run(
            [sys.executable, "-c", "while True: sum(range(9999)); __import__('time').sleep(0.002)"]
        )
    elif planted == "idle-server":
        select.select([], [], [])


if library == "mpi":
    from mpi4py import MPI

    last = MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1

    def exchange():
        MPI.COMM_WORLD.Allreduce(bytearray(8), bytearray(8), MPI.BOR)

else:
    import torch
    import torch.distributed as dist

    os.environ["NCCL_HOSTID"] = os.environ["RANK"]  # lets two ranks share one GPU
    dist.init_process_group(library)
    last = dist.get_rank() == dist.get_world_size() - 1
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(8, 8).to("cuda" if library == "nccl" else "cpu")
    )

    def exchange():
        loss = model(torch.ones(8, device=model.device)).sum()
        loss.backward()
        loss.item()


garbage = [[number] for number in range(500_000 if last and planted == "garbage-collection" else 0)]
for _ in range(3):
    exchange()
print("ready", flush=True)
while True:
    smooth()
    if last:
        be_late()
    exchange()
