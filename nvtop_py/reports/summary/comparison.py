"""What changed between two runs."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from nvtop_py.core.wording import memory, plural
from nvtop_py.kernels.rows import KernelRow
from nvtop_py.links.rows import LinkRow
from nvtop_py.model.kernels import Triple
from nvtop_py.model.ranks import size_class
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.reports.summary.verdict import ended_early

Unit = Literal["s", "pct", "bytes", "memory", "j", "count", "ratio", "rate"]
_Figure = tuple[str, Unit, float | None]


class Change(Struct, frozen=True):
    name: str
    unit: Unit
    value: float | None
    against: float | None
    change_pct: float | None  # of `against`


class Launches(Struct, frozen=True):
    grid: Triple
    block: Triple
    sms_at_most: int | None


class KernelChange(Struct, frozen=True):
    time: Change  # unknown in a run that did not launch it
    launches: Sequence[Launches]  # the one with the most time first
    against_launches: Sequence[Launches]

    @property
    def reshaped(self) -> bool:
        ours, theirs = (
            {(one.grid, one.block) for one in run} for run in (self.launches, self.against_launches)
        )
        return ours != theirs


class Comparison(Struct, frozen=True):
    ended_early: str | None  # how, if the run's figures are not those of a whole run
    against_ended_early: str | None
    totals: Sequence[Change]
    functions: Sequence[Change]
    collectives: Sequence[Change]  # NCCL's bus bandwidth
    links: Sequence[Change]  # bytes sent; the largest change first, as with functions and kernels
    kernels: Sequence[KernelChange]
    new_findings: Sequence[str]
    gone_findings: Sequence[str]


def compare(summary: Summary, against: Summary) -> Comparison:
    totals = [
        _change(name, unit, value, other)
        for (name, unit, value), (_, _, other) in zip(_figures(summary), _figures(against), strict=True)
        if value is not None or other is not None
    ]
    ids, against_ids = ({finding.id for finding in run.findings} for run in (summary, against))
    return Comparison(
        ended_early(summary),
        ended_early(against),
        totals,
        _matched("s", _functions(summary), _functions(against)),
        _matched("rate", _bus_bandwidths(summary), _bus_bandwidths(against)),
        _matched("bytes", *_links(summary, against)),
        _kernels(summary.kernels, against.kernels),
        sorted(ids - against_ids),
        sorted(against_ids - ids),
    )


def _change(name: str, unit: Unit, value: float | None, against: float | None) -> Change:
    if value is None or against is None:
        return Change(name, unit, value, against, None)
    change_pct = 100 * (value - against) / against if against else None if value else 0.0
    return Change(name, unit, value, against, change_pct)


def _size(change: Change) -> float:
    return abs((change.value or 0) - (change.against or 0))


def _figures(summary: Summary) -> Iterator[_Figure]:
    job = summary.jobs[0] if summary.jobs else None
    resident = job.resident.per_rank if job else None
    measured = [link for link in summary.own_links if link.state in ("idle", "active")]
    yield "Elapsed", "s", job.elapsed_s if job and job.ranks else summary.elapsed_s
    yield "Ranks", "count", job.size if job else None
    library = job.library if job else "MPI"
    of_job: tuple[tuple[str, Unit, str], ...] = (
        (f"{library} time", "s", "mpi_s"),
        (f"{library} share", "pct", "mpi_pct"),
        ("Imbalance", "s", "imbalance_s"),
        ("Imbalance share", "pct", "imbalance_pct"),
        ("Load balance", "ratio", "load_balance"),
        ("MPI-IO", "s", "io_s"),
        ("Read", "bytes", "read_bytes"),
        ("Written", "bytes", "written_bytes"),
    )
    yield from ((name, unit, getattr(job, field, None)) for name, unit, field in of_job)
    yield "Peak memory of a rank", "memory", resident.peak_bytes if resident else None
    yield "GPUs busy", "pct", summary.gpu_mean("busy_pct")
    sm_active_pct = summary.gpu_mean("sm_active_pct")
    yield "SMs active", "pct", None if summary.sm_active_is_bound else sm_active_pct
    yield "SMs active, at most", "pct", sm_active_pct if summary.sm_active_is_bound else None
    yield "Kernel time", "s", sum(it.time_s or 0 for it in summary.kernels) if summary.kernels else None
    yield "GPU energy", "j", summary.gpu_sum("energy_j")
    yield "NVLink sent", "bytes", summary.gpu_sum("tx_bytes")
    yield "Idle links", "count", sum(link.state == "idle" for link in measured) if measured else None


def _matched(unit: Unit, values: dict[str, float], against: dict[str, float]) -> list[Change]:
    changes = [_change(name, unit, values.get(name), against.get(name)) for name in values | against]
    return sorted(changes, key=_size, reverse=True)


def _functions(summary: Summary) -> dict[str, float]:
    return {row.name: row.mean_s for job in summary.jobs[:1] for row in job.functions}


def _bus_bandwidths(summary: Summary) -> dict[str, float]:
    """Communicators have new ids in each run, so those of one size are taken together, by their slowest."""
    slowest: dict[str, float] = {}
    for row in next((job.collectives for job in summary.jobs if job.collectives), ()):
        if row.bus_bytes_per_s is not None and row.bytes:
            name = f"{row.name} {memory(2 ** (size_class(row.bytes) - 1))}+, {plural(len(row.ranks), 'rank')}"
            slowest[name] = min(row.bus_bytes_per_s, slowest.get(name, row.bus_bytes_per_s))
    return slowest


def _links(summary: Summary, against: Summary) -> list[dict[str, float]]:
    """Two runs seldom get the same nodes. Then the first is set against the first, and so on."""
    same_hosts = set(summary.hosts) == set(against.hosts)

    def name(run: Summary, link: LinkRow) -> str:
        node = link.host if same_hosts else f"node {sorted(run.hosts).index(link.host) + 1}"
        alone = len(summary.hosts) == len(against.hosts) == 1
        return f"{'' if alone else node + ' '}GPU {link.gpu} link {link.link}"

    return [
        {name(run, link): link.tx_bytes for link in run.own_links if link.tx_bytes is not None}
        for run in (summary, against)
    ]


def _kernels(kernels: Sequence[KernelRow], against: Sequence[KernelRow]) -> list[KernelChange]:
    changes = []
    for full_name, name in {kernel.full_name: kernel.name for kernel in (*kernels, *against)}.items():
        shapes = [[kernel for kernel in run if kernel.full_name == full_name] for run in (kernels, against)]
        times_s = [sum(kernel.time_s or 0 for kernel in alike) or None for alike in shapes]
        launches = [[Launches(k.grid, k.block, k.sms_at_most) for k in alike] for alike in shapes]
        changes.append(KernelChange(_change(name, "s", times_s[0], times_s[1]), *launches))
    return sorted(changes, key=lambda change: _size(change.time), reverse=True)
