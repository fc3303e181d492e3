"""Inside a container with its own pids, gives the GPUs' users the pids that they have here.

The driver may name them by the host's pids, and nothing in a container translates those. So each is tied to
a local process that has loaded CUDA, by what can be seen, and stays unresolved where that is ambiguous.
"""

from collections.abc import Mapping, Sequence

from msgspec import structs

from nvtop_py.collectors.processes.launchers import is_launcher
from nvtop_py.collectors.source import Moment, Reading, Source
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.model.messages import Layout
from nvtop_py.model.processes import ProcessInfo


class WithLocalPids:
    """Wraps the source of GPUs. It goes by the processes and kernels of the tick before."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._local: dict[int, int] = {}  # by the driver's pid
        self._given: object = None
        self._renamed = GpuLayout()

    def read(self, tick: Moment) -> Reading:
        reading = self._source.read(tick)
        processes = tick.layout.processes.processes if tick.layout.processes else ()
        if not self._local and all(process.resolved for process in processes):
            return reading
        layout = reading.layout
        assert isinstance(layout, GpuLayout)
        held = {user.pid for gpu in layout.gpus for user in gpu.users}
        local = {theirs: ours for theirs, ours in self._local.items() if theirs in held}
        local |= tie_pids(tick.layout, layout)
        if local != self._local or layout is not self._given:
            self._local, self._given, self._renamed = local, layout, _renamed(layout, local)
        return reading._replace(layout=self._renamed)

    def close(self) -> None:
        self._source.close()


def _renamed(layout: GpuLayout, local: Mapping[int, int]) -> GpuLayout:
    gpus = (
        structs.replace(gpu, users=tuple(structs.replace(u, pid=local.get(u.pid, u.pid)) for u in gpu.users))
        for gpu in layout.gpus
    )
    return structs.replace(layout, gpus=tuple(gpus))


def tie_pids(layout: Layout, gpus: GpuLayout) -> dict[int, int]:
    """Gives the local pid of each unresolved pid of the driver's that can be told."""
    processes = layout.processes.processes if layout.processes else ()
    theirs = sorted((p for p in processes if not p.resolved and not p.exited), key=lambda p: p.pid)
    ours = [p for p in processes if "cuda" in (p.libraries or ()) and not p.gpus_held]
    ours = sorted((p for p in ours if not is_launcher(p.command)), key=lambda p: (p.start_ticks, p.pid))
    if len(ours) > len(theirs):  # a process that starts the workers has often loaded CUDA and not used it
        parents = {pid for process in ours for pid, _ in process.ancestors}
        ours = [process for process in ours if process.pid not in parents]
    traces = layout.kernels.traces if layout.kernels else ()

    def fits(own: ProcessInfo, holder: ProcessInfo) -> bool:
        seen_on = {trace.gpu for trace in traces if trace.pid == own.pid and trace.gpu.startswith("GPU-")}
        return seen_on <= set(holder.gpus_held) <= _visible_to(own, gpus)

    choices = {own.pid: [holder.pid for holder in theirs if fits(own, holder)] for own in ours}
    wanted = [pid for pids in choices.values() for pid in pids]
    tied = {pids[0]: own for own, pids in choices.items() if len(pids) == 1 and wanted.count(pids[0]) == 1}
    # Host and container both hand out pids in order. If all holders are ours, that order pairs the rest.
    left = [p for p in ours if p.pid not in tied.values()], [p for p in theirs if p.pid not in tied]
    if len(left[0]) == len(left[1]) and all(map(fits, *left)):
        tied |= {holder.pid: own.pid for own, holder in zip(*left, strict=True)}
    return tied


def _visible_to(process: ProcessInfo, layout: GpuLayout) -> set[str]:
    """Gives the UUIDs of the GPUs that CUDA_VISIBLE_DEVICES leaves a process."""
    setting = (process.tuning or {}).get("CUDA_VISIBLE_DEVICES")
    names: Sequence[str] = [] if setting is None else [name.strip() for name in setting.split(",")]
    # CUDA puts faster GPUs first, so its numbers are nvidia-smi's only where all are alike.
    alike = len({gpu.name for gpu in layout.gpus}) == 1
    if setting is None or any(name.startswith("MIG-") or (name.isdecimal() and not alike) for name in names):
        return {gpu.uuid for gpu in layout.gpus}
    return {
        gpu.uuid
        for gpu in layout.gpus
        if any(
            name == str(gpu.index) or (name.startswith("GPU-") and gpu.uuid.startswith(name))
            for name in names
        )
    }
