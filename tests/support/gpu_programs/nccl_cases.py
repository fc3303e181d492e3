"""NCCL ranks on one GPU that play planted cases: torchrun --nproc-per-node N nccl_cases.py [CASE...]

Without arguments, each line of the input names a case. After a case, rank 0 prints a line of JSON. For a case
with a late rank, that has each rank's waiting by the host's clock. Each such case has its own message size.
With NCCL_CASES_LOCK, jobs that name the same file take turns on the GPU.
"""

import ctypes
import fcntl
import functools
import itertools
import json
import os
import sys
import time

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# NCCL refuses two ranks on one GPU unless it takes them for different hosts.
os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

LATE_S = 0.1
STEPS = 20
TIMED_S = 0.05
ROUNDS = 36


def floats(kib):
    return torch.zeros(kib * 256, device="cuda")


def on_all_hosts(value):
    """Every rank's value. It does not go through NCCL."""
    values = [None] * size
    dist.all_gather_object(values, value, group=host_group)
    return values


def planted(step, is_late):
    arrivals = []
    torch.cuda.synchronize()
    on_all_hosts(None)
    for number in range(STEPS):
        if is_late(number):
            time.sleep(LATE_S)
        arrivals.append(time.monotonic())
        step()
        torch.cuda.synchronize()
    everyones = on_all_hosts(arrivals)
    last = list(map(max, *everyones))
    waits_s = [sum(last) - sum(own) for own in everyones]
    return {"wait_s": waits_s, "elapsed_s": time.monotonic() - min(own[0] for own in everyones)}


def fixed():
    x = floats(4)
    return planted(lambda: dist.all_reduce(x), lambda _: rank == 1)


def rotating():
    x = floats(8)
    return planted(lambda: dist.all_reduce(x), lambda number: number % size == rank)


def groups():
    """Pairs of neighbours, and then across the pairs: rank 0 never meets the late rank 3."""
    x = floats(16)

    def step():
        dist.all_reduce(x, group=neighbours)
        dist.all_reduce(x, group=across)

    return planted(step, lambda _: rank == 3)


def pipeline():
    """A message goes round the ranks, and rank 1 holds it up."""
    x = floats(32)

    def step():
        if rank:
            dist.recv(x, rank - 1)
            torch.cuda.synchronize()
        time.sleep(LATE_S if rank == 1 else 0)
        dist.send(x, (rank + 1) % size)
        if not rank:
            dist.recv(x, size - 1)

    planted(step, lambda _: False)


def captured(x, calls=1):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            dist.all_reduce(x)
    return graph


def graph_and_calls():
    x = floats(128)
    replay = captured(x).replay
    return planted(lambda: (replay(), dist.all_reduce(x)), lambda _: rank == 1)


def all_to_all():
    x, y = floats(256), floats(256)
    dist.all_to_all_single(y, x)
    return planted(lambda: dist.all_to_all_single(y, x), lambda number: number % size == rank)


