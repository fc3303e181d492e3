"""What a job's GPUs get done each second, by counters that need no probe."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from nvtop_py.core.averages import fmean
from nvtop_py.core.snapshot import Node
from nvtop_py.core.wording import known
from nvtop_py.processes.jobs import Job

# A share of the cycles says how much got done only together with its clock.
_CLOCKS = {
    "tensor_pct": "sm_clock_mhz",
    "fp32_pct": "sm_clock_mhz",
    "fp64_pct": "sm_clock_mhz",
    "memory_bandwidth_pct": "memory_clock_mhz",
}
_CLOCKS_WITHOUT_GPM = {"memory_busy_pct": "memory_clock_mhz"}
MIN_ACTIVE_PCT = 2.0  # below this, a gauge is mostly rounding
MIN_LINK_BYTES_PER_S = 1e8  # idle links carry a little too
# What an SM does in a cycle, by compute capability: on its tensor cores with 16-bit numbers, and in FP32.
_FLOPS_PER_CYCLE = {(7, 0): (1024, 128), (8, 0): (2048, 128), (9, 0): (4096, 256), (10, 0): (8192, 256)}
_MAX_FP64_PCT = 0.05


def own_gpus(job: Job, node: Node) -> list[int]:
    """Lists the job's GPUs on a node, without those whose counters also count another job's work."""
    members, gpus = job.by_host[node.name], node.gpus.layout.gpus
    pids = {member.process.pid for member in members}
    held = sorted({gpu for member in members for gpu in member.gpus})
    return [gpu for gpu in held if all(user.pid in pids or user.graphics for user in gpus[gpu].users)]


def gpu_rates(node: Node, gpus: Sequence[int], seconds: float) -> dict[Hashable, float]:
    """Each rate grows in proportion to the job's speed. Their units differ, and do not matter."""
    for clocks in (_CLOCKS, _CLOCKS_WITHOUT_GPM) if gpus else ():
        means = node.gpus.means(seconds)
        shares_pct = {gauge: [means[gauge].item(gpu) for gpu in gpus] for gauge in clocks}
        if not all(math.isnan(share) for own in shares_pct.values() for share in own):
            rates = {
                gauge: fmean(means[gauge].item(gpu) * means[clock].item(gpu) for gpu in gpus)
                for gauge, clock in clocks.items()
                if fmean(shares_pct[gauge]) >= MIN_ACTIVE_PCT
            }
            return {gauge: rate for gauge, rate in rates.items() if rate > 0}
    return {}


def link_rates(node: Node, gpus: Sequence[int], seconds: float) -> dict[Hashable, float]:
    linked = [gpu for gpu in gpus if node.gpus.layout.gpus[gpu].links]
    rate = float(np.nansum(node.links.gpu_mean(seconds)[linked])) if linked else 0.0
    return {"link bytes": rate} if rate >= MIN_LINK_BYTES_PER_S else {}


def tflops_per_s(node: Node, gpus: Sequence[int], seconds: float) -> float | None:
    """Estimates it for one of these GPUs, as their mean. Tensor work is taken to be on 16-bit numbers."""
    means, estimates = node.gpus.means(seconds), []
    for index in gpus:
        gpu = node.gpus.layout.gpus[index]
        tensor, fp32, fp64 = (means[gauge].item(index) for gauge in ("tensor_pct", "fp32_pct", "fp64_pct"))
        flops = _FLOPS_PER_CYCLE.get(gpu.compute_capability or (0, 0))
        # Tensor cores are 16 times slower in FP64, and the counter does not tell which they do.
        if not flops or not gpu.sm_count or (fp64 > _MAX_FP64_PCT and tensor > 0):
            return None
        per_cycle = (tensor * flops[0] + fp32 * flops[1] + fp64 * flops[1] / 2) / 100
        estimates.append(per_cycle * gpu.sm_count * means["sm_clock_mhz"].item(index) / 1e6)
    return known(fmean(estimates)) if estimates else None
