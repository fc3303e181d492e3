"""The rules about NVLink."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.findings.idle_causes import Suspect, idle_causes
from nvtop_py.findings.rule import Finding, Rule
from nvtop_py.metrics.jobs import Job, Member, running_jobs
from nvtop_py.metrics.links import peer_groups, peer_name
from nvtop_py.model.gpus import LINK_ASLEEP, LINK_DOWN, LINK_ERRORS, LINK_UNREAD, LINK_UNWIRED, LINK_UP
from nvtop_py.snapshot import Node, Snapshot
from nvtop_py.store.arrays import Flags, Ints
from nvtop_py.store.links import NodeLinks
from nvtop_py.wording import capitalised, duration, known, numbered, percent, plural, rate

HOLDS_FOR_S = 10.0
BUSY_PCT = 30.0
# Links to one peer share its traffic evenly, so a fraction of the busiest is far outside chance.
UNEVEN_SHARE = 0.25
UNEVEN_FROM_BYTES_PER_S = 0.5e9
SATURATED_SHARE = 0.85
# A healthy link corrects a flipped bit now and then. Retraining, or a steady rise, is another matter.
FEW_ERRORS = 10


def _live_nodes(snapshot: Snapshot, mask: Flags | list[bool], watched_s: float = 0) -> Iterator[Node]:
    return (node for node in snapshot.where(mask) if node.state == "live" and node.watched_s >= watched_s)


def _gpu_indices(links: NodeLinks, indices: Ints | list[int]) -> tuple[int, ...]:
    return tuple(sorted({links.layout.gpus[gpu].index for gpu in links.gpu_of[indices]}))


def _named(links: NodeLinks, indices: Ints | list[int]) -> str:
    """'link 3 of GPU 1', or for links of several GPUs '4 links of GPUs 1-2'."""
    gpus = _gpu_indices(links, indices)
    ids = numbered("link", (links.keys[index][1] for index in indices))
    return f"{ids if len(gpus) == 1 else plural(len(indices), 'link')} of {numbered('GPU', gpus)}"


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
    return sliced or LINK_DOWN in states or info.fabric not in (None, "done")


def _unused_by(node: Node, job: Job, members: list[Member]) -> Finding | None:
    links, gpus = node.links, node.links.layout.gpus
    since_s: dict[int, float] = {}
    for member in members:
        for gpu in member.gpus:
            held_s = links.held_since_s.get((gpus[gpu].uuid, member.process.pid), links.first_held_s(gpu))
            since_s[gpu] = min(held_s, since_s.get(gpu, held_s))
    if any(links.gpu_moved_s[gpu] >= held_s for gpu, held_s in since_s.items()):
        return None
    busy_pct = node.gpus.mean("busy_pct", HOLDS_FOR_S)
    idle = [
        gpu
        for gpu, held_s in sorted(since_s.items())
        if links.now_s - held_s >= HOLDS_FOR_S
        and (busy_pct[gpu] >= BUSY_PCT or (gpus[gpu].mig and known(busy_pct[gpu]) is None))
        and _silent_and_linked(links, gpu)
    ]
    if len(idle) < 2:
        return None
    watched = duration(links.now_s - max(since_s[gpu] for gpu in idle))
    indices = tuple(gpus[gpu].index for gpu in idle)
    named = numbered("GPU", indices)
    causes = idle_causes(Suspect(links, idle, [m.process for m in members if set(m.gpus) & set(idle)]))
    load = known(float(np.mean(busy_pct[idle])))
    evidence = [
        f"Watched for {watched}: {job.program} ({job.id}) "
        + (f"kept {named} {percent(load)} busy" if load is not None else f"held {named} (MIG hides the load)")
        + ", and their links carried nothing.",
        *(
            []
            if job.certain
            else ["These processes only share a container or Slurm step; they may be unrelated."]
        ),
        *(cause.seen for cause in causes),
    ]
    return Finding(
        "nvlink-unused",
        "warning" if job.certain else "info",
        f"{job.program} leaves NVLink idle on {named}: {causes[0].brief} (watched {watched}).",
        "\n".join(evidence),
        " ".join(cause.fix for cause in causes),
        node.name,
        job.id,
        indices,
    )


def unused(snapshot: Snapshot) -> Iterator[Finding]:
    links = snapshot.links
    unmoved = ~(links.gpu_moved_s > links.now_s[:, None] - HOLDS_FOR_S) & links.gpu_has_links
    quiet = {node.name: node for node in _live_nodes(snapshot, unmoved.sum(1) >= 2, HOLDS_FOR_S)}
    for job in running_jobs(snapshot) if quiet else ():
        for host, members in job.by_host.items():
            if host in quiet and (finding := _unused_by(quiet[host], job, members)):
                yield finding


def uneven(snapshot: Snapshot) -> Iterator[Finding]:
    busier = snapshot.links.busier(HOLDS_FOR_S)
    lowest, highest = (extreme.reduce(busier, 1, initial=np.nan) for extreme in (np.fmin, np.fmax))
    spread = (lowest < highest * UNEVEN_SHARE) & (highest >= UNEVEN_FROM_BYTES_PER_S)
    for node in _live_nodes(snapshot, spread, HOLDS_FOR_S):
        links, rates = node.links, busier[node.index]
        slack, evidence = [], []
        for gpu in range(len(links.layout.gpus)):
            for peer, group in peer_groups(links, gpu).items():
                most = np.fmax.reduce(rates[group])
                low = [index for index in group if rates[index] < most * UNEVEN_SHARE]
                if low and most >= UNEVEN_FROM_BYTES_PER_S and peer != "unknown":
                    slack += low
                    evidence.append(
                        f"{capitalised(_named(links, low))}: at most {rate(rates[low].max())} over"
                        f" {duration(HOLDS_FOR_S)}, while another link to the same peer carried {rate(most)}."
                    )
        if slack:
            yield Finding(
                "nvlink-uneven",
                "warning",
                f"Traffic avoids {_named(links, slack)}, though other links to the same peer are busy.",
                "\n".join(evidence),
                "The hardware spreads traffic over all links to a peer, so suspect the link or its switch"
                " port: look at its errors, and test it with `nvtop-py bench gpu` on an idle node.",
                node.name,
                gpus=_gpu_indices(links, slack),
            )


def down(snapshot: Snapshot) -> Iterator[Finding]:
    for node in _live_nodes(snapshot, [LINK_DOWN in states for states in snapshot.links.states]):
        links = node.links
        indices = [index for index, state in enumerate(links.states) if state == LINK_DOWN]
        evidence = []
        for gpu in sorted(set(links.gpu_of[indices].tolist())):
            span, info = links.span(gpu), links.layout.gpus[gpu]
            own = [index for index in indices if span.start <= index < span.stop]
            wired = len(info.links) - links.states[span].count(LINK_UNWIRED)
            peers = {peer_name(links.layout, info.links[index - span.start]) for index in own}
            to = f" (to {', '.join(sorted(filter(None, peers)))})" if any(peers) else ""
            evidence.append(
                f"{capitalised(_named(links, own))}{to}: inactive; {wired - len(own)} of {wired} are up."
            )
        yield Finding(
            "nvlink-down",
            "critical",
            f"NVLink is down on {_named(links, indices)}.",
            "\n".join(evidence),
            "Look for Xid 74 and SXid messages in dmesg and in Fabric Manager's log. Reset the GPUs or"
            " reboot; if it stays down, reseat the bridge or report the board.",
            node.name,
            gpus=_gpu_indices(links, indices),
        )


def errors(snapshot: Snapshot) -> Iterator[Finding]:
    for node in _live_nodes(snapshot, snapshot.links.with_errors):
        links = node.links
        risen = np.sum([rise for _, rise in links.recent_errors], axis=0)
        indices = np.flatnonzero(risen.any(axis=1))
        if not len(indices):
            continue
        serious = risen.sum(axis=1).max() >= FEW_ERRORS or risen[:, LINK_ERRORS.index("recovery")].any()
        evidence = [
            f"{capitalised(_named(links, [index]))}: "
            + ", ".join(f"{kind} +{n:,.0f}" for kind, n in zip(LINK_ERRORS, risen[index], strict=True) if n)
            for index in indices.tolist()
        ]
        last = f"The last rise was {duration(links.now_s - links.recent_errors[-1][0])} ago."
        yield Finding(
            "nvlink-errors",
            "warning" if serious else "info",
            f"Error counts are rising on {_named(links, indices)}.",
            "\n".join([*evidence, last]),
            "A few replays are harmless. Counts that keep rising cost bandwidth and often precede a failed"
            " link: drain the node and have the board or bridge checked.",
            node.name,
            gpus=_gpu_indices(links, indices),
        )


def saturated(snapshot: Snapshot) -> Iterator[Finding]:
    cluster = snapshot.links
    full = cluster.busier(HOLDS_FOR_S) / cluster.capacities >= SATURATED_SHARE
    for node in _live_nodes(snapshot, np.hstack([full, cluster.gpu_only_total]), HOLDS_FOR_S):
        links = node.links
        shares = links.busier(HOLDS_FOR_S) / links.capacities
        for gpu, info in enumerate(links.layout.gpus):
            if info.link_counter == "total":  # then its working links are judged together
                working = [index for group in peer_groups(links, gpu).values() for index in group]
                if working:
                    shares[working] = links.gpu_mean(HOLDS_FOR_S)[gpu].max() / links.capacities[working].sum()
        if len(indices := np.flatnonzero(shares >= SATURATED_SHARE)):
            yield Finding(
                "nvlink-saturated",
                "info",
                f"NVLink is full on {_named(links, indices)}.",
                f"Over {duration(HOLDS_FOR_S)} they ran at {percent(100 * shares[indices].mean())} of"
                f" {rate(links.capacities[indices[0]])} each, in their busier direction.",
                "The links set the pace here. Send less (lower precision, fewer exchanges), or overlap the"
                " exchange with computation.",
                node.name,
                gpus=_gpu_indices(links, indices),
            )


RULES = (
    Rule(
        "nvlink-down",
        about="node",
        needs_s=0,
        check=down,
        title="an NVLink was down",
        help="A link that should be up is not",
    ),
    Rule(
        "nvlink-errors",
        about="node",
        needs_s=0,
        check=errors,
        title="an NVLink had errors",
        help="Error counts rose in the last 5 minutes; info for under ten, with no recovery",
    ),
    Rule(
        "nvlink-unused",
        about="job",
        needs_s=HOLDS_FOR_S,
        check=unused,
        title="NVLink went unused",
        help="[A job keeps linked GPUs busy, and their links carry"
        " nothing](nvlink.md#why-a-job-leaves-nvlink-idle)",
    ),
    Rule(
        "nvlink-uneven",
        about="job",
        needs_s=HOLDS_FOR_S,
        check=uneven,
        title="the links were loaded unevenly",
        help="A link carries under a quarter of another to the same peer, which has at least 0.5 GB/s",
    ),
    Rule(
        "nvlink-saturated",
        about="job",
        needs_s=HOLDS_FOR_S,
        check=saturated,
        title="NVLink was full",
        help="Links run at 85 % of their capacity or more; info",
    ),
)
