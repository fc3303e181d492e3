"""The JSON of `status`. docs/reference.md lists its keys."""

from collections.abc import Sequence
from typing import Any

from msgspec import to_builtins

from nvtop_py import __version__
from nvtop_py.findings.rule import Finding
from nvtop_py.findings.rules import too_early
from nvtop_py.metrics.gpus import gpu_rows
from nvtop_py.metrics.kernels import kernel_rows, unseen_remark
from nvtop_py.metrics.links import link_rows
from nvtop_py.metrics.ranks import job_rows
from nvtop_py.snapshot import Node, Snapshot
from nvtop_py.store.host import GAUGES as HOST_GAUGES
from nvtop_py.store.table import WINDOW_S
from nvtop_py.wording import known

MAX_KERNELS = 50
# JSON has three states; `reason` tells the others apart.
_STATES = {"connecting": "unreachable"}


def _gpus(node: Node, seconds: float) -> list[dict[str, Any]]:
    infos, sums = node.gpus.layout.gpus, node.links.gpu_mean(seconds).tolist()
    return [
        {
            **to_builtins(row),
            "pids": [user.pid for user in info.users],
            "link_counter": info.link_counter,
            "link_note": info.link_note,
            "link_tx_bytes_per_s": known(sent),
            "link_rx_bytes_per_s": known(received),
            "links": to_builtins(links),
            "kernels": to_builtins(kernel_rows(node.kernels, row.uuid, seconds)[:MAX_KERNELS]),
        }
        for row, info, links, (sent, received) in zip(
            gpu_rows(node, seconds), infos, link_rows(node.links, seconds), sums, strict=True
        )
    ]


def _node(snapshot: Snapshot, node: Node, seconds: float) -> dict[str, Any]:
    layout = node.gpus.layout
    return {
        "host": node.name,
        "state": _STATES.get(node.state, node.state),
        "reason": None if node.state == "live" else node.cause,
        "simulated": bool(node.simulated),
        "simulated_parts": list(node.simulated),
        "wall_s": node.wall_s,
        "age_s": round(snapshot.now_s - node.last_seen_s, 3) if node.samples else None,
        "watched_s": round(node.watched_s, 3),
        "driver": layout.driver,
        "driver_broken": layout.broken,
        "gpu_note": layout.note,
        "kernel_note": node.kernels.layout.note or unseen_remark(node) or None,
        "faults": [event.text for event in node.events if event.kind == "fault"],
        "gpus_not_visible": layout.hidden,
        **{gauge: known(node.host.mean(gauge, seconds)) for gauge in HOST_GAUGES},
        "gpus": _gpus(node, seconds),
    }


def status_json(snapshot: Snapshot, findings: Sequence[Finding], seconds: float = WINDOW_S) -> dict[str, Any]:
    return {
        "version": __version__,
        "nodes": [_node(snapshot, node, seconds) for node in snapshot.nodes.values()],
        "jobs": [job.json() for job in job_rows(snapshot, seconds)],
        "findings": to_builtins(findings),
        "not_judged": too_early(snapshot),
    }
