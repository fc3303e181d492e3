"""What is wrong with a node's GPUs, whatever runs on them. These show at once."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.analysis.cluster import Cluster, Node
from nvtop_py.analysis.gpus.rows import throttle_reasons
from nvtop_py.findings.rule import SEVERITIES, Finding, Severity
from nvtop_py.findings.xids import xid_meaning, xids_of
from nvtop_py.wording import duration, number, numbered, plural

ERRORS_RECENT_S = 600.0
MANY_CORRECTED = 1000
SUSTAINED_S = 10.0
UNDER_LOAD_PCT = 50
# The power cap is left out: it is how a GPU under full load is meant to run.
_HARDWARE_SLOWDOWN, _TOO_HOT, _POWER_BRAKE = 0x08 | 0x40 | 0x80, 0x20 | 0x40, 0x80


def reporting(cluster: Cluster) -> Iterator[Node]:
    """The nodes whose GPU figures describe their last known moment."""
    return (node for node in cluster.nodes.values() if node.state in ("live", "ended") and node.samples)


def gpu_lost(cluster: Cluster) -> Iterator[Finding]:
    for node in reporting(cluster):
        layout = node.gpus.layout
        if layout.broken:
            cause, _, advice = (layout.note or "The NVIDIA driver does not work.").partition(". ")
            summary = f"{cause.removesuffix('.')}."
            yield Finding("gpu-lost", "critical", summary, "NVML shows no GPU.", advice, node.name)
        for gpu in layout.gpus:
            if gpu.error:
                evidence = [f"{gpu.name} at {gpu.pci or 'an unknown address'}, {gpu.uuid}"]
                evidence += [_xid_fact(event.code, age_s)[1] for age_s, event in xids_of(node, gpu.uuid)[:3]]
                yield Finding(
                    "gpu-lost",
                    "critical",
                    f"GPU {gpu.index} {gpu.error}.",
                    "\n".join(evidence),
                    "Look for Xid lines in dmesg. Drain the node, then reset the GPU or reboot.",
                    node.name,
                    gpus=(gpu.index,),
                )


def _xid_fact(code: int | None, age_s: float) -> tuple[Severity, str]:
    severity, meaning = xid_meaning(code)
    return severity, f"Xid {code} ({meaning}), {duration(round(age_s))} ago"


def _memory_facts(node: Node, place: int) -> Iterator[tuple[Severity, str]]:
    """Counts that stand still are history, not news."""
    history = node.gpus

    def gained(counter: str) -> int:
        return (
            int(history.gained(counter)[place])
            if history.rose_ago_s(counter)[place] <= ERRORS_RECENT_S
            else 0
        )

    if history.counter("remap_failed")[place] > 0:
        yield "critical", "a bad memory row that could not be remapped"
    if count := gained("ecc_uncorrected"):
        yield "critical", plural(count, "new uncorrectable memory error")
    if history.counter("remap_pending")[place] > 0:
        yield "warning", "a memory repair that waits for a reset"
    if count := gained("rows_remapped"):
        yield "warning", plural(count, "newly remapped memory row")
    if count := gained("ecc_corrected"):
        yield "warning" if count >= MANY_CORRECTED else "info", plural(count, "new corrected memory error")


_ERROR_ADVICE = {
    "critical": "Results may be wrong. Drain the node and reset the GPU; if it comes back, replace the GPU.",
    "warning": "Reset the GPU when it is next free (nvidia-smi -r), and see dmesg.",
    "info": "The GPU needs nothing. For a fault in a kernel, run the program under compute-sanitizer.",
}


def gpu_errors(cluster: Cluster) -> Iterator[Finding]:
    for node in reporting(cluster):
        if not (node.gpus.with_errors or node.events):
            continue
        for place, gpu in enumerate(node.gpus.layout.gpus):
            newest = {event.code: age_s for age_s, event in reversed(xids_of(node, gpu.uuid))}
            facts = [*_memory_facts(node, place)] if place in node.gpus.with_errors else []
            facts += [_xid_fact(code, age_s) for code, age_s in newest.items() if age_s <= ERRORS_RECENT_S]
            if facts and not gpu.error:
                facts.sort(key=lambda fact: SEVERITIES.index(fact[0]))
                severity, worst = facts[0]
                yield Finding(
                    "gpu-errors",
                    severity,
                    f"GPU {gpu.index} reports {worst}.",
                    "\n".join(fact for _, fact in facts),
                    _ERROR_ADVICE[severity],
                    node.name,
                    gpus=(gpu.index,),
                )


def gpu_throttled(cluster: Cluster) -> Iterator[Finding]:
    for node in reporting(cluster):
        history = node.gpus
        # The bit for hardware slowdown also flickers when clocks change, so one reading is not enough.
        if node.samples < 2 or not (history.last("throttle_bits", 3) >= 0x08).any():
            continue
        bits = np.nan_to_num(history.window("throttle_bits", SUSTAINED_S)[1]).astype(np.int64)
        bits &= _HARDWARE_SLOWDOWN | _TOO_HOT
        means = history.means(SUSTAINED_S)
        for place in np.flatnonzero((bits > 0).mean(0) > 0.5):
            gpu, seen = history.layout.gpus[place], int(np.bitwise_or.reduce(bits[:, place]))
            clock_mhz = means["sm_clock_mhz"][place]
            slowed = means["busy_pct"][place] >= UNDER_LOAD_PCT and clock_mhz < 0.9 * (
                gpu.max_sm_clock_mhz or 0
            )
            if gpu.error or not (seen & _HARDWARE_SLOWDOWN or slowed):
                continue
            reasons = ", ".join(throttle_reasons(seen))
            hot = seen & _TOO_HOT and not seen & _POWER_BRAKE
            yield Finding(
                "gpu-throttled",
                "warning",
                f"GPU {gpu.index} is held at {number(clock_mhz)} of {number(gpu.max_sm_clock_mhz)} MHz: "
                f"{reasons}.",
                f"{number(means['temperature_c'][place])} °C; it slows down at "
                f"{number(gpu.slowdown_temperature_c)} °C\n"
                f"{number(means['power_w'][place])} of {number(gpu.power_limit_w)} W",
                f"Check its {'fans, airflow and heat sink' if hot else 'power supply, cables and cooling'}. "
                "In a parallel job, the other ranks wait for this GPU.",
                node.name,
                gpus=(gpu.index,),
            )


def pcie_degraded(cluster: Cluster) -> Iterator[Finding]:
    """An idle link slows down to save power, so only one that has been under load throughout is judged."""
    for node in reporting(cluster):
        history, gpus = node.gpus, node.gpus.layout.gpus
        links = zip(
            history.latest("pcie_generation").tolist(), history.latest("pcie_width").tolist(), strict=True
        )
        slow = {
            place: link
            for place, (gpu, link) in enumerate(zip(gpus, links, strict=True))
            # Beside a chip-to-chip link, PCIe is one lane for management.
            if (link[0] < (gpu.pcie_max_generation or 0) or link[1] < (gpu.pcie_max_width or 0))
            and not gpu.c2c
        }
        if not slow or node.samples < 2:
            continue
        least_busy_pct = history.window("busy_pct", SUSTAINED_S)[1].min(0)
        facts = {
            gpus[place].index: f"Gen {number(generation)} x{number(width)} instead of "
            f"Gen {number(gpus[place].pcie_max_generation)} x{number(gpus[place].pcie_max_width)}"
            for place, (generation, width) in slow.items()
            if least_busy_pct[place] >= UNDER_LOAD_PCT
        }
        if facts:
            yield Finding(
                "pcie-degraded",
                "warning",
                f"Under load, PCIe of {numbered('GPU', facts)} runs at "
                f"{' or '.join(sorted({*facts.values()}))}.",
                "\n".join(f"GPU {index}: {fact}" for index, fact in facts.items()),
                "Copies to and from the host are slower. Compare LnkSta with LnkCap in lspci -vv; check the "
                "slot's lanes and the BIOS, and reseat the card or its riser.",
                node.name,
                gpus=tuple(facts),
            )
