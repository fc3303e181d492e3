"""Reads `nvidia-smi nvlink -s`, `nvlink -e` and `topo -m`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from nvtop_py.triage.explain.link_readings import GPU_HEADER
from nvtop_py.triage.explain.pasted import Paste, incomplete_rows

# nvidia-smi's counters, by the kind in LINK_ERRORS that the collector sums them into. The others that
# Blackwell prints (raw errors, FEC and error rates) are large on a healthy link.
_ERROR_KINDS = {
    "Replay Errors": "replay",
    "Recovery Errors": "recovery",
    "Total link recovery events": "recovery",
    "CRC Errors": "crc",
    "CRC FLIT Errors": "crc",
    "CRC Data Errors": "crc",
    "Effective Errors": "crc",
    "Symbol Errors": "crc",
    "ECC Errors": "other",
    "Malformed packet Errors": "other",
    "Buffer overrun Errors": "other",
    "Rx Errors": "other",
    "Rx remote Errors": "other",
    "Rx General Errors": "other",
    "Local link integrity Errors": "other",
}
_LINK_ITEM = re.compile(
    rf"{GPU_HEADER}|(?P<all_inactive>all links are in[aA]ctive)|\bLink (?P<link>\d{{1,2}}): ?"
    r"(?:(?P<speed>\d{1,4}(?:[.,]\d{1,6})?) ?GB/s|<?inactive"
    rf"|(?P<counter>{'|'.join(_ERROR_KINDS)}): ?(?P<count>\d[\d,]{{0,17}})\b)",
    re.MULTILINE,
)
_TOPOLOGY_ROW = re.compile(r"GPU(\d{1,2}) ((?:X|NV\d+|SYS|SOC|NODE|PHB|PXB|PIX)\b.*)")
_PATH = re.compile(r"X|NV\d{1,2}|SYS|SOC|NODE|PHB|PXB|PIX")


@dataclass
class GpuListing:
    """What `nvlink -s` or `nvlink -e` printed for one GPU."""

    host: str | None
    index: int
    name: str
    uuid: str
    speeds_bytes_per_s: dict[int, float | None] = field(default_factory=dict)  # None: the link is inactive
    all_inactive: bool = False  # nvidia-smi then lists no links
    errors: dict[tuple[int, str], int] = field(default_factory=dict)  # by link and nvidia-smi's counter

    def error_count(self, link: int, kind: str) -> int | None:
        counts = [self.errors.get((link, name)) for name, its in _ERROR_KINDS.items() if its == kind]
        known = [count for count in counts if count is not None]
        return sum(known) if known else None


class Topology(NamedTuple):
    host: str | None
    nvlinks: dict[int, dict[int, int]]  # by GPU and other GPU; a pair that the paste lacks is missing


def gpu_listings(paste: Paste) -> Iterator[GpuListing | str]:
    """Yields the GPUs with something to say about their links, and a note if links stand under no GPU."""
    if not any("Link" in line or "links are" in line for line in paste.lines):
        return
    listings: list[GpuListing] = []
    gpu: GpuListing | None = None
    for item in _LINK_ITEM.finditer("\n".join(line for _, line in paste.numbered())):
        if item["gpu"]:
            gpu = GpuListing(paste.host, int(item["gpu"]), item["name"].strip(), item["uuid"] or "")
            listings.append(gpu)
            continue
        link, counter = int(item["link"] or -1), item["counter"]
        if gpu and ((link, counter) in gpu.errors if counter else link in gpu.speeds_bytes_per_s):
            gpu = None  # the links start again, so they are another GPU's
        if not gpu:
            yield f"{paste.name} lists links with no 'GPU N:' line above them; put those lines back."
        elif item["all_inactive"]:
            gpu.all_inactive = True
        elif counter:
            gpu.errors[link, counter] = int(item["count"].replace(",", ""))
        else:
            speed = item["speed"]
            gpu.speeds_bytes_per_s[link] = round(float(speed.replace(",", ".")) * 1e9) if speed else None
    yield from (gpu for gpu in listings if gpu.speeds_bytes_per_s or gpu.all_inactive or gpu.errors)


def topologies(paste: Paste) -> Iterator[Topology | str]:
    """The GPUs' columns come first and in order, so the matrix can be read without its header."""
    if not any(line.startswith("GPU") for line in paste.lines):
        return
    matrices: list[dict[int, list[str]]] = []
    unread = []
    for number, line in paste.numbered():
        row = _TOPOLOGY_ROW.match(line)
        if not row or re.match(r"X [A-Z]*(OK|NS|U)\b", row[2]):  # the latter is of 'topo -p2p'
            continue
        gpu, cells = int(row[1]), list(takewhile(_PATH.fullmatch, row[2].split()))
        if cells[gpu : gpu + 1] != ["X"]:
            unread.append(number)
        elif matrices and gpu > max(matrices[-1]):
            matrices[-1][gpu] = cells
        else:
            matrices.append({gpu: cells})
    yield from (Topology(paste.host, _nvlinks(rows)) for rows in matrices)
    yield from incomplete_rows(paste, unread)


def _nvlinks(rows: dict[int, list[str]]) -> dict[int, dict[int, int]]:
    """The matrix is symmetric, so one row makes up for another that is missing or cut short."""
    last_gpu = max(
        column for cells in rows.values() for column, cell in enumerate(cells) if cell[:2] in ("X", "NV")
    )
    nvlinks: dict[int, dict[int, int]] = {gpu: {} for gpu in range(last_gpu + 1)}
    for gpu, cells in rows.items():
        for peer, cell in enumerate(cells[: last_gpu + 1]):
            if peer != gpu:
                count = int(cell[2:]) if cell.startswith("NV") else 0
                nvlinks[gpu][peer] = nvlinks[peer][gpu] = max(count, nvlinks[gpu].get(peer, 0))
    return nvlinks
