"""A node's GPUs, links and ranks as Prometheus metrics: base units, and no series for what is unknown."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import prod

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
MAX_FINDING_SERIES = 100

# A metric's name and help, by the field of `GpuRow` that it shows.
_GPU_FIELDS = {
    "busy_pct": ("gpu_busy_ratio", "Share of time in which any kernel ran."),
    "sm_active_pct": ("gpu_sm_active_ratio", "Share of SM time with a warp resident, where measured."),
    "sm_occupancy_pct": ("gpu_sm_occupancy_ratio", "Resident warps as a share of the most possible."),
    "tensor_pct": ("gpu_tensor_active_ratio", "Share of time in which the tensor cores worked."),
    "memory_bandwidth_pct": ("gpu_memory_bandwidth_ratio", "Share of the memory's bandwidth in use."),
    "memory_used_bytes": ("gpu_memory_used_bytes", "GPU memory in use."),
    "memory_bytes": ("gpu_memory_size_bytes", "GPU memory installed."),
    "power_w": ("gpu_power_watts", "Power drawn."),
    "power_limit_w": ("gpu_power_limit_watts", "Power limit."),
    "temperature_c": ("gpu_temperature_celsius", "GPU temperature."),
    "sm_clock_mhz": ("gpu_sm_clock_hertz", "SM clock."),
    "pcie_width": ("gpu_pcie_lanes", "PCIe lanes in use."),
    "pcie_tx_bytes_per_s": (
        "gpu_pcie_transmit_bytes_per_second",
        "Sent over PCIe; the driver gives only a rate.",
    ),
    "pcie_rx_bytes_per_s": ("gpu_pcie_receive_bytes_per_second", "Received over PCIe."),
}
_UNMEASURED_GPU_FIELDS = _GPU_FIELDS | {
    "sm_active_pct": ("gpu_sm_active_bound_ratio", "The most that the kernels' grids allow; not measured.")
}
# The same, of `CollectiveRow`.
_NCCL_FIELDS = {
    "calls_per_s": ("nccl_calls_per_second", "A rank's NCCL calls of this function and size."),
    "bytes": ("nccl_call_bytes", "The mean size of those calls."),
    "time_pct": ("nccl_time_ratio", "Share of a rank's time in them."),
    "wait_pct": (
        "nccl_wait_ratio",
        "Share of a rank's time spent in them waiting for this node's other ranks.",
    ),
    "bus_bytes_per_s": (
        "nccl_bus_bytes_per_second",
        "nccl-tests' bus bandwidth, over the transfer time alone.",
    ),
}
# The same, of `JobFigures`.
_JOB_FIELDS = {
    "step_s": ("job_step_seconds", "The time after which the job repeats itself."),
    "iteration_s": ("job_iteration_seconds", "The time of one round of a loop inside that step."),
    "pace_pct": ("job_pace_ratio", "Its speed, where 1 is its usual."),
    "tflops_per_s": ("job_flops_per_second", "An estimate from the counters of its GPUs."),
    "memory_full_in_s": ("job_memory_full_in_seconds", "The time left, while its memory keeps growing."),
}
_TO_BASE_UNIT = {"pct": 0.01, "mhz": 1e6, "tflops": 1e12}  # by a word of the field's name
_WAYS = ("transmit", "receive")

Labels = dict[str, str]
Series = tuple[str, str, Labels, float | None]  # a metric's name and help, the labels, and the value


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
        of_jobs = chain(_jobs(snapshot), _ranks(snapshot), _nccl(snapshot))
        for series in chain(_gpus(node), _links(node), of_jobs, _findings(findings)):
            metrics.add(*series)
    return generate_latest(metrics)


def _fields(row: object, fields: dict[str, tuple[str, str]], labels: Labels) -> Iterator[Series]:
    for field, (name, meaning) in fields.items():
        value, factor = getattr(row, field), prod(_TO_BASE_UNIT.get(word, 1) for word in field.split("_"))
        yield name, meaning, labels, None if value is None else round(value * factor, 9)


def _findings(findings: Sequence[Finding]) -> Iterator[Series]:
    for (rule, severity), found in Counter((finding.id, finding.severity) for finding in findings).items():
        yield "findings", "How many findings hold now.", {"id": rule, "severity": severity}, found
    # The worst come first. Two findings may have the same labels, which Prometheus would refuse.
    names = ("id", "severity", "job_id", "user", "gpu", "cause")
    series = dict.fromkeys(
        (finding.id, finding.severity, finding.job or "", finding.user or "", str(gpu), finding.cause or "")
        for finding in findings
        for gpu in finding.gpus or [""]
    )
    for values in list(series)[:MAX_FINDING_SERIES]:
        labels = dict(zip(names, values, strict=True))
        yield "finding_info", "A finding that holds now, once for each of its GPUs.", labels, 1
    prices = {(f.id, f.job or ""): f.lost_pct for f in reversed(findings) if f.lost_pct is not None}
    for (rule, job), pct in list(prices.items())[-MAX_FINDING_SERIES:]:
        labels = {"id": rule, "job_id": job}
        yield "finding_lost_ratio", "The share of the job's time that a finding costs.", labels, pct / 100


def _gpus(node: Node) -> Iterator[Series]:
    layout = node.gpus.layout
    for gpu, row, energy_j in zip(layout.gpus, gpu_rows(node), node.gpus.counter("energy_j"), strict=True):
        labels = {"gpu": str(gpu.index), "uuid": gpu.uuid}
        about = {"model": row.name, "driver": layout.driver or ""}
        yield "gpu_info", "The GPU's model and driver.", labels | about, 1
        yield "gpu_up", "0 while the GPU is lost or does not answer.", labels, not row.error
        if gpu.fabric and not gpu.error:
            up = not gpu.fabric_is_down
            yield "gpu_fabric_up", "1 once the GPU has joined its NVSwitch fabric.", labels, up
        fields = _UNMEASURED_GPU_FIELDS if row.sm_active_source == "bound" else _GPU_FIELDS
        yield from _fields(row, fields, labels)
        yield "gpu_energy_joules_total", "Energy used since the driver started.", labels, energy_j
        for kind, count in (("corrected", row.ecc_corrected), ("uncorrected", row.ecc_uncorrected)):
            of_kind = labels | {"kind": kind}
            yield "gpu_ecc_errors_total", "ECC errors since the driver started.", of_kind, count


def _links(node: Node) -> Iterator[Series]:
    links = node.links
    moved, gpu_moved, errors = links.totals().tolist(), links.gpu_totals().tolist(), links.errors.tolist()
    for place, (gpu, rows) in enumerate(zip(links.layout.gpus, link_rows(node), strict=True)):
        of_gpu = {"gpu": str(gpu.index), "uuid": gpu.uuid}
        counts = {"counts": "raw" if gpu.link_counter == "raw" else "payload"}
        for way, total in zip(_WAYS, gpu_moved[place], strict=True):
            meaning = "Bytes over all of the GPU's NVLinks since the server started."
            yield f"gpu_nvlink_{way}_bytes_total", meaning, of_gpu | counts, total
        for index, row in enumerate(rows, links.span(place).start):
            if row.state == "unused":
                continue
            labels = of_gpu | {"link": str(row.id)}
            up = None if links.states[index] == LINK_UNREAD else row.state != "down"
            yield "nvlink_up", "0 for a link that is wired but down.", labels, up
            capacity = row.capacity_bytes_per_s
            yield "nvlink_capacity_bytes_per_second", "Payload rate, one way.", labels, capacity
            for way, total in zip(_WAYS, moved[index], strict=True):
                meaning = "Bytes over the link since the server started."
                yield f"nvlink_{way}_bytes_total", meaning, labels | counts, total
            for kind, count in zip(LINK_ERRORS, errors[index], strict=True):
                meaning = "Link errors, as the driver counts them."
                yield "nvlink_errors_total", meaning, labels | {"kind": kind}, None if count < 0 else count


def _jobs(snapshot: Snapshot) -> Iterator[Series]:
    """A job that uses both MPI and NCCL has one pace and one budget."""
    jobs = {base_job(job.id): job for job in running_figures(snapshot, WINDOW_S, detailed=False)}
    for job_id, job in jobs.items():
        labels = {"job_id": job_id, "program": job.program}
        yield from _fields(job, _JOB_FIELDS, labels)
        for part, pct in job.budget.by_part.items():
            meaning = "Where the job's time goes, in parts that add up to 1."
            yield "job_time_ratio", meaning, labels | {"part": part}, pct / 100


def _ranks(snapshot: Snapshot) -> Iterator[Series]:
    for job in snapshot.ranks.running():
        totals, shares = job.totals(), job.shares()
        ranks = zip(job.members.infos, job.states, totals.elapsed_s, totals.mpi_s, shares.wait, strict=True)
        for info, state, elapsed_s, mpi_s, waiting in ranks:
            if state not in (RUNNING, FINALIZED):
                continue
            of_job = {"job_id": info.job, "program": info.program}  # `job` is a label of Prometheus's own
            labels = of_job | {"rank": str(info.rank), "source": info.source or ""}
            yield "rank_info", "A running rank, and where its figures come from.", labels, 1
            yield "rank_elapsed_seconds_total", "Time for which it was measured.", labels, elapsed_s
            yield "rank_mpi_seconds_total", "Time inside MPI, or in NCCL's kernels.", labels, mpi_s
            # Waiting is revised downwards when a call ends, which a counter may not be.
            yield "rank_wait_ratio", "Share of time spent waiting for other ranks.", labels, waiting


def _nccl(snapshot: Snapshot) -> Iterator[Series]:
    for job in job_rows(snapshot):
        for row in job.collectives:
            labels = {"job_id": job.id, "communicator": row.communicator, "function": row.name}
            yield from _fields(row, _NCCL_FIELDS, labels | {"below_bytes": str(2 ** size_class(row.bytes))})
        for path in job.transports:
            peer = "" if path.peer is None else str(path.peer)
            labels = {"job_id": job.id, "rank": str(path.rank), "peer": peer, "via": path.via}
            yield "nccl_transport_info", "How a rank reaches a peer, from NCCL's log.", labels, 1
