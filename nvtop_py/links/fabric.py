"""The rules about the NVSwitch fabric. They need no job: CUDA cannot start on a GPU that has not joined."""

from collections.abc import Iterable, Iterator

from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.snapshot import Node, Snapshot, per_layout
from nvtop_py.core.wording import numbered
from nvtop_py.gpus.faults import reporting
from nvtop_py.model.gpus import GpuInfo


@per_layout
def _troubled_gpus(node: Node) -> list[GpuInfo]:
    """A GPU in MIG mode uses no links, and a lost one only repeats its last state."""
    judged = (gpu for gpu in node.gpus.layout.gpus if not gpu.mig and not gpu.error)
    return [gpu for gpu in judged if gpu.fabric_is_down or gpu.fabric_faults]


def _troubled_nodes(snapshot: Snapshot) -> Iterable[Node]:
    troubled = [bool(_troubled_gpus(node)) for node in snapshot.ordered]
    return reporting(snapshot, troubled) if any(troubled) else ()


def _evidence(gpus: list[GpuInfo]) -> str:
    """Returns one line for all GPUs that report the same."""
    by_report: dict[str, list[int]] = {}
    for gpu in gpus:
        report = "; ".join([f"the fabric state is '{gpu.fabric}'", *gpu.fabric_faults])
        by_report.setdefault(report, []).append(gpu.index)
    return "\n".join(f"{numbered('GPU', indices)}: {report}." for report, indices in by_report.items())


def down(snapshot: Snapshot) -> Iterator[Finding]:
    for node in _troubled_nodes(snapshot):
        if gpus := [gpu for gpu in _troubled_gpus(node) if gpu.fabric_is_down]:
            indices = tuple(gpu.index for gpu in gpus)
            yield Finding(
                "fabric-down",
                "critical",
                f"The NVSwitch fabric is not up for {numbered('GPU', indices)}, so CUDA cannot start there.",
                _evidence(gpus),
                "Programs fail with error 802, 'system not yet initialized'. Start Fabric Manager in the"
                " driver's version (systemctl start nvidia-fabricmanager), and read its log. In a rack such"
                " as GB200 NVL72 it runs on the switch trays.",
                host=node.name,
                gpus=indices,
            )


def degraded(snapshot: Snapshot) -> Iterator[Finding]:
    for node in _troubled_nodes(snapshot):
        if gpus := [gpu for gpu in _troubled_gpus(node) if not gpu.fabric_is_down]:
            indices = tuple(gpu.index for gpu in gpus)
            yield Finding(
                "fabric-degraded",
                "warning",
                f"The NVSwitch fabric reports a fault for {numbered('GPU', indices)}:"
                f" {gpus[0].fabric_faults[0]}.",
                _evidence(gpus),
                "Traffic between GPUs may be slow or fail. See 'Fabric' in nvidia-smi -q, and look for a"
                " failed switch or link in Fabric Manager's log.",
                host=node.name,
                gpus=indices,
            )


RULES = (
    Rule(
        "fabric-down",
        about="node",
        needs_s=0,
        check=down,
        title="the NVSwitch fabric was down",
        help="A GPU has not joined its NVSwitch fabric",
    ),
    Rule(
        "fabric-degraded",
        about="node",
        needs_s=0,
        check=degraded,
        title="the NVSwitch fabric was degraded",
        help="The fabric reports lost bandwidth or another fault",
    ),
)
