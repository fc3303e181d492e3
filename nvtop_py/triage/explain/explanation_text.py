"""Formats an explanation as text."""

from collections import defaultdict
from itertools import groupby

from msgspec import structs

from nvtop_py.core.finding import Finding
from nvtop_py.core.grouping import grouped
from nvtop_py.core.wording import DASH, duration, number, numbered, percent, plural, ranges, rate, volume
from nvtop_py.kernels.names import short_name
from nvtop_py.reports.plain_text import aligned, finding_lines, paragraphs
from nvtop_py.triage.explain.curves import curve
from nvtop_py.triage.explain.explanation import Explanation
from nvtop_py.triage.explain.link_readings import LinkTraffic
from nvtop_py.triage.explain.nccl_transports import LoggedTransport
from nvtop_py.triage.explain.node_check import NodeSummary
from nvtop_py.triage.explain.p2p_test import PeerCopy
from nvtop_py.triage.explain.pasted import of_host
from nvtop_py.triage.explain.sweep import Sweep, all_clear
from nvtop_py.triage.explain.traced_kernels import TracedKernel

MAX_CURVES = 4  # with more tables, only those with a finding are drawn
MAX_KERNELS = 30


def explanation_sections(explanation: Explanation) -> list[list[str]]:
    sweeps, findings = explanation.benchmarks, explanation.findings
    odd = "\n".join(finding.evidence for finding in findings if finding.id != "placement-unknown")
    drawn = [sweep for sweep in sweeps if len(sweeps) <= MAX_CURVES or f"{sweep.origin}." in odd]
    return [
        _nodes(explanation.nodes),
        _transports(explanation.transports),
        *(_links(explanation.links, counter) for counter in ("payload", "raw")),
        _peer_copies(explanation.peer_copies),
        _sweeps(sweeps),
        *(
            [f"{sweep.title}{of_host(sweep.host)}: {sweep.basis}", *lines]
            for sweep in drawn
            if (lines := curve(sweep))
        ),
        *_kernels(explanation.kernels),
        [] if any(finding.id == "nvlink-bypassed" for finding in findings) else all_clear(sweeps),
        _no_fault(explanation),
        finding_lines(map(_with_host, findings)),
        paragraphs(explanation.notes),
    ]


def _with_host(finding: Finding) -> Finding:
    return structs.replace(finding, summary=f"{finding.host}: {finding.summary}") if finding.host else finding


def _no_fault(explanation: Explanation) -> list[str]:
    if (explanation.nodes or explanation.peer_copies) and not explanation.findings and not explanation.notes:
        return ["This output shows no fault. 'nvtop-py status --check' on the node checks the rest."]
    return []


def _table(titles: list[str], rows: list[tuple[str | None, list[str]]], sides: str) -> list[str]:
    """Each row comes with its host, which gets a column if any is known."""
    if not any(host for host, _ in rows):
        return aligned([titles, *(cells for _, cells in rows)], sides) if rows else []
    rows = sorted(rows, key=lambda row: (len(row[0] or ""), row[0] or ""))  # pdsh prints them as they answer
    return aligned([["host", *titles], *([host or DASH, *cells] for host, cells in rows)], f"<{sides}")


def _nodes(nodes: list[NodeSummary]) -> list[str]:
    rows = []
    for node in nodes:
        alike = defaultdict(list)
        for gpu in node.gpus:
            peers = numbered("GPU", gpu.nvlinks_to) if gpu.nvlinks_to else DASH
            cells = (
                gpu.name or DASH,
                number(gpu.links_up),
                number(gpu.links_down),
                rate(gpu.link_speed_bytes_per_s),
                number(gpu.link_errors),
                "switches" if node.switched and gpu.nvlinks_to else peers,
            )
            alike[cells].append(gpu.index)
        rows += [(node.host, [ranges(gpus), *cells]) for cells, gpus in alike.items()]
    titles = ["GPU", "model", "NVLinks up", "down", "speed of each", "errors", "linked to"]
    return _table(titles, rows, "><>>>><")


