"""A node with one job whose threads, GPU, kernels and stacks are written down by hand."""

from typing import NamedTuple

from msgspec.structs import replace

from nvtop_py.budget.times import job_times
from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuSample, GpuUser
from nvtop_py.model.kernels import Entry, KernelLayout, KernelSample, Shape, Trace
from nvtop_py.model.messages import Hello, Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout, ProcessSample
from nvtop_py.model.ranks import RankInfo, RankLayout, RankSample
from nvtop_py.model.stacks import ProcessStacks, Scheduling, StackLayout, StackSample
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.transport.stream import Arrival


class Process(NamedTuple):
    """Shares of its time. Without `mpi` it is no rank."""

    on_core: float = 1.0
    queued: float = 0.0
    other_threads: float = 0.0
    mpi: float | None = None
    wait: float = 0.0
    profile: ProcessStacks | None = None
    behind: tuple[str, ...] = ()
    queues_from_s: float = 0


class Kernel(NamedTuple):
    name: str
    calls_per_s: float
    share: float


def watched(*processes, gauges=None, kernels=(), seconds=16, **facts):
    """Returns the log of a run. `gauges` are those of each process's GPU, or a function of the time."""
    at = gauges if callable(gauges) else lambda _: gauges
    log, pids, size = RunLog(), range(100, 100 + len(processes)), len(processes)
    ranked = processes[0].mpi is not None
    numbered = facts.pop("numbered", size > 1)
    facts = {"job": "job", "libraries": ("cuda", "torch"), "user": "ada"} | facts
    held = {pid: (f"GPU-{pid}",) if gauges else () for pid in pids}
    gpus = [
        GpuInfo(n, f"GPU-{pid}", "H200", users=(GpuUser(pid),), compute_capability=(9, 0), sm_count=132)
        for n, pid in enumerate(pids if gauges else ())
    ]
    infos = [
        ProcessInfo(
            pid, command=("app",), rank=n if numbered else None, size=size, gpus_held=held[pid], **facts
        )
        for n, pid in enumerate(pids)
    ]
    layout = Layout(
        gpus=GpuLayout(gpus=tuple(gpus), gauges=tuple(at(0) or ())),
        processes=ProcessLayout(tuple(infos)),
        ranks=RankLayout(
            tuple(
                RankInfo(facts["job"], n, size, pid, 0, "app", "probe")
                for n, pid in enumerate(pids)
                if ranked
            )
        ),
        kernels=KernelLayout(
            (Trace(100, gpu="GPU-100", sm_count=132),) if kernels else (),
            tuple(kernel.name for kernel in kernels),
            tuple(Shape(n, (264, 1, 1), (256, 1, 1)) for n in range(len(kernels))),
            tuple(Entry(0, n) for n in range(len(kernels))),
        ),
    )
    log.ingest([Arrival("node", Hello(1, "0", "node", "boot"), 0), Arrival("node", layout, 0)])
    for now_s in range(1, seconds + 1):
        sample = _sample(dict(zip(pids, processes, strict=True)), now_s, at(now_s), kernels)
        profiles = [
            replace(p.profile, pid=100 + n, wall_s=now_s) for n, p in enumerate(processes) if p.profile
        ]
        stacks = [Layout(stacks=StackLayout(tuple(profiles)))] if now_s % 100 == 8 else []
        log.ingest([Arrival("node", message, now_s) for message in (*stacks, sample)])
    assert log.session.troubles == []
    return log


def _sample(processes, now_s, gauges, kernels):
    def us(*shares):
        return [round(1e6 * now_s * share) for share in shares]

    ranks = [p for p in processes.values() if p.mpi is not None]
    traced = sum(kernel.share for kernel in kernels)
    counts = [(n, round(now_s * k.calls_per_s), *us(k.share), 1000) for n, k in enumerate(kernels)]
    return Sample(
        now_s,
        now_s,
        gpus=gauges
        and GpuSample(mono_s=(now_s,) * len(processes), gauges=(*gauges.values(),) * len(processes)),
        processes=ProcessSample(
            tuple(us(p.on_core + p.other_threads)[0] // 1000 for p in processes.values())
        ),
        ranks=RankSample("r" * len(ranks), tuple(time for p in ranks for time in us(1, p.mpi, p.wait))),
        kernels=KernelSample("f", (*us(1, traced, traced, 0, 0),), (0,), (), sum(counts, ()))
        if kernels
        else None,
        stacks=StackSample(
            tuple(
                Scheduling(
                    pid,
                    *us(
                        p.on_core, p.queued * max(1 - p.queues_from_s / now_s, 0), p.on_core + p.other_threads
                    ),
                    behind=p.behind,
                )
                for pid, p in processes.items()
            )
        ),
    )


def parts(log):
    """The parts of its live budget that reach half a per cent, rounded."""
    (job,) = job_times(log.session.snapshot, 5.0).values()
    return {part: round(pct) for part, pct in job.budget.by_part.items() if pct >= 0.5}


def told(log):
    return [(finding.id, finding.severity, finding.cause) for finding in log.session.findings]
