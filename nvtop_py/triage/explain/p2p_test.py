"""Reads and judges the matrices of CUDA's sample p2pBandwidthLatencyTest."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from nvtop_py.core.finding import Finding
from nvtop_py.core.wording import duration, numbered, plural, rate
from nvtop_py.triage.explain.link_bandwidth import MIN_SHARE_OF_LINKS, NUMBERING
from nvtop_py.triage.explain.pasted import Paste, incomplete_rows
from nvtop_py.triage.explain.pasted_nodes import PastedNode

# Peer access saves the stop in host memory, so it should be no slower. This leaves room for noise.
SLOWER_SHARE = 0.75
# With peer access a copy takes 1 to 3 µs, and without it 10 to 30.
MAX_LATENCY_S = 100e-6
TITLE = re.compile(
    r"P2P Connectivity Matrix|(?:(?P<ways>Uni|Bi)directional )?P2P=(?P<access>Disabled|Enabled)"
    r" (?:Bandwidth|Latency) (?:\(P2P (?:Writes|Reads)\) )?Matrix"
)
_HEADER = re.compile(r"(D\\*D|GPU|CPU)((?: \d{1,2})+)")
_ROW = re.compile(r"\d{1,2}(?: \d{1,9}(?:[.,]\d{1,9})?)+")


class PeerCopy(Struct, frozen=True):
    """The copies from one GPU to another, with peer access off and on."""

    host: str | None
    gpu: int
    peer: int
    has_access: bool | None = None
    off_bytes_per_s: float | None = None
    on_bytes_per_s: float | None = None
    both_ways_off_bytes_per_s: float | None = None
    both_ways_on_bytes_per_s: float | None = None
    off_latency_s: float | None = None
    on_latency_s: float | None = None

    @property
    def bandwidths(self) -> tuple[float | None, float | None]:
        """Returns one direction's, off and on. Half of what went both ways stands in for a cut matrix."""
        off, on = self.both_ways_off_bytes_per_s, self.both_ways_on_bytes_per_s
        if self.off_bytes_per_s is None and (self.on_bytes_per_s is None or (off and on)):
            return off and off / 2, on and on / 2
        return self.off_bytes_per_s, self.on_bytes_per_s


class PeerRun(NamedTuple):
    copies: list[PeerCopy]


def _field(title: re.Match[str]) -> tuple[str, float]:
    """Returns the field of `PeerCopy` that a matrix fills, and the unit of its cells."""
    if not title["access"]:
        return "has_access", 1
    state = "on" if title["access"] == "Enabled" else "off"
    if not title["ways"]:
        return f"{state}_latency_s", 1e-6
    return f"{'both_ways_' * (title['ways'] == 'Bi')}{state}_bytes_per_s", 1e9


def peer_runs(paste: Paste) -> Iterator[PeerRun | str]:
    """Yields each run of the test, and notes on what could not be read."""
    if not any("P2P" in line and "Matrix" in line for line in paste.lines):
        return
    runs: list[dict[tuple[int, int], dict[str, Any]]] = [{}]
    field, unit, columns = "", 1.0, list[int]()
    unread = []
    for number, line in paste.numbered():
        if title := TITLE.match(line):
            (field, unit), columns = _field(title), []
            if "Reads" in line:  # an optional repeat of the matrix of writes
                field = ""
            elif any(field in cells for cells in runs[-1].values()):
                runs.append({})
        elif header := _HEADER.fullmatch(line):
            columns = [] if header[1] == "CPU" else list(map(int, header[2].split()))  # its time to enqueue
        elif field and columns and _ROW.fullmatch(line):
            gpu, *cells = line.replace(",", ".").split()
            if len(cells) != len(columns):
                unread.append(number)
                continue
            for peer, cell in zip(columns, cells, strict=True):
                if peer != int(gpu):
                    value = float(cell) * unit if field != "has_access" else bool(float(cell))
                    runs[-1].setdefault((int(gpu), peer), {})[field] = value
            columns = [] if int(gpu) == columns[-1] else columns
    for run in filter(None, runs):
        yield PeerRun([PeerCopy(paste.host, *pair, **cells) for pair, cells in run.items()])
    yield from incomplete_rows(paste, unread)


def _gpus(copies: Sequence[PeerCopy]) -> tuple[int, ...]:
    return tuple(sorted({gpu for copy in copies for gpu in (copy.gpu, copy.peer)}))


def _facts(copy: PeerCopy) -> str:
    off, on = copy.bandwidths
    facts = [f"{rate(on)} with peer access and {rate(off)} without"] if on is not None else []
    if copy.on_latency_s:
        facts.append(f"a latency of {duration(copy.on_latency_s)} with it")
    return f"GPU {copy.gpu} to GPU {copy.peer}: {'; '.join(facts)}."


def _is_slower(copy: PeerCopy) -> bool:
    off, on = copy.bandwidths
    slower = off is not None and on is not None and on < SLOWER_SHARE * off
    return slower or (copy.on_latency_s or 0) > MAX_LATENCY_S


def peer_findings(copies: Sequence[PeerCopy], node: PastedNode) -> Iterator[Finding]:
    """Judges one run against itself, and against the links if the node's topology is known."""
    host, accessible = copies[0].host, [copy for copy in copies if copy.has_access is not False]
    if slower := [copy for copy in accessible if _is_slower(copy)]:
        pairs = {frozenset((copy.gpu, copy.peer)) for copy in slower}
        which = "Every pair" if len(slower) == len(accessible) else f"{plural(len(pairs), 'pair')}"
        yield Finding(
            "peer-access-slow",
            "warning",
            f"{which} of {numbered('GPU', _gpus(slower))} ran slower with peer access than without.",
            "\n".join(map(_facts, slower[:4])),
            "PCIe's ACS or the IOMMU probably sends peer traffic through the CPU. Look for 'SrcValid+' under"
            " ACSCtl in 'lspci -vvv'; turn ACS off, and boot with iommu=pt. Some CPUs are just slow at this,"
            " above all between sockets. NCCL_P2P_DISABLE=1 avoids the path meanwhile.",
            host,
            gpus=_gpus(slower),
        )
    if list(_gpus(copies)) != node.gpus:  # then CUDA has numbered them anew
        return
    linked = [(copy, full) for copy in copies if (full := node.bytes_per_s_between(copy.gpu, copy.peer))]
    slow = [
        (copy, full)
        for copy, full in linked
        if copy.has_access is False or (copy.bandwidths[1] or full) < MIN_SHARE_OF_LINKS * full
    ]
    if slow:
        (first, full), gpus = slow[0], _gpus([copy for copy, _ in slow])
        got = "has no peer access" if first.has_access is False else f"copies {rate(first.bandwidths[1])}"
        yield Finding(
            "nvlink-unused",
            "warning",
            f"GPU {first.gpu} {got} to GPU {first.peer}, where their NVLinks could carry {rate(full)}.",
            f"{len(slow)} of {plural(len(linked), 'linked direction')} fall short.\n{NUMBERING}",
            "No job's setting reaches this test, so the cause is in the node. See 'nvidia-smi topo -p2p n',"
            " 'nvtop-py status --check' and Fabric Manager's log.",
            host,
            gpus=gpus,
        )
