"""The text of `status`."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from nvtop_py.core.columns import Column
from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.wording import DASH, duration, plural
from nvtop_py.gpus import columns as of_gpu
from nvtop_py.gpus.rows import GpuRow, gpu_rows
from nvtop_py.jobs.columns import hot_text, phrases, time_phrases
from nvtop_py.jobs.rows import JobFigures, running_figures
from nvtop_py.kernels import columns as of_kernel
from nvtop_py.kernels.rows import kernel_rows, unseen_remark
from nvtop_py.links.rows import gpu_remarks, link_rows
from nvtop_py.ranks import columns as of_rank
from nvtop_py.ranks.rows import JobRow, job_rows
from nvtop_py.reports.plain_text import finding_lines, paragraphs, text_table
from nvtop_py.session.rules import RULES, too_early
from nvtop_py.stacks.unjudged import unjudged_text

MAX_KERNELS = 8
MAX_RANKS = 16


def _gpu_table(node: Node, seconds: float) -> list[str]:
    gpus = gpu_rows(node, seconds)
    links = {gpu.uuid: own for gpu, own in zip(gpus, link_rows(node, seconds), strict=True)}

    def states(gpu: GpuRow, _: int) -> str:
        counted = Counter(link.state for link in links[gpu.uuid] if link.state != "unused")
        return ", ".join(f"{n} {state}" for state, n in counted.most_common()) or (
            DASH if gpu.error else "none"
        )

    sent, received = of_gpu.LINK_RATES
    if any(gpu.link_counter == "raw" for gpu in gpus):
        sent = replace(sent, title="NVLink raw tx")
    gauges = (
        of_gpu.BUSY,
        replace(of_gpu.SMS, title="SMs"),
        of_gpu.OCCUPANCY,
        of_gpu.MEMORY,
        of_gpu.POWER,
        of_gpu.TEMPERATURE,
    )
    columns = [of_gpu.INDEX, of_gpu.MODEL, *gauges, sent, received, Column("links", "", 9, states, left=True)]
    return text_table([replace(column, optional=0) for column in columns], gpus)


def _kernel_lines(node: Node, seconds: float) -> list[str]:
    kernels = kernel_rows(node.kernels, None, seconds)[:MAX_KERNELS]
    if not kernels:
        return paragraphs([f"Kernels: {unseen_remark(node) or node.kernels.layout.note or 'none ran.'}"])
    gpu = of_kernel.gpu_column({gpu.uuid: gpu.index for gpu in node.gpus.layout.gpus})
    columns = gpu, of_kernel.NAME, of_kernel.SHARE, of_kernel.GRID, of_kernel.BLOCK, of_kernel.SMS
    lines = text_table(columns, kernels)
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
    lines += _gpu_table(node, seconds)
    faults = [event.text for event in node.events if event.kind == "fault"]
    yield lines + paragraphs([layout.note or "", gpu_remarks(layout.gpus), *faults])
    if layout.gpus:
        yield _kernel_lines(node, seconds)


def _time_lines(job: JobFigures) -> list[str]:
    return [*paragraphs([", ".join(time_phrases(job))], "Time: "), *paragraphs([hot_text(job, 3)], "Hot: ")]


def _job_sections(snapshot: Snapshot, seconds: float) -> Iterator[list[str]]:
    rows = {row.id: row for row in job_rows(snapshot, seconds)}
    for job in running_figures(snapshot, seconds, detailed=False):
        if job.id in rows:
            yield _job_lines(job, rows[job.id])
        elif lines := _time_lines(job):
            about = [f"job {job.id}", job.program, *(["SIMULATED"] if job.simulated else [])]
            yield [*paragraphs([" · ".join(about)]), *lines]


def _job_lines(job: JobFigures, row: JobRow) -> list[str]:
    about = [
        f"job {job.id}",
        job.program,
        plural(row.size, "rank"),
        *(["SIMULATED"] if job.simulated else []),
    ]
    about += [*(phrases(job) or ["not measured"]), *(["sampled"] if job.estimated else [])]
    indices, cut = np.arange(len(row.ranks)), []
    if len(indices) > MAX_RANKS:
        cut = [f"These are the {MAX_RANKS} ranks with the least {job.library} time."]
        indices = np.argsort(np.nan_to_num(row.shares.mpi), kind="stable")[:MAX_RANKS]
    inside = of_rank.INSIDE_SHARE[job.library.name]
    columns = of_rank.RANK, of_rank.HOST, of_rank.PID, inside, of_rank.WAIT_SHARE, of_rank.NOW
    ranks = [row.rank_row(index) for index in indices.tolist()]
    return [
        *paragraphs([" · ".join(about)], "", "  "),
        *text_table([replace(column, optional=0, grow=0) for column in columns], ranks),
        *_time_lines(job),
        *paragraphs([*cut, *job.notes]),
    ]


def status_sections(snapshot: Snapshot, findings: Sequence[Finding], seconds: float) -> Iterator[list[str]]:
    for node in snapshot.nodes.values():
        yield from _node_sections(node, seconds)
    if not any(node.samples for node in snapshot.nodes.values()):
        yield finding_lines(findings) or ["Nothing was judged: no node answered."]
        return
    yield from _job_sections(snapshot, seconds)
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
