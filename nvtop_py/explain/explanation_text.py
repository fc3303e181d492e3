"""Formats an explanation as text."""

from itertools import groupby

from nvtop_py.explain.curves import curve
from nvtop_py.explain.explanation import Explanation
from nvtop_py.explain.link_readings import LinkTraffic
from nvtop_py.explain.sweep import Sweep
from nvtop_py.explain.traced_kernels import TracedKernel
from nvtop_py.metrics.kernel_names import short_name
from nvtop_py.reports.plain_text import aligned, finding_lines, paragraphs
from nvtop_py.wording import DASH, duration, number, percent, plural, rate, volume

MAX_CURVES = 4  # with more tables, only those with a warning are drawn
MAX_KERNELS = 30


def explanation_sections(explanation: Explanation) -> list[list[str]]:
    sweeps, findings = explanation.benchmarks, explanation.findings
    warned = "\n".join(finding.evidence for finding in findings if finding.severity != "info")
    drawn = [sweep for sweep in sweeps if len(sweeps) <= MAX_CURVES or f"{sweep.origin}." in warned]
    all_clear = not warned and any(sweep.timed for sweep in sweeps)
    return [
        *(_links(explanation.links, counter) for counter in ("payload", "raw")),
        _sweeps(sweeps),
        *([f"{sweep.title}: {sweep.basis}", *lines] for sweep in drawn if (lines := curve(sweep))),
        *_kernels(explanation.kernels),
        ["No cliff, inversion or implausible time."] if all_clear else [],
        finding_lines(findings),
        paragraphs(explanation.notes),
    ]


def _links(links: list[LinkTraffic], counter: str) -> list[str]:
    rows = []
    for gpu, group in groupby((link for link in links if link.counter == counter), lambda link: link.gpu):
        counts = [(str(link.link), link.tx_bytes, link.rx_bytes) for link in group]
        if len(counts) > 1:
            sent, received = [count[1] for count in counts], [count[2] for count in counts]
            counts.append(("sum", _total(sent), _total(received)))
        rows += [[number(gpu), link, volume(tx), volume(rx)] for link, tx, rx in counts]
    table = aligned([["GPU", "link", "sent", "received"], *rows], ">>>>")
    return [f"NVLink, {counter} bytes between the readings", *table] if rows else []


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _sweeps(sweeps: list[Sweep]) -> list[str]:
    rows = [["benchmark", "ranks", "bytes", "shortest", "longest", "top bandwidth"]]
    for sweep in sweeps:
        timed = sweep.timed or [(row.size_bytes, row.time_us) for row in sweep.timings if row.time_us]
        times_s = [time_us / 1e6 for _, time_us in timed]
        rows.append(
            [
                sweep.benchmark,
                number(sweep.ranks),
                "–".join(dict.fromkeys(str(size) for size, _ in timed[:1] + timed[-1:])),
                duration(min(times_s, default=None)),
                duration(max(times_s, default=None)),
                rate(max((row.bytes_per_s for row in sweep.timings if row.bytes_per_s), default=None)),
            ]
        )
    return aligned(rows, "<>>>>>") if sweeps else []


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
