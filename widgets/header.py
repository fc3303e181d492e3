"""The first line: what is being watched, the time of day of that data, and whether it is live."""

import time
from collections import Counter

from nvtop_py.core.intervals import is_lengthened
from nvtop_py.core.snapshot import Node, per_layout
from nvtop_py.core.wording import clock, duration, plural
from nvtop_py.processes.jobs import running_jobs
from nvtop_py.widgets.base.pane import Scene
from nvtop_py.widgets.base.text import Line, beside, joined, whole_parts, width_of

WATCHED_FROM_WIDTH = 100


@per_layout
def _hardware(node: Node) -> str:
    layout = node.gpus.layout
    models = Counter(gpu.name.removeprefix("NVIDIA ") for gpu in layout.gpus)
    text = ", ".join(name if amount == 1 else f"{amount}× {name}" for name, amount in models.items())
    return f"{text} (+{layout.hidden} not visible)".strip() if layout.hidden else text


def _work(scene: Scene) -> str:
    jobs = running_jobs(scene.snapshot)
    if len(jobs) != 1:
        return plural(len(jobs), "job") if jobs else ""
    return jobs[0].program


def _simulated(node: Node) -> str:
    if not node.simulated:
        return ""
    return "SIMULATED" if "ranks" in node.simulated else "SIMULATED GPUs, real ranks"


def _state(scene: Scene, wide: bool) -> Line:
    node = scene.node
    if node.state == "live" and is_lengthened(node.interval_s, len(scene.snapshot.nodes)):
        return [("● live", "good"), (f" every {node.interval_s:g} s{' for so many nodes' * wide}", "plain")]
    if node.state == "live":
        return [("● live", "good"), (f" {node.interval_s:g} s", "dim")]
    if node.state in ("connecting", "ended"):
        return [(f"○ {node.state}", "dim")]
    silence = duration(scene.snapshot.now_s - node.last_seen_s)
    return [(f"▲ {node.state} for {silence}", "warning" if node.state == "stale" else "critical")]


def header(scene: Scene, width: int, playback: str) -> Line:
    """`playback` says that the past is showing, and then stands in for the node's state."""
    node, nodes = scene.node, len(scene.snapshot.nodes)
    about = joined(
        [
            [(f" {node.name}", "strong"), (f" (of {nodes:,} nodes)" if nodes > 1 else "", "dim")],
            [(_simulated(node), "simulated")] if node.simulated else "",
            _hardware(node),
            _work(scene),
        ]
    )
    times = [] if node.wall_s is None else [time.strftime("%H:%M:%S", time.localtime(node.wall_s))]
    if width >= WATCHED_FROM_WIDTH:
        times.append(f"watched {clock(node.watched_s)}")
    state: Line = [(f"{' · '.join(times)}  ", "dim")]
    state += [(f"○ {playback}", "warning")] if playback else _state(scene, width >= WATCHED_FROM_WIDTH)
    right: Line = [("  ", "plain"), *state, (" ", "plain")]
    return beside(whole_parts(about, max(width - width_of(right), 0)), right, width)
