"""`nvlink-unused` and `nvlink-bypassed`, the rules about traffic that avoids NVLink."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Flags, Floats
from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.table import HISTORY_TICKS
from nvtop_py.core.wording import duration, known, numbered, percent, rate
from nvtop_py.links.detours import (
    MUCH_BYTES_PER_S,
    detour_of,
    how_to_stay_on_nvlink,
    linked_gpus,
    logged_detours,
    missing_link,
)
from nvtop_py.links.history import HOLDS_FOR_S, NodeLinks
from nvtop_py.links.idle_causes import idle_causes, setting_causes
from nvtop_py.links.rows import peer_groups
from nvtop_py.model.gpus import LINK_ASLEEP, LINK_DOWN, LINK_UNREAD, LINK_UP
from nvtop_py.processes.jobs import Job, Member, running_jobs

BUSY_PCT = 30.0
MAX_FACTS = 4
# A ring that stays on the links sends as much as it receives. One that leaves them has next to nothing back.
ONE_WAY_SHARE = 0.1
_LITTLE_TO_GAIN = (
    "That is how independent work and pipeline stages look, and then NVLink has little to give. Look further"
    " only if these GPUs were meant to exchange much."
)


class _Work(Struct, frozen=True):
    """A job's share of one node, or the busy GPUs of a node whose processes cannot be seen."""

    node: Node
    since_s: dict[int, float]  # by each GPU's place in the layout, when it was taken
    job: Job | None = None
    members: Sequence[Member] = ()

    @property
    def job_id(self) -> str | None:
        return self.job.id if self.job else None

    @property
    def name(self) -> str:
        return self.job.program if self.job else "Unseen work"

    @property
    def busy_gpus(self) -> list[int]:
        """Returns the GPUs that it has had for long enough, and keeps busy. MIG hides the load."""
        links, busy_pct = self.node.links, self.node.gpus.mean("busy_pct", HOLDS_FOR_S)
        return [
            gpu
            for gpu, held_s in sorted(self.since_s.items())
            if links.now_s - held_s >= HOLDS_FOR_S
            and (busy_pct[gpu] >= BUSY_PCT or (links.layout.gpus[gpu].mig and known(busy_pct[gpu]) is None))
        ]

    @property
    def silent_gpus(self) -> list[int]:
        """The busy GPUs with silent links. A single burst on any link shows that the job can reach them."""
        links = self.node.links
        if any(links.gpu_moved_s[gpu] >= held_s for gpu, held_s in self.since_s.items()):
            return []
        return [gpu for gpu in self.busy_gpus if _silent_and_linked(links, gpu)]

    def indices(self, gpus: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.node.gpus.layout.gpus[gpu].index for gpu in gpus)


def live_nodes(snapshot: Snapshot, mask: Flags | list[bool], watched_s: float = 0) -> Iterator[Node]:
    return (node for node in snapshot.where(mask) if node.state == "live" and node.watched_s >= watched_s)


def _work_on(snapshot: Snapshot, mask: Flags) -> Iterator[_Work]:
    """Whatever uses two GPUs or more on the nodes that a mask chooses."""
    nodes = {node.name: node for node in live_nodes(snapshot, mask, HOLDS_FOR_S)}
    accounted: set[tuple[str, int]] = set()
    for job in running_jobs(snapshot) if nodes else ():
        for host, members in job.by_host.items():
            if host not in nodes:
                continue
            since_s = _held_since_s(nodes[host].links, members)
            if len(since_s) > 1 or any(member.process.resolved for member in members):
                accounted.update((host, gpu) for gpu in since_s)
            if len(since_s) > 1:
                yield _Work(nodes[host], since_s, job, members)
    for host, node in nodes.items():
        gpus = node.gpus.layout.gpus
        unseen = [n for n, gpu in enumerate(gpus) if (host, n) not in accounted and not gpu.only_draws]
        if len(unseen) > 1:
            yield _Work(node, _busy_since_s(node, unseen))


def _held_since_s(links: NodeLinks, members: Sequence[Member]) -> dict[int, float]:
    since_s: dict[int, float] = {}
    for member in members:
        for gpu in member.gpus:
            key = links.layout.gpus[gpu].uuid, member.process.pid
            held_s = links.held_since_s.get(key, links.first_held_s(gpu))
            since_s[gpu] = min(held_s, since_s.get(gpu, held_s))
    return since_s


