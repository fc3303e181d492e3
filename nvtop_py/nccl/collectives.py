"""An NCCL job's calls by communicator, function and size, with their bus bandwidth."""

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Floats, Ints, memoized
from nvtop_py.core.snapshot import Node
from nvtop_py.core.window import Since
from nvtop_py.core.wording import known
from nvtop_py.links.rows import peer_groups

if TYPE_CHECKING:
    from nvtop_py.ranks.history.job import JobView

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
    parts = {"AllReduce": 2, "AllGather": 1, "ReduceScatter": 1, "AlltoAll": 1}.get(function)
    return parts * (ranks - 1) / ranks if parts and ranks else 1.0


class _Figures(Struct, frozen=True):
    """Arrays over the series that were called or took time. Rates and shares are means over their ranks."""

    series: Ints
    ranks: list[Ints]
    sizes: Ints  # how many ranks each has
    calls_per_s: Floats
    bytes: Floats  # of one call
    time: Floats
    wait: Floats
    quickest: Floats  # the least share of time that any of its ranks has


@memoized
def _figures(job: "JobView", since: Since) -> _Figures:
    rates = job.nccl.rates(since)
    keys, of_key = np.unique(rates.series << 32 | rates.ranks, return_inverse=True)
    series, starts, of_series, sizes = np.unique(
        keys >> 32, return_index=True, return_inverse=True, return_counts=True
    )
    by_rank = [
        np.bincount(of_key, values, len(keys))
        for values in (rates.calls, rates.bytes, rates.time, rates.wait)
    ]
    calls, moved, time, wait = (np.bincount(of_series, values, len(series)) / sizes for values in by_rank)
    compared_as = np.array([each.compared_as for each in job.nccl.series], np.int64)[series]
    transfer = np.clip(time - wait, 0, time) * (1 - np.append(rates.across, 0)[compared_as])
    quickest = np.full(len(series), np.inf)
    np.fmin.at(quickest, of_series, by_rank[2])
    called = calls * sizes * rates.span_s >= 0.5
    call_bytes, shown = moved / np.where(called, calls, np.inf), called | (time > 0)
    if since != "start" and (lasting := shown & ~called).any():  # one call took the whole window
        run = _figures(job, "start")
        run_bytes = dict(zip(run.series.tolist(), run.bytes.tolist(), strict=True))
        call_bytes[lasting] = [run_bytes.get(number, 0) for number in series[lasting].tolist()]
    ranks = list(compress(np.split(keys & 2**32 - 1, starts[1:]), shown))
    means = (each[shown] for each in (calls * called, call_bytes, time, time - transfer, quickest))
    return _Figures(series[shown], ranks, sizes[shown], *means)


def collective_rows(job: "JobView", nodes: Sequence[Node], since: Since) -> list[CollectiveRow]:
    """The one that takes the most time first. `nodes` are the job's own."""
    numbers = _figures(job, since).series.tolist()
    groups = [job.nccl.series[number].group for number in numbers]
    capacities = {group: _link_capacity(job, nodes, group) for group in set(groups)}
    rows = [_row(job, since, index, capacities[group]) for index, group in enumerate(groups)]
    return sorted(rows, key=lambda row: (-(row.time_pct or 0), -row.bytes * row.calls_per_s))


def most_waited_in(job: "JobView", since: Since) -> CollectiveRow | None:
    """Rules ask this every tick, so it builds only one row, and leaves out the links' capacity."""
    wait = np.nan_to_num(_figures(job, since).wait)
    return _row(job, since, int(wait.argmax()), None) if wait.any() else None


def waits_mostly_in_send_and_recv(job: "JobView", since: Since) -> bool:
    figures = _figures(job, since)
    names = [job.function_names[job.nccl.series[number].function] for number in figures.series.tolist()]
    wait = np.nan_to_num(figures.wait) * figures.sizes
    return bool(2 * wait[np.isin(names, POINT_TO_POINT)].sum() > wait.sum())


def _row(job: "JobView", since: Since, index: int, link_bytes_per_s: float | None) -> CollectiveRow:
    figures = _figures(job, since)
    series = job.nccl.series[figures.series[index]]
    name, group = job.function_names[series.function], job.groups[series.group]
    time, wait, calls_per_s = figures.time[index], figures.wait[index], float(figures.calls_per_s[index])
    bus_bytes_per_s = bus_factor(name, group.size) * figures.bytes[index] * calls_per_s
    transfer = time - wait
    if name not in POINT_TO_POINT:
        min_transfer_s = MIN_TRANSFER_IN_WINDOWS_S if job.members.estimated else MIN_TRANSFER_S
        transfer = _best_transfer(
            transfer, figures.quickest[index], min_transfer_s / job.nccl.rates(since).span_s
        )
    return CollectiveRow(
        name=name,
        communicator=f"{group.id:013x}",
        ranks=figures.ranks[index].tolist(),
        algorithm=series.algorithm or None,
        calls_per_s=calls_per_s,
        bytes=round(float(figures.bytes[index])),
        time_pct=known(100 * time),
        wait_pct=known(100 * wait),
        bus_bytes_per_s=known(bus_bytes_per_s / transfer) if transfer > 0 and calls_per_s else None,
        link_bytes_per_s=link_bytes_per_s,
    )


def _best_transfer(estimate: float, quickest: float, min_transfer: float) -> float:
    """No transfer takes longer than the quickest rank's calls, whose time is known without sampling."""
    if estimate >= min_transfer:
        return min(estimate, quickest)
    return quickest if quickest < 2 * min_transfer else np.nan


def _link_capacity(job: "JobView", nodes: Sequence[Node], group: int) -> float | None:
    """One way, of the member whose working links to a switch or to other members carry the least."""
    if job.groups[group].full_size or job.groups[group].size > len(job.members.ranks):
        return None
    indices = np.flatnonzero(np.isin(job.members.ranks, job.groups[group].members()))
    if len(indices) < job.groups[group].size or len(set(job.members.nodes[indices].tolist())) != 1:
        return None
    node, pids = nodes[job.members.nodes[indices[0]]], set(job.members.pid_array[indices].tolist())
    processes = [node.processes.by_pid[pid] for pid in pids & node.processes.by_pid.keys()]
    processes = processes or [
        usage.process for usage in node.processes.everyone() if usage.process.pid in pids
    ]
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
