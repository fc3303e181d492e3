"""The status, once or for each tick: the structs of the Python API, whose fields are the JSON keys."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct, structs, to_builtins

from nvtop_py import __version__
from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import known
from nvtop_py.gpus.rows import GpuRow, gpu_rows
from nvtop_py.jobs.rows import JobFigures, running_figures
from nvtop_py.kernels.rows import KernelRow, kernel_rows, unseen_remark
from nvtop_py.links.rows import LinkRow, link_rows
from nvtop_py.nodes.history import GAUGES as HOST_GAUGES
from nvtop_py.recording.recording import Recording
from nvtop_py.recording.ticks import has_sample
from nvtop_py.session.rules import too_early
from nvtop_py.session.session import Session
from nvtop_py.session.watch import WatchSettings, follow
from nvtop_py.transport.live import LiveStream

MAX_KERNELS = 50
# JSON has three states; `reason` tells the others apart.
_STATES = {"connecting": "unreachable"}


class GpuStatus(GpuRow, frozen=True, kw_only=True):
    """In a status, a GPU holds its links and kernels. A report lists those apart."""

    links: Sequence[LinkRow]
    kernels: Sequence[KernelRow]


class NodeRow(Struct, frozen=True, kw_only=True):
    host: str
    state: str  # live, stale, unreachable or ended
    reason: str | None
    simulated: bool
    simulated_parts: Sequence[str]
    wall_s: float | None
    age_s: float | None
    watched_s: float
    driver: str | None
    driver_broken: bool
    gpu_note: str | None
    kernel_note: str | None
    faults: Sequence[str]
    gpus_not_visible: int
    cpu_pct: float | None
    memory_used_bytes: float | None
    infiniband_tx_bytes_per_s: float | None
    infiniband_rx_bytes_per_s: float | None
    ethernet_tx_bytes_per_s: float | None
    ethernet_rx_bytes_per_s: float | None
    gpus: Sequence[GpuStatus]


class Status(Struct, frozen=True, kw_only=True):
    """The nodes, jobs and findings at one moment."""

    version: str = __version__
    nodes: Sequence[NodeRow]
    jobs: Sequence[JobFigures]
    findings: Sequence[Finding]
    not_judged: Sequence[str]  # the rules that have not watched for long enough


class Tick(Status, frozen=True, kw_only=True):
    """One status of a series."""

    at_s: float  # since watching or recording began
    wall_s: float  # Unix time


def _gpus(node: Node, seconds: float) -> list[GpuStatus]:
    return [
        GpuStatus(
            **structs.asdict(row),
            links=links,
            kernels=kernel_rows(node.kernels, row.uuid, seconds)[:MAX_KERNELS],
        )
        for row, links in zip(gpu_rows(node, seconds), link_rows(node, seconds), strict=True)
    ]


def _node(snapshot: Snapshot, node: Node, seconds: float) -> NodeRow:
    layout = node.gpus.layout
    return NodeRow(
        host=node.name,
        state=_STATES.get(node.state, node.state),
        reason=None if node.state == "live" else node.cause,
        simulated=bool(node.simulated),
        simulated_parts=list(node.simulated),
        wall_s=node.wall_s,
        age_s=round(snapshot.now_s - node.last_seen_s, 3) if node.samples else None,
        watched_s=round(node.watched_s, 3),
        driver=layout.driver,
        driver_broken=layout.broken,
        gpu_note=layout.note,
        kernel_note=unseen_remark(node) or node.kernels.layout.note or None,
        faults=[event.text for event in node.events if event.kind == "fault"],
        gpus_not_visible=layout.hidden,
        **{gauge: known(node.host.mean(gauge, seconds)) for gauge in HOST_GAUGES},
        gpus=_gpus(node, seconds),
    )


def status_of(snapshot: Snapshot, findings: Sequence[Finding], seconds: float = WINDOW_S) -> Status:
    return Status(
        nodes=[_node(snapshot, node, seconds) for node in snapshot.nodes.values()],
        jobs=running_figures(snapshot, seconds),
        findings=list(findings),
        not_judged=too_early(snapshot),
    )


def status_json(snapshot: Snapshot, findings: Sequence[Finding], seconds: float = WINDOW_S) -> dict[str, Any]:
    return dict(to_builtins(status_of(snapshot, findings, seconds)))


def live_ticks(stream: LiveStream, stall_s: float | None, pause_for_stacks: bool = False) -> Iterator[Tick]:
    began_s = stream.now_s()
    for session in follow(stream, WatchSettings(stall_s, pause=pause_for_stacks)):
        yield _tick(session, session.now_s - began_s, time.time())


def recorded_ticks(recording: Recording, stall_s: float | None) -> Iterator[Tick]:
    recording.verify()
    session = Session(stall_s=stall_s or recording.stall_s)
    for arrivals in session.play(recording.read()):
        if has_sample(arrivals):
            yield _tick(session, session.now_s, recording.wall_s + session.now_s)


def _tick(session: Session, at_s: float, wall_s: float) -> Tick:
    status = status_of(session.snapshot, session.findings)
    return Tick(**structs.asdict(status), at_s=round(at_s, 3), wall_s=round(wall_s, 3))


def print_ticks(ticks: Iterable[Tick]) -> None:
    """One to a line, in ASCII: JSON leaves C1 controls, and characters that turn text round, unescaped."""
    for tick in ticks:
        line = msgspec.json.encode(tick).decode()
        print(re.sub(r"[^ -~]+", lambda found: json.dumps(found[0])[1:-1], line), flush=True)
