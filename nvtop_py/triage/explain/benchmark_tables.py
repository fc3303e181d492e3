"""Reads the tables of the Intel MPI Benchmarks and the OSU Micro-Benchmarks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nvtop_py.core.errors import UserError
from nvtop_py.triage.explain.pasted import Paste, incomplete_rows
from nvtop_py.triage.explain.sweep import Sweep, Timing

# Markdown swallows a leading '#', so none is required.
_TITLE = re.compile(r"[#\\ ]*(?:Benchmarking (\S+)$|(OSU .{1,80}? Test)(?: v?\d[\w.-]*| \(Version .*\))?$)")
_RANKS = re.compile(r"[#\\ ]*processes ?= ?(\d{1,9})")
_IDLE = re.compile(r"[#\\ ]*\( ?(\d{1,9}) additional process")
_HEADER = re.compile(r"[#\\ ]*((?:bytes [#\\]*)?repetitions\b.*|Size .*|Avg Latency ?\(us\).*)")
_COLUMN = re.compile(
    r"bytes|Transmit Size|Size|repetitions|Iterations|Validation|defects|MB/s|Messages/s|Mbytes/sec|Msg/sec"
    r"|\w+\[[^\] ]+\]|\w[\w .-]{0,30}\([^)]+\)"
)
_COLUMN_KINDS = (
    ("size", r"bytes|Size"),
    ("min", r"t_min\[usec\]|Min Latency ?\(us\)"),
    ("max", r"t_max\[usec\]|Max Latency ?\(us\)"),
    ("mean", r"t(_avg|_pure)?\[usec\]|(Avg |Average )?Latency ?\(us\)|Pure Comm\.? ?\(us\)"),
    ("bandwidth", r"Mbytes/sec|MB/s|.*Bandwidth ?\(MB/s\)"),
    ("rate", r"Msg/sec|Messages/s"),
    ("defects", r"defects|Validation"),  # of IMB built with -DCHECK, and of OSU run with -c
)
_NUMBER = re.compile(r"\d{1,15}(?:[.,]\d{1,15})?")
_DEFECTS = {"Pass": "0", "Fail": "1"}
_VALIDATION_ERROR = re.compile(r"DATA VALIDATION ERROR.{0,200}")
# Bandwidths are printed to two decimals, so a smaller one says too little about the time.
_MIN_MB_PER_S = 0.05


@dataclass
class _Table:
    line: int
    benchmark: str | None = None
    ranks: int | None = None
    idle_ranks: int | None = None
    columns: list[str] = field(default_factory=list)
    rows: list[dict[str, float]] = field(default_factory=list)
    check_failure: str | None = None


def benchmark_sweeps(paste: Paste) -> Iterator[Sweep | str]:
    """Yields every table that has rows, and notes on what could not be read."""
    if not any("repetitions" in line or "Size" in line or "Latency" in line for line in paste.lines):
        return
    tables = [_Table(0)]
    unread: list[int] = []
    wrapped: list[str] = []  # the start of a row that a mailer may have broken in two
    for number, line in paste.numbered():
        table = tables[-1]
        if title := _TITLE.match(line):
            tables.append(_Table(number, title[1] or title[2]))
        elif ranks := _RANKS.match(line):
            if table.columns:
                tables.append(_Table(number))
            tables[-1].ranks = int(ranks[1])
        elif idle := _IDLE.match(line):
            table.idle_ranks = int(idle[1])
        elif failure := _VALIDATION_ERROR.match(line):
            table.check_failure = failure[0]
        elif columns := _header(line, f"{paste.name}, line {number}"):
            if table.rows or not table.line:
                tables.append(_Table(number, table.benchmark, table.ranks, table.idle_ranks))
            tables[-1].columns, wrapped = columns, []
        elif table.columns and not table.rows and line and all(map(_COLUMN.fullmatch, line.split())):
            table.columns += _columns(line)
        elif table.columns and line[:1].isdecimal():
            words = [
                _DEFECTS.get(word, word) if "defects" in table.columns else word for word in line.split()
            ]
            if wrapped and len(wrapped) + len(words) == len(table.columns):
                words = wrapped + words
                unread.pop()
            wrapped = []
            if row := _row(words, table):
                if table.rows and row.get("size", 0) <= table.rows[-1].get("size", 0):
                    tables.append(_Table(number, table.benchmark, columns=table.columns))
                tables[-1].rows.append(row)
            elif _looks_like_row(words, table):
                unread.append(number)
                wrapped = words
    empty = [table for table in tables if not table.rows and (table.columns or table.benchmark)]
    if sweeps := [_sweep(table, paste) for table in tables if table.rows]:
        yield from sweeps
        yield from (f"{paste.name}, line {t.line}: {t.benchmark or 'a table'} has no rows." for t in empty)
        yield from incomplete_rows(paste, unread)
    elif any(table.columns for table in empty):
        yield (
            f"{paste.name} has the header of {empty[0].benchmark or 'a benchmark'} but no rows of results; "
            "paste the lines of sizes and times too, or see why the run ended before them"
        )


def _columns(text: str) -> list[str]:
    return [
        next((kind for kind, pattern in _COLUMN_KINDS if re.fullmatch(pattern, column)), "other")
        for column in _COLUMN.findall(text)
    ]


def _header(line: str, origin: str) -> list[str]:
    header = _HEADER.match(line)
    columns = _columns(header[1][:400]) if header else []
    if not {"mean", "max", "bandwidth"} & set(columns):
        return []
    if columns.count("size") > 1:
        raise UserError(f"{origin}: two tables stand side by side; paste one below the other")
    return columns


def _row(words: list[str], table: _Table) -> dict[str, float] | None:
    cells, remark = words[: len(table.columns)], words[len(table.columns) :]
    if len(cells) < len(table.columns) or not all(map(_NUMBER.fullmatch, cells)):
        return None
    row = {column: float(cell.replace(",", ".")) for column, cell in zip(table.columns, cells, strict=True)}
    if "size" not in row:  # a barrier has one row
        return None if table.rows or remark else row
    if not cells[0].isdecimal():
        return None
    # Two numbers can also start a sentence, or be a row that was cut off before its decimals.
    if len(cells) == 2:
        expected = row["size"] == (max(table.rows[-1]["size"] * 2, 1) if table.rows else 1)
        prose = remark and remark[0][0].isalnum()
        if cells[1].isdecimal() or (prose and not expected):
            return None
    return row


def _looks_like_row(words: list[str], table: _Table) -> bool:
    """Looks for a size that could come next, before numbers, a log line, or IMB's time-out or out-of-mem."""
    if not (_NUMBER.fullmatch(words[0]) and words[0].isdecimal() and "size" in table.columns):
        return False
    later = not table.rows or int(words[0]) > table.rows[-1]["size"]
    return later and (len(words) == 1 or not words[1].isalpha())


