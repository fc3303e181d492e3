"""A run's summary as one page that needs no script, no font and no network."""

import time
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from nvtop_py import __version__
from nvtop_py.budget.losses import HOT_COLUMNS
from nvtop_py.core import columns, wording
from nvtop_py.core.finding import owner_text
from nvtop_py.gpus import columns as of_gpu
from nvtop_py.jobs import columns as of_job
from nvtop_py.kernels.columns import RUN_COLUMNS
from nvtop_py.links.rows import LinkRow
from nvtop_py.nccl.columns import COLLECTIVE_COLUMNS
from nvtop_py.ranks import columns as of_rank
from nvtop_py.reports import charts, summary_wording, timeline_text
from nvtop_py.reports.summary.comparison import Comparison
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.reports.summary.time_series import TimeSeries
from nvtop_py.reports.summary.verdict import ending, verdict


class _LinkGrid(NamedTuple):
    ids: list[int]
    rows: list[tuple[str, int, dict[int, LinkRow]]]  # host, GPU, its links by id
    most_bytes: int


def _link_grid(links: Sequence[LinkRow]) -> _LinkGrid:
    by_gpu = groupby(links, lambda link: (link.host, link.gpu))
    return _LinkGrid(
        sorted({link.link for link in links}),
        [(host, gpu, {link.link: link for link in own}) for (host, gpu), own in by_gpu],
        max((link.tx_bytes or 0 for link in links), default=0) or 1,
    )


def _spelled_out(value: object) -> object:
    """Escaping leaves control characters, and those that turn text round, as they are."""
    return wording.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def summary_page(
    summary: Summary, series: TimeSeries, changes: Comparison | None, against: str | None
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nvtop_py.reports", ""),
        autoescape=True,
        finalize=_spelled_out,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        say=summary_wording, words=wording, plot=charts, timeline=timeline_text, owner_text=owner_text
    )
    environment.globals.update(
        columns=columns,
        of_gpu=of_gpu,
        of_job=of_job,
        of_rank=of_rank,
        COLLECTIVE_COLUMNS=COLLECTIVE_COLUMNS,
        HOT_COLUMNS=HOT_COLUMNS,
        KERNEL_COLUMNS=RUN_COLUMNS,
    )
    started_s = summary.started_wall_s
    return environment.get_template("summary_page.jinja").render(
        summary=summary,
        verdict=verdict(summary),
        ending=ending(summary.exit_status),
        started=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(round(started_s))) if started_s else None,
        charts=charts.time_charts(series, summary.recorded_s),
        links=_link_grid(summary.own_links),
        changes=changes,
        against=against,
        version=__version__,
    )
