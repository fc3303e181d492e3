"""The text of `status`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.wording import DASH, duration, memory, number, percent, plural, rate
from nvtop_py.gpus.rows import GpuRow, gpu_rows
from nvtop_py.kernels.rows import kernel_rows, unseen_remark
from nvtop_py.links.rows import LinkRow, gpu_remarks, link_rows
from nvtop_py.ranks.rows import JobRow, RankRow, job_rows
from nvtop_py.ranks.time_split import split_text
from nvtop_py.reports.plain_text import aligned, finding_lines, paragraphs
from nvtop_py.session.rules import RULES, too_early
from nvtop_py.stacks.rules import unjudged_text

MAX_KERNELS = 8
MAX_RANKS = 16
KERNEL_NAME_WIDTH = 48


def _gpu_cells(gpu: GpuRow, links: Sequence[LinkRow], sums: Sequence[float]) -> list[str]:
    states = Counter(link.state for link in links if link.state != "unused")
    return [
        str(gpu.index),
        gpu.name.removeprefix("NVIDIA "),
        percent(gpu.busy_pct),
        ("≤" if gpu.sm_active_source == "bound" else "") + percent(gpu.sm_active_pct),
        percent(gpu.sm_occupancy_pct),
        memory(gpu.memory_used_bytes),
        number(gpu.power_w, unit=" W"),
        number(gpu.temperature_c, unit="°C"),
        *map(rate, sums),
        ", ".join(f"{amount} {state}" for state, amount in states.most_common())
        or (DASH if gpu.error else "none"),
    ]


def _kernel_lines(node: Node, seconds: float) -> list[str]:
    kernels = kernel_rows(node.kernels, None, seconds)[:MAX_KERNELS]
    if not kernels:
        return paragraphs([f"Kernels: {node.kernels.layout.note or unseen_remark(node) or 'none ran.'}"])
    indices = {gpu.uuid: str(gpu.index) for gpu in node.gpus.layout.gpus}
    rows = [
        [
            indices.get(kernel.gpu_uuid, DASH),
            kernel.name[: KERNEL_NAME_WIDTH - 1] + "…"
            if len(kernel.name) > KERNEL_NAME_WIDTH
            else kernel.name,
            ("~" if kernel.sampled else "") + percent(kernel.time_pct),
            *("×".join(map(str, shape)) for shape in (kernel.grid, kernel.block)),
            f"{number(kernel.sms_at_most)} of {number(kernel.sm_count)}",
        ]
        for kernel in kernels
    ]
    lines = aligned([["GPU", "kernel", "time", "grid", "block", "SMs at most"], *rows], "><>>>>")
    return [*lines, "~: sampled"] if any(kernel.sampled for kernel in kernels) else lines


def _node_sections(node: Node, seconds: float) -> Iterator[list[str]]:
    layout = node.gpus.layout
    if not node.samples:
        yield paragraphs([f"{node.name}: {node.state}: {node.cause}"])
        return
    kept_s = node.gpus.max_ticks * node.interval_s
    about = [
        node.name,
        *([f"SIMULATED {', '.join(node.simulated)}"] if node.simulated else []),
        plural(len(layout.gpus), "GPU") + (f" ({layout.hidden} more not visible)" if layout.hidden else ""),
        *([f"driver {layout.driver}"] if layout.driver else []),
        f"watched for {duration(node.watched_s)}",
        *([f"figures of the last {duration(kept_s)}"] if node.watched_s > kept_s else []),
        *([f"{node.state}: {node.cause}"] if node.state != "live" else []),
    ]
    lines = [" · ".join(about)]
    if layout.gpus:
        sent = "NVLink raw tx" if any(gpu.link_counter == "raw" for gpu in layout.gpus) else "NVLink tx"
        titles = ["GPU", "model", "busy", "SMs", "occ", "memory", "power", "temp", sent, "rx", "links"]
        sums = node.links.gpu_mean(seconds).tolist()
        rows = map(_gpu_cells, gpu_rows(node, seconds), link_rows(node.links, seconds), sums)
        lines += aligned([titles, *rows], "><>>>>>>>><")
    faults = [event.text for event in node.events if event.kind == "fault"]
    yield lines + paragraphs([layout.note or "", gpu_remarks(layout.gpus), *faults])
    if layout.gpus:
        yield _kernel_lines(node, seconds)


def _held_up(job: JobRow, rank: RankRow) -> str:
    index = int(job.ranks.searchsorted(rank.rank))
    split = job.split(index)
    return split_text(job.thread(index), split) if split and split.is_held_up else ""


def _job_lines(job: JobRow) -> list[str]:
    library = job.library
    about = [
        f"job {job.id}",
        job.program,
        plural(job.size, "rank"),
        *(["SIMULATED"] if job.simulated else []),
        f"{library} {percent(job.mpi_pct)}" + (" (sampled)" if job.estimated else ""),
        f"waiting {job.waiting_text}",
        f"load balance {number(job.load_balance, 2)}",
        *([f"straggler: rank {job.straggler}"] if job.straggler is not None else []),
    ]
    ranks = job.rank_rows()
    cut = []
    if len(ranks) > MAX_RANKS:
        cut = [f"These are the {MAX_RANKS} ranks with the least {library} time."]
        ranks = sorted(ranks, key=lambda rank: rank.mpi_pct or 0)[:MAX_RANKS]
    rows = [
        [
            *(
                str(rank.rank),
                rank.host,
                str(rank.pid or DASH),
                percent(rank.mpi_pct),
                percent(rank.wait_pct),
            ),
            rank.state
            if rank.state != "running"
            else f"{rank.call} for {duration(rank.call_s)}"
            if rank.call
            else _held_up(job, rank),
        ]
        for rank in ranks
    ]
    return [
        *paragraphs([" · ".join(about)], "", "  "),
        *aligned([["rank", "host", "pid", library, "waiting", "now"], *rows], "><>>><"),
        *paragraphs([*cut, *job.notes]),
    ]


def status_sections(snapshot: Snapshot, findings: Sequence[Finding], seconds: float) -> Iterator[list[str]]:
    for node in snapshot.nodes.values():
        yield from _node_sections(node, seconds)
    if not any(node.samples for node in snapshot.nodes.values()):
        yield finding_lines(findings) or ["Nothing was judged: no node answered."]
        return
    yield from map(_job_lines, job_rows(snapshot, seconds))
    unjudged = paragraphs([unjudged_text(snapshot)])
    yield finding_lines(findings) or ([] if unjudged else ["No findings."])
    yield unjudged
    waiting = [
        f"Too short a look to judge {', '.join(ids)}: use --window {needs_s:g}."
        for needs_s in sorted({rule.needs_s for rule in RULES})
        if (ids := too_early(snapshot, [rule for rule in RULES if rule.needs_s == needs_s]))
    ]
    if waiting:
        yield paragraphs(waiting)
