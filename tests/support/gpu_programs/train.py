"""Trains a transformer on noise: train.py [time|profile] [large|small|graph]

`large` is bound by the GPU. `small` takes about 20 ms a step on an H100, and `graph` replays it.
With `time`, each line of input is answered with the seconds that a step takes.
With `profile`, a line of input makes torch.profiler trace ten steps, and print each kernel's calls and µs.
With IDLE_CUPTI=PATH, that CUPTI is started and traces nothing.
"""

import ctypes
import json
import os
import select
import sys
import time

import torch

action, size = [*sys.argv[1:], "large"][:2]
if path := os.environ.get("IDLE_CUPTI"):
    never_called = ctypes.CDLL(None).abort
    assert ctypes.CDLL(path).cuptiActivityRegisterCallbacks(never_called, never_called) == 0

layer = torch.nn.TransformerEncoderLayer(
    1024, 16, 4096, batch_first=True, device="cuda", dtype=torch.bfloat16
)
model = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0, capturable=size == "graph")
batch = torch.randn(32 if size == "large" else 8, 512, 1024, device="cuda", dtype=torch.bfloat16)


def launch_step():
    optimizer.zero_grad()
    loss = model(batch).float().square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


if size == "graph":
    with torch.cuda.stream(torch.cuda.Stream()):
        launch_step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graph_loss = launch_step()


def step():
    if size == "graph":
        graph.replay()
        return graph_loss.item()
    return launch_step().item()


def train(seconds):
    first_s, steps = time.perf_counter(), 0
    while time.perf_counter() - first_s < seconds:
        step()
        steps += 1
    return (time.perf_counter() - first_s) / steps


if action == "time":
    step()
    print("ready", flush=True)
    for _ in sys.stdin:
        train(0.8)
        print(train(1.2), flush=True)
    sys.exit()
if action == "profile":
    while not select.select([sys.stdin], [], [], 0)[0]:
        step()
    for _ in range(2):  # the probe is gone by the second time, so both must see the same
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for _ in range(10):
                step()
        events = [event for event in profiler.key_averages() if event.device_time_total]
        kernels = [event for event in events if not event.key.startswith(("Memcpy", "Memset"))]
        on_gpu = [event for event in kernels if event.device_type == torch.autograd.DeviceType.CUDA]
        print(json.dumps({event.key: [event.count, event.device_time_total] for event in on_gpu}), flush=True)
train(600)
