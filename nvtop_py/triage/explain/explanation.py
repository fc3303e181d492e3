"""Runs every reader over the pasted texts, and collects the results and findings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from nvtop_py.core.errors import UserError
from nvtop_py.core.finding import SEVERITIES, Finding
from nvtop_py.model.nccl_log import LogLine
from nvtop_py.triage.explain.benchmark_tables import benchmark_sweeps
from nvtop_py.triage.explain.gpu_trace import TracedLaunch, traced_launches
from nvtop_py.triage.explain.hardware_readers import gpu_listings, topologies, xids
from nvtop_py.triage.explain.link_readings import (
    LinkReading,
    LinkTraffic,
    link_readings,
    link_traffic,
    unused_links,
)
from nvtop_py.triage.explain.nccl_tests import nccl_test_sweeps
from nvtop_py.triage.explain.nccl_transports import Transport, explain_nccl_log, split_nccl_log
from nvtop_py.triage.explain.node_check import NodeSummary, check_node
from nvtop_py.triage.explain.pasted import Paste, split_by_host
from nvtop_py.triage.explain.pasted_nodes import Record, join_nodes
from nvtop_py.triage.explain.sweep import Sweep, sweep_findings
from nvtop_py.triage.explain.traced_kernels import TracedKernel, summarize_kernel

EXPECTED = (
    "expected two readings of 'nvidia-smi nvlink -gt d' or '-gt r'; 'nvidia-smi topo -m', 'nvlink -s' or "
    "'nvlink -e'; the kernel's Xid lines; a log of NCCL_DEBUG=INFO; or, with its header, a table of "
    "nccl-tests, the Intel MPI Benchmarks, OSU or 'nsys stats --report cuda_gpu_trace'"
)


class Explanation(Struct, frozen=True):
    links: list[LinkTraffic]
    kernels: list[TracedKernel]
    benchmarks: list[Sweep]
    nodes: list[NodeSummary]
    transports: list[Transport]
    findings: list[Finding]
    notes: list[str]


@dataclass
class _Parsed:
    """What the readers found in all pastes."""

    readings: list[LinkReading] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)
    launches: dict[TracedLaunch, list[float | None]] = field(default_factory=dict)
    hardware: list[Record] = field(default_factory=list)
    nccl_log: list[LogLine] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def read(self, paste: Paste) -> bool:
        """Adds one host's part of a paste, and returns whether it held any known output."""
        log, paste = split_nccl_log(paste)
        readings = link_readings(paste)
        launches, trace_notes = traced_launches(paste)
        mpi_sweeps, mpi_notes = benchmark_sweeps(paste)
        nccl_sweeps, nccl_notes = nccl_test_sweeps(paste)
        listings, listing_notes = gpu_listings(paste)
        matrices, matrix_notes = topologies(paste)
        errors, xid_notes = xids(paste)
        hardware: list[Record] = [*listings, *matrices, *errors]
        self.nccl_log += log
        self.readings += readings
        self.sweeps += mpi_sweeps + nccl_sweeps
        self.hardware += hardware
        for launch, calls_s in launches.items():
            self.launches.setdefault(launch, []).extend(calls_s)
        self.notes += trace_notes + mpi_notes + nccl_notes + listing_notes + matrix_notes + xid_notes
        return any((log, readings, launches, mpi_sweeps, nccl_sweeps, hardware))


def _parse(pastes: Sequence[Paste]) -> _Parsed:
    parsed = _Parsed()
    for paste in pastes:
        earlier_notes = len(parsed.notes)
        known = [parsed.read(part) for part in split_by_host(paste)]
        if not any(known):
            unknown = "is no output that explain knows" if any(paste.lines) else "is empty"
            reasons = [*parsed.notes[earlier_notes:], f"{paste.name} {unknown}; {EXPECTED}"]
            raise UserError(reasons[0].removesuffix("."))
    return parsed


def explain(
    pastes: Sequence[Paste], sm_count: int | None = None, capability: tuple[int, int] | None = None
) -> Explanation:
    """Refuses a text with no known output. An unusable part becomes a note if other parts are usable."""
    parsed = _parse(pastes)
    links: list[LinkTraffic] = []
    try:
        links, notes = link_traffic(parsed.readings) if parsed.readings else ([], [])
    except UserError as error:
        if not (parsed.sweeps or parsed.launches or parsed.hardware or parsed.nccl_log):
            raise
        notes = [f"NVLink traffic is left out: {error}."]
    notes += parsed.notes

    kernels = []
    for launch, calls_s in parsed.launches.items():
        kernel, kernel_notes = summarize_kernel(launch, calls_s, sm_count, capability)
        kernels.append(kernel)
        notes += kernel_notes
    kernels.sort(key=lambda kernel: -(kernel.time_s or 0))

    nodes, joining_notes = join_nodes(parsed.hardware)
    notes += joining_notes
    summaries, findings = [], []
    for summary, node_findings, node_notes in map(check_node, nodes):
        summaries.append(summary)
        findings += node_findings
        notes += node_notes
    transports, nccl_findings, nccl_notes = explain_nccl_log(parsed.nccl_log, nodes)
    findings += nccl_findings + unused_links(links) + sweep_findings(parsed.sweeps)
    return Explanation(
        links=links,
        kernels=kernels,
        benchmarks=parsed.sweeps,
        nodes=summaries,
        transports=transports,
        findings=sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)),
        notes=list(dict.fromkeys(notes + nccl_notes)),
    )
