"""Reads the tables of nccl-tests, such as all_reduce_perf."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from nvtop_py.triage.explain.pasted import Paste, incomplete_rows
from nvtop_py.triage.explain.sweep import Sweep, Timing

_START = re.compile(r"[#\\ ]*(?:Collective test starting: (\S+)|nThread \d+ nGpus)")
_RANK = re.compile(
    r"[#\\ ]*Rank (\d{1,9}) (?:Group (\d{1,9}) )?(?:Pid \d+ )?on (\S+) device(?: (\d{1,3})\b)?"
)
_HEADER = re.compile(r"[#\\ ]*size count type (?:redop )?(root )?((?:cpu)?time algbw busbw .*)")
_COLUMNS = re.compile(r"\b(?:cputime|time|algbw|busbw|wrong|error|i_\w+)\b")
# The reduction is blank for some collectives in older versions.
_ROW = re.compile(r"(\d{1,15}) \d+ ([a-z]\w+)(?: ([a-z]+)\b)?(.*)")
_CELL = re.compile(r"-?\d{1,15}(?:[.,]\d{1,15})?(?:e[+-]?\d\d?)?|N/A")
_CHECK_FAILED = re.compile(r"Out of bounds values ?: \d+ FAILED")
# Bandwidths are printed to two decimals, so a smaller one says too little about the time.
_MIN_GB_PER_S = 0.05


@dataclass
class _Run:
    """One start of a program, which can print several tables: one for each type and reduction."""

    program: str | None = None
    ranks: set[str] = field(default_factory=set)
    devices: list[tuple[str, int]] = field(default_factory=list)
    has_root: bool = False
    columns: list[str] = field(default_factory=list)
    # Each table's line, its type and reduction, and its rows.
    tables: list[tuple[int, str, list[Timing]]] = field(default_factory=list)
    check_failure: str | None = None


def nccl_test_sweeps(paste: Paste) -> Iterator[Sweep | str]:
    """Yields every table that has rows, and notes on what could not be read."""
    if not any("busbw" in line for line in paste.lines):
        return
    runs = [_Run()]
    unread: list[int] = []
    # A row is printed piece by piece, so NCCL's log can push its end onto later lines.
    row: re.Match[str] | None = None
    cells: list[str] = []
    for number, line in paste.numbered():
        run = runs[-1]
        if start := _START.match(line):
            if run.columns:
                runs.append(_Run())
            runs[-1].program = start[1] or runs[-1].program
        elif rank := _RANK.match(line):
            if rank[2] in (None, "0"):  # the table is that of the first group
                run.ranks.add(rank[1])
                run.devices += [(rank[3], int(rank[4]))] if rank[4] else []
        elif header := _HEADER.match(line):
            if run.tables:
                runs.append(_Run())
            runs[-1].has_root, runs[-1].columns, row = bool(header[1]), _COLUMNS.findall(header[2]), None
        elif failure := _CHECK_FAILED.search(line):
            run.check_failure = failure[0]
        elif run.columns:
            start = _ROW.fullmatch(line)
            if start and (not start[4] or _cells(start[4])):
                row, cells = start, _cells(start[4])
                unread.append(number)
            elif row and len(_cells(line)) == len(line.split()):
                cells += line.split()
            figures = cells[1:] if run.has_root else cells
            if row and len(figures) >= len(run.columns):
                _add_row(run, unread.pop(), row, figures)
                row = None
    for run in runs:
        yield from _sweeps(run, paste)
        if run.columns and not run.tables:
            yield f"{paste.name} has the header of nccl-tests but no rows; NCCL_DEBUG=INFO logs why."
    yield from incomplete_rows(paste, unread)


def _cells(text: str) -> list[str]:
    """Returns the figures that a text starts with. A time stamp or a remark may follow them."""
    return list(takewhile(_CELL.fullmatch, text.split()))


def _add_row(run: _Run, number: int, row: re.Match[str], figures: list[str]) -> None:
    values: dict[str, list[float]] = {}  # out of place, then in place
    for column, cell in zip(run.columns, figures, strict=False):
        if cell[0].isdecimal():
            values.setdefault(column, []).append(float(cell.replace(",", ".")))
    size_bytes = int(row[1])
    algbw, busbw = (max(values[name]) if name in values else None for name in ("algbw", "busbw"))
    time_us = min(values.get("time", ()), default=None)
    if time_us is None and algbw and algbw >= _MIN_GB_PER_S:  # with -C 1 it prints the time to launch
        time_us = size_bytes / algbw / 1e3
    timing = Timing(
        size_bytes,
        time_us,
        bytes_per_s=None if algbw is None else round(algbw * 1e9),
        bus_bytes_per_s=None if busbw is None else round(busbw * 1e9),
        # The older column 'error' is the largest rounding error, which is rarely zero.
        correct=not any(values["wrong"]) if "wrong" in values else None,
    )
    kind = " ".join(word for word in (row[2], row[3]) if word and word != "none")
    if run.tables and run.tables[-1][1] == kind:
        timings = run.tables[-1][2]
        # A size too small to give each rank an element is printed as 0, several times over.
        if timings[-1].size_bytes < size_bytes or not timings[-1].size_bytes:
            timings.append(timing)
            return
    run.tables.append((number, kind, [timing]))


def _sweeps(run: _Run, paste: Paste) -> Iterator[Sweep]:
    # The verdict is printed once for the whole run. It goes to a table with a wrong row, or else the last.
    blamed = [line for line, _, timings in run.tables if any(row.correct is False for row in timings)]
    blamed = blamed or [line for line, _, _ in run.tables[-1:]]
    for line, kind, timings in run.tables:
        yield Sweep(
            f"{run.program or 'nccl-tests'} ({kind})",
            "the faster of out-of-place and in-place",
            tuple(timings),
            ranks=max(map(int, run.ranks)) + 1 if run.ranks else None,
            origin=f"{paste.name}, line {line}",
            host=paste.host,
            check_failure=run.check_failure if line in blamed else None,
            devices=tuple(run.devices),
        )
