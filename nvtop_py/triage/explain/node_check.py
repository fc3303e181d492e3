"""Runs the monitor's own node rules on a pasted node, and says what the paste cannot settle."""

from collections.abc import Iterator
from itertools import product
from typing import Literal

from msgspec import Struct, structs

from nvtop_py import __version__
from nvtop_py.core.finding import Finding
from nvtop_py.core.wording import numbered, plural
from nvtop_py.model import UNKNOWN
from nvtop_py.model.gpus import (
    LINK_DOWN,
    LINK_ERRORS,
    LINK_UNREAD,
    LINK_UNWIRED,
    LINK_UP,
    GpuInfo,
    GpuLayout,
    GpuSample,
    LinkInfo,
)
from nvtop_py.model.messages import FORMAT, Hello, Layout, Message, Sample
from nvtop_py.model.wiring import classify_links, has_uneven_mesh
from nvtop_py.session.rules import RULE_BY_ID
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from nvtop_py.triage.explain.kernel_log import kernel_findings, kernel_questions
from nvtop_py.triage.explain.pasted import of_host
from nvtop_py.triage.explain.pasted_nodes import PastedNode


class GpuSummary(Struct, frozen=True):
    index: int
    name: str | None
    links_up: int | None
    links_down: int | None
    link_speed_bytes_per_s: float | None  # of its slowest link, as nvidia-smi prints it
    link_errors: int | None  # since the driver started
    nvlinks_to: dict[int, int]  # by the other GPU's index


class NodeSummary(Struct, frozen=True):
    host: str | None
    switched: bool | None
    gpus: list[GpuSummary]


def check_node(node: PastedNode) -> Iterator[NodeSummary | Finding | str]:
    """Yields the node's summary, its findings, and notes on the questions that stay open."""
    listed = {gpu: _link_states(node, gpu) for gpu in node.gpus}
    gpus = [_gpu_info(node, gpu, listed[gpu]) for gpu in listed]
    classified = classify_links(gpus, ["".join(links.values()) for links in listed.values()])
    states = {gpu: settled for gpu, (settled, _) in zip(listed, classified, strict=True)}
    found = _evaluate(_messages(node, gpus, "".join(states.values())))
    for finding in (*found, *kernel_findings(node.errors, node.uuids)):
        yield structs.replace(_without_link_ids(finding, node, states), host=node.host)
    summaries = [_gpu_summary(node, gpu, states[gpu]) for gpu in node.gpus]
    yield NodeSummary(node.host, node.switched if node.nvlinks else None, summaries)
    yield from _link_questions(node, states)
    yield from _error_questions(node)
    yield from kernel_questions(node.errors, node.host)


def _evaluate(messages: list[Message]) -> list[Finding]:
    session = Session()
    session.ingest(Arrival("pasted", message, 0.0) for message in messages)
    found = (finding for finding in session.findings if RULE_BY_ID[finding.id].about == "node")
    return [structs.replace(finding, since_s=None) for finding in found]  # the messages' times are made up


def _link_states(node: PastedNode, gpu: int) -> dict[int, str]:
    """Returns each link's state as the collector would read it, before inactive links are classified."""
    statuses = node.statuses(gpu)
    links = {link for reading in node.error_readings(gpu) for link, _ in reading.errors}
    if statuses:
        links |= _links_of_twins(node, gpu)
    elif node.switched and not links and (up := node.links_up(gpu)) is not None:
        # The matrix counts a GPU's links to the switches, and does not say which they are.
        most = max(node.links_up(other) or 0 for other in node.gpus)
        return {link: LINK_UP if link < up else LINK_UNWIRED for link in range(most)}
    states = dict.fromkeys(sorted(links), LINK_UNREAD)
    for status in statuses:
        for link, speed in (
            dict.fromkeys(links) if status.all_inactive else status.speeds_bytes_per_s
        ).items():
            # With a masked UUID, an earlier reading may be of another node.
            was_up = states[link] in (LINK_UP, LINK_DOWN) and gpu in node.uuids
            states[link] = LINK_UP if speed is not None else LINK_DOWN if was_up else LINK_UNWIRED
    return states


def _links_of_twins(node: PastedNode, gpu: int) -> set[int]:
    """Returns the links that any GPU of this model lists."""
    twins = [other for other in node.listings if node.name(other) == node.name(gpu)]
    return {link for twin in twins for status in node.statuses(twin) for link in status.speeds_bytes_per_s}


def _gpu_info(node: PastedNode, gpu: int, states: dict[int, str]) -> GpuInfo:
    peer_kind: Literal["switch"] | None = "switch" if node.switched else None
    links = tuple(LinkInfo(link, peer_kind if state == LINK_UP else None) for link, state in states.items())
    return GpuInfo(gpu, uuid=f"GPU-{gpu}", name=node.name(gpu) or "", links=links)


