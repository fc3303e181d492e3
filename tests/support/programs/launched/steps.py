"""What every launched job does: it reduces in step until the file `hang` exists, and then rank 1 blocks."""

import os
import time

import torch
import torch.distributed as dist


def fetch_shard():
    os.read(os.pipe()[0], 1)


def train(folder):
    with open(f"{folder}/rank-{dist.get_rank()}", "w") as file:
        file.write(str(os.getpid()))
    hang = torch.zeros(1)
    while True:
        if hang.item() and dist.get_rank() == 1:
            fetch_shard()
        hang[0] = os.path.exists(f"{folder}/hang")
        dist.all_reduce(hang)
        until_s = time.monotonic() + 0.01
        while time.monotonic() < until_s:
            pass
        time.sleep(0.03)
