"""One GPU in words: everything that is known of it, and the reason for whatever is not."""

from collections.abc import Iterator

from nvtop_py.core.snapshot import Node
from nvtop_py.core.wording import DASH, duration, memory, number, percent, plural, rate
from nvtop_py.gpus.columns import sm_figure
from nvtop_py.gpus.xids import driver_fault, xid_meaning, xids_of
from nvtop_py.widgets.base.text import Line, joined, line_of
from nvtop_py.widgets.panes.gpus.columns import Shown

# The gauges and counters whose absence needs a reason, as this page calls them. Most have no fan.
_NAMES = {
    "busy_pct": "busy",
    "sm_active_pct": "SMs active",
    "sm_occupancy_pct": "occupancy",
    "tensor_pct": "tensor",
    "fp64_pct": "FP64",
    "fp32_pct": "FP32",
    "memory_bandwidth_pct": "bandwidth",
    "memory_busy_pct": "memory busy",
    "memory_used_bytes": "memory",
    "power_w": "power",
    "temperature_c": "temperature",
    "sm_clock_mhz": "SM clock",
    "memory_clock_mhz": "memory clock",
    "throttle_bits": "clock limits",
    "encoder_pct": "encoder",
    "decoder_pct": "decoder",
    "pcie_generation": "PCIe generation",
    "pcie_width": "PCIe width",
    "pcie_tx_bytes_per_s": "PCIe rates",
    "pcie_replays": "PCIe replays",
    "c2c_tx_bytes_per_s": "C2C",
    "ecc_corrected": "ECC",
    "rows_remapped": "repairs",
}
UNKNOWN_LABEL = "unknown"
_SOURCES = {"gpm": " (GPM)", "dcgm": " (DCGM)", "bound": " (from the grids)", None: ""}


def _parts(*parts: str | bool | None) -> str:
    return " · ".join(part for part in parts if isinstance(part, str) and part)


def facts(node: Node, gpu: Shown) -> Iterator[tuple[str, str]]:
    """Yields labels with their text, what matters most first."""
    info, row, layout = gpu.info, gpu.row, node.gpus.layout
    if info.error:
        yield "lost", f"GPU {info.index} {info.error}"
    for name in info.faults:
        yield "fault", f"it reports {driver_fault(name)[1]}"
    for age_s, event in xids_of(node, info.uuid)[:3]:
        yield f"Xid {event.code}", f"{xid_meaning(event.code)[1]}, {duration(round(age_s))} ago"
    for part in info.mig_instances:
        users = sum(user.mig_instance == part.id for user in info.users)
        used = f"{memory(node.gpus.mig_used_bytes.get(part.uuid))} of {memory(part.memory_bytes)}"
        yield (
            f"MIG {part.id}",
            _parts(part.profile, f"{number(part.sm_count)} SMs", used, plural(users, "process", "processes")),
        )
    if not info.error:
        yield from _figures(node, gpu)
        yield from _reasons(node, gpu)
    capability = info.compute_capability and "compute capability {}.{}".format(*info.compute_capability)
    yield "model", _parts(row.name, info.sm_count is not None and f"{info.sm_count} SMs", capability)
    yield "address", _parts(info.pci, info.known_uuid) or DASH
    yield "driver", _parts(layout.driver or DASH, layout.cuda and f"CUDA up to {layout.cuda}")


def _figures(node: Node, gpu: Shown) -> Iterator[tuple[str, str]]:
    info, row = gpu.info, gpu.row
    active = f"SMs active {sm_figure(row)}{_SOURCES[row.sm_active_source]}"
    yield "use", _parts(f"busy {percent(row.busy_pct)}", active, f"occupancy {percent(row.sm_occupancy_pct)}")
    units = {"tensor": row.tensor_pct, "FP64": row.fp64_pct, "FP32": row.fp32_pct}
    units |= {"encoder": row.encoder_pct, "decoder": row.decoder_pct}
    yield "units", _parts(*(f"{name} {percent(value)}" for name, value in units.items()))
    yield (
        "memory",
        _parts(
            f"{memory(row.memory_used_bytes)} of {memory(row.memory_bytes)}",
            info.unified_memory and "unified: these are the host's figures",
            f"bandwidth {percent(row.memory_bandwidth_pct)}",
            f"busy {percent(row.memory_busy_pct)}",
        ),
    )
    limits = DASH if row.throttle_reasons is None else ", ".join(row.throttle_reasons) or "nothing"
    yield (
        "clocks",
        _parts(
            f"SM {number(row.sm_clock_mhz)} of {number(info.max_sm_clock_mhz)} MHz",
            f"memory {number(row.memory_clock_mhz)} MHz",
            f"limited by: {limits}",
        ),
    )
    energy_j = node.gpus.energy_j()[gpu.column]
    yield (
        "power",
        _parts(
            f"{number(row.power_w)} of {number(row.power_limit_w)} W",
            f"{number(energy_j / 3600, 1)} Wh while watched",
            f"{number(row.temperature_c)} °C",
            row.fan_pct is not None and f"fan {percent(row.fan_pct)}",
        ),
    )
    yield (
        "PCIe",
        _parts(
            f"Gen {number(row.pcie_generation)} x{number(row.pcie_width)} of "
            f"Gen {number(info.pcie_max_generation)} x{number(info.pcie_max_width)}",
            f"tx {rate(row.pcie_tx_bytes_per_s)}, rx {rate(row.pcie_rx_bytes_per_s)}"
            f"{' (sampled)' if info.pcie_sampled else ''}",
            f"replays {number(row.pcie_replays)}",
        ),
    )
    if info.c2c:
        yield "C2C", f"tx {rate(row.c2c_tx_bytes_per_s)}, rx {rate(row.c2c_rx_bytes_per_s)}"
    repaired = "pages retired" if (info.compute_capability or (8, 0)) < (8, 0) else "rows remapped"
    yield (
        "errors",
        _parts(
            f"ECC {number(row.ecc_corrected)} corrected, {number(row.ecc_uncorrected)} uncorrectable",
            f"{repaired} {number(row.rows_remapped)}",
            bool(row.remap_pending) and "a repair waits for a reset",
            bool(row.remap_failed) and "a repair has failed",
        ),
    )


def _reasons(node: Node, gpu: Shown) -> Iterator[tuple[str, str]]:
    info = gpu.info
    lacking: dict[str, list[str]] = {}
    for name, label in _NAMES.items():
        if name in info.missing and not (name == "sm_active_pct" and gpu.row.sm_active_source):
            lacking.setdefault(info.missing[name], []).append(label)
    for reason, labels in lacking.items():
        yield UNKNOWN_LABEL, f"{', '.join(labels)}: {reason}"
        if "SMs active" in labels and not info.mig:
            yield "", "A job started with nvtop-py run gets a bound on SMs active from its grids."
    if node.samples < 2:
        yield UNKNOWN_LABEL, "rates and activity come with the second sample"


def host_facts(node: Node, in_full: bool) -> Line:
    host = node.host
    cores = f" of {number(host.layout.cores)} cores" if in_full else ""
    size = f" of {memory(host.layout.memory_bytes)}" if in_full else ""
    used = memory(host.latest("memory_used_bytes"))
    parts = (f"host CPU {percent(host.mean('cpu_pct'))}{cores}", f"RAM {used}{size}")
    return joined(line_of(part, "heading") for part in parts)
