"""A run's summary on one screen of 80 by 24."""

import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from rich.cells import cell_len

from nvtop_py.core.columns import for_report, text_of
from nvtop_py.core.wording import (
    DASH,
    memory,
    percent,
    plural,
    printable,
    volume,
)
from nvtop_py.jobs.columns import hot_text, labelled, time_phrases
from nvtop_py.jobs.rows import JobFigures
from nvtop_py.kernels.columns import SHARE, dimensions
from nvtop_py.kernels.rows import KernelRow
from nvtop_py.nccl.columns import COLLECTIVE_COLUMNS
from nvtop_py.ranks.columns import FUNCTION_COLUMNS
from nvtop_py.ranks.usage import Spread
from nvtop_py.reports import plain_text
from nvtop_py.reports import summary_wording as say
from nvtop_py.reports.plain_text import aligned, text_table
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.reports.summary.verdict import ending, headline_finding, verdict_sentences

WIDTH = 80
HEIGHT = 23  # the prompt takes the last line
TOP_FUNCTIONS = 5
TOP_KERNELS = 3
TOP_COLLECTIVES = 4
TOP_NCCL_WARNINGS = 2
MAX_SENTENCE_LINES = 4
_LABEL = 11
_TIMES_WIDTH = 30
_PARTS_OF_MPI = {"Waiting": " waiting", "MPI-IO": " MPI-IO"}
_BRIEF_FUNCTIONS = for_report(*(column for column in FUNCTION_COLUMNS if column.optional <= 1))
_BRIEF_COLLECTIVES = for_report(*(c for c in COLLECTIVE_COLUMNS if c.optional <= 1 and c.title != "ranks"))


def cut(text: str, width: int = WIDTH) -> str:
    return plain_text.cut(text, width)


