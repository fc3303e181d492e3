"""`rank-stalled` without a probe: a job's links fall silent while its GPUs stay busy.

A collective's kernel spins while it waits, so a hung job looks fully busy.
"""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, structs

from nvtop_py.core.arrays import Floats
from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import duration, number, numbered, percent
from nvtop_py.links.history import IDLE_PAYLOAD_BYTES_PER_S
from nvtop_py.model.ranks import base_job
from nvtop_py.processes.jobs import Job, running_jobs
from nvtop_py.processes.suspension import running_s
from nvtop_py.ranks.rows import job_rows

BUSY_PCT = 80.0
# A job that talks in bursts is given this many times its longest earlier pause.
PAUSES_ALLOWED = 2.0
# One broadcast of the weights may straddle two ticks. A job that talks for longer is expected to go on.
MIN_TALK_TICKS = 2.5
# How far a GPU must stand from the middle one to differ: in points, and as a share of the power.
ODD_POINTS, ODD_POWER_SHARE = 30.0, 0.3


class _Gpus(Struct, frozen=True):
    """One job's GPUs on one node."""

    node: Node
    indices: list[int]
    silent_s: float


def _silent_gpus(node: Node, pids: dict[int, int]) -> _Gpus | None:
    """`pids` hold the GPUs at its keys. None unless this job has moved bytes on their links."""
    links, indices = node.links, sorted(pids)
    if not links.states or np.isnan(links.gpu_rates.latest()[indices]).all():
        return None
    held_s = min(links.held_since_s.get((links.layout.gpus[gpu].uuid, pids[gpu]), 0.0) for gpu in indices)
    moved_s = np.fmax.reduce(links.gpu_moved_s[indices])
    talked_s = moved_s - np.fmin.reduce(links.gpu_first_moved_s[indices])
    if not talked_s >= MIN_TALK_TICKS * max(node.interval_s, 1):
        return None
    silent_s = max(running_s(node, pid, links.now_s - moved_s) for pid in pids.values())
    return _Gpus(node, indices, silent_s) if moved_s > held_s else None


def _longest_pause_s(gpus: _Gpus) -> float:
    spans_s, rates = gpus.node.links.gpu_rates.window(np.inf)
    idle_below = np.fmax(gpus.node.links.gpu_idle_below, IDLE_PAYLOAD_BYTES_PER_S)
    talking = (rates >= idle_below[:, None])[:, gpus.indices].any((1, 2))
    return float(np.diff(np.cumsum(spans_s)[talking]).max(initial=0))


def _gauge(parts: list[_Gpus], name: str, seconds: float) -> Floats:
    return np.concatenate([part.node.gpus.mean(name, seconds)[part.indices] for part in parts])


def _distance(values: Floats) -> tuple[Floats, float]:
    middle = float(np.median(values[values == values])) if (values == values).any() else np.nan
    return np.abs(values - middle), middle


def _suspicion(job: Job, parts: list[_Gpus]) -> Finding | None:
    silent_s = min(part.silent_s for part in parts)
    busy_pct = _gauge(parts, "busy_pct", WINDOW_S)
    stays_busy = (busy_pct >= BUSY_PCT) & (_gauge(parts, "busy_pct", silent_s) >= BUSY_PCT)
    if len(busy_pct) < 2 or 2 * np.count_nonzero(stays_busy) < len(busy_pct):
        return None
    if silent_s < PAUSES_ALLOWED * max(map(_longest_pause_s, parts)):
        return None
    sm_pct, power_w = _gauge(parts, "sm_active_pct", WINDOW_S), _gauge(parts, "power_w", WINDOW_S)
    power_off_w, usual_w = _distance(power_w)
    odd = ~stays_busy | (_distance(sm_pct)[0] > ODD_POINTS) | (power_off_w > ODD_POWER_SHARE * usual_w)
    located = [
        (part.node.name, part.node.gpus.layout.gpus[gpu].index) for part in parts for gpu in part.indices
    ]
    differing = np.flatnonzero(odd).tolist() if 2 * np.count_nonzero(odd) <= len(odd) else []

    def named(index: int) -> str:
        return f"GPU {located[index][1]}" + (f" on {located[index][0]}" if len(parts) > 1 else "")

    def state(index: int) -> str:
        power = number(power_w[index], 0, " W")
        return f"busy {percent(busy_pct[index])}, SMs active {percent(sm_pct[index])}, {power}"

    hosts = {located[index][0] for index in differing} or {part.node.name for part in parts}
    host = min(hosts) if len(hosts) == 1 else None
    indices = tuple(located[index][1] for index in differing) if host else ()
    which = (
        named(differing[0]) if len(differing) == 1 else numbered("GPU", indices) if host else "several GPUs"
    )
    evidence = [
        f"{job.program} ({job.id}) moved bytes over NVLink until {duration(silent_s)} ago, and none since.",
        f"{np.count_nonzero(stays_busy)} of its {len(located)} GPUs stay busy, as they do while NCCL waits.",
        *(f"{named(index)} differs: {state(index)}." for index in differing[:4]),
        *(f"A usual one, {named(index)}: {state(index)}." for index in np.flatnonzero(~odd)[:1].tolist()),
    ]
    return Finding(
        "rank-stalled",
        "warning" if job.certain else "info",
        f"Suspected stall: the links of {job.program} have been silent for {duration(silent_s)} while its"
        " GPUs stay busy"
        + (f"; {which} {'differs' if len(differing) == 1 else 'differ'}." if differing else "."),
        "\n".join(evidence),
        f"Look at the stack of {'the rank on that GPU' if differing else 'a rank'} with py-spy or gdb. Under"
        " `nvtop-py run` the probes name the rank. If long silences are normal here, raise --stall.",
        host,
        job.id,
        indices,
    )


def suspected(snapshot: Snapshot, certain: bool) -> Iterator[Finding]:
    if not any(snapshot.links.states):
        return
    silent = snapshot.links.gpu_moved_s <= snapshot.links.now_s[:, None] - snapshot.stall_s
    if not (silent.any(1) & (snapshot.watched_s >= snapshot.stall_s)).any():
        return
    # A probe that sees the ranks communicate, or sees their kernels, knows better.
    probed = {base_job(job.id) for job in job_rows(snapshot) if job.timing.sees_communication()}
    for job in running_jobs(snapshot):
        if job.id in probed or job.certain != certain:
            continue
        if not any(silent[snapshot.nodes[host].index].any() for host in job.by_host):
            continue
        by_host: dict[str, dict[int, int]] = {}
        for member in job.members:
            if member.gpus and snapshot.nodes[member.host].state == "live":
                by_host.setdefault(member.host, {}).update(dict.fromkeys(member.gpus, member.process.pid))
        parts = [part for host, pids in by_host.items() if (part := _silent_gpus(snapshot.nodes[host], pids))]
        silent_s = min((part.silent_s for part in parts), default=0.0)
        if silent_s >= snapshot.stall_s and (found := _suspicion(job, parts)):
            yield structs.replace(found, since_s=snapshot.unix_time(snapshot.now_s - float(silent_s)))
