"""The rules about NVLink."""

from collections.abc import Iterator

import numpy as np

from nvtop_py.core.arrays import Floats, Ints
from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.wording import capitalised, duration, numbered, percent, plural, rate
from nvtop_py.links.avoided import bypassed, live_nodes, unused
from nvtop_py.links.history import HOLDS_FOR_S, NodeLinks
from nvtop_py.links.rows import peer_groups, peer_name
from nvtop_py.model.gpus import LINK_ASLEEP, LINK_DOWN, LINK_ERRORS, LINK_UNWIRED, LINK_UP
from nvtop_py.model.wiring import is_module, takes_bridges_of_four

# Links to one peer share its traffic evenly, so a fraction of the busiest is far outside chance.
UNEVEN_SHARE = 0.25
UNEVEN_FROM_BYTES_PER_S = 0.5e9
SATURATED_SHARE = 0.85
# A healthy link corrects a flipped bit now and then. Retraining, or a steady rise, is another matter.
FEW_ERRORS = 10
WHOLE_BOARD = 8  # a virtual machine with fewer of a board's GPUs often has no links


def _gpu_indices(links: NodeLinks, indices: Ints | list[int]) -> tuple[int, ...]:
    return tuple(sorted({links.layout.gpus[gpu].index for gpu in links.gpu_of[indices]}))


def _named(links: NodeLinks, indices: Ints | list[int]) -> str:
    """'link 3 of GPU 1', or for links of several GPUs '4 links of GPUs 1-2'."""
    gpus = _gpu_indices(links, indices)
    ids = numbered("link", (links.keys[index][1] for index in indices))
    return f"{ids if len(gpus) == 1 else plural(len(indices), 'link')} of {numbered('GPU', gpus)}"


def uneven(snapshot: Snapshot) -> Iterator[Finding]:
    busier = snapshot.links.busier(HOLDS_FOR_S)
    lowest, highest = (extreme.reduce(busier, 1, initial=np.nan) for extreme in (np.fmin, np.fmax))
    spread = (lowest < highest * UNEVEN_SHARE) & (highest >= UNEVEN_FROM_BYTES_PER_S)
    for node in live_nodes(snapshot, spread, HOLDS_FOR_S):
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


def _may_lack_a_bridge(links: NodeLinks, index: int) -> bool:
    """Tells whether the link is of a card that has only whole bridges up, and was never seen up itself."""
    gpu = links.gpu_of[index]
    span, info = links.span(gpu), links.layout.gpus[gpu]
    working = sum(state in (LINK_UP, LINK_ASLEEP) for state in links.states[span])
    seen_up = info.links[index - span.start].peer_kind
    return takes_bridges_of_four(info) and working % 4 == 0 and not seen_up


def down(snapshot: Snapshot) -> Iterator[Finding]:
    for node in live_nodes(snapshot, [LINK_DOWN in states for states in snapshot.links.states]):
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
        unsure = all(_may_lack_a_bridge(links, index) for index in indices)
        yield Finding(
            "nvlink-down",
            "warning" if unsure else "critical",
            f"NVLink is down on {_named(links, indices)}{', or a bridge is not fitted' if unsure else ''}.",
            "\n".join(evidence),
            "Look for Xid 74 and SXid messages in dmesg and in Fabric Manager's log. Reset the GPUs or"
            " reboot; if it stays down, reseat the bridge or report the board.",
            node.name,
            gpus=_gpu_indices(links, indices),
        )
    yield from _unlinked(snapshot)


@per_layout
def _never_linked(node: Node) -> list[int]:
    """Returns the GPUs that have links, but have had none up while watched."""
    return [
        column
        for column, gpu in enumerate(node.links.layout.gpus)
        if gpu.links and not (gpu.mig or gpu.fabric_is_down or any(link.peer_kind for link in gpu.links))
    ]


def _unlinked(snapshot: Snapshot) -> Iterator[Finding]:
    """Yields a GPU with no link up, beside GPUs of its model that have spare links which could lead to it."""
    for node in live_nodes(snapshot, [bool(_never_linked(node)) for node in snapshot.ordered]):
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
    for node in live_nodes(snapshot, snapshot.links.with_errors):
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
        if ago_s := links.now_s - links.recent_errors[-1][0]:
            evidence.append(f"The last rise was {duration(ago_s)} ago.")
        yield Finding(
            "nvlink-errors",
            "warning" if serious else "info",
            f"Error counts are rising on {_named(links, indices)}.",
            "\n".join(evidence),
            "Before NVLink 5, a few replays are harmless. Counts that keep rising cost bandwidth and often"
            " precede a failed link: drain the node and have the board or bridge checked.",
            node.name,
            gpus=_gpu_indices(links, indices),
        )


def saturated(snapshot: Snapshot) -> Iterator[Finding]:
    cluster = snapshot.links
    full = cluster.busier(HOLDS_FOR_S) / cluster.capacities >= SATURATED_SHARE
    for node in live_nodes(snapshot, np.hstack([full, cluster.gpu_only_total]), HOLDS_FOR_S):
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


def _only_with_links(rule: Rule) -> Rule:
    """Many machines have no link, and the arrays of none still take time."""
    return rule._replace(check=lambda snapshot: rule.check(snapshot) if any(snapshot.links.states) else ())


_RULES = (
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
        costs="communication",
        title="NVLink went unused",
        help="A job keeps linked GPUs busy, and their links carry nothing; info if the GPUs hardly talk",
    ),
    Rule(
        "nvlink-bypassed",
        about="job",
        needs_s=HOLDS_FOR_S,
        check=bypassed,
        costs="communication",
        title="traffic went round NVLink",
        help="A job's links work, but much of its traffic between GPUs takes PCIe",
    ),
    Rule(
        "nvlink-uneven",
        about="job",
        needs_s=HOLDS_FOR_S,
        check=uneven,
        costs="communication",
        title="the links were loaded unevenly",
        help="A link carries under a quarter of another to the same peer, which has at least 0.5 GB/s",
    ),
    Rule(
        "nvlink-saturated",
        about="job",
        needs_s=HOLDS_FOR_S,
        check=saturated,
        costs="communication",
        title="NVLink was full",
        help="Links run at 85 % of their capacity or more; info",
    ),
)
RULES = tuple(map(_only_with_links, _RULES))
