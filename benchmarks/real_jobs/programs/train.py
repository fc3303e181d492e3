"""Trains or runs a model of transformers or timm with random weights, with one everyday problem or none.

usage: train.py STORY UNIX_TIME_TO_END. It uses a GPU if there is one, and otherwise a smaller model.
"""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

STORY, END_S = sys.argv[1], float(sys.argv[2])
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
RANK = int(os.environ.get("RANK", 0))
PROFILED = GPU and STORY not in ("fsdp", "phases", "slows", "leaks")
kept = []


def llama(dtype=torch.bfloat16 if GPU else torch.float32, layers=12):
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers = (2048, layers) if GPU else (128, 2)
    config = LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
    )
    with torch.device(DEVICE):
        return LlamaForCausalLM(config).to(dtype)


def tokens(batch):
    return torch.randint(1000, (batch, 1024 if GPU else 96), device=DEVICE)


def augment(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        sorted(range(2000), key=str)


def log_gradients(model):
    return [parameter.grad.cpu() for parameter in model.parameters()]


def evaluate(model, seconds):
    for _ in rounds(seconds):
        with torch.no_grad():
            model(tokens(4)).logits.mean().item()


def rounds(seconds):
    """All ranks must stop after the same round."""
    end = time.time() + seconds
    for number in itertools.count():
        stop = torch.tensor([time.time() > end], dtype=torch.int32)
        if dist.is_initialized():
            dist.all_reduce(stop, dist.ReduceOp.MAX)
        if stop.item():
            return
        yield number


def language_model():
    model = llama(torch.float32) if STORY == "fp32" else llama(layers=4 if STORY == "fsdp" else 12)
    wrapped = model
    if STORY == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for part in (*model.model.layers, model):
            fully_shard(part)
    elif dist.is_initialized():
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=STORY != "fsdp")
    batch = {"fp32": 2, "fsdp": 1}.get(STORY, 16)
    pauses = [0.45, 0.75] if STORY == "phases" else []

    def step(progress, step_s):
        if STORY == "slows" and progress > 0.47 and (RANK == 1 or GPU):
            kept[:] = kept or [0.25 * step_s]
            augment(kept[0])
        if STORY == "leaks":
            kept.append(torch.empty(2**27 if GPU else 2**10, dtype=torch.uint8, device=DEVICE))
        inputs = tokens(batch)
        loss = wrapped(inputs, labels=inputs).loss
        loss.backward()
        if STORY == "host-copies":
            log_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    def between_steps(progress):
        if pauses and progress > pauses[0]:
            del pauses[0]
            evaluate(model, seconds=6) if pauses else torch.save(model.state_dict(), f"model{RANK}.pt")

    return step, between_steps


def generator():
    model = llama()
    prompt = tokens(1)[:, :16]
    return lambda *_: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, pad_token_id=0), None


def image_model():
    import timm
    from torchvision import datasets, transforms

    changes = [transforms.RandomResizedCrop(224), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)]
    images = datasets.FakeData(
        10**6, (3, 256, 256), transform=transforms.Compose([*changes, transforms.ToTensor()])
    )
    batches = iter(torch.utils.data.DataLoader(images, 32 if GPU else 2, num_workers=1))
    model = timm.create_model("resnet50" if GPU else "resnet10t").to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step(*_):
        pictures, labels = next(batches)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            torch.nn.functional.cross_entropy(model(pictures.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, None


def print_work(step, step_s):
    """The profiler slows the host, so its kernels' time is set against the step as it was without it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(0, step_s)
        torch.cuda.synchronize()
    events = profile.key_averages()
    work_us = sum(e.self_device_time_total for e in events if not e.key.startswith(("nccl", "Memcpy")))
    print(f"work_pct {work_us / 1e4 / step_s:.1f}", flush=True)


def main():
    if "RANK" in os.environ:
        os.environ["NCCL_HOSTID"] = f"rank{RANK}"  # lets two ranks share a GPU
        dist.init_process_group("cpu:gloo,cuda:nccl" if GPU else "gloo")
    step, between_steps = {"generate": generator, "loader": image_model}.get(STORY, language_model)()
    step(0, 0)
    seconds, ends_s = END_S - PROFILED - time.time(), [time.time()]
    step_s = 0
    for number in rounds(seconds):
        progress = torch.tensor((ends_s[-1] - ends_s[0]) / seconds)
        if dist.is_initialized():
            dist.broadcast(progress, 0)
        if between_steps:
            between_steps(progress.item())
        step(progress.item(), step_s)
        ends_s.append(time.time())
        step_s = (ends_s[-1] - ends_s[-20:][0]) / (len(ends_s[-20:]) - 1)
        if not GPU:  # nothing else tells the step of a job on gloo
            import nvtop_py

            nvtop_py.mark(f"step {number}")
        if RANK == 0:
            print(f"step {number}", flush=True)
    if PROFILED:
        print_work(step, step_s)
    if dist.is_initialized():
        dist.destroy_process_group()


main()
