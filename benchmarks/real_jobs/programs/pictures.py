"""A small convolutional network on gloo. usage: pictures.py STORY UNIX_TIME_TO_END

`slows`: from halfway, rank 0 checks each batch.
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import nvtop_py

STORY, END_S = sys.argv[1], float(sys.argv[2])


def check_batch(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        {str(number) for number in range(1000)}


dist.init_process_group("gloo")
layers = (nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.Adam(model.parameters())
stop, steps, began_s, extra_s = torch.zeros(1), 0, time.time(), 0
while not stop.item():
    nn.functional.cross_entropy(model(torch.randn(32, 3, 40, 40)), torch.randint(32, (32,))).backward()
    optimizer.step()
    optimizer.zero_grad()
    steps += 1
    if dist.get_rank() == 0:
        if STORY == "slows" and time.time() > began_s + 0.4 * (END_S - began_s):
            extra_s = extra_s or 0.35 * (time.time() - began_s) / steps
            check_batch(extra_s)
        print("step", flush=True)
    nvtop_py.mark("step")
    stop.fill_(time.time() > END_S)
    dist.all_reduce(stop)
dist.destroy_process_group()
