"""Everything that could be read from some pasted texts."""

import math
from collections.abc import Sequence

from msgspec import Struct

from nvtop_py.errors import UserError
from nvtop_py.explain.benchmark_tables import benchmark_sweeps
from nvtop_py.explain.gpu_models import gpu_model
from nvtop_py.explain.gpu_trace import Launch, traced_launches
from nvtop_py.explain.link_readings import LinkReading, LinkTraffic, link_readings, link_traffic, unused_links
from nvtop_py.explain.pasted import Paste
from nvtop_py.explain.sweep import Sweep
from nvtop_py.explain.sweep_findings import sweep_findings
from nvtop_py.findings.rule import Finding
from nvtop_py.metrics.occupancy import occupancy, sms_at_most, waves

EXPECTED = (
    "expected two readings of 'nvidia-smi nvlink -gt d' or '-gt r', an Intel MPI Benchmarks or OSU table "
    "with its header, or the table or CSV of 'nsys stats --report cuda_gpu_trace' with its header"
)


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


class Explanation(Struct, frozen=True):
    links: list[LinkTraffic]
    kernels: list[TracedKernel]
    benchmarks: list[Sweep]
    findings: list[Finding]
    notes: list[str]


def explain(
    pastes: Sequence[Paste], sm_count: int | None = None, capability: tuple[int, int] | None = None
) -> Explanation:
    """A text that holds nothing known is refused. A part that is of no use beside others becomes a note."""
    readings: list[LinkReading] = []
    sweeps: list[Sweep] = []
    launches: dict[Launch, list[float | None]] = {}
    notes: list[str] = []
    for paste in pastes:
        its_readings = link_readings(paste)
        its_sweeps, table_notes = benchmark_sweeps(paste)
        its_launches, trace_notes = traced_launches(paste)
        if not (its_readings or its_sweeps or its_launches):
            unknown = "is no output that explain knows" if any(paste.lines) else "is empty"
            raise UserError(next(iter(trace_notes + table_notes), f"{paste.name} {unknown}; {EXPECTED}"))
        readings += its_readings
        sweeps += its_sweeps
        for launch, calls_s in its_launches.items():
            launches.setdefault(launch, []).extend(calls_s)
        notes += table_notes + trace_notes
    links: list[LinkTraffic] = []
    try:
        links, link_notes = link_traffic(readings) if readings else ([], [])
    except UserError as error:
        if not (sweeps or launches):
            raise
        link_notes = [f"NVLink is left out: {error}."]
    kernels = []
    for launch, calls_s in launches.items():
        kernel, doubts = _kernel(launch, calls_s, sm_count, capability)
        kernels.append(kernel)
        notes += doubts
    kernels.sort(key=lambda kernel: -(kernel.time_s or 0))
    findings = unused_links(links) + sweep_findings(sweeps)
    return Explanation(links, kernels, sweeps, findings, list(dict.fromkeys(link_notes + notes)))


def _kernel(
    launch: Launch, calls_s: list[float | None], sm_count: int | None, capability: tuple[int, int] | None
) -> tuple[TracedKernel, list[str]]:
    named_sms, named_capability = gpu_model(launch.device)
    sm_count, capability = sm_count or named_sms, capability or named_capability
    blocks, threads = math.prod(launch.grid), math.prod(launch.block)
    notes, fit = [], None
    if missing := [flag for flag, value in (("--sms", sm_count), ("--cc", capability)) if not value]:
        gpu = f"The limits of '{launch.device}' are not known" if launch.device else "No GPU is named"
        notes.append(f"{gpu}; give {' and '.join(missing)}.")
    if launch.registers is None or launch.shared_bytes is None:
        notes.append("Waves and occupancy need the columns Reg/Trd, StcSMem and DymSMem, with their units.")
    else:
        least, fit, most = (
            occupancy(capability, threads, launch.registers, launch.shared_bytes + doubt_bytes)
            for doubt_bytes in (launch.shared_doubt_bytes, 0, -launch.shared_doubt_bytes)
        )
        if fit and not fit.blocks_per_sm:
            notes.append("A block that would not fit this compute capability has no waves; check --cc.")
            fit = None
        elif least and most and least.blocks_per_sm != most.blocks_per_sm:
            notes.append(
                "The trace rounds shared memory, and the nearest whole KiB is assumed. "
                "For some kernels here, a few bytes more or less would change waves and occupancy."
            )
    timed_s = [call_s for call_s in calls_s if call_s is not None]
    kernel = TracedKernel(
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
    return kernel, notes