def _messages(node: PastedNode, gpus: list[GpuInfo], link_states: str) -> list[Message]:
    """Returns what a collector would have sent: one sample with the first error counts, one with the last."""
    messages: list[Message] = [Hello(FORMAT, __version__, "pasted", boot=""), Layout(GpuLayout(tuple(gpus)))]
    for time_s, which in ((1.0, 0), (2.0, -1)):
        errors: list[int] = []
        for gpu in gpus:
            readings = node.error_readings(gpu.index)
            for link, kind in product(gpu.links, LINK_ERRORS):
                count = readings[which].error_count(link.id, kind) if readings else None
                errors.append(UNKNOWN if count is None else count)
        sample = GpuSample(
            mono_s=(time_s,) * len(gpus),
            link_states=link_states,
            link_bytes=(UNKNOWN,) * 2 * len(link_states),
            link_errors=tuple(errors),
        )
        messages.append(Sample(time_s, time_s, gpus=sample))
    return messages


def _without_link_ids(finding: Finding, node: PastedNode, states: dict[int, str]) -> Finding:
    """A matrix only counts links, so the ids that the rule was given for them must not be shown."""
    down = sum(states[gpu].count(LINK_DOWN) for gpu in finding.gpus)
    if finding.id != "nvlink-down" or not down or all(map(node.statuses, finding.gpus)):
        return finding
    evidence = [f"GPU {gpu}: {node.links_up(gpu)} of {len(states[gpu])} are up." for gpu in finding.gpus]
    return structs.replace(
        finding,
        summary=f"NVLink is down on {plural(down, 'link')} of {numbered('GPU', finding.gpus)}.",
        evidence="\n".join([*evidence, "The matrix does not say which links; 'nvidia-smi nvlink -s' does."]),
    )


def _gpu_summary(node: PastedNode, gpu: int, states: str) -> GpuSummary:
    statuses, errors = node.statuses(gpu), node.error_readings(gpu)
    speeds = statuses[-1].speeds_bytes_per_s.values() if statuses else ()
    return GpuSummary(
        index=gpu,
        name=node.name(gpu),
        links_up=node.links_up(gpu),
        links_down=states.count(LINK_DOWN) if statuses or states.strip(LINK_UNREAD) else None,
        link_speed_bytes_per_s=min(filter(None, speeds), default=None),
        link_errors=sum(errors[-1].errors.values()) if errors else None,
        nvlinks_to={peer: count for peer, count in sorted(node.nvlinks.get(gpu, {}).items()) if count},
    )


def _link_questions(node: PastedNode, states: dict[int, str]) -> Iterator[str]:
    def named(gpus: list[int]) -> str:
        return numbered("GPU", gpus) + of_host(node.host)

    up = {gpu: count for gpu in node.gpus if (count := node.links_up(gpu)) is not None}
    with_status = [gpu for gpu in node.gpus if node.statuses(gpu)]
    if gpus := [gpu for gpu in with_status if LINK_UNREAD in states[gpu]]:
        yield (
            f"{named(gpus)}: some links are not listed, so their state is unknown. "
            "If the paste is whole, 'nvtop-py status --check' tells whether they are down."
        )
    unlinked = [gpu for gpu in up if not up[gpu]]
    if gpus := [gpu for gpu in unlinked if LINK_DOWN in states[gpu]]:
        yield (
            f"{named(gpus)}: MIG mode also turns all links off, and is no fault. "
            "This output does not show it; 'nvidia-smi -L' does."
        )
    if gpus := [gpu for gpu in unlinked if LINK_DOWN not in states[gpu]]:
        yield (
            f"{named(gpus)}: no NVLink is up. That is normal without a bridge and in MIG mode, and a fault "
            "on a board with NVSwitches; 'nvtop-py status --check' tells which it is."
        )
    partly = [gpu for gpu in with_status if up[gpu] and LINK_UNWIRED in states[gpu]]
    if gpus := [gpu for gpu in partly if has_uneven_mesh(node.name(gpu) or "")]:
        yield (
            f"{named(gpus)}: some links are inactive. That is normal in a virtual machine with part of a "
            "board, and a fault on a whole board; give the output for all of its GPUs."
        )
    fewer = [gpu for gpu in up if 0 < up[gpu] < max(up.values()) and LINK_DOWN not in states[gpu]]
    if gpus := [gpu for gpu in fewer if gpu not in with_status]:
        yield (
            f"{named(gpus)}: fewer links than the others. They may be down, or lead to GPUs that are "
            "not listed; 'nvidia-smi nvlink -s' tells which."
        )
    if gpus := [gpu for gpu in with_status if len(node.statuses(gpu)) > 1 and gpu not in node.uuids]:
        yield (
            f"{named(gpus)}: listed more than once, and only the last listing counts. "
            "If they are of different nodes, give one node at a time."
        )


def _error_questions(node: PastedNode) -> Iterator[str]:
    for gpu in node.gpus:
        readings = node.error_readings(gpu)
        if not readings:
            continue
        first, last = readings[0].errors, readings[-1].errors
        name = f"GPU {gpu}{of_host(node.host)}"
        if any(count < first.get(key, 0) for key, count in last.items()):
            yield f"{name}: error counts went down. Give the earlier reading first; a reset also clears them."
        # Counts that only one reading has cannot be compared.
        single = {key: count for key, count in last.items() if count and (first is last or key not in first)}
        if single:
            yield (
                f"{name}, {numbered('link', (link for link, _ in single))}: "
                f"{plural(sum(single.values()), 'error')} since the driver started. Only counts that rise "
                "are a fault: run 'nvidia-smi nvlink -e' again after some load, and give both readings."
            )
