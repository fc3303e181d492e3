"""Reads the GPU trace of Nsight Systems (`nsys stats --report cuda_gpu_trace`), as a table or as CSV."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from nvtop_py.triage.explain.pasted import Paste

_GRID, _BLOCK = ("GrdX", "GrdY", "GrdZ"), ("BlkX", "BlkY", "BlkZ")
# A table leaves cells empty, and pasting loses the alignment. But a kernel fills every cell that
# comes before the first of these, and a copy or memset does not.
_AFTER_NUMBERS = ("Bytes", "Throughput", "Thru", "SrcMemKd", "DstMemKd", "Device", "Name")
_SHAPE = (*_GRID, *_BLOCK, "Reg/Trd", "StcSMem", "DymSMem", "Device", "Name")
_SPELLINGS = {name.lower(): name for name in ("Duration", *_SHAPE, *_AFTER_NUMBERS)}
_COLUMN = re.compile(r"([^\s(]+) ?(?:\(([^)]*)\))?")
_SCIENTIFIC = re.compile(r"\d(?:[.,]\d{1,20})?[eE][+-]?\d\d?")  # as a spreadsheet saves 0.017: 1.7E-02
_NUMBER = re.compile(rf"\d[\d,.'’]{{0,30}}|{_SCIENTIFIC.pattern}")
# By the first letter of the unit, which older versions spell "nsec" or "sec".
_SECONDS = {"n": 1e-9, "u": 1e-6, "μ": 1e-6, "m": 1e-3, "s": 1}
_BYTES = {"": 1, "b": 1, "kb": 1e3, "kib": 2**10, "mb": 1e6, "mib": 2**20}


class TracedLaunch(NamedTuple):
    name: str
    device: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int | None
    shared_bytes: int | None
    shared_error_bytes: int  # the largest rounding error: nsys rounds to 0.001 MB by default


class TracedCalls(NamedTuple):
    launch: TracedLaunch
    calls_s: list[float | None]


Cells = dict[str, str]


def traced_launches(paste: Paste) -> Iterator[TracedCalls | str]:
    """Yields the calls of each kernel and shape, and notes on what could not be read."""
    launches: dict[TracedLaunch, list[float | None]] = {}
    seen: dict[tuple[str | None, ...], TracedLaunch] = {}  # a trace repeats a few shapes a million times
    cells_of: Callable[[str], Cells | None] | None = None
    units: Cells = {}
    unread, has_header = 0, False
    for line in paste.lines:
        if "grdx" in (lowered := line.lower()) and "blkx" in lowered:
            (units, cells_of), seen = _parse_header(unicodedata.normalize("NFKC", line)), {}
            has_header = True
            continue
        if "(%)" in line or "(ns)" in line:  # the header of one of nsys's other reports
            cells_of = None
        try:
            if cells := cells_of and cells_of(line):
                shape = tuple(map(cells.get, _SHAPE))
                seen[shape] = seen.get(shape) or _launch(cells, units)
                call_s = _seconds(cells, units)
                launches.setdefault(seen[shape], []).append(call_s)
        except (ValueError, KeyError, csv.Error):
            unread += 1
    if has_header and not launches:
        yield (
            f"{paste.name} has the header of an Nsight Systems GPU trace but no whole row of a kernel; "
            "paste rows with GrdX to BlkZ filled in, each on one line"
        )
    elif unread:
        yield f"{paste.name}: incomplete rows of the trace are left out ({unread})."
    yield from map(TracedCalls._make, launches.items())


def _parse_header(header: str) -> tuple[Cells, Callable[[str], Cells | None]]:
    """Each column's unit, and a function that gives a kernel's cells, or None for any other line."""
    # Pasting can drop a run of tabs as it does spaces, so only commas and semicolons count as CSV.
    separator = re.search("[,;]", header)
    if separator:
        titles = (_COLUMN.match(title.strip() or "-") for title in _csv_row(header, separator[0]))
        columns = [(title[1], title[2] or "") if title else ("-", "") for title in titles]
    else:
        columns = _COLUMN.findall(" ".join(header.split()))
    names = [_SPELLINGS.get(name.lower(), name) for name, _ in columns]
    units = {name: unit.lower() for name, (_, unit) in zip(names, columns, strict=True)}
    if separator:
        return units, partial(_separated_cells, names, separator[0])
    numbers = next((index for index, name in enumerate(names) if name in _AFTER_NUMBERS), len(names))
    return units, partial(_spaced_cells, names, numbers)


def _csv_row(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _separated_cells(names: list[str], separator: str, line: str) -> Cells | None:
    cells = dict(zip(names, map(str.strip, _csv_row(line, separator)), strict=False))
    if not cells.get("GrdX", "")[:1].isdecimal():
        return None
    if names[-1] not in cells:
        raise ValueError(line)
    return cells


def _spaced_cells(names: list[str], numbers: int, line: str) -> Cells | None:
    words = line.split()
    if "[CUDA " in line or len(words) < 4 or not all(map(_NUMBER.fullmatch, words[:4])):
        return None
    if len(words) < min(numbers + 1, len(names)) or not all(map(_NUMBER.fullmatch, words[:numbers])):
        raise ValueError(line)
    device, name = _device_and_name(" ".join(words[numbers:]), names)
    return {**dict(zip(names, words[:numbers], strict=False)), "Device": device, "Name": name}


def _device_and_name(rest: str, names: list[str]) -> tuple[str, str]:
    """Splits the end of a row, which is: device, context, perhaps green context, stream, name."""
    device = ""
    if "Device" in names:
        # A device ends with its index in brackets, or else before the two numbers that precede the name.
        end = re.search(r" ?\(\d+\)(?: |$)", rest[:100]) or re.search(r" (?=\d+ \d+ \D)|$", rest[:100])
        assert end
        device, rest = rest[: end.start()], rest[end.end() :]
    return device, re.sub(r"^(\d+( |$)){0,3}", "", rest)


def _integer(cell: str) -> int:
    """Accepts any locale's thousands separator, and the ".0" that pandas adds to a column with gaps."""
    if _SCIENTIFIC.fullmatch(cell):
        return round(_decimal(cell))
    cell = cell if cell.isdecimal() else re.sub(r"[.,]00?$", "", cell)
    if cell.isdecimal() and len(cell) < 20:
        return int(cell)
    if not re.fullmatch(r"\d{1,3}([,.'’ ]\d{3}){1,5}", cell):
        raise ValueError(cell)
    return int(re.sub(r"\D", "", cell))