def _sweep(table: _Table, paste: Paste) -> Sweep:
    if "max" in table.columns:
        basis = "the slowest rank's time"
    else:
        basis = "time" if "mean" in table.columns else "time per message, from the bandwidth"
    return Sweep(
        table.benchmark or "An unnamed benchmark",
        basis,
        tuple(_timing(row, _megabyte(table.rows[-1])) for row in table.rows),
        table.ranks,
        table.idle_ranks,
        origin=f"{paste.name}, line {table.line}",
        host=paste.host,
        check_failure=table.check_failure,
    )


def _megabyte(row: dict[str, float]) -> float:
    """Older IMBs mean 2**20 by 'Mbytes'. We assume so if that gives 1, 2 or 4 messages per call."""
    moved = row.get("bandwidth", 0) * row.get("max", row.get("mean", 0)) / (row.get("size") or 1)
    return 2**20 if any(abs(moved * 1.048576 / messages - 1) < 0.01 for messages in (1, 2, 4)) else 1e6


def _timing(row: dict[str, float], megabyte: float) -> Timing:
    size, bandwidth = int(row.get("size", 0)), row.get("bandwidth")
    time_us = row.get("max", row.get("mean"))
    if time_us is None and row.get("rate"):
        time_us = 1e6 / row["rate"]
    elif time_us is None and bandwidth and bandwidth >= _MIN_MB_PER_S:
        time_us = size / bandwidth
    bytes_per_s = None if bandwidth is None else round(bandwidth * megabyte)
    correct = row["defects"] == 0 if "defects" in row else None
    return Timing(size, time_us, row.get("min"), row.get("mean"), row.get("max"), bytes_per_s, correct)
