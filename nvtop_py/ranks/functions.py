"""A job's functions over a window. Their tables come only every 5 s, while its times come each tick."""

from collections.abc import Sequence

from msgspec import structs

from nvtop_py.core.arrays import known_mean
from nvtop_py.core.window import Since
from nvtop_py.ranks.balance import mean_pct
from nvtop_py.ranks.history.tables import FunctionRow, RankTables
from nvtop_py.ranks.history.times import Totals


def function_rows(tables: RankTables, since: Since, totals: Totals) -> list[FunctionRow]:
    rows, mpi_pct = tables.functions(since), mean_pct(totals.shares().mpi)
    rows = with_shares(rows, mpi_pct, known_mean(totals.mpi_s) if since == "start" else None)
    if since != "watching" or not (elapsed_s := known_mean(totals.elapsed_s)):
        return rows
    # A part of a run is longer than the time between its first and last tables.
    stretch = elapsed_s / (tables.span_s(since) or elapsed_s)
    return [
        structs.replace(
            row,
            mean_s=elapsed_s * (row.time_pct or 0) / 100,
            calls=round(row.calls * stretch),
            bytes=row.bytes and round(row.bytes * stretch),
            sizes=[round(calls * stretch) for calls in row.sizes],
        )
        for row in rows
    ]


def with_shares(
    rows: Sequence[FunctionRow], mpi_pct: float | None, mpi_s: float | None = None
) -> list[FunctionRow]:
    """Divides the job's share among its functions. Without `mpi_s`, their own times stand for all of it."""
    pct_per_s = (mpi_pct or 0) / (mpi_s or sum(row.mean_s for row in rows) or 1)
    return [structs.replace(row, time_pct=row.mean_s * pct_per_s) for row in rows]