def _busy_since_s(node: Node, gpus: list[int]) -> dict[int, float]:
    """With no process to go by, a GPU counts as taken from its first work that the history still holds."""
    worked = node.gpus.last("busy_pct", HISTORY_TICKS) > 0
    ages_s = (len(worked) - 1 - worked.argmax(0)) * node.interval_s
    return {gpu: node.links.now_s - ages_s[gpu] for gpu in gpus if worked[:, gpu].any()}


def _silent_and_linked(links: NodeLinks, gpu: int) -> bool:
    """It was built with links, and they are known to carry nothing: by their counters, or by being off."""
    info, states = links.layout.gpus[gpu], set(links.states[links.span(gpu)])
    if info.error or not states or LINK_UNREAD in states:
        return False
    if states & {LINK_UP, LINK_ASLEEP}:
        rates = links.gpu_rates.window(HOLDS_FOR_S)[1][:, gpu]
        return bool(np.isfinite(rates).mean() > 0.5)
    # MIG turns links off; only a PCIe card may never have had them wired.
    sliced = info.mig and "pcie" not in info.name.lower()
    return sliced or LINK_DOWN in states or info.fabric_is_down


def _unused_by(work: _Work, idle: list[int]) -> Finding:
    node, job, named = work.node, work.job, numbered("GPU", work.indices(idle))
    processes = [member.process for member in work.members if set(member.gpus) & set(idle)]
    detour, facts = detour_of(node, idle), logged_detours(node, work.job_id)
    turned_off = any(setting_causes(processes))
    harmless = detour is not None and not detour.is_much and not turned_off
    causes = idle_causes(node.links, idle, processes, needs_one=not harmless)
    watched = duration(node.links.now_s - max(work.since_s[gpu] for gpu in idle))
    load = known(float(np.mean(node.gpus.mean("busy_pct", HOLDS_FOR_S)[idle])))
    floor = node.links.gpu_idle_below[idle].max()
    carried = (
        f"under {rate(floor)} a GPU. Their counters include the protocol's own traffic, and cannot show less"
        if floor
        else "nothing"
    )
    evidence = [
        f"Watched for {watched}: {f'{job.program} ({job.id})' if job else 'unseen processes'} "
        + (f"kept {named} {percent(load)} busy" if load is not None else f"held {named} (MIG hides the load)")
        + f", and their links carried {carried}.",
        f"The busiest moves {detour.text}." if detour else "What they send over PCIe is not measured.",
        *(f"{fact}." for fact in facts[:MAX_FACTS]),
        *(cause.seen for cause in causes),
    ]
    if job and not job.certain:
        evidence.append(
            "These processes only share a parent, container or Slurm step; they may be unrelated."
        )
    fixes = [cause.fix for cause in causes]
    what = facts[0] if facts else f"{work.name} leaves NVLink idle on {named}"
    if harmless:
        summary, fixes = f"{what}; they hardly talk at all", [_LITTLE_TO_GAIN, *fixes]
    else:
        summary = f"{what}: {causes[0].brief}"
        if not facts and any({"nccl", "torch"} & {*(process.libraries or ())} for process in processes):
            fixes.append("Under `nvtop-py run --nccl-log`, NCCL says which path each pair of GPUs uses.")
    instead = f"{rate(detour.bytes_per_s)} over {detour.route}; " if detour else ""
    # Processes that were looked into and meet nowhere, as in a sweep, send their traffic to the host.
    strangers = job and not job.certain and all(process.libraries is not None for process in processes)
    # Where nothing measures the other ways, the ranks of one job are still expected to talk.
    warns = turned_off or (detour.is_much and not strangers if detour else job and job.certain)
    return Finding(
        "nvlink-unused",
        "warning" if warns else "info",
        f"{summary} ({instead}watched {watched}).",
        "\n".join(evidence),
        " ".join(fixes),
        node.name,
        work.job_id,
        work.indices(idle),
    )


def unused(snapshot: Snapshot) -> Iterator[Finding]:
    links = snapshot.links
    unmoved = ~(links.gpu_moved_s > links.now_s[:, None] - HOLDS_FOR_S) & links.gpu_has_links
    if not unmoved.any():
        return
    maybe_busy = ~(snapshot.gpus.mean("busy_pct", HOLDS_FOR_S) < BUSY_PCT)
    for work in _work_on(snapshot, (unmoved.sum(1) >= 2) & (maybe_busy.sum(1) >= 2)):
        if len(idle := work.silent_gpus) >= 2:
            yield _unused_by(work, idle)


def _runs_one_way(link_rates: Floats) -> Flags:
    """For each GPU, whether its links carry much in one direction and next to nothing in the other."""
    more, less = link_rates.max(-1), link_rates.min(-1)
    found: Flags = (more >= MUCH_BYTES_PER_S) & (less < ONE_WAY_SHARE * more)
    return found


