"""Whether a node's samples still follow its layout. Only a new connection brings the layout again."""

from collections.abc import Iterator

from nvtop_py.model import processes, ranks
from nvtop_py.model.gpus import LINK_ERRORS, GpuLayout
from nvtop_py.model.messages import Layout, Sample


class Fit:
    """Compares the lengths of the arrays, which costs next to nothing."""

    def __init__(self) -> None:
        self._layout = Layout()
        self._gpu_lengths = (0, 0, 0)

    def arrange(self, layout: Layout) -> None:
        self._layout = self._layout.updated(layout)
        part = self._layout.gpus or GpuLayout()
        links = sum(len(gpu.links) for gpu in part.gpus)
        self._gpu_lengths = len(part.gpus), len(part.gpus) * len(part.gauges), links

    def misfit(self, sample: Sample) -> str | None:
        """The first part that does not fit."""
        layout, gpus = self._layout, sample.gpus
        if gpus and (len(gpus.mono_s), len(gpus.gauges), len(gpus.link_states)) != self._gpu_lengths:
            return "GPUs"
        listed = len(layout.processes.processes) if layout.processes else 0
        if sample.processes and len(sample.processes.cpu_ms) != listed:
            return "processes"
        seats, own = len(layout.ranks.ranks) if layout.ranks else 0, sample.ranks
        if own and (len(own.states), len(own.times)) != (seats, seats * len(ranks.TIMES)):
            return "ranks"
        traces = len(layout.kernels.traces) if layout.kernels else 0
        if sample.kernels and len(sample.kernels.states) != traces:
            return "kernels"
        adapters = len(layout.host.adapters) if layout.host else 0
        if sample.host and len(sample.host.network_bytes) != 2 * adapters:
            return "network adapters"
        return next(_misfit_tables(layout, sample), None)


def _misfit_tables(layout: Layout, sample: Sample) -> Iterator[str]:
    """The samples between such tables look sound, so the node would never be taken for silent."""
    for part, table, length in _table_lengths(layout, sample):
        if (values := getattr(getattr(sample, part), table)) and len(values) != length:
            yield f"{part}.{table}"
    if layout.ranks and sample.ranks and sample.ranks.functions is not None:
        own = layout.ranks
        limits = {"index": len(own.ranks), "function": len(own.functions), "group": len(own.teams)}
        for table, columns in ranks.TABLES.items():
            values = getattr(sample.ranks, table) or ()
            if len(values) % len(columns):
                yield f"ranks.{table}"
            for column in limits.keys() & columns if values else ():
                indices = values[columns.index(column) :: len(columns)]
                if min(indices) < 0 or max(indices) >= limits[column]:
                    yield f"ranks.{table}"


def _table_lengths(layout: Layout, sample: Sample) -> Iterator[tuple[str, str, int]]:
    if layout.gpus and sample.gpus and (sample.gpus.counters is not None or sample.gpus.user_memory_bytes):
        gpus = layout.gpus.gpus
        links, users = sum(len(gpu.links) for gpu in gpus), sum(len(gpu.users) for gpu in gpus)
        yield "gpus", "link_raw_bytes", 2 * links
        yield "gpus", "link_errors", len(LINK_ERRORS) * links
        yield "gpus", "counters", len(layout.gpus.counters) * len(gpus)
        yield "gpus", "user_memory_bytes", users
        yield "gpus", "user_busy_pct", users
        yield "gpus", "mig_used_bytes", sum(len(gpu.mig_instances) for gpu in gpus)
    if layout.processes and sample.processes:
        yield "processes", "usage", len(processes.USAGE) * len(layout.processes.processes)
    if layout.kernels and sample.kernels:
        yield "kernels", "unlisted", 2 * len(layout.kernels.traces)
