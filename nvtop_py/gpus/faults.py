"""What is wrong with a node's GPUs, whatever runs on them. These show at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nvtop_py.core.arrays import Flags
from nvtop_py.core.finding import SEVERITIES, Finding, Rule, Severity
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.wording import duration, number, numbered, plural
from nvtop_py.gpus.rows import throttle_reasons
from nvtop_py.gpus.xids import (
    DISTRUST_RESULTS,
    KEEP_WATCHING,
    RESET_LATER,
    xid_advice,
    xid_meaning,
    xids_of,
)

ERRORS_RECENT_S = 600.0
MANY_CORRECTED = 1000
SUSTAINED_S = 10.0
UNDER_LOAD_PCT = 50
# The power cap is left out: it is how a GPU under full load is meant to run.
_HARDWARE_SLOWDOWN, _TOO_HOT, _POWER_BRAKE = 0x08 | 0x40 | 0x80, 0x20 | 0x40, 0x80


class _Fact(NamedTuple):
    severity: Severity
    text: str
    advice: str


def reporting(snapshot: Snapshot, mask: Flags | list[bool]) -> Iterator[Node]:
    """Of the nodes that a mask chooses, those whose GPU figures describe their last known moment."""
    return (node for node in snapshot.where(mask) if node.state in ("live", "ended") and node.samples)


@per_layout
def _has_lost_gpu(node: Node) -> bool:
    return node.gpus.layout.broken or any(gpu.error for gpu in node.gpus.layout.gpus)


def gpu_lost(snapshot: Snapshot) -> Iterator[Finding]:
    for node in reporting(snapshot, list(map(_has_lost_gpu, snapshot.ordered))):
        layout = node.gpus.layout
        if layout.broken:
            cause, _, advice = (layout.note or "The NVIDIA driver does not work.").partition(". ")
            summary = f"{cause.removesuffix('.')}."
            yield Finding("gpu-lost", "critical", summary, "NVML shows no GPU.", advice, node.name)
        for gpu in layout.gpus:
            if gpu.error:
                evidence = [
                    f"{gpu.name} at {gpu.pci or 'an unknown address'}, {gpu.known_uuid or 'UUID unknown'}"
                ]
                evidence += [
                    _xid_fact(event.code, age_s).text for age_s, event in xids_of(node, gpu.uuid)[:3]
                ]
                yield Finding(
                    "gpu-lost",
                    "critical",
                    f"GPU {gpu.index} {gpu.error}.",
                    "\n".join(evidence),
                    "Look for Xid lines in dmesg. Drain the node, then reset the GPU or reboot.",
                    node.name,
                    gpus=(gpu.index,),
                )


def _xid_fact(code: int | None, age_s: float, fatal: bool = False) -> _Fact:
    severity, meaning = xid_meaning(code)
    return _Fact(
        "critical" if fatal else severity,
        f"Xid {code} ({meaning}), {duration(round(age_s))} ago",
        xid_advice(code),
    )


def _memory_facts(node: Node, index: int) -> Iterator[_Fact]:
    """Counts that stand still are history, not news."""
    history = node.gpus

    def gained(counter: str) -> int:
        return (
            int(history.gained(counter)[index])
            if history.rose_ago_s(counter)[index] <= ERRORS_RECENT_S
            else 0
        )

    if history.counter("remap_failed")[index] > 0:
        yield _Fact("critical", "a bad memory row that could not be remapped", DISTRUST_RESULTS)
    if count := gained("ecc_uncorrected"):
        yield _Fact("critical", plural(count, "new uncorrectable memory error"), DISTRUST_RESULTS)
    if history.counter("remap_pending")[index] > 0:
        yield _Fact("warning", "a memory repair that waits for a reset", RESET_LATER)
    if count := gained("rows_remapped"):
        yield _Fact("warning", plural(count, "newly remapped memory row"), KEEP_WATCHING)
    if count := gained("ecc_corrected"):
        severity: Severity = "warning" if count >= MANY_CORRECTED else "info"
        yield _Fact(severity, plural(count, "new corrected memory error"), KEEP_WATCHING)


def gpu_errors(snapshot: Snapshot) -> Iterator[Finding]:
    with_events = np.array([bool(node.events) for node in snapshot.ordered], np.bool_)
    for node in reporting(snapshot, snapshot.gpus.with_errors.any(1) | with_events):
        for index, gpu in enumerate(node.gpus.layout.gpus):
            newest = {event.code: age_s for age_s, event in reversed(xids_of(node, gpu.uuid))}
            facts = [*_memory_facts(node, index)] if node.gpus.with_errors[index] else []
            # Only a pasted line of the kernel's log has a text, in which NVLink 5 marks its fatal errors.
            fatal = {event.code for _, event in xids_of(node, gpu.uuid) if " Fatal " in event.text}
            facts += [
                _xid_fact(code, age_s, code in fatal)
                for code, age_s in newest.items()
                if age_s <= ERRORS_RECENT_S
            ]
            if facts and not gpu.error:
                facts.sort(key=lambda fact: SEVERITIES.index(fact.severity))
                severity, worst, advice = facts[0]
                ages_s = [age_s for age_s, _ in xids_of(node, gpu.uuid) if age_s <= ERRORS_RECENT_S]
                yield Finding(
                    "gpu-errors",
                    severity,
                    f"GPU {gpu.index} reports {worst}.",
                    "\n".join(fact.text for fact in facts),
                    advice,
                    node.name,
                    gpus=(gpu.index,),
                    since_s=snapshot.unix_time(node.last_seen_s - max(ages_s)) if ages_s else None,
                )


def gpu_throttled(snapshot: Snapshot) -> Iterator[Finding]:
    # The bit for hardware slowdown also flickers when clocks change, so one reading is not enough.
    for node in reporting(snapshot, snapshot.gpus.last("throttle_bits", 3) >= 0x08):
        if node.samples < 2:
            continue
        history = node.gpus
        bits = np.nan_to_num(history.window("throttle_bits", SUSTAINED_S)).astype(np.int64)
        bits &= _HARDWARE_SLOWDOWN | _TOO_HOT
        means = history.means(SUSTAINED_S)
        for index in np.flatnonzero((bits > 0).mean(0) > 0.5):
            gpu, seen = history.layout.gpus[index], int(np.bitwise_or.reduce(bits[:, index]))
            clock_mhz = means["sm_clock_mhz"][index]
            slowed = means["busy_pct"][index] >= UNDER_LOAD_PCT and clock_mhz < 0.9 * (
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
                f"{number(means['temperature_c'][index])} °C; it slows down at "
                f"{number(gpu.slowdown_temperature_c)} °C\n"
                f"{number(means['power_w'][index])} of {number(gpu.power_limit_w)} W",
                f"Check its {'fans, airflow and heat sink' if hot else 'power supply, cables and cooling'}. "
                "In a parallel job, the other ranks wait for this GPU.",
                node.name,
                gpus=(gpu.index,),
            )


def _pcie_fact(node: Node, index: int) -> tuple[Severity, str] | None:
    """An idle link slows down to save power, and many healthy machines have narrow slots."""
    history, gpus = node.gpus, node.gpus.layout.gpus
    generation, width = (history.latest(gauge)[index] for gauge in ("pcie_generation", "pcie_width"))
    max_generation, max_width = history.pcie_limits[index]
    loaded = node.samples > 1 and history.window("busy_pct", SUSTAINED_S)[:, index].min() >= UNDER_LOAD_PCT
    slow = generation < max_generation
    switched_widths = history.switched_pcie_width
    twins_width = np.fmax.reduce(switched_widths[[gpu.name == gpus[index].name for gpu in gpus]])
    link = f"Gen {number(generation)} x{number(width)}"
    if switched_widths[index] < twins_width and (loaded or not slow):
        return "warning", f"{link}, while others on its board have x{number(twins_width)}"
    if not loaded or not (slow or width < max_width):
        return None
    fact = f"{link} instead of Gen {number(max_generation)} x{number(max_width)}"
    if width < history.widest_pcie[index]:
        return "warning", f"{fact}, down from x{number(history.widest_pcie[index])}"
    return "warning" if slow else "info", fact


_PCIE_ADVICE: dict[Severity, str] = {
    "warning": "Copies to and from the host are slower. Compare LnkSta with LnkCap in lspci -vv; check the "
    "slot's lanes and the BIOS, and reseat the card or its riser.",
    "info": "It has had no more lanes while watched, and many machines are built with narrow slots. "
    "The slot's LnkCap in lspci -vv says how many it has.",
}


def pcie_degraded(snapshot: Snapshot) -> Iterator[Finding]:
    gpus = snapshot.gpus
    links = np.stack([gpus.latest("pcie_generation"), gpus.latest("pcie_width")], -1)
    below_limit = (links < gpus.pcie_limits).any(-1) & (gpus.latest("busy_pct") >= UNDER_LOAD_PCT)
    widths = gpus.switched_pcie_width
    suspect = below_limit | (widths < np.fmax.reduce(widths, 1, keepdims=True, initial=np.nan))
    for node in reporting(snapshot, suspect):
        by_severity: dict[Severity, dict[int, str]] = {}
        for index in np.flatnonzero(suspect[node.index]).tolist():
            if found := _pcie_fact(node, index):
                by_severity.setdefault(found[0], {})[node.gpus.layout.gpus[index].index] = found[1]
        for severity, facts in by_severity.items():
            yield Finding(
                "pcie-degraded",
                severity,
                f"PCIe of {numbered('GPU', facts)} runs at {' or '.join(sorted({*facts.values()}))}.",
                "\n".join(f"GPU {index}: {fact}" for index, fact in facts.items()),
                _PCIE_ADVICE[severity],
                node.name,
                gpus=tuple(facts),
            )


RULES = (
    Rule(
        "gpu-lost",
        about="node",
        needs_s=0,
        check=gpu_lost,
        title="a GPU was lost",
        help="A GPU has fallen off the bus, does not answer, or has no working driver",
    ),
    Rule(
        "gpu-errors",
        about="node",
        needs_s=0,
        check=gpu_errors,
        title="a GPU had errors",
        help="A recent Xid or memory error, or a memory repair that is pending or has failed",
    ),
    Rule(
        "gpu-throttled",
        about="node",
        needs_s=0,
        check=gpu_throttled,
        title="a GPU was slowed down",
        help="Heat or the power supply holds a GPU's clocks down",
    ),
    Rule(
        "pcie-degraded",
        about="node",
        needs_s=0,
        check=pcie_degraded,
        title="a PCIe link was slow",
        help="A GPU's PCIe link is below its generation, or has lost lanes",
    ),
)
