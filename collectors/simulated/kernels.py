"""The kernels of a simulated node's job."""

import math
from typing import NamedTuple

from nvtop_py.collectors.simulated.gpus import HANG_AFTER_S
from nvtop_py.collectors.simulated.scenarios import FIRST_PID, Scenario
from nvtop_py.collectors.simulated.source import SimulatedSource
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.kernels import TRACE_FULL, Entry, KernelLayout, KernelSample, Shape, Trace, Triple
from nvtop_py.model.programs import program_name

WAITING_SHARE = 0.28  # of the time of a rank that waits for a slow one
SENT_EVERY_TICK = 4


class _Kernel(NamedTuple):
    name: str
    grid: Triple
    threads: int
    registers: int
    shared_bytes: int
    mean_s: float
    share: float

    @property
    def kind(self) -> "_Kernel":
        """This is what all ranks have alike: its name and its shape."""
        return self._replace(mean_s=0, share=0)


_ALLREDUCE = _Kernel(
    "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
    (16, 1, 1),
    640,
    96,
    82_240,
    0,  # it follows from the step
    0.08,
)
_TRAINING = (
    _Kernel(
        "sm90_xmma_gemm_bf16bf16_bf16f32_tn_n_tilesize128x256x64", (66, 2, 1), 384, 168, 213_000, 610e-6, 0.52
    ),
    _Kernel(
        "void flash::flash_fwd_kernel<128, 64>(flash::Params)", (16, 8, 32), 128, 255, 65_536, 840e-6, 0.21
    ),
    _ALLREDUCE,
    _Kernel("void layer_norm<__nv_bfloat16>(int, float)", (16384, 1, 1), 256, 40, 24, 74e-6, 0.1),
    _Kernel("void adam_step<float>(float*, float const*, int)", (320, 1, 1), 512, 48, 0, 190e-6, 0.08),
)
_UNDERFILLED = (
    _Kernel("void reduce_rows<float>(float const*, float*, int)", (8, 1, 1), 128, 32, 512, 78e-3, 0.94),
    _ALLREDUCE._replace(share=0.05),
)
_LINPACK = (
    _Kernel(
        "void cutlass::Kernel<cutlass_80_tensorop_d884gemm_64x64_16x4_nt_align1>(Params)",
        (2048, 64, 1),
        128,
        126,
        65_536,
        41e-3,
        0.86,
    ),
    _Kernel(
        "void trsm_left_kernel<double, 256, 4>(cublasTrsmParams<double>)",
        (512, 1, 1),
        256,
        64,
        8448,
        1.2e-3,
        0.08,
    ),
    _Kernel("swap_rows(double*, int const*, int)", (432, 8, 1), 256, 24, 0, 380e-6, 0.05),
)


def _kernels(scenario: Scenario, rank: int) -> list[_Kernel]:
    """The AllReduce comes once in each step, and lasts longer in a rank that waits."""
    return [
        kernel._replace(mean_s=kernel.share / scenario.steps_per_s)
        if kernel.name == _ALLREDUCE.name
        else kernel
        for kernel in _workload(scenario, rank)
    ]


def _workload(scenario: Scenario, rank: int) -> tuple[_Kernel, ...]:
    if rank % scenario.gpus == scenario.underfilled_gpu:
        return _UNDERFILLED
    if scenario.program[0] == "xhpl" or rank >= scenario.ranks:
        return _LINPACK
    if scenario.slow_rank in (None, scenario.node * scenario.ranks + rank):
        return _TRAINING
    return tuple(
        kernel._replace(share=kernel.share * (1 - WAITING_SHARE) + WAITING_SHARE * (kernel is _ALLREDUCE))
        for kernel in _TRAINING
    )


class SimulatedKernels(SimulatedSource):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario, scenario.node)
        self._sm_count = 108 if scenario.links == 12 else 132
        ranks = range(scenario.processes if scenario.gpus else 0)
        self._kernels = [_kernels(scenario, rank) for rank in ranks]
        kinds = list(dict.fromkeys(kernel.kind for own in self._kernels for kernel in own))
        self._layout = KernelLayout(
            tuple(
                Trace(
                    FIRST_PID + rank,
                    gpu=scenario.gpu_uuid(rank % scenario.gpus),
                    sm_count=self._sm_count,
                    compute_capability=(8, 0) if scenario.links == 12 else (9, 0),
                    program=program_name(scenario.program) if rank < scenario.ranks else "xhpl",
                    rank=scenario.node * scenario.ranks + rank if rank < scenario.ranks else None,
                )
                for rank in ranks
            ),
            tuple(kind.name for kind in kinds),
            tuple(
                Shape(name, kind.grid, (kind.threads, 1, 1), kind.registers, 0, kind.shared_bytes)
                for name, kind in enumerate(kinds)
            ),
            tuple(Entry(r, kinds.index(each.kind)) for r in ranks for each in self._kernels[r]),
            None if ranks else "this node has no GPU",
        )

    def read(self, tick: Moment) -> Reading:
        self._advance(tick)
        scenario, clock_s = self._scenario, self._age_s
        working_s = clock_s if scenario.absent_rank is None else min(clock_s, HANG_AFTER_S)
        # The ranks of one GPU share its time. The noise is too small to make a counter decrease.
        each_s = max(scenario.worked_s(working_s) - self._random.random() * 0.02 * (working_s == clock_s), 0)
        each_s /= max(scenario.ranks // max(scenario.gpus, 1), 1)
        counters: list[int] = []
        counts: list[int] = []
        running: list[int] = []
        quiet_ms: list[int] = []
        index = 0
        for rank, kernels in enumerate(self._kernels):
            absent = scenario.node * scenario.ranks + rank == scenario.absent_rank
            stuck_s = 0 if absent else clock_s - working_s
            kernel_us = sm_us = nccl_us = 0
            for order, kernel in enumerate(kernels):
                time_us = int(each_s * kernel.share * 1e6)
                calls = int(time_us / 1e6 / kernel.mean_s)
                if kernel.name == _ALLREDUCE.name:
                    nccl_us = time_us = time_us + int(stuck_s * 1e6)
                    running += (index, int(stuck_s * 1e3)) if stuck_s else ()
                kernel_us += time_us
                sm_us += time_us * min(math.prod(kernel.grid), self._sm_count)
                if tick.tables or (order < SENT_EVERY_TICK and rank < scenario.gpus):
                    counts += (index, calls, time_us, int(kernel.mean_s * 1.4e9))
                index += 1
            counters += (int(clock_s * 1e6), kernel_us, sm_us // self._sm_count, nccl_us, 0)
            quiet_ms.append(int((clock_s - working_s) * 1e3) if absent else 0)
        traces = len(self._kernels)
        sample = KernelSample(
            TRACE_FULL * traces,
            tuple(counters),
            tuple(quiet_ms),
            tuple(running),
            tuple(counts),
            (0, 0) * traces if tick.tables else None,
        )
        return Reading(self._layout, sample)
