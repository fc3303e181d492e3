"""What `report --full` adds to the one screen: every job, rank, function, kernel, link and finding."""

from collections.abc import Iterator

from nvtop_py.budget.losses import HOT_COLUMNS
from nvtop_py.core.columns import for_report
from nvtop_py.core.finding import owner_text
from nvtop_py.core.wording import volume
from nvtop_py.kernels.columns import NAME, RUN_COLUMNS
from nvtop_py.nccl.columns import COLLECTIVE_COLUMNS
from nvtop_py.ranks.columns import FUNCTION_COLUMNS, run_columns
from nvtop_py.reports import summary_wording as say
from nvtop_py.reports.plain_text import finding_lines, paragraphs, text_table
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.reports.summary_text import has_room_for_resources, job_lines, resource_lines
from nvtop_py.reports.timeline_text import is_eventful, timeline_lines

_LINKS_PER_LINE = 3
_UNCUT = 1000  # kernels of one library differ only at the ends of their long names


def full_sections(summary: Summary) -> Iterator[list[str]]:
    if not is_eventful(summary):  # or it opens the report
        yield timeline_lines(summary, full=True)
    for index, job in enumerate(summary.jobs):
        lines = job_lines(job) if index else []
        if index or not has_room_for_resources(summary):
            lines += resource_lines(job)
        yield [f"Job {job.id}: {job.program}", *lines]
        yield text_table(for_report(*run_columns(job.library)), job.ranks)
        yield text_table(for_report(*HOT_COLUMNS), job.hot)
        yield text_table(for_report(*FUNCTION_COLUMNS), job.functions)
        yield text_table(for_report(*COLLECTIVE_COLUMNS), job.collectives)
        yield paragraphs([f"{words}: {pairs}" for words, pairs in job.paths.items()], "Paths, ")
    yield text_table(for_report(*RUN_COLUMNS[2:], NAME), summary.kernels, _UNCUT)
    yield _link_table(summary)
    for finding in summary.findings:
        spans = ", ".join(say.when_held(*span_s) for span_s in finding.spans_s) or "over the whole run"
        yield [
            *finding_lines([finding]),
            *paragraphs([spans], "    When: "),
            *paragraphs([owner_text(finding)], "    Whose: "),
        ]
    yield paragraphs(summary.nccl_warnings, "NCCL WARN: ")
    yield paragraphs(summary.warnings, "Note: ")


def _link_table(summary: Summary) -> list[str]:
    lines = []
    for (host, gpu), own in summary.links_by_gpu.items():
        cells = [
            f"{link.link:>2} {volume(link.tx_bytes):>8} {volume(link.rx_bytes):>8}"
            f" {link.state if link.state in ('idle', 'down') else '':4}"
            for link in own
        ]
        lines.append(f"{host} GPU {gpu}: NVLink, sent, received")
        for first in range(0, len(cells), _LINKS_PER_LINE):
            lines.append(" ".join(cells[first : first + _LINKS_PER_LINE]).rstrip())
    return lines