def _decimal(cell: str) -> float:
    """Parses a fraction. The last separator is the decimal point, even if it is a comma."""
    if _SCIENTIFIC.fullmatch(cell):
        return float(cell.replace(",", "."))
    parts = re.fullmatch(r"([\d,.'’ ]{1,24}?)(?:[.,](\d{1,12}))?", cell)
    if not parts:
        raise ValueError(cell)
    return float(f"{_integer(parts[1])}.{parts[2] or 0}")


def _seconds(cells: Cells, units: Cells) -> float | None:
    scale = _SECONDS.get(units.get("Duration", "")[:1])
    if scale is None:
        return None
    return scale * (_integer(cells["Duration"]) if scale == 1e-9 else _decimal(cells["Duration"]))


def _shared_memory(cells: Cells, units: Cells) -> tuple[int | None, int]:
    total_bytes = error_bytes = 0
    for column in ("StcSMem", "DymSMem"):
        scale = _BYTES.get(units.get(column, "?"))
        if scale is None or not cells.get(column):
            return None, 0
        if scale == 1:
            total_bytes += _integer(cells[column])
            continue
        value = _decimal(cells[column]) * scale
        rounding = scale * 0.0005
        # Kernels mostly ask for whole KiB, and 32 KiB taken as 0.033 MB would no longer fit twice in 64.
        whole_kib = round(value / 1024) * 1024
        total_bytes += whole_kib if abs(whole_kib - value) <= rounding else round(value)
        error_bytes += round(rounding) if value else 0
    return total_bytes, error_bytes


def _launch(cells: Cells, units: Cells) -> TracedLaunch:
    gx, gy, gz, bx, by, bz = sizes = [_integer(cells[column]) for column in (*_GRID, *_BLOCK)]
    if not all(sizes):
        raise ValueError(cells)
    registers = _integer(cells["Reg/Trd"]) if cells.get("Reg/Trd") else None
    device = re.sub(r" ?\(\d+\)$", "", cells.get("Device", ""))
    shared = _shared_memory(cells, units)
    return TracedLaunch(cells.get("Name", ""), device, (gx, gy, gz), (bx, by, bz), registers, *shared)