def tight():
    """So many short calls follow each late arrival that the probe times only some.

    Ranks wait for each other in those calls too, so the truth comes from torch.profiler.
    """
    x = floats(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = planted(lambda: [dist.all_reduce(x) for _ in range(500)], lambda step: step % size == rank)
    kernels = [each for each in profile.profiler.kineto_results.events() if "ncclDevKernel" in each.name()]
    assert len(kernels) == 500 * STEPS, len(kernels)
    everyones = on_all_hosts([each.duration_ns() for each in sorted(kernels, key=lambda k: k.start_ns())])
    transfer_ns = sum(map(min, *everyones))
    return result | {"wait_s": [(sum(own) - transfer_ns) / 1e9 for own in everyones]}


def batch_of_sends():
    """PyTorch puts each send into a group of its own, inside one group for all."""
    outgoing, incoming = floats(512), floats(512)

    def step():
        ways = [(dist.isend, outgoing, (rank + 1) % size), (dist.irecv, incoming, (rank - 1) % size)]
        for work in dist.batch_isend_irecv([dist.P2POp(*way) for way in ways]):
            work.wait()

    step()
    return planted(step, lambda _: rank == 1)


def uneven_gather():
    """PyTorch makes this a group of Broadcasts."""
    parts = [floats(1024 * (number + 1)) for number in range(size)]
    dist.all_gather(parts, torch.ones_like(parts[rank]))


def train():
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def ddp():
    return planted(train, lambda _: rank == 1)


def all_reduce_without_last_rank(x):
    """Its kernel starts only when the host has long gone on, and may be stuck in the driver."""
    time.sleep(5 if rank == size - 1 else 0)
    torch.cuda._sleep(400_000_000)
    dist.all_reduce(x)


def missing():
    x = floats(2048)
    all_reduce_without_last_rank(x)
    x.erfinv_()  # its first use loads a kernel, for which the driver may wait for the GPU


def missing_with_full_queue():
    x = floats(4096).mul_(2)
    all_reduce_without_last_rank(x)
    for _ in range(3000):
        x.mul_(2)


def missing_sender():
    """NCCL connects the two at their first message, so the receiver waits on the host."""
    if rank == 1:
        time.sleep(5)
        dist.send(floats(1), 0)
    elif rank == 0:
        dist.recv(floats(1), 1)


def simulated():
    """Only rank 0 asks NCCL how long a call would take."""
    if not rank:
        with dist._time_estimator(group=dist.group.WORLD, device=torch.device("cuda:0")):
            dist.all_reduce(floats(1))


def aborted():
    """Only rank 0 calls, and after a second all give the communicator up."""
    x, group = floats(8192), dist.new_group()
    dist.all_reduce(floats(1), group=group)
    torch.cuda.synchronize()
    if not rank:
        dist.all_reduce(x, group=group, async_op=True)
    time.sleep(1)
    dist.distributed_c10d._abort_process_group(group)


def mismatch():
    """It ends the job, since NCCL cannot go on."""
    dist.all_reduce(floats(64 if rank else 8))
    time.sleep(3)
    os._exit(0)


def seconds_per_step(step, steps):
    on_all_hosts(None)
    start_s = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start_s) / steps


def timed(step):
    """Times `step(probed)` in rounds of two bare turns and a probed one, through benchmarks/nccl_switch.c."""
    switch_probe = ctypes.CDLL(os.environ["NCCL_PROFILER_PLUGIN"]).switch_probe

    def turn_s(probed, steps):
        switch_probe(probed)
        step(probed)
        torch.cuda.synchronize()
        return seconds_per_step(lambda: step(probed), steps)

    steps = on_all_hosts(int(TIMED_S / turn_s(True, 3)) + 1)[0]
    rounds = []
    for order in itertools.islice(
        itertools.cycle(itertools.permutations(("bare", "twin", "probed"))), ROUNDS
    ):
        rounds.append({name: turn_s(name == "probed", steps) for name in order})
    switch_probe(True)
    return {"rounds": rounds}


def time_training():
    return timed(lambda probed: train())


def time_loop():
    x = floats(1)
    return timed(lambda probed: dist.all_reduce(x))


def time_graph():
    x = floats(1)
    graph = functools.cache(lambda probed: captured(x, calls=10))
    result = timed(lambda probed: graph(probed).replay())
    graph.cache_clear()  # NCCL waits for its graphs to be gone
    return result


dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
host_group = dist.new_group(backend="gloo")
if size == 4:
    neighbours = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]
    across = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8))).cuda()
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=2)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
batch = torch.ones(32768, 512, device="cuda")
# NCCL connects its ranks at their first call of a kind, which is no part of any case.
for _ in range(3):
    train()
    for group in (None, neighbours, across) if size == 4 else (None,):
        dist.all_reduce(floats(1), group=group)
torch.cuda.synchronize()

for case in sys.argv[1:] or iter(lambda: on_all_hosts(None if rank else sys.stdin.readline().strip())[0], ""):
    with open(os.environ.get("NCCL_CASES_LOCK", __file__)) as lock:
        if not rank and "NCCL_CASES_LOCK" in os.environ:
            fcntl.flock(lock, fcntl.LOCK_EX)
        on_all_hosts(None)
        result = globals()[case]()
        torch.cuda.synchronize()
        on_all_hosts(None)
    if not rank:
        print(json.dumps({"case": case} | (result or {})), flush=True)
dist.destroy_process_group()