def cut_middle(name: str, width: int) -> str:
    """The kernels of one library differ at the ends of their names."""
    tail = printable(name)[-(width // 3) :]
    return cut(name, width - cell_len(tail)) + tail if cell_len(printable(name)) > width else name


def _labelled(label: str, texts: Sequence[str]) -> list[str]:
    return [cut(f"{name:{_LABEL}}{text}") for name, text in zip_longest([label], texts, fillvalue="") if text]


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        width,
        subsequent_indent=indent,
        max_lines=MAX_SENTENCE_LINES,
        placeholder=" …",
        break_on_hyphens=False,
    )


def summary_lines(summary: Summary) -> list[str]:
    return _screenful(summary, resources=has_room_for_resources(summary))


def has_room_for_resources(summary: Summary) -> bool:
    """Hot functions, memory and I/O give way to the worst finding, and `report --full` then has them."""
    return len(_screenful(summary, resources=True)) <= HEIGHT


def _screenful(summary: Summary, resources: bool) -> list[str]:
    top = [_heading(summary), *_verdict_lines(summary)]
    figures = job_lines(summary.jobs[0]) if summary.jobs else []
    if summary.jobs and resources:
        figures += resource_lines(summary.jobs[0])
    figures += _gpu_lines(summary)
    notes = _note_lines(summary)
    room = HEIGHT - len(top) - len(figures) - len(notes)
    findings = _finding_lines(summary, room - min(len(summary.kernels), 1))
    kernels = summary.kernels[: max(min(room - len(findings), TOP_KERNELS), 1)]
    body = [*figures, *_labelled("Kernels", _kernel_table(kernels)), *findings, *notes]
    gap = [""] if 0 < len(body) < HEIGHT - len(top) else []
    return [*top, *gap, *body]


def _verdict_lines(summary: Summary) -> list[str]:
    """Whole sentences. The last ones are the least important, and their figures follow anyway."""
    sentences = verdict_sentences(summary)
    for kept, max_lines in ((2, MAX_SENTENCE_LINES - 1), (1, MAX_SENTENCE_LINES)):
        while len(sentences) > kept and len(textwrap.wrap(" ".join(sentences), WIDTH)) > max_lines:
            sentences.pop()
    return [cut(line) for line in _wrapped(" ".join(sentences), WIDTH)]


def _note_lines(summary: Summary) -> list[str]:
    others, warnings = summary.jobs[1:], summary.warnings
    lines = _labelled("NCCL WARN", summary.nccl_warnings[:TOP_NCCL_WARNINGS])
    if others:
        programs = ", ".join(dict.fromkeys(job.program for job in others))
        lines += _labelled("Also", [f"{plural(len(others), 'more job')} (report --full): {programs}"])
    if warnings:
        more = f"({len(warnings)}, see report --full) " if len(warnings) > 1 else ""
        lines += _labelled("Note", _wrapped(more + warnings[0], WIDTH - _LABEL))
    return lines


def _heading(summary: Summary) -> str:
    facts = [
        "SIMULATED" if summary.simulated else "",
        say.part(summary),
        say.seconds(summary.elapsed_s),
        ending(summary.exit_status),
    ]
    after = "".join(f" · {fact}" for fact in facts if fact)
    text = f"── nvtop-py · {cut(say.title(summary), WIDTH - 17 - len(after))}{after} "
    return cut(text + "─" * (WIDTH - cell_len(text)))


def job_lines(job: JobFigures) -> list[str]:
    times = [f"{'Elapsed':{_LABEL}}{say.seconds(job.elapsed_s):>10}"]
    for label, figure, remark in labelled(job):
        label = _PARTS_OF_MPI.get(label, label)
        times.append(
            f"{label:{_LABEL}}{remark:>10} {figure:>6}" if remark else f"{label} {figure:>{20 - len(label)}}"
        )
    room = WIDTH - _TIMES_WIDTH - 1
    beside = (
        text_table(_BRIEF_COLLECTIVES, job.collectives[:TOP_COLLECTIVES], room)
        or text_table(_BRIEF_FUNCTIONS, job.functions[:TOP_FUNCTIONS], room)
        or ["", f"({job.how_timed})" if job.how_timed else ""]
    )
    pairs = zip_longest(times, beside, fillvalue="")
    return [
        *_labelled("Ranks" if job.ranks else "Job", [say.placement(job)]),
        *_labelled("Time", _wrapped(", ".join(time_phrases(job)), WIDTH - _LABEL)),
        *(
            cut(f"{cut(left, _TIMES_WIDTH):{_TIMES_WIDTH}} {right}".rstrip())
            for left, right in pairs
            if left or right
        ),
    ]


def resource_lines(job: JobFigures) -> list[str]:
    sampled = " (as last sampled)" if job.usage_sampled and job.read_bytes is not None else ""
    moved = f"{volume(job.read_bytes)} read, {volume(job.written_bytes)} written{sampled}"
    each = "rank" if job.ranks else "process"
    threads = f"{say.span(job.threads_per_rank)} in a {each}, counting those of MPI and other libraries"
    return [
        *_labelled("Hot", [hot_text(job, 2)]),
        *_labelled("I/O", [moved]),
        *_memory_lines(job, each),
        *_labelled("Threads", [threads] if job.threads_per_rank else []),
    ]


def _memory_lines(job: JobFigures, each: str) -> list[str]:
    rows = [
        ("Memory", "peak of a node, and mean", f"peak of a {each}, and mean"),
        (" resident", _peak_and_mean(job.resident.per_node), _peak_and_mean(job.resident.per_rank)),
    ]
    return [cut(f"{label:{_LABEL}}{node:35} {rank}") for label, node, rank in rows]


def _peak_and_mean(spread: Spread | None) -> str:
    if spread is None:
        return DASH
    return f"{memory(spread.peak_bytes)} ({cut(spread.peak_at, 14)}), {memory(spread.mean_bytes)}"


def _gpu_lines(summary: Summary) -> list[str]:
    gpus = summary.own_gpus
    if not gpus:
        return []
    bound = "≤" if summary.sm_active_is_bound else ""
    figures = (
        f"busy {percent(summary.gpu_mean('busy_pct'))}, SMs active {bound}"
        f"{percent(summary.gpu_mean('sm_active_pct'))}, energy {say.energy(summary.gpu_sum('energy_j'))}"
    )
    which = f"{'' if summary.on_gpus else 'any job on '}{len(gpus)}× {gpus[0].name.removeprefix('NVIDIA ')}"
    links = [say.link_traffic(summary), say.quiet_links(summary)]
    joined = "; ".join(filter(None, links))
    return [
        *_labelled("GPUs", [f"{cut(which, WIDTH - _LABEL - len(figures) - 2)}: {figures}"]),
        *_labelled("NVLink", [joined] if len(joined) <= WIDTH - _LABEL else links),
    ]


def _kernel_table(kernels: Sequence[KernelRow]) -> list[str]:
    if not kernels:
        return []
    rows = [
        (
            text_of(SHARE.cell(kernel, SHARE.width)),
            f"grid {dimensions(kernel.grid)}",
            f"≤{plural(kernel.sms_at_most, 'SM')}" if kernel.sms_at_most else "",
        )
        for kernel in kernels
    ]
    room = max(WIDTH - _LABEL - max(map(len, aligned(rows, "><>"))) - 2, 8)
    return aligned([(cut_middle(k.name, room), *row) for k, row in zip(kernels, rows, strict=True)], "<><>")


def _finding_lines(summary: Summary, room: int) -> list[str]:
    """A finding is shown whole or only named, since its end is often the cause. The first always shows."""
    findings, headline = summary.findings, headline_finding(summary)
    lines: list[str] = []
    for index, finding in enumerate(findings):
        said = "see above" if finding is headline else finding.summary
        text = f"{say.when(finding, summary)} {finding.id}: {said}"
        own = _wrapped(text, WIDTH - _LABEL, indent="  ")
        needed = len(own) if finding is findings[-1] else len(own) + 1
        if lines and len(lines) + needed > room:
            rest = ", ".join(dict.fromkeys(finding.id for finding in findings[index:]))
            lines.append(f"{len(findings) - index} more (report --full): {rest}")
            break
        lines += own
    return _labelled("Findings", lines)
