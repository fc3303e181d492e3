"""What is wrong with a node's GPUs, whatever runs on them. These show at once."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from nvtop_py.core.arrays import Flags, Floats, Ints
from nvtop_py.core.finding import SEVERITIES, Finding, Rule, Severity
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.wording import duration, number, numbered, plural
from nvtop_py.gpus.history import NodeGpus
from nvtop_py.gpus.rows import throttle_reasons
from nvtop_py.gpus.xids import (
    DISTRUST_RESULTS,
    KEEP_WATCHING,
    REPLACE,
    RESET_LATER,
    driver_fault,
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
_LOCKED, _POWER_CAP = 0x02, 0x04
# Twins under load run within a few per cent of each other, unless one is at its power cap.
SLOW_CLOCK_SHARE = 2 / 3
# DCGM's limits for a GPU's whole life: it fails one for its pages, and warns for its rows.
MAX_RETIRED_PAGES, MAX_REMAPPED_ROWS = 63, 512
# PCIe allows one wrong bit in 10**12. A lane carries so many Gbit/s, by its generation.
_PCIE_GBIT_PER_S = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}


class _Fact(NamedTuple):
    severity: Severity
    text: str
    advice: str


def reporting(snapshot: Snapshot, mask: Flags | list[bool]) -> Iterator[Node]:
    """Yields the nodes that a mask chooses, if their GPU figures describe their last known moment."""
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


def _xid_fact(code: int | None, age_s: float) -> _Fact:
    severity, meaning = xid_meaning(code)
    return _Fact(severity, f"Xid {code} ({meaning}), {duration(round(age_s))} ago", xid_advice(code))


def _memory_facts(node: Node, index: int) -> Iterator[_Fact]:
    """Counts that stand still are history, not news."""
    history = node.gpus

    def gained(counter: str) -> int:
        recent = history.rose_ago_s(counter)[index] <= ERRORS_RECENT_S
        return int(history.gained(counter)[index]) if recent else 0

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
    repaired = history.counter("rows_remapped")[index]
    retires_pages = (history.layout.gpus[index].compute_capability or (8, 0)) < (8, 0)
    if retires_pages and repaired >= MAX_RETIRED_PAGES:
        yield _Fact("critical", f"{number(repaired)} retired memory pages, and can retire no more", REPLACE)
    elif repaired >= MAX_REMAPPED_ROWS:
        yield _Fact("warning", f"{number(repaired)} remapped memory rows", REPLACE)


def _replay_facts(node: Node, index: int) -> Iterator[_Fact]:
    """PCIe sends a damaged packet again. Like DCGM, allow as many as the standard's error rate explains."""
    history = node.gpus
    if not history.rose_ago_s("pcie_replays")[index] <= 60:
        return
    generation, width = np.nan_to_num(history.pcie_limits[index], nan=16)
    watched_s, replays = max(node.watched_s, 60), history.gained("pcie_replays")[index]
    if replays > math.ceil(_PCIE_GBIT_PER_S.get(int(generation), 64) * 1e-3 * width * watched_s):
        text = f"{number(replays)} PCIe replays in {duration(round(node.watched_s))}"
        yield _Fact("warning", text, "Its PCIe link damages packets. Reseat the card or its riser.")


@per_layout
def _has_driver_fault(node: Node) -> bool:
    return any(gpu.faults for gpu in node.gpus.layout.gpus)


def gpu_errors(snapshot: Snapshot) -> Iterator[Finding]:
    gpus = snapshot.gpus
    if (counted := gpus.has_counted_faults).any():
        worn = gpus.counter("rows_remapped") >= MAX_RETIRED_PAGES
        counted = gpus.with_errors | worn | (gpus.gained("pcie_replays") > 0)
    reported = np.array([bool(node.events) or _has_driver_fault(node) for node in snapshot.ordered], np.bool_)
    for node in reporting(snapshot, counted.any(1) | reported):
        for index, gpu in enumerate(node.gpus.layout.gpus):
            newest = {event.code: age_s for age_s, event in reversed(xids_of(node, gpu.uuid))}
            facts = [_Fact(*driver_fault(name)) for name in gpu.faults]
            if counted[node.index, index]:
                facts += [*_memory_facts(node, index), *_replay_facts(node, index)]
            facts += [_xid_fact(code, age_s) for code, age_s in newest.items() if age_s <= ERRORS_RECENT_S]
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


def _throttled(history: NodeGpus) -> Ints:
    """Gives each GPU's bits for heat and for the power supply, or 0 unless most of the last ticks had one."""
    bits = np.nan_to_num(history.window("throttle_bits", SUSTAINED_S)).astype(np.int64)
    bits &= _HARDWARE_SLOWDOWN | _TOO_HOT
    return np.where((bits > 0).mean(0) > 0.5, np.bitwise_or.reduce(bits), 0)


def gpu_throttled(snapshot: Snapshot) -> Iterator[Finding]:
    # The bit for hardware slowdown also flickers when clocks change, so one reading is not enough.
    for node in reporting(snapshot, snapshot.gpus.last("throttle_bits", 3) >= 0x08):
        if node.samples < 2:
            continue
        history = node.gpus
        throttled, means = _throttled(history), history.means(SUSTAINED_S)
        for index in np.flatnonzero(throttled):
            gpu, seen = history.layout.gpus[index], int(throttled[index])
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


