"""Runs every reader over the pasted texts, and then the rules over what they have read.

Readers and rules alike yield what they find, and a string for each note to the user.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import TypeVar

from msgspec import Struct

from nvtop_py.core.errors import UserError
from nvtop_py.core.finding import Finding, severity_order
from nvtop_py.core.grouping import grouped
from nvtop_py.model.nccl_log import LogLine
from nvtop_py.triage.explain.benchmark_tables import benchmark_sweeps
from nvtop_py.triage.explain.gpu_trace import TracedCalls, traced_launches
from nvtop_py.triage.explain.hardware_readers import gpu_listings, topologies
from nvtop_py.triage.explain.kernel_log import KernelError, KernelLog, kernel_errors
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
from nvtop_py.triage.explain.p2p_test import PeerCopy, PeerRun, peer_findings, peer_runs
from nvtop_py.triage.explain.pasted import Paste
from nvtop_py.triage.explain.pasted_nodes import PastedNode, Record, join_nodes, node_of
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


# Those for tables are named as in `unread_tables`.
_READERS: dict[str, Callable[[Paste], Iterable[object]]] = {
    "link counters": link_readings,
    "nsys": traced_launches,
    "IMB or OSU": benchmark_sweeps,
    "nccl-tests": nccl_test_sweeps,
    "link states": gpu_listings,
    "nvidia-smi topo": topologies,
    "kernel log": kernel_errors,
    "watchdog": watchdog_lines,
    "p2pBandwidthLatencyTest": peer_runs,
}
Kind = TypeVar("Kind")


def _of(kind: type[Kind], found: Iterable[object]) -> list[Kind]:
    return [each for each in found if isinstance(each, kind)]


def _read(paste: Paste) -> tuple[list[LogLine], list[object]]:
    """Returns the lines of NCCL's log, and all else. Refuses a text with no known output."""
    log: list[LogLine] = []
    found: list[object] = []
    unread: list[str] = []
    for part in split_by_source(paste):
        lines, part = split_nccl_log(part)
        by_reader = {kind: list(reader(part)) for kind, reader in _READERS.items()}
        log += lines
        found += chain(*by_reader.values())
        unread += unread_tables(part, [kind for kind, own in by_reader.items() if own])
    if not log and found == (notes := _of(str, found)):
        unknown = "is no output that explain knows" if any(paste.lines) else "is empty"
        seen = [*unread, f"{paste.name} {unknown}"][0].removesuffix(".")
        raise UserError([*notes, f"{seen}; {EXPECTED}"][0].removesuffix("."))
    return log, found + unread


def explain(
    pastes: Sequence[Paste], sm_count: int | None = None, capability: tuple[int, int] | None = None
) -> Explanation:
    """An unusable part becomes a note if other parts are usable."""
    log, found = (list(chain(*parts)) for parts in zip(*map(_read, pastes), strict=True))
    try:
        found = [*link_traffic(_of(PastedCounters, found)), *found]
    except UserError as error:
        if not log and all(isinstance(each, PastedCounters | str) for each in found):
            raise
        found.insert(0, f"NVLink traffic is left out: {error}.")
    if _of(KernelLog, found) and not _of(KernelError, found):
        found.append("The kernel's log shows no Xid and no lost GPU, as far back as it goes.")
    for launch, parts in grouped(_of(TracedCalls, found)).items():
        found += summarize_kernel(launch, list(chain(*parts)), sm_count, capability)
    found += join_nodes([each for each in found if isinstance(each, Record)])
    nodes, sweeps, links = _of(PastedNode, found), _of(Sweep, found), _of(LinkTraffic, found)
    for node in nodes:
        found += check_node(node)
    found += [*explain_nccl_log(log, nodes), *unused_links(links), *sweep_findings(sweeps)]
    found += watchdog_findings(_of(WatchdogLine, found), log)
    runs = _of(PeerRun, found)
    for run in runs:
        found += peer_findings(run.copies, node_of(run.copies[0].host, nodes))
    for sweep in sweeps:
        found += against_links(sweep, nodes)
    return Explanation(
        links=links,
        kernels=sorted(_of(TracedKernel, found), key=lambda kernel: -(kernel.time_s or 0)),
        benchmarks=sweeps,
        nodes=_of(NodeSummary, found),
        transports=_of(LoggedTransport, found),
        peer_copies=[copy for run in runs for copy in run.copies],
        findings=sorted(_of(Finding, found), key=severity_order),
        notes=list(dict.fromkeys(_of(str, found))),
    )
