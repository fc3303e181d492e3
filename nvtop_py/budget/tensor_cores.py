"""`tensor-cores-unused`: a job multiplies matrices in plain FP32, on a GPU that has tensor cores."""

import re
from collections.abc import Iterator

from nvtop_py.budget.parts import Budget
from nvtop_py.budget.times import JobTime
from nvtop_py.core.finding import Finding
from nvtop_py.core.wording import percent
from nvtop_py.kernels.rows import kernel_rows

MIN_FP32_SHARE, MAX_TENSOR_SHARE = 0.3, 0.05
MIN_MATRIX_PCT = 30.0
# On an H200, a Llama-like model went from 46 TFLOP/s in FP32 to 382 in bf16. Half that gain is assumed.
SPEED_UP = 4
_IN_FP32 = re.compile(r"sgemm|scudnn|simt.*(gemm|conv)|f32f32.*_ffma")


def may_idle(job: JobTime) -> bool:
    """That includes GPUs whose counters do not tell."""
    return bool(job.gpus) and not job.gauge("tensor_pct") > MAX_TENSOR_SHARE


def findings(job: JobTime, budget: Budget) -> Iterator[Finding]:
    if budget.work_pct < MIN_MATRIX_PCT or not may_idle(job):
        return
    node, index = job.gpus[0]
    gpu, fp32 = node.gpus.layout.gpus[index], job.gauge("fp32_pct")
    if (gpu.compute_capability or (0, 0)) < (7, 0) or "GTX" in gpu.name:
        return
    kernels = [row for row in kernel_rows(node.kernels, gpu.uuid, job.seconds) if row.time_pct]
    matrices = [row for row in kernels if _IN_FP32.search(row.full_name)]
    matrix_pct = min(sum(row.time_pct or 0 for row in matrices), budget.work_pct)
    if matrix_pct >= MIN_MATRIX_PCT:
        seen = f"Kernels such as {matrices[0].name} take {percent(matrix_pct)} of the time."
    elif not kernels and fp32 >= MIN_FP32_SHARE and any("torch" in (i.libraries or ()) for i in job.infos):
        # A simulation's FP32 may be anything, but in PyTorch only matrices keep those units so busy.
        matrix_pct, seen = 100 * fp32, f"The FP32 units work {percent(100 * fp32)} of the time."
    else:
        return
    yield Finding(
        "tensor-cores-unused",
        "info",
        f"{job.program} multiplies matrices in FP32 for {percent(matrix_pct)} of its time, while the tensor"
        " cores idle.",
        f"{seen}\nThe price takes tensor cores to be {SPEED_UP} times as fast at that.",
        "If less precision will do, use bf16 (torch.autocast), or allow TF32:"
        " torch.set_float32_matmul_precision('high').",
        job=job.id,
        lost_pct=matrix_pct * (1 - 1 / SPEED_UP),
    )