def _slow_clock(node: Node, index: int, twin: int, clocks_mhz: Floats) -> Finding | None:
    """Returns None if `gpu-throttled` has the cause, or if the GPU only meets a cap that its twin shares."""
    history = node.gpus
    gpu, other = history.layout.gpus[index], history.layout.gpus[twin]
    readings = history.window("throttle_bits", SUSTAINED_S)[:, index]
    bits = int(np.bitwise_or.reduce(np.nan_to_num(readings).astype(np.int64)))
    power_w, limit_w = history.mean("power_w", SUSTAINED_S)[index], gpu.power_limit_w or 0
    # Under one cap, the GPU with the heavier kernels may run at a third of its twin's clock.
    capped = (bits & _POWER_CAP or np.isnan(readings).all()) and not power_w < limit_w / 2
    lower_limit = limit_w < (other.power_limit_w or 0)
    if _throttled(history)[index] or (capped and not lower_limit):
        return None
    if bits & _LOCKED:
        why, advice = "its clocks were set by hand", "Reset them (nvidia-smi -rgc, and -rac)."
    elif capped:
        why = f"its power limit is {number(limit_w)} W, against {number(other.power_limit_w)}"
        advice = "Give all GPUs the same limit (nvidia-smi -pl)."
    else:
        why = ", ".join(throttle_reasons(bits & ~1)) or "the driver gives no reason"
        advice = "Undo any lock on its clocks (nvidia-smi -rgc). Else drain the node, and reset the GPU."
    return Finding(
        "gpu-slow-clock",
        "warning",
        f"GPU {gpu.index} runs at {number(clocks_mhz[index])} MHz under load, and its twin GPU {other.index}"
        f" at {number(clocks_mhz[twin])}: {why}.",
        f"Both were at least {UNDER_LOAD_PCT}% busy for {duration(min(node.watched_s, SUSTAINED_S))}.\n"
        f"GPU {gpu.index} draws {number(power_w)} of {number(gpu.power_limit_w)} W.",
        f"{advice} In a parallel job, the other ranks wait for this GPU.",
        node.name,
        gpus=(gpu.index,),
    )


def gpu_slow_clock(snapshot: Snapshot) -> Iterator[Finding]:
    """An idle GPU lowers its clock, so only GPUs that were busy at every tick are compared."""
    gpus = snapshot.gpus
    highest_mhz = np.fmax.reduce(gpus.window("sm_clock_mhz", SUSTAINED_S), 1, initial=np.nan)
    if not (highest_mhz < SLOW_CLOCK_SHARE * np.fmax.reduce(highest_mhz, 1, keepdims=True, initial=0)).any():
        return
    loaded = np.fmin.reduce(gpus.window("busy_pct", SUSTAINED_S), 1, initial=np.nan) >= UNDER_LOAD_PCT
    usual_mhz = np.where(loaded & ~gpus.lost, gpus.mean("sm_clock_mhz", SUSTAINED_S), np.nan)
    fastest_mhz = np.fmax.reduce(usual_mhz, 1, keepdims=True, initial=np.nan)
    suspect = loaded & ~gpus.lost & (highest_mhz < SLOW_CLOCK_SHARE * fastest_mhz)
    for node in reporting(snapshot, suspect.any(1)):
        infos, clocks_mhz = node.gpus.layout.gpus, usual_mhz[node.index]
        for index in np.flatnonzero(suspect[node.index]).tolist() if node.samples > 1 else ():
            twins = [n for n, gpu in enumerate(infos) if gpu.name == infos[index].name and clocks_mhz[n] > 0]
            twin = max(twins, key=clocks_mhz.item, default=index)
            slow = highest_mhz[node.index, index] < SLOW_CLOCK_SHARE * clocks_mhz[twin]
            if slow and not infos[index].only_draws and (found := _slow_clock(node, index, twin, clocks_mhz)):
                yield found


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


_fault = partial(Rule, about="node", needs_s=0)
RULES = (
    _fault(
        "gpu-lost",
        check=gpu_lost,
        title="a GPU was lost",
        help="A GPU has fallen off the bus, does not answer, or has no working driver",
    ),
    _fault(
        "gpu-errors",
        check=gpu_errors,
        title="a GPU had errors",
        help="A recent Xid, memory or PCIe error, or a fault that the driver reports, such as a due reset",
    ),
    _fault(
        "gpu-throttled",
        check=gpu_throttled,
        title="a GPU was slowed down",
        help="Heat or the power supply holds a GPU's clocks down",
    ),
    _fault(
        "gpu-slow-clock",
        check=gpu_slow_clock,
        title="a GPU's clock was slow",
        help="Under load, a GPU's clock stays below two thirds of a twin's",
    ),
    _fault(
        "pcie-degraded",
        check=pcie_degraded,
        title="a PCIe link was slow",
        help="A GPU's PCIe link is below its generation, or has lost lanes",
    ),
)
