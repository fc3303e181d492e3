"""The GPUs, links and kernels of a run's summary."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from nvtop_py.core.arrays import old_indices
from nvtop_py.core.snapshot import Node
from nvtop_py.core.wording import known
from nvtop_py.gpus.rows import SmSource, sm_activity, whole
from nvtop_py.kernels.rows import GridBounds, KernelRow
from nvtop_py.links.history import IDLE_RAW_BYTES_PER_S, MOVED_PAYLOAD_BYTES, link_keys
from nvtop_py.links.rows import LinkState
from nvtop_py.model.gpus import LINK_DOWN, LINK_UNWIRED
from nvtop_py.model.kernels import Triple
from nvtop_py.reports.summary.job_intervals import Counts

MAX_KERNELS = 200


class GpuTotal(Struct, frozen=True):
    host: str
    index: int
    uuid: str
    name: str
    in_job: bool  # the job was seen to hold it
    busy_pct: float | None
    sm_active_pct: float | None
    sm_active_source: SmSource | None
    energy_j: float | None
    tx_bytes: int | None  # over all its links
    rx_bytes: int | None
    link_note: str | None


class LinkTotal(Struct, frozen=True):
    host: str
    gpu: int
    link: int
    tx_bytes: int | None
    rx_bytes: int | None
    state: LinkState  # "idle" only if it never carried anything
    raw: bool  # the bytes include protocol overhead
    in_job: bool


class KernelTotal(Struct, frozen=True):
    """One launch shape, summed over processes and GPUs."""

    name: str
    full_name: str
    grid: Triple
    block: Triple
    sms_at_most: int | None
    sm_count: int | None
    calls: int
    time_s: float
    mean_s: float | None
    time_pct: float | None  # of all kernel time
    sampled: bool


def gpu_totals(node: Node, counts: Counts, held: Collection[str], bounds: GridBounds) -> list[GpuTotal]:
    rows = {gpu.uuid: row for gpu, row in zip(counts.layout.gpus, counts.gpus.tolist(), strict=False)}
    totals = []
    for gpu, bound_pct in zip(node.gpus.layout.gpus, bounds.sm_active_pct.tolist(), strict=True):
        if gpu.uuid not in rows:
            continue
        busy, busy_s, sm_active, sm_active_s, energy_j, tx_bytes, rx_bytes = rows[gpu.uuid]
        busy_pct = known(busy / busy_s) if busy_s > 0 else None
        measured_pct = known(sm_active / sm_active_s) if sm_active_s > 0 else None
        sm_active_pct, source = sm_activity(gpu, measured_pct, known(bound_pct))
        totals.append(
            GpuTotal(
                host=node.name,
                index=gpu.index,
                uuid=gpu.uuid,
                name=gpu.name,
                in_job=gpu.uuid in held,
                busy_pct=busy_pct,
                sm_active_pct=sm_active_pct,
                sm_active_source=source,
                energy_j=known(energy_j),
                tx_bytes=whole(tx_bytes),
                rx_bytes=whole(rx_bytes),
                link_note=gpu.link_note,
            )
        )
    return totals


def link_totals(node: Node, counts: Counts, held: Collection[str]) -> list[LinkTotal]:
    gpus = {gpu.uuid: gpu for gpu in node.gpus.layout.gpus}
    indices = old_indices(link_keys(counts.layout), node.links.keys).tolist()
    moved = counts.link_bytes.tolist()
    totals = []
    for (uuid, link), wiring, index in zip(node.links.keys, node.links.states, indices, strict=True):
        tx_bytes, rx_bytes = (
            map(whole, moved[index]) if index >= 0 and wiring != LINK_UNWIRED else (None, None)
        )
        raw = gpus[uuid].link_counter == "raw"
        # Even an idle link exchanges protocol traffic, which a raw counter sees.
        min_bytes = MOVED_PAYLOAD_BYTES + (IDLE_RAW_BYTES_PER_S * counts.watched_s if raw else 0)
        state: LinkState = "unmeasured"
        if wiring in (LINK_DOWN, LINK_UNWIRED):
            state = "down" if wiring == LINK_DOWN else "unused"
        elif tx_bytes is not None and rx_bytes is not None and counts.watched_s > 0:
            state = "active" if max(tx_bytes, rx_bytes) >= min_bytes else "idle"
        totals.append(
            LinkTotal(node.name, gpus[uuid].index, link, tx_bytes, rx_bytes, state, raw, uuid in held)
        )
    return totals


def kernel_totals(rows: Iterable[KernelRow]) -> list[KernelTotal]:
    shapes: dict[tuple[str, Triple, Triple], list[KernelRow]] = {}
    for row in rows:
        shapes.setdefault((row.full_name, row.grid, row.block), []).append(row)
    all_s = sum(row.time_s for alike in shapes.values() for row in alike)
    totals = []
    for alike in shapes.values():
        first, calls, time_s = alike[0], sum(row.calls for row in alike), sum(row.time_s for row in alike)
        totals.append(
            KernelTotal(
                first.name, first.full_name, first.grid, first.block, first.sms_at_most, first.sm_count,
                calls, time_s, time_s / calls if calls else None, 100 * time_s / all_s if all_s else None,
                any(row.sampled for row in alike),
            )
        )  # fmt: skip
    return sorted(totals, key=lambda total: -total.time_s)[:MAX_KERNELS]
