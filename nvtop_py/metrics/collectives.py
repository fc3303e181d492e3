"""An NCCL job's calls by communicator, function and size, with their bus bandwidth."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from nvtop_py.metrics.links import peer_groups
from nvtop_py.snapshot import Node
from nvtop_py.store.arrays import Floats
from nvtop_py.store.ranks.job import JobView
from nvtop_py.wording import known

POINT_TO_POINT = ("Send", "Recv", "SendRecv")
# Of short collectives, the probe compares one for every 4 ms of transfer. Fewer than ten give no bandwidth.
MIN_TRANSFER_S = 0.04
# In windows, it times a tenth of the calls.
MIN_TRANSFER_IN_WINDOWS_S = 10 * MIN_TRANSFER_S


class CollectiveRow(Struct, frozen=True):
    name: str
    communicator: str  # the first 13 digits of its id in NCCL's log
    ranks: Sequence[int]  # the watched ranks that make these calls
    algorithm: str | None
    calls_per_s: float  # of one rank
    bytes: int  # of one call, as nccl-tests count them
    time_pct: float | None  # of a rank's time
    wait_pct: float | None  # also of all of a rank's time
    bus_bytes_per_s: float | None  # over the transfer time alone
    link_bytes_per_s: float | None  # what its GPUs' NVLinks could carry, if all of them are on one node


def bus_factor(function: str, ranks: int) -> float:
    """nccl-tests' factor from a call's bytes to those that cross each rank's links."""
    parts = {"AllReduce": 2, "AllGather": 1, "ReduceScatter": 1}.get(function)
    return parts * (ranks - 1) / ranks if parts and ranks else 1.0


def collective_rows(job: JobView, nodes: Sequence[Node], recent: bool) -> list[CollectiveRow]:
    """The one that takes the most time first. `nodes` are the job's own."""
    rates = job.nccl.rates(recent)
    keys, of_key = np.unique(rates.series << 32 | rates.ranks, return_inverse=True)
    calls, moved, time, wait = (
        np.bincount(of_key, values, len(keys)).astype(np.float64)
        for values in (rates.calls, rates.bytes, rates.time, rates.wait)
    )
    numbers, starts = np.unique(keys >> 32, return_index=True)
    min_transfer = (MIN_TRANSFER_IN_WINDOWS_S if job.members.estimated else MIN_TRANSFER_S) / (
        rates.span_s or 1
    )
    capacities: dict[int, float | None] = {}
    rows = []
    for number, start, end in zip(numbers.tolist(), starts, [*starts[1:], len(keys)], strict=False):
        own, series = slice(start, end), job.nccl.series[number]
        if (all_calls := calls[own].sum()) * rates.span_s < 0.5:
            continue
        name, group, ranks = job.function_names[series.function], job.groups[series.group], end - start
        across = rates.across[series.compared_as] if series.compared_as >= 0 else 0
        transfer = np.clip(time[own].mean() - wait[own].mean(), 0, time[own].mean()) * (1 - across)
        waiting = time[own].mean() - transfer
        if name not in POINT_TO_POINT:
            transfer = _best_transfer(transfer, time[own], min_transfer)
        if series.group not in capacities:
            capacities[series.group] = _link_capacity(job, nodes, series.group)
        bus_bytes_per_s = bus_factor(name, group.size) * moved[own].mean() / (transfer or np.nan)
        rows.append(
            CollectiveRow(
                name=name,
                communicator=f"{group.id:013x}",
                ranks=(keys[own] & 2**32 - 1).tolist(),
                algorithm=series.algorithm or None,
                calls_per_s=float(all_calls / ranks),
                bytes=round(moved[own].sum() / all_calls),
                time_pct=known(100 * time[own].mean()),
                wait_pct=known(100 * waiting),
                bus_bytes_per_s=known(bus_bytes_per_s),
                link_bytes_per_s=capacities[series.group],
            )
        )
    return sorted(rows, key=lambda row: (-(row.time_pct or 0), -row.bytes * row.calls_per_s))


def _best_transfer(estimate: float, time_by_rank: Floats, min_transfer: float) -> float:
    """No transfer takes longer than the quickest rank's calls, whose time is known without sampling."""
    quickest = float(time_by_rank.min())
    if estimate >= min_transfer:
        return min(estimate, quickest)
    return quickest if quickest < 2 * min_transfer else np.nan


def _link_capacity(job: JobView, nodes: Sequence[Node], group: int) -> float | None:
    """One way, of the member whose working links to a switch or to other members carry the least."""
    if job.groups[group].full_size or job.groups[group].size > len(job.members.ranks):
        return None
    indices = np.flatnonzero(np.isin(job.members.ranks, job.groups[group].members()))
    if len(indices) < job.groups[group].size or len(set(job.members.nodes[indices].tolist())) != 1:
        return None
    node, pids = nodes[job.members.nodes[indices[0]]], set(job.members.pid_array[indices].tolist())
    processes = [usage.process for usage in node.processes.everyone() if usage.process.pid in pids]
    held, layout = {uuid for process in processes for uuid in process.gpus_held}, node.gpus.layout
    gpus = [index for index, gpu in enumerate(layout.gpus) if gpu.uuid in held]
    links = [link for gpu in layout.gpus for link in gpu.links]
    capacities = [
        sum(
            links[index].capacity_bytes_per_s or 0
            for peer, own in peer_groups(node.links, gpu).items()
            if peer == "switch" or peer in gpus
            for index in own
        )
        for gpu in gpus
    ]
    return (min(capacities) or None) if len(gpus) > 1 else None
