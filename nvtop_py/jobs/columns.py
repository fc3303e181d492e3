"""The figures of a job as columns. The Ranks pane, `status`, the report and its HTML page all show these.

A column's `precise` form may add a dim remark to the figure, such as the same share in seconds.
"""

from collections.abc import Callable, Container

from nvtop_py.budget.losses import place_text, shown_parts
from nvtop_py.core.columns import Column, Line, figure, seconds, share, text_of
from nvtop_py.core.wording import DASH, capitalised, duration, number, percent
from nvtop_py.jobs.rows import JobFigures
from nvtop_py.ranks.timing import MPI, NCCL, Library


def _roughly(text: str, estimated: bool) -> str:
    return f"~{text}" if estimated and text != DASH else text


def _inside(library: Library) -> Column[JobFigures]:
    def precise(job: JobFigures) -> Line:
        return [(share(job.mpi_pct), "plain"), (_roughly(seconds(job.mpi_s), job.estimated), "dim")]

    return Column(
        library.name,
        f"the ranks' share of time in {library.inside}",
        4,
        lambda job, _: percent(job.mpi_pct) if job.library is library and job.source else "",
        lambda job: job.mpi_pct if job.library is library else None,
        precise=precise,
    )


def waiting_pct(job: JobFigures) -> float | None:
    """Gives the measured waiting, or else the estimated."""
    return job.estimated_waiting_pct if job.imbalance_pct is None else job.imbalance_pct


def _waiting(job: JobFigures, worded: Callable[[float | None], str]) -> str:
    return _roughly(worded(waiting_pct(job)), job.imbalance_pct is None)


def _waiting_briefly(job: JobFigures, width: int) -> str:
    overlapped = (job.overlapped_pct or 0) >= 1 and width > WAITING.width
    return _waiting(job, percent) + (f" ({percent(job.overlapped_pct)} beside work)" if overlapped else "")


def _waiting_precisely(job: JobFigures) -> Line:
    waiting_s = job.imbalance_s
    if job.estimated_waiting_pct is not None and job.mpi_s and job.mpi_pct:
        waiting_s = job.mpi_s * job.estimated_waiting_pct / job.mpi_pct
    return [(_waiting(job, share), "plain"), (_roughly(seconds(waiting_s), job.imbalance_s is None), "dim")]


def _io(job: JobFigures, _: int) -> str:
    return seconds(job.io_s) if job.library is MPI else ""


def _two_decimals(value: float | None) -> str:
    return number(value, 2)


def _straggler(job: JobFigures, _: int) -> str:
    if job.straggler is None:
        return f"node {job.slow_node}" if job.slow_node else DASH
    return f"rank {job.straggler}"


def _straggler_precisely(job: JobFigures) -> str:
    if job.straggler is None and not job.slow_node and job.load_balance is not None:
        return "none"
    hosts = [rank.host for rank in job.ranks if rank.straggler and job.nodes > 1]
    return _straggler(job, 0) + "".join(f" on {host}" for host in hosts)


INSIDE = (_inside(MPI), _inside(NCCL))
WAITING = Column[JobFigures](
    "waiting",
    "the part of that in which ranks wait for each other; ~ marks an estimate",
    7,
    _waiting_briefly,
    waiting_pct,
    grow=18,
    precise=_waiting_precisely,
)
STRAGGLER = Column[JobFigures](
    "straggler",
    "the rank or node that the others wait for",
    9,
    _straggler,
    left=True,
    precise=_straggler_precisely,
)
JOB_COLUMNS: tuple[Column[JobFigures], ...] = (
    *INSIDE,
    WAITING,
    Column("MPI-IO", "a rank's time in MPI's file calls", 7, _io),
    figure("load balance", "the mean work over the most", 12, lambda job: job.load_balance, _two_decimals),
    STRAGGLER,
)
_LABELS = {"MPI": "MPI time", "NCCL": "NCCL time"}


def phrases(job: JobFigures, without: Container[Column[JobFigures]] = ()) -> list[str]:
    """Gives a phrase such as "waiting 12%" for each column that has something to say."""
    cells = ((column, text_of(column.cell(job, column.width + column.grow))) for column in JOB_COLUMNS)
    return [
        f"{column.title} {text}" for column, text in cells if text not in ("", DASH) and column not in without
    ]


def labelled(job: JobFigures) -> list[tuple[str, str, str]]:
    """Gives a report the label, the figure and the remark of each column that applies to the job."""
    found = []
    for column in JOB_COLUMNS:
        brief = text_of(column.cell(job, column.width))
        # A job that is timed shows what is unknown as a dash.
        if brief and (brief != DASH or job.mpi_s is not None):
            cell = column.precise(job) if column.precise else brief
            spans = [text for text, _ in cell] if isinstance(cell, list) else [text_of(cell)]
            found.append((_LABELS.get(column.title, capitalised(column.title)), spans[0], "".join(spans[1:])))
    return found


def time_phrases(job: JobFigures) -> list[str]:
    """Gives the parts of its budget and its pace, as far as those are known."""
    parts = [text for _, text in shown_parts(job.budget)] if job.budget.unknown_pct < 100 else []
    return [
        *parts,
        *([f"step {duration(job.step_s)}"] if job.step_s else []),
        *([f"iteration {duration(job.iteration_s)}"] if job.iteration_s else []),
        *([f"pace {percent(job.pace_pct)}"] if job.pace_pct else []),
        *([f"~{number(job.tflops_per_s)} TFLOP/s"] if (job.tflops_per_s or 0) >= 1 else []),
    ]


def hot_text(job: JobFigures, most: int) -> str:
    return ", ".join(f"{place_text(place)} {percent(place.time_pct)}" for place in job.hot[:most])