def _hops(work: _Work, gpus: list[int], sets: list[list[int]]) -> list[str]:
    """From each GPU that sends much over PCIe, to those that receive much and that it has no link to."""
    sent, received = (work.node.gpus.mean(f"pcie_{way}_bytes_per_s", HOLDS_FOR_S) for way in ("tx", "rx"))
    senders, receivers = (
        work.indices([gpu for gpu in gpus if rates[gpu] >= np.fmax.reduce(rates[gpus]) / 2])
        for rates in (sent, received)
    )
    hops: dict[str, list[int]] = {}
    for sender in senders:
        reached = next((own for own in sets if sender in own), [sender])
        if targets := [receiver for receiver in receivers if receiver not in reached]:
            hops.setdefault(numbered("GPU", targets), []).append(sender)
    return [f"{numbered('GPU', own)} to {targets}" for targets, own in hops.items()]


def _bypassed_by(work: _Work, gpus: list[int]) -> Finding | None:
    links, detour = work.node.links, detour_of(work.node, gpus)
    sets, of_node = linked_gpus(links, gpus), linked_gpus(links, range(len(links.layout.gpus)))
    if not detour or not detour.is_much or len(of_node[0]) < 2:
        return None
    rates = links.gpu_mean(HOLDS_FOR_S)
    one_way = [gpu for gpu in gpus if _runs_one_way(rates[gpu])]
    # A link whose far end is unknown may join any two GPUs.
    split = len(sets) > 1 and not any("unknown" in peer_groups(links, gpu) for gpu in gpus)
    # The hop of a ring carries as much over PCIe as the others do over the links.
    ring_leaves = len(one_way) > 1 and detour.bytes_per_s >= rates[one_way].max() / 2
    if not (split or ring_leaves) or not (hops := _hops(work, gpus, sets if split else [])):
        return None
    evidence = [f"For {duration(HOLDS_FOR_S)} its busiest GPU moved {detour.text}."]
    if one_way:
        named = numbered("GPU", work.indices(one_way))
        evidence.append(f"The links of {named} run one way only, at up to {rate(rates[one_way].max())}.")
    if split:
        why = missing_link(sets)
        advice = how_to_stay_on_nvlink(len(gpus), of_node)
    else:
        why = "its links run one way only"
        advice = (
            "Choose GPUs whose links close a ring, or a smaller group; the topology view shows the links."
            " Under `nvtop-py run --nccl-log`, NCCL says which path each pair of GPUs uses."
        )
    return Finding(
        "nvlink-bypassed",
        "warning",
        f"{work.name} sends {rate(detour.bytes_per_s)} over {detour.route} from {hops[0]}: {why}.",
        "\n".join([*evidence, f"By who sends and who receives, it goes from {', and from '.join(hops)}."]),
        advice,
        work.node.name,
        work.job_id,
        work.indices(gpus),
    )


@per_layout
def _has_direct_links(node: Node) -> bool:
    return any(link.peer_kind == "gpu" for gpu in node.gpus.layout.gpus for link in gpu.links)


def bypassed(snapshot: Snapshot) -> Iterator[Finding]:
    sent = np.fmax.reduce(snapshot.gpus.mean("pcie_tx_bytes_per_s", HOLDS_FOR_S), 1, initial=0)
    if not (sent >= MUCH_BYTES_PER_S).any():
        return
    # A ring over several nodes has to leave the links, and then the network carries what PCIe does.
    to_network = [snapshot.host.mean(f"{k}_tx_bytes_per_s", HOLDS_FOR_S) for k in ("infiniband", "ethernet")]
    suspect = (sent >= MUCH_BYTES_PER_S) & ~(np.fmax(*to_network) >= sent / 2)
    if not suspect.any():
        return
    one_way = _runs_one_way(snapshot.links.gpu_mean(HOLDS_FOR_S)).any(1)
    direct = np.array([_has_direct_links(node) for node in snapshot.ordered])
    for work in _work_on(snapshot, suspect & (one_way | direct)):
        # Slingshot and EFA have no counters here, so they could hide what goes to the job's other nodes.
        may_leave_node = work.job and len(work.job.by_host) > 1 and not work.node.host.has("infiniband")
        judged = len(gpus := work.busy_gpus) > 1 and len(work.silent_gpus) < 2 and not may_leave_node
        if judged and (finding := _bypassed_by(work, gpus)):
            yield finding
