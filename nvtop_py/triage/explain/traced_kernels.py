"""The SMs, waves and occupancy of a traced kernel, from its launch shape and the name of its GPU."""

import math
import re
from collections.abc import Iterator

from msgspec import Struct

from nvtop_py.kernels.occupancy import occupancy, sms_at_most, waves
from nvtop_py.triage.explain.gpu_trace import TracedLaunch

# Names without the maker and brand. Those sold with two SM counts, like the RTX 3080, are left out.
_SMS = {
    r"V100S?\b.*|TITAN V|GV100": 80,
    r"T4": 40,
    r"GTX 1660( SUPER)?": 22,
    r"GTX 1660 TI": 24,
    r"RTX 2070": 36,
    r"RTX 2070 SUPER": 40,
    r"RTX 2080": 46,
    r"RTX 2080 SUPER": 48,
    r"RTX 2080 TI": 68,
    r"TITAN RTX|RTX [68]000": 72,
    r"A[18]00\b.*": 108,
    r"A30": 56,
    r"A10": 72,
    r"A10G": 80,
    r"A40|RTX A6000|RTX 3090 TI": 84,
    r"RTX A5000": 64,
    r"RTX A4000|RTX 3070 TI": 48,
    r"RTX 3060": 28,
    r"RTX 3060 TI": 38,
    r"RTX [34]070": 46,
    r"RTX 3080 TI|RTX 4080 SUPER": 80,
    r"RTX 3090": 82,
    r"L4": 58,
    r"L40S?|RTX 6000 ADA GENERATION": 142,
    r"RTX 4060": 24,
    r"RTX 4060 TI": 34,
    r"RTX 4070 SUPER": 56,
    r"RTX 4070 TI": 60,
    r"RTX 4080": 76,
    r"RTX 4090": 128,
    r"H[18]00 PCIE": 114,
    r"H100 (80GB HBM3|SXM.*|NVL)|H800|G?H200\b.*": 132,
    r"H20": 78,
    r"B200": 148,
    r"RTX 5070": 48,
    r"RTX 5070 TI": 70,
    r"RTX 5080": 84,
    r"RTX 5090": 170,
}
_CAPABILITIES = {
    r"V100S?|TITAN V|GV100": (7, 0),
    r"RTX 40[5-9]0|RTX \d+ (SFF )?ADA|L4|L20|L40S?": (8, 9),
    r"T4|GTX 16\d0|RTX 20[678]0|TITAN RTX|RTX [34568]000$": (7, 5),
    r"A[18]00|A30": (8, 0),
    r"A2|A10G?|A16|A40|RTX A\d+|RTX 30[5-9]0": (8, 6),
    r"H[128]00|H20|GH200": (9, 0),
    r"G?B200": (10, 0),
    r"G?B300": (10, 3),
    r"RTX 50[5-9]0|RTX PRO \d+": (12, 0),
    r"GB10": (12, 1),
}


class TracedKernel(Struct, frozen=True):
    name: str
    device: str | None
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    blocks: int
    calls: int
    time_s: float | None
    registers: int | None
    shared_bytes: int | None
    sm_count: int | None
    sms_at_most: int | None
    waves: float | None
    occupancy_pct: float | None
    limiter: str | None


def gpu_model(name: str) -> tuple[int | None, tuple[int, int] | None]:
    """The SM count and the compute capability, each None if the name does not determine it."""
    words = name.upper().replace("-", " ").split()
    model = " ".join(word for word in words if word not in ("NVIDIA", "TESLA", "GEFORCE", "QUADRO"))
    sm_count = next((sms for pattern, sms in _SMS.items() if re.fullmatch(pattern, model)), None)
    capability = next((cc for names, cc in _CAPABILITIES.items() if re.match(rf"({names})\b", model)), None)
    # A MIG slice or a virtual GPU carries its parent's name and only some of its SMs.
    return None if re.search(r"\bMIG\b|\d[CQ]$", model) else sm_count, capability


def summarize_kernel(
    launch: TracedLaunch,
    calls_s: list[float | None],
    sm_count: int | None,
    capability: tuple[int, int] | None,
) -> Iterator[TracedKernel | str]:
    named_sms, named_capability = gpu_model(launch.device)
    sm_count, capability = sm_count or named_sms, capability or named_capability
    blocks, threads = math.prod(launch.grid), math.prod(launch.block)
    fit = None
    if missing := [flag for flag, value in (("--sms", sm_count), ("--cc", capability)) if not value]:
        gpu = f"The limits of '{launch.device}' are not known" if launch.device else "No GPU is named"
        yield f"{gpu}; give {' and '.join(missing)}."
    if launch.registers is None or launch.shared_bytes is None:
        yield "Waves and occupancy need the columns Reg/Trd, StcSMem and DymSMem, with their units."
    else:
        lowest, fit, highest = (
            occupancy(capability, threads, launch.registers, launch.shared_bytes + error_bytes)
            for error_bytes in (launch.shared_error_bytes, 0, -launch.shared_error_bytes)
        )
        if fit and not fit.blocks_per_sm:
            yield "A block that would not fit this compute capability has no waves; check --cc."
            fit = None
        elif lowest and highest and lowest.blocks_per_sm != highest.blocks_per_sm:
            yield (
                "The trace rounds shared memory, and the nearest whole KiB is assumed. "
                "For some kernels here, a few bytes more or less would change waves and occupancy."
            )
    timed_s = [call_s for call_s in calls_s if call_s is not None]
    yield TracedKernel(
        name=launch.name,
        device=launch.device or None,
        grid=launch.grid,
        block=launch.block,
        blocks=blocks,
        calls=len(calls_s),
        time_s=round(sum(timed_s), 9) if len(timed_s) == len(calls_s) else None,
        registers=launch.registers,
        shared_bytes=launch.shared_bytes,
        sm_count=sm_count,
        sms_at_most=sms_at_most(blocks, sm_count),
        waves=waves(blocks, sm_count, fit),
        occupancy_pct=fit.occupancy_pct if fit else None,
        limiter=fit.limiter if fit else None,
    )
