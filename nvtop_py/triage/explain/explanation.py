"""Runs every reader over the pasted texts, and collects the results and findings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from nvtop_py.core.errors import UserError
from nvtop_py.core.finding import Finding, severity_order
from nvtop_py.model.nccl_log import LogLine
from nvtop_py.triage.explain.benchmark_tables import benchmark_sweeps
from nvtop_py.triage.explain.gpu_trace import TracedLaunch, traced_launches
from nvtop_py.triage.explain.hardware_readers import gpu_listings, topologies
from nvtop_py.triage.explain.kernel_log import KernelError, is_kernel_log, kernel_errors
from nvtop_py.triage.explain.link_bandwidth import against_links
from nvtop_py.triage.explain.link_readings import (
    LinkTraffic,
    PastedCounters,
    link_readings,
    link_traffic,
    unused_links,
)
from nvtop_py.triage.explain.nccl_tests import nccl_test_sweeps
from nvtop_py.triage.explain.nccl_transports import LoggedTransport, explain_nccl_log, split_nccl_log
from nvtop_py.triage.explain.node_check import NodeSummary, check_node
from nvtop_py.triage.explain.p2p_test import PeerCopy, peer_copies, peer_findings
from nvtop_py.triage.explain.pasted import Paste
from nvtop_py.triage.explain.pasted_nodes import Record, join_nodes, node_of
from nvtop_py.triage.explain.prefixes import split_by_source
from nvtop_py.triage.explain.sweep import Sweep, sweep_findings
from nvtop_py.triage.explain.traced_kernels import TracedKernel, summarize_kernel
from nvtop_py.triage.explain.unread_tables import unread_tables
from nvtop_py.triage.explain.watchdog import WatchdogLine, watchdog_findings, watchdog_lines

EXPECTED = (
    "expected two readings of 'nvidia-smi nvlink -gt d' or '-gt r'; 'nvidia-smi topo -m', 'nvlink -s' or "
    "'nvlink -e'; the kernel's log; a log of NCCL_DEBUG=INFO; PyTorch's NCCL watchdog timeouts; or, with its "
    "header, a table of nccl-tests, p2pBandwidthLatencyTest, the Intel MPI Benchmarks, OSU or "
    "'nsys stats --report cuda_gpu_trace'"
)


class Explanation(Struct, frozen=True):
    links: list[LinkTraffic]
    kernels: list[TracedKernel]
    benchmarks: list[Sweep]
    nodes: list[NodeSummary]
    transports: list[LoggedTransport]
    peer_copies: list[PeerCopy]
    findings: list[Finding]
    notes: list[str]


@dataclass
class _Parsed:
    """What the readers found in all pastes."""

    readings: list[PastedCounters] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)
    launches: dict[TracedLaunch, list[float | None]] = field(default_factory=dict)
    hardware: list[Record] = field(default_factory=list)
    nccl_log: list[LogLine] = field(default_factory=list)
    watchdog: list[WatchdogLine] = field(default_factory=list)
    p2p_runs: list[list[PeerCopy]] = field(default_factory=list)
    has_kernel_log: bool = False
    has_more_than_readings: bool = False
    unread: list[str] = field(default_factory=list)  # the notes on tables that no reader took
    notes: list[str] = field(default_factory=list)

    def read(self, paste: Paste) -> bool:
        """Adds one source's part of a paste, and returns whether it held any known output."""
        log, paste = split_nccl_log(paste)
        readings = link_readings(paste)
        launches, trace_notes = traced_launches(paste)
        mpi_sweeps, mpi_notes = benchmark_sweeps(paste)
        nccl_sweeps, nccl_notes = nccl_test_sweeps(paste)
        listings, listing_notes = gpu_listings(paste)
        matrices, matrix_notes = topologies(paste)
        errors, xid_notes = kernel_errors(paste)
        watchdog, kernel_log = watchdog_lines(paste), not xid_notes and is_kernel_log(paste)
        p2p_runs, p2p_notes = peer_copies(paste)
        hardware: list[Record] = [*listings, *matrices, *errors]
        self.nccl_log += log
        self.readings += readings
        self.sweeps += mpi_sweeps + nccl_sweeps
        self.hardware += hardware
        self.watchdog += watchdog
        self.p2p_runs += p2p_runs
        self.has_kernel_log |= kernel_log
        others = log, launches, mpi_sweeps, nccl_sweeps, hardware, p2p_runs
        self.has_more_than_readings |= any((*others, watchdog))
        for launch, calls_s in launches.items():
            self.launches.setdefault(launch, []).extend(calls_s)
        self.notes += trace_notes + mpi_notes + nccl_notes + listing_notes + matrix_notes + xid_notes
        self.notes += p2p_notes
        tables = {
            "nccl-tests": nccl_sweeps or nccl_notes,
            "IMB or OSU": mpi_sweeps or mpi_notes,
            "p2pBandwidthLatencyTest": p2p_runs or p2p_notes,
            "nvidia-smi topo": matrices or matrix_notes,
            "nsys": launches or trace_notes,
        }
        self.unread += unread_tables(paste, [kind for kind, taken in tables.items() if taken])
        return any((*others, readings, kernel_log, *(line.call for line in watchdog)))


def _parse(pastes: Sequence[Paste]) -> _Parsed:
    parsed = _Parsed()
    for paste in pastes:
        earlier_notes, earlier_unread = len(parsed.notes), len(parsed.unread)
        known = [parsed.read(part) for part in split_by_source(paste)]
        if not any(known):
            unknown = "is no output that explain knows" if any(paste.lines) else "is empty"
            seen = [*parsed.unread[earlier_unread:], f"{paste.name} {unknown}"][0].removesuffix(".")
            reasons = [*parsed.notes[earlier_notes:], f"{seen}; {EXPECTED}"]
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
        if not parsed.has_more_than_readings:
            raise
        notes = [f"NVLink traffic is left out: {error}."]
    notes += parsed.notes + parsed.unread
    if parsed.has_kernel_log and not any(isinstance(record, KernelError) for record in parsed.hardware):
        notes.append("The kernel's log shows no Xid and no lost GPU, as far back as it goes.")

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
    findings += [*nccl_findings, *unused_links(links), *sweep_findings(parsed.sweeps)]
    findings += watchdog_findings(parsed.watchdog, parsed.nccl_log)
    for copies in parsed.p2p_runs:
        findings += peer_findings(copies, node_of(copies[0].host, nodes))
    for sweep in parsed.sweeps:
        link_findings, link_notes = against_links(sweep, nodes)
        findings += link_findings
        notes += link_notes
    return Explanation(
        links=links,
        kernels=kernels,
        benchmarks=parsed.sweeps,
        nodes=summaries,
        transports=transports,
        peer_copies=[copy for copies in parsed.p2p_runs for copy in copies],
        findings=sorted(findings, key=severity_order),
        notes=list(dict.fromkeys(notes + nccl_notes)),
    )
