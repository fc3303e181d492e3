"""repeating.py eager|compiled|graph|jax|cupy|nccl: repeats one computation until its input ends.

Prints "ready" after the first, and fails if a later result differs. `nccl` is one of two ranks on one GPU.
"""

import os
import select
import sys

kind = sys.argv[1]
if kind == "jax":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    x = jax.numpy.linspace(0, 1, 1 << 22)
    relax = jax.jit(lambda x: jax.numpy.sin(x * 3).sum())

    def compute():
        return float(relax(x))

elif kind == "cupy":
    import cupy

    x = cupy.linspace(0, 1, 1 << 22)

    def compute():
        return float(cupy.sin(x * 3).sum())

else:
    rank = os.environ.get("RANK")
    os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    import torch

    x = torch.linspace(0, 1, 1 << 24, device="cuda")

    def relax():
        return torch.sin(x * 3).sum()

    if kind == "compiled":
        relax = torch.compile(relax)
    elif kind == "graph":
        relax()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = relax()
    elif kind == "nccl":
        torch.distributed.init_process_group("nccl", device_id=torch.device("cuda:0"))

    def compute():
        if kind == "graph":
            graph.replay()
            return total.item()
        result = relax()
        if kind == "nccl":
            torch.distributed.all_reduce(result)
        return result.item()


def is_over():
    over = bool(select.select([sys.stdin], [], [], 0.01)[0])
    if kind == "nccl":  # both ranks must leave after the same step
        torch.distributed.all_reduce(votes := torch.tensor(int(over), device="cuda"))
        return bool(votes.item())
    return over


first = compute()
print("ready", flush=True)
while not is_over():
    assert compute() == first
if kind == "nccl":
    torch.distributed.destroy_process_group()
