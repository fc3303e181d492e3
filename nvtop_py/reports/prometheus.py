"""A node's GPUs, links and ranks as Prometheus metrics: base units, and no series for what is unknown."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import known
from nvtop_py.gpus.rows import gpu_rows
from nvtop_py.jobs.rows import running_figures
from nvtop_py.links.rows import link_rows
from nvtop_py.model.gpus import LINK_ERRORS, LINK_UNREAD
from nvtop_py.model.ranks import FINALIZED, RUNNING, base_job, size_class
from nvtop_py.ranks.rows import job_rows

PREFIX = "nvtop_py_"
# Metric: the field of `GpuRow`, its factor to base units, and the help.
_GPU_GAUGES = {
    "busy_ratio": ("busy_pct", 0.01, "Share of time in which any kernel ran."),
    "sm_active_ratio": ("sm_active_pct", 0.01, "Share of SM time with a warp resident, where measured."),
    "sm_occupancy_ratio": ("sm_occupancy_pct", 0.01, "Resident warps as a share of the most possible."),
    "tensor_active_ratio": ("tensor_pct", 0.01, "Share of time in which the tensor cores worked."),
    "memory_bandwidth_ratio": ("memory_bandwidth_pct", 0.01, "Share of the memory's bandwidth in use."),
    "memory_used_bytes": ("memory_used_bytes", 1, "GPU memory in use."),
    "memory_size_bytes": ("memory_bytes", 1, "GPU memory installed."),
    "power_watts": ("power_w", 1, "Power drawn."),
    "power_limit_watts": ("power_limit_w", 1, "Power limit."),
    "temperature_celsius": ("temperature_c", 1, "GPU temperature."),
    "sm_clock_hertz": ("sm_clock_mhz", 1e6, "SM clock."),
    "pcie_lanes": ("pcie_width", 1, "PCIe lanes in use."),
    "pcie_transmit_bytes_per_second": (
        "pcie_tx_bytes_per_s",
        1,
        "Sent over PCIe; the driver gives only a rate.",
    ),
    "pcie_receive_bytes_per_second": ("pcie_rx_bytes_per_s", 1, "Received over PCIe."),
}
# The same, of `CollectiveRow`.
_NCCL_GAUGES = {
    "calls_per_second": ("calls_per_s", 1, "A rank's NCCL calls of this function and size."),
    "call_bytes": ("bytes", 1, "The mean size of those calls."),
    "time_ratio": ("time_pct", 0.01, "Share of a rank's time in them."),
    "wait_ratio": (
        "wait_pct",
        0.01,
        "Share of a rank's time spent in them waiting for this node's other ranks.",
    ),
    "bus_bytes_per_second": (
        "bus_bytes_per_s",
        1,
        "nccl-tests' bus bandwidth, over the transfer time alone.",
    ),
}
# The same, of `JobFigures`.
_JOB_GAUGES = {
    "step_seconds": ("step_s", 1, "The time after which the job repeats itself."),
    "iteration_seconds": ("iteration_s", 1, "The time of one round of a loop inside that step."),
    "pace_ratio": ("pace_pct", 0.01, "Its speed, where 1 is its usual."),
    "flops_per_second": ("tflops_per_s", 1e12, "An estimate from the counters of its GPUs."),
    "memory_full_in_seconds": ("memory_full_in_s", 1, "The time left, while its memory keeps growing."),
}
MAX_FINDING_SERIES = 100
_WAYS = ("transmit", "receive")
Labels = dict[str, str]


class _Metrics(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, name: str, meaning: str, labels: Labels, value: float | None) -> None:
        if value is not None and known(value) is not None:
            if name not in self._families:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                self._families[name] = kind(PREFIX + name, meaning)
            self._families[name].add_sample(PREFIX + name, labels, value)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def exposition(snapshot: Snapshot, findings: Sequence[Finding]) -> bytes:
    """Gives the metrics of the one node that `serve` watches. Prometheus adds `instance` itself."""
    metrics = _Metrics()
    node = next(iter(snapshot.nodes.values()), None)
    live = node is not None and node.state == "live"
    metrics.add("collector_up", "1 while samples arrive. Otherwise nothing else is exposed.", {}, live)
    if node and live:
        metrics.add("simulated", "1 if any of this data is made up.", {}, bool(node.simulated))
        _add_gpus(metrics, node)
        _add_links(metrics, node)
        _add_jobs(metrics, snapshot)
        _add_ranks(metrics, snapshot)
        _add_nccl(metrics, snapshot)
        _add_findings(metrics, findings)
        _add_prices(metrics, findings)
    return generate_latest(metrics)


def _add_findings(metrics: _Metrics, findings: Sequence[Finding]) -> None:
    for (rule, severity), found in Counter((finding.id, finding.severity) for finding in findings).items():
        metrics.add("findings", "How many findings hold now.", {"id": rule, "severity": severity}, found)
    # The worst come first. Two findings may have the same labels, which Prometheus would refuse.
    names = ("id", "severity", "job_id", "user", "gpu", "cause")
    series = dict.fromkeys(
        (finding.id, finding.severity, finding.job or "", finding.user or "", str(gpu), finding.cause or "")
        for finding in findings
        for gpu in finding.gpus or [""]
    )
    for values in list(series)[:MAX_FINDING_SERIES]:
        meaning = "A finding that holds now, once for each of its GPUs."
        metrics.add("finding_info", meaning, dict(zip(names, values, strict=True)), 1)


def _add_prices(metrics: _Metrics, findings: Sequence[Finding]) -> None:
    prices = {(f.id, f.job or ""): f.lost_pct for f in reversed(findings) if f.lost_pct is not None}
    for (rule, job), lost_pct in list(prices.items())[-MAX_FINDING_SERIES:]:
        meaning = "The share of the job's time that a finding costs."
        metrics.add("finding_lost_ratio", meaning, {"id": rule, "job_id": job}, lost_pct / 100)


def _gpu_labels(node: Node) -> Iterator[Labels]:
    return ({"gpu": str(gpu.index), "uuid": gpu.uuid} for gpu in node.gpus.layout.gpus)


def _add_gpus(metrics: _Metrics, node: Node) -> None:
    driver = node.gpus.layout.driver or ""
    for gpu, row, labels, energy_j in zip(
        node.gpus.layout.gpus, gpu_rows(node), _gpu_labels(node), node.gpus.counter("energy_j"), strict=True
    ):
        metrics.add(
            "gpu_info", "The GPU's model and driver.", {**labels, "model": row.name, "driver": driver}, 1
        )
        metrics.add("gpu_up", "0 while the GPU is lost or does not answer.", labels, not row.error)
        if gpu.fabric and not gpu.error:
            meaning = "1 once the GPU has joined its NVSwitch fabric."
            metrics.add("gpu_fabric_up", meaning, labels, not gpu.fabric_is_down)
        for name, (field, factor, meaning) in _GPU_GAUGES.items():
            value = getattr(row, field)
            if field == "sm_active_pct" and row.sm_active_source == "bound":
                name, meaning = (
                    "sm_active_bound_ratio",
                    "The most that the kernels' grids allow; not measured.",
                )
            metrics.add(f"gpu_{name}", meaning, labels, None if value is None else round(value * factor, 6))
        metrics.add("gpu_energy_joules_total", "Energy used since the driver started.", labels, energy_j)
        for kind, errors in (("corrected", row.ecc_corrected), ("uncorrected", row.ecc_uncorrected)):
            metrics.add(
                "gpu_ecc_errors_total",
                "ECC errors since the driver started.",
                {**labels, "kind": kind},
                errors,
            )


def _add_links(metrics: _Metrics, node: Node) -> None:
    links = node.links
    moved, gpu_moved, errors = (
        links.totals().tolist(),
        links.gpu_totals().tolist(),
        links.errors.tolist(),
    )
    for gpu, (rows, of_gpu) in enumerate(zip(link_rows(node), _gpu_labels(node), strict=True)):
        counts = {"counts": "raw" if links.layout.gpus[gpu].link_counter == "raw" else "payload"}
        for way, total in zip(_WAYS, gpu_moved[gpu], strict=True):
            meaning = "Bytes over all of the GPU's NVLinks since the server started."
            metrics.add(f"gpu_nvlink_{way}_bytes_total", meaning, of_gpu | counts, total)
        for index, row in enumerate(rows, links.span(gpu).start):
            if row.state == "unused":
                continue
            labels = {**of_gpu, "link": str(row.id)}
            up = None if links.states[index] == LINK_UNREAD else row.state != "down"
            metrics.add("nvlink_up", "0 for a link that is wired but down.", labels, up)
            metrics.add(
                "nvlink_capacity_bytes_per_second", "Payload rate, one way.", labels, row.capacity_bytes_per_s
            )
            for way, total in zip(_WAYS, moved[index], strict=True):
                meaning = "Bytes over the link since the server started."
                metrics.add(f"nvlink_{way}_bytes_total", meaning, labels | counts, total)
            for kind, count in zip(LINK_ERRORS, errors[index], strict=True):
                meaning = "Link errors, as the driver counts them."
                metrics.add(
                    "nvlink_errors_total", meaning, {**labels, "kind": kind}, None if count < 0 else count
                )


def _add_jobs(metrics: _Metrics, snapshot: Snapshot) -> None:
    """A job that uses both MPI and NCCL has one pace and one budget."""
    for job_id, job in {
        base_job(j.id): j for j in running_figures(snapshot, WINDOW_S, detailed=False)
    }.items():
        labels = {"job_id": job_id, "program": job.program}
        for name, (field, factor, meaning) in _JOB_GAUGES.items():
            value = getattr(job, field)
            metrics.add(f"job_{name}", meaning, labels, None if value is None else value * factor)
        for part, pct in job.budget.by_part.items():
            meaning = "Where the job's time goes, in parts that add up to 1."
            metrics.add("job_time_ratio", meaning, labels | {"part": part}, pct / 100)


def _add_ranks(metrics: _Metrics, snapshot: Snapshot) -> None:
    for job in snapshot.ranks.running():
        totals, shares = job.totals(), job.shares()
        for index, (info, state) in enumerate(zip(job.members.infos, job.states, strict=True)):
            if state not in (RUNNING, FINALIZED):
                continue
            # `job` is a label of Prometheus's own.
            labels = {
                "job_id": info.job,
                "program": info.program,
                "rank": str(info.rank),
                "source": info.source or "",
            }
            metrics.add("rank_info", "A running rank, and where its figures come from.", labels, 1)
            metrics.add(
                "rank_elapsed_seconds_total",
                "Time for which it was measured.",
                labels,
                totals.elapsed_s[index],
            )
            metrics.add(
                "rank_mpi_seconds_total",
                "Time inside MPI, or in NCCL's kernels.",
                labels,
                totals.mpi_s[index],
            )
            # Waiting is revised downwards when a call ends, which a counter may not be.
            metrics.add(
                "rank_wait_ratio", "Share of time spent waiting for other ranks.", labels, shares.wait[index]
            )


def _add_nccl(metrics: _Metrics, snapshot: Snapshot) -> None:
    for job in job_rows(snapshot):
        for row in job.collectives:
            labels = {
                "job_id": job.id,
                "communicator": row.communicator,
                "function": row.name,
                "below_bytes": str(2 ** size_class(row.bytes)),
            }
            for name, (field, factor, meaning) in _NCCL_GAUGES.items():
                value = getattr(row, field)
                metrics.add(f"nccl_{name}", meaning, labels, None if value is None else value * factor)
        for path in job.transports:
            peer = "" if path.peer is None else str(path.peer)
            labels = {"job_id": job.id, "rank": str(path.rank), "peer": peer, "via": path.via}
            metrics.add("nccl_transport_info", "How a rank reaches a peer, from NCCL's log.", labels, 1)
