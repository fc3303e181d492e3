"""A PyTorch job on noise: train.py WORK

WORK is the training of a transformer, which is bound by the GPU (`large`), by launches (`small`), or replayed
from a graph (`graph`); the same under DDP with one rank (`ddp`) or compiled (`compiled`); or Hugging Face's
`generate` with a batch of one. It answers each line of input:
- a number: makes steps for so many seconds, and prints the seconds that one took;
- `steps`: makes three;
- `profile`: makes three under torch.profiler, and prints each kernel's calls and µs.
"""

import json
import sys
import time

import torch

work = sys.argv[1]


def generating():
    import transformers

    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
    }
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().eval()
    prompt = torch.randint(3, 30000, (1, 32), device="cuda")
    return lambda: model.generate(
        prompt, min_new_tokens=12, max_new_tokens=12, do_sample=False, pad_token_id=0
    )


def training():
    layer = torch.nn.TransformerEncoderLayer(
        1024, 16, 4096, batch_first=True, device="cuda", dtype=torch.bfloat16
    )
    model = torch.nn.TransformerEncoder(layer, 1 if work == "compiled" else 12, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, capturable=work == "graph")
    size = {"large": 32, "ddp": 32, "small": 2}.get(work, 8)
    batch = torch.randn(size, 512, 1024, device="cuda", dtype=torch.bfloat16)
    if work == "ddp":
        torch.distributed.init_process_group(
            "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        model = torch.nn.parallel.DistributedDataParallel(model)
    if work == "compiled":
        model = torch.compile(model)

    def launch_step():
        optimizer.zero_grad()
        loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    if work != "graph":
        return launch_step
    with torch.cuda.stream(torch.cuda.Stream()):
        launch_step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch_step()
    return lambda keeps_its_tensors=launch_step: graph.replay()


launch = generating() if work == "generate" else training()


def steps(count):
    for _ in range(count):
        launch()
        torch.cuda.synchronize()


def step_s(seconds):
    first_s, count = time.perf_counter(), 0
    while time.perf_counter() - first_s < seconds:
        steps(1)
        count += 1
    return (time.perf_counter() - first_s) / count


def profiled_steps():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        steps(3)
    return {
        event.key: [event.count, event.device_time_total]
        for event in profiler.key_averages()
        if event.device_type == torch.autograd.DeviceType.CUDA
        and not event.key.lower().startswith(
            ("memcpy", "memset")
        )  # in a graph, the driver makes kernels of these
    }


steps(2)
print("ready", flush=True)
for line in sys.stdin:
    action = {"steps": lambda: steps(3), "profile": profiled_steps}.get(line.strip())
    print(json.dumps(action() if action else step_s(float(line))), flush=True)
