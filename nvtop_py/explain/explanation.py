"""Runs every reader over the pasted texts, and collects the results and findings."""

from collections.abc import Sequence

from msgspec import Struct

from nvtop_py.errors import UserError
from nvtop_py.explain.benchmark_tables import benchmark_sweeps
from nvtop_py.explain.gpu_trace import Launch, traced_launches
from nvtop_py.explain.link_readings import LinkReading, LinkTraffic, link_readings, link_traffic, unused_links
from nvtop_py.explain.pasted import Paste
from nvtop_py.explain.sweep import Sweep, sweep_findings
from nvtop_py.explain.traced_kernels import TracedKernel, summarize_kernel
from nvtop_py.findings.rule import Finding

EXPECTED = (
    "expected two readings of 'nvidia-smi nvlink -gt d' or '-gt r', an Intel MPI Benchmarks or OSU table "
    "with its header, or the table or CSV of 'nsys stats --report cuda_gpu_trace' with its header"
)


class Explanation(Struct, frozen=True):
    links: list[LinkTraffic]
    kernels: list[TracedKernel]
    benchmarks: list[Sweep]
    findings: list[Finding]
    notes: list[str]


def explain(
    pastes: Sequence[Paste], sm_count: int | None = None, capability: tuple[int, int] | None = None
) -> Explanation:
    """Refuses a text with no known output. An unusable part becomes a note if other parts are usable."""
    readings: list[LinkReading] = []
    sweeps: list[Sweep] = []
    launches: dict[Launch, list[float | None]] = {}
    notes: list[str] = []
    for paste in pastes:
        new_readings = link_readings(paste)
        new_sweeps, table_notes = benchmark_sweeps(paste)
        new_launches, trace_notes = traced_launches(paste)
        if not (new_readings or new_sweeps or new_launches):
            unknown = "is no output that explain knows" if any(paste.lines) else "is empty"
            raise UserError(next(iter(trace_notes + table_notes), f"{paste.name} {unknown}; {EXPECTED}"))
        readings += new_readings
        sweeps += new_sweeps
        for launch, calls_s in new_launches.items():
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
        kernel, kernel_notes = summarize_kernel(launch, calls_s, sm_count, capability)
        kernels.append(kernel)
        notes += kernel_notes
    kernels.sort(key=lambda kernel: -(kernel.time_s or 0))
    findings = unused_links(links) + sweep_findings(sweeps)
    return Explanation(links, kernels, sweeps, findings, list(dict.fromkeys(link_notes + notes)))
