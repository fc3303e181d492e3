"""What is wrong with a node's GPUs, whatever runs on them. These show at once."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.findings.rule import SEVERITIES, Finding, Rule, Severity
from nvtop_py.findings.xids import xid_meaning, xids_of
from nvtop_py.metrics.gpus import throttle_reasons
from nvtop_py.snapshot import Node, Snapshot, per_layout
from nvtop_py.store.arrays import Flags
from nvtop_py.wording import duration, number, numbered, plural

ERRORS_RECENT_S = 600.0
MANY_CORRECTED = 1000
SUSTAINED_S = 10.0
UNDER_LOAD_PCT = 50
# The power cap is left out: it is how a GPU under full load is meant to run.
_HARDWARE_SLOWDOWN, _TOO_HOT, _POWER_BRAKE = 0x08 | 0x40 | 0x80, 0x20 | 0x40, 0x80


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


def _memory_facts(node: Node, index: int) -> Iterator[tuple[Severity, str]]:
    """Counts that stand still are history, not news."""
    history = node.gpus

    def gained(counter: str) -> int:
        return (
            int(history.gained(counter)[index])
            if history.rose_ago_s(counter)[index] <= ERRORS_RECENT_S
            else 0
        )

    if history.counter("remap_failed")[index] > 0:
        yield "critical", "a bad memory row that could not be remapped"
    if count := gained("ecc_uncorrected"):
        yield "critical", plural(count, "new uncorrectable memory error")
    if history.counter("remap_pending")[index] > 0:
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


def gpu_errors(snapshot: Snapshot) -> Iterator[Finding]:
    with_events = np.array([bool(node.events) for node in snapshot.ordered], np.bool_)
    for node in reporting(snapshot, snapshot.gpus.with_errors.any(1) | with_events):
        for index, gpu in enumerate(node.gpus.layout.gpus):
            newest = {event.code: age_s for age_s, event in reversed(xids_of(node, gpu.uuid))}
            facts = [*_memory_facts(node, index)] if node.gpus.with_errors[index] else []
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


def pcie_degraded(snapshot: Snapshot) -> Iterator[Finding]:
    """An idle link slows down to save power, so only one that has been under load throughout is judged."""
    links = np.stack([snapshot.gpus.latest("pcie_generation"), snapshot.gpus.latest("pcie_width")], -1)
    slow = (links < snapshot.gpus.pcie_limits).any(-1) & (snapshot.gpus.latest("busy_pct") >= UNDER_LOAD_PCT)
    for node in reporting(snapshot, slow):
        loaded = node.gpus.window("busy_pct", SUSTAINED_S).min(0) >= UNDER_LOAD_PCT
        facts = {
            gpu.index: f"Gen {number(generation)} x{number(width)} instead of "
            f"Gen {number(gpu.pcie_max_generation)} x{number(gpu.pcie_max_width)}"
            for gpu, (generation, width), wanted in zip(
                node.gpus.layout.gpus,
                links[node.index].tolist(),
                slow[node.index, : len(loaded)] & loaded,
                strict=False,
            )
            if wanted
        }
        if facts and node.samples > 1:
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


RULES = (
    Rule(
        "gpu-lost",
        about="node",
        needs_s=0,
        check=gpu_lost,
        title="a GPU was lost",
        help="[A GPU has fallen off the bus, does not answer, or has no working driver](gpus.md#findings)",
    ),
    Rule(
        "gpu-errors",
        about="node",
        needs_s=0,
        check=gpu_errors,
        title="a GPU had errors",
        help="[A recent Xid or memory error, or a memory repair that is pending or has"
        " failed](gpus.md#findings)",
    ),
    Rule(
        "gpu-throttled",
        about="node",
        needs_s=0,
        check=gpu_throttled,
        title="a GPU was slowed down",
        help="[Heat or the power supply holds a GPU's clocks down](gpus.md#findings)",
    ),
    Rule(
        "pcie-degraded",
        about="node",
        needs_s=0,
        check=pcie_degraded,
        title="a PCIe link was slow",
        help="[A busy GPU's PCIe link is below its generation or width](gpus.md#findings)",
    ),
)
