"""The rules about NVLink."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.core.arrays import Flags, Floats, Ints
from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.wording import capitalised, duration, known, numbered, percent, plural, rate
from nvtop_py.jobs.members import Job, Member, running_jobs
from nvtop_py.links.history import NodeLinks
from nvtop_py.links.idle_causes import Suspect, idle_causes
from nvtop_py.links.rows import peer_groups, peer_name
from nvtop_py.model.gpus import LINK_ASLEEP, LINK_DOWN, LINK_ERRORS, LINK_UNREAD, LINK_UNWIRED, LINK_UP
from nvtop_py.model.wiring import is_module
from nvtop_py.nccl.rules import detours

HOLDS_FOR_S = 10.0
BUSY_PCT = 30.0
# Links to one peer share its traffic evenly, so a fraction of the busiest is far outside chance.
UNEVEN_SHARE = 0.25
UNEVEN_FROM_BYTES_PER_S = 0.5e9
SATURATED_SHARE = 0.85
# A healthy link corrects a flipped bit now and then. Retraining, or a steady rise, is another matter.
FEW_ERRORS = 10
MAX_FACTS = 4
WHOLE_BOARD = 8  # a virtual machine with fewer of a board's GPUs often has no links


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
    return sliced or LINK_DOWN in states or info.fabric_is_down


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
    floor = links.gpu_idle_below[idle].max()
    carried = (
        f"under {rate(floor)} a GPU. Their counters include the protocol's own traffic, and cannot show less"
        if floor
        else "nothing"
    )
    facts = detours(node, job.id)
    evidence = [
        f"Watched for {watched}: {job.program} ({job.id}) "
        + (f"kept {named} {percent(load)} busy" if load is not None else f"held {named} (MIG hides the load)")
        + f", and their links carried {carried}.",
        *(
            []
            if job.certain
            else ["These processes only share a container or Slurm step; they may be unrelated."]
        ),
        *(f"{fact}." for fact in facts[:MAX_FACTS]),
        *(cause.seen for cause in causes),
    ]
    what = facts[0] if facts else f"{job.program} leaves NVLink idle on {named}"
    fixes = [cause.fix for cause in causes]
    if not facts and any({"nccl", "torch"} & {*(member.process.libraries or ())} for member in members):
        fixes.append("Under `nvtop-py run --nccl-log`, NCCL says which path each pair of GPUs uses.")
    return Finding(
        "nvlink-unused",
        "warning" if job.certain else "info",
        f"{what}: {causes[0].brief} (watched {watched}).",
        "\n".join(evidence),
        " ".join(fixes),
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
        slack: list[tuple[list[int], float]] = []
        resting: list[int] = []
        for gpu, info in enumerate(links.layout.gpus):
            for peer, group in peer_groups(links, gpu).items():
                most = np.fmax.reduce(rates[group])
                if most < UNEVEN_FROM_BYTES_PER_S or peer == "unknown":
                    continue
                low = [index for index in group if rates[index] < most * UNEVEN_SHARE]
                awake = [i for i in low if links.states[i] != LINK_ASLEEP and not info.link_bandwidth_mode]
                resting += [index for index in low if index not in awake]
                if awake:
                    slack.append((awake, most))
        if slack:
            yield _slack_links(node, rates, slack)
        if resting:
            yield _resting_links(node, resting)


def _slack_links(node: Node, rates: Floats, groups: list[tuple[list[int], float]]) -> Finding:
    """Each group is some links to one peer, with the rate of the busiest link to that peer."""
    links, indices = node.links, [index for low, _ in groups for index in low]
    evidence = (
        f"{capitalised(_named(links, low))}: at most {rate(rates[low].max())} over"
        f" {duration(HOLDS_FOR_S)}, while another link to the same peer carried {rate(most)}."
        for low, most in groups
    )
    return Finding(
        "nvlink-uneven",
        "warning",
        f"Traffic avoids {_named(links, indices)}, though other links to the same peer are busy.",
        "\n".join(evidence),
        "The hardware spreads traffic over all links to a peer, so suspect the link or its switch"
        " port: look at its errors, and test it with `nvtop-py bench gpu` on an idle node.",
        node.name,
        gpus=_gpu_indices(links, indices),
    )


def _resting_links(node: Node, indices: list[int]) -> Finding:
    """Links that the driver keeps out of use on purpose."""
    links = node.links
    modes = {links.layout.gpus[gpu].link_bandwidth_mode for gpu in links.gpu_of[indices]}
    if named := ", ".join(sorted(filter(None, modes))):
        why = f"the NVLink bandwidth mode is reduced ({named})"
    else:
        why = "they are asleep, as in a reduced bandwidth mode"
    return Finding(
        "nvlink-uneven",
        "info",
        f"Traffic avoids {_named(links, indices)}: {why}.",
        f"Over {duration(HOLDS_FOR_S)}, other links to the same peer were busy.",
        "This is a setting that saves power, and no fault. If the job needs the bandwidth, ask the"
        " administrator for the full mode.",
        node.name,
        gpus=_gpu_indices(links, indices),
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
    yield from _unlinked(snapshot)


@per_layout
def _never_linked(node: Node) -> list[int]:
    """The GPUs that have links, but have had none up while watched."""
    return [
        column
        for column, gpu in enumerate(node.links.layout.gpus)
        if gpu.links and not (gpu.mig or gpu.fabric_is_down or any(link.peer_kind for link in gpu.links))
    ]


def _unlinked(snapshot: Snapshot) -> Iterator[Finding]:
    """A GPU with no link up, beside GPUs of its model that have spare links which could lead to it."""
    for node in _live_nodes(snapshot, [bool(_never_linked(node)) for node in snapshot.ordered]):
        gpus = node.links.layout.gpus
        states = [set(node.links.states[node.links.span(column)]) for column in range(len(gpus))]
        with_spares = {gpu.name for gpu, own in zip(gpus, states, strict=True) if own > {LINK_UNWIRED}}
        indices = tuple(
            gpus[column].index
            for column in _never_linked(node)
            if states[column] == {LINK_UNWIRED} and gpus[column].name in with_spares
        )
        modules = [gpus[c] for c in _never_linked(node) if states[c] == {LINK_UNWIRED} and is_module(gpus[c])]
        if len(modules) >= WHOLE_BOARD:
            yield Finding(
                "nvlink-down",
                "warning",
                f"No NVLink is up on any of {plural(len(modules), 'GPU')}, though their board joins them.",
                f"All links of {numbered('GPU', (gpu.index for gpu in modules))} are inactive.",
                "Unless NVLink was turned off on purpose (NVreg_NvLinkDisable), read Fabric Manager's log and"
                " dmesg, and reboot.",
                host=node.name,
                gpus=tuple(gpu.index for gpu in modules),
            )
        elif indices:
            yield Finding(
                "nvlink-down",
                "info",
                f"No NVLink is up on {numbered('GPU', indices)}, unlike on other GPUs of the same model.",
                "The others have inactive links too, which may be the ones wired to it.",
                "That is normal for a card without a bridge. On a board that joins all its GPUs it is a"
                " fault: look for Xid 74 in dmesg.",
                host=node.name,
                gpus=indices,
            )


def _are_serious(links: NodeLinks, index: int, risen: Floats) -> bool:
    """NVLink 5 counts only what its error correction could not repair, so DCGM fails a GPU for one error."""
    known_counts = dict(zip(LINK_ERRORS, links.errors[index] >= 0, strict=True))
    capability = links.layout.gpus[links.gpu_of[index]].compute_capability or (0, 0)
    # Pasted counts come without a capability. Only NVLink 5 has "other" errors and no replays.
    nvlink5 = capability >= (10, 0) or (known_counts["other"] and not known_counts["replay"])
    return bool(nvlink5 or risen.sum() >= FEW_ERRORS or risen[LINK_ERRORS.index("recovery")])


def errors(snapshot: Snapshot) -> Iterator[Finding]:
    for node in _live_nodes(snapshot, snapshot.links.with_errors):
        links = node.links
        risen = np.sum([rise for _, rise in links.recent_errors], axis=0)
        indices = np.flatnonzero(risen.any(axis=1))
        if not len(indices):
            continue
        serious = any(_are_serious(links, index, risen[index]) for index in indices.tolist())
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
            "Before NVLink 5, a few replays are harmless. Counts that keep rising cost bandwidth and often"
            " precede a failed link: drain the node and have the board or bridge checked.",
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
        help="Error counts rose in the last 5 minutes; info for a few before NVLink 5",
    ),
    Rule(
        "nvlink-unused",
        about="job",
        needs_s=HOLDS_FOR_S,
        check=unused,
        title="NVLink went unused",
        help="A job keeps linked GPUs busy, and their links carry nothing",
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
