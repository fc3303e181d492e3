"""Trains a transformer on noise, bound by the GPU.

With `time`, each line of input is answered with the seconds that a step takes.
With `profile`, a line of input makes torch.profiler trace ten steps, and print each kernel's calls and µs.
"""

import json
import select
import sys
import time

import torch

layer = torch.nn.TransformerEncoderLayer(
    1024, 16, 4096, batch_first=True, device="cuda", dtype=torch.bfloat16
)
model = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0)
batch = torch.randn(32, 512, 1024, device="cuda", dtype=torch.bfloat16)


def step():
    optimizer.zero_grad()
    loss = model(batch).float().square().mean()
    loss.backward()
    optimizer.step()
    loss.item()


def train(seconds):
    first_s, steps = time.perf_counter(), 0
    while time.perf_counter() - first_s < seconds:
        step()
        steps += 1
    return (time.perf_counter() - first_s) / steps


if sys.argv[1:] == ["time"]:
    for _ in sys.stdin:
        train(0.8)
        print(train(1.2), flush=True)
    sys.exit()
if sys.argv[1:] == ["profile"]:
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
