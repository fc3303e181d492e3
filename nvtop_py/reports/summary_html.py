"""A run's summary as one page that needs no script, no font and no network."""

import time

import jinja2
from markupsafe import Markup

from nvtop_py import __version__
from nvtop_py.budget.losses import HOT_COLUMNS
from nvtop_py.core import columns, wording
from nvtop_py.core.finding import owner_text
from nvtop_py.gpus import columns as of_gpu
from nvtop_py.jobs import columns as of_job
from nvtop_py.kernels.columns import RUN_COLUMNS
from nvtop_py.nccl.columns import COLLECTIVE_COLUMNS
from nvtop_py.ranks import columns as of_rank
from nvtop_py.reports import charts, summary_wording, timeline_text
from nvtop_py.reports.summary.comparison import Comparison
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.reports.summary.time_series import TimeSeries
from nvtop_py.reports.summary.verdict import ending, verdict

_FOR_TEMPLATES = {
    "say": summary_wording,
    "words": wording,
    "plot": charts,
    "timeline": timeline_text,
    "columns": columns,
    "of_gpu": of_gpu,
    "of_job": of_job,
    "of_rank": of_rank,
    "owner_text": owner_text,
    "COLLECTIVE_COLUMNS": COLLECTIVE_COLUMNS,
    "HOT_COLUMNS": HOT_COLUMNS,
    "KERNEL_COLUMNS": RUN_COLUMNS,
}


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
    environment.globals.update(_FOR_TEMPLATES)
    started_s = summary.started_wall_s
    return environment.get_template("summary_page.jinja").render(
        summary=summary,
        verdict=verdict(summary),
        ending=ending(summary.exit_status),
        started=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(round(started_s))) if started_s else None,
        charts=charts.time_charts(series, summary.recorded_s),
        changes=changes,
        against=against,
        version=__version__,
    )