def _transports(transports: list[LoggedTransport]) -> list[str]:
    groups = grouped(((each.host, each.transport), each) for each in transports)
    rows = [
        (host, [name, ranges(each.rank for each in group), ranges(each.peer for each in group)])
        for (host, name), group in groups.items()
    ]
    return _table(["NCCL transport", "from ranks", "to ranks"], rows, "<<<")


def _peer_copies(copies: list[PeerCopy]) -> list[str]:
    def span(values: list[float | None]) -> str:
        known = [value for value in values if value is not None]
        return " to ".join(dict.fromkeys(map(rate, (min(known), max(known))))) if known else DASH

    rows = []
    for (host, gpu), group in groupby(copies, lambda copy: (copy.host, copy.gpu)):
        own = list(group)
        off, on = ([copy.bandwidths[state] for copy in own] for state in (0, 1))
        refused = ranges(copy.peer for copy in own if copy.has_access is False)
        rows.append((host, [str(gpu), span(off), span(on), refused or DASH]))
    return _table(["from GPU", "peer access off", "peer access on", "no access to"], rows, ">>><")


def _links(links: list[LinkTraffic], counter: str) -> list[str]:
    rows = []
    counted = (link for link in links if link.counter == counter)
    for (host, gpu), group in groupby(counted, lambda link: (link.host, link.gpu)):
        counts = [(str(link.link), link.tx_bytes, link.rx_bytes) for link in group]
        if len(counts) > 1:
            sent, received = [count[1] for count in counts], [count[2] for count in counts]
            counts.append(("sum", _total(sent), _total(received)))
        rows += [(host, [number(gpu), link, volume(tx), volume(rx)]) for link, tx, rx in counts]
    table = _table(["GPU", "link", "sent", "received"], rows, ">>>>")
    return [f"NVLink, {counter} bytes between the readings", *table] if rows else []


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _sweeps(sweeps: list[Sweep]) -> list[str]:
    rows = []
    for sweep in sweeps:
        timed = sweep.timed or [(row.size_bytes, row.time_us) for row in sweep.timings if row.time_us]
        times_s = [time_us / 1e6 for _, time_us in timed]
        top = max((row.bytes_per_s for row in sweep.timings if row.bytes_per_s), default=None)
        top_bus = max((row.bus_bytes_per_s for row in sweep.timings if row.bus_bytes_per_s), default=None)
        cells = [
            sweep.benchmark,
            number(sweep.ranks),
            "–".join(dict.fromkeys(str(size) for size, _ in timed[:1] + timed[-1:])),
            duration(min(times_s, default=None)),
            duration(max(times_s, default=None)),
            f"{rate(top_bus)} (bus)" if top_bus else rate(top),
        ]
        rows.append((sweep.host, cells))
    return _table(["benchmark", "ranks", "bytes", "shortest", "longest", "top bandwidth"], rows, "<>>>>>")


def _kernels(kernels: list[TracedKernel]) -> list[list[str]]:
    sections = []
    for device in dict.fromkeys(kernel.device for kernel in kernels):
        own = [kernel for kernel in kernels if kernel.device == device]
        rows = [["calls", "time", "grid", "block", "blocks", "SMs at most", "waves", "occupancy", "kernel"]]
        rows += [
            [
                number(kernel.calls),
                duration(kernel.time_s),
                "×".join(map(str, kernel.grid)),
                "×".join(map(str, kernel.block)),
                number(kernel.blocks),
                f"{kernel.sms_at_most} of {kernel.sm_count}" if kernel.sm_count else DASH,
                number(kernel.waves, 2),
                f"{percent(kernel.occupancy_pct)} ({kernel.limiter})" if kernel.limiter else DASH,
                short_name(kernel.name),
            ]
            for kernel in own[:MAX_KERNELS]
        ]
        rest = len(own) - MAX_KERNELS
        more = [f"and {plural(rest, 'shape')} with less time; --json lists all"] if rest > 0 else []
        sections.append([f"Kernels on {device or 'an unnamed GPU'}", *aligned(rows, ">>>>>>><<"), *more])
    bound = (
        "A block runs on one SM, so 'SMs at most' is a bound from the grid, and occupancy is theoretical. "
        "'nvtop-py run -- PROGRAM' shows the measured activity beside them."
    )
    return [*sections, paragraphs([bound])] if kernels else []
