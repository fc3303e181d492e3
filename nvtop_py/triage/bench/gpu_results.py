"""The results of `bench gpu`, their interpretation, and their text."""

from typing import Literal

from msgspec import Struct

from nvtop_py.core.grouping import grouped
from nvtop_py.core.wording import DASH, memory, number, numbered, plural, rate, volume
from nvtop_py.reports.plain_text import aligned, paragraphs

Verdict = Literal["corrupt", "counted", "not counted", "miscounted", "no counter", "no link"]

# Counts may be off by a little traffic of the driver's own. Raw ones include about 40 % of overhead.
TOLERANCE = 0.1
MAX_RAW_OVERHEAD = 2.0
SMI_TOLERANCE = 0.01
SMI_SLACK_BYTES = 10e6  # raw counters tick on between our reading and nvidia-smi's
FASTEST_PCIE_BYTES_PER_S = 64e9  # generation 5, 16 lanes


class LinkCount(Struct, frozen=True):
    gpu: int
    link: int
    tx_bytes: int | None
    rx_bytes: int | None


class LinkComparison(LinkCount, frozen=True):
    smi_tx_bytes: int | None
    smi_rx_bytes: int | None

    @property
    def agrees(self) -> bool | None:
        """Returns None if only one of the two has a count."""
        ways = ((self.tx_bytes, self.smi_tx_bytes), (self.rx_bytes, self.smi_rx_bytes))
        both = [(ours, theirs) for ours, theirs in ways if ours is not None and theirs is not None]
        if not both:
            return None
        return all(abs(ours - theirs) <= SMI_TOLERANCE * theirs + SMI_SLACK_BYTES for ours, theirs in both)


class Copy(Struct, frozen=True):
    """`tx` is counted at the source and `rx` at the target. None for either of those is the host."""

    source: int | None
    target: int | None
    copied_bytes: int
    bytes_per_s: int
    intact: bool
    peer_access: bool | None
    wired_links: int
    raw: bool  # the NVLink counts include protocol overhead
    nvlink_tx_bytes: int | None
    nvlink_rx_bytes: int | None
    pcie_tx_bytes: int | None
    pcie_rx_bytes: int | None
    links: tuple[LinkCount, ...]

    @property
    def name(self) -> str:
        return " → ".join("host" if end is None else f"GPU {end}" for end in (self.source, self.target))

    @property
    def verdict(self) -> Verdict | None:
        """Tells whether the NVLink counters saw the copy. A correct copy with the host has no verdict."""
        if not self.intact:
            return "corrupt"
        if self.source is None or self.target is None:
            return None
        counts = [count for count in (self.nvlink_tx_bytes, self.nvlink_rx_bytes) if count is not None]
        shares = [count / self.copied_bytes for count in counts]
        if max(shares, default=0) < TOLERANCE:
            return "no link" if not self.wired_links else "not counted" if counts else "no counter"
        max_share = MAX_RAW_OVERHEAD if self.raw else 1 + TOLERANCE
        return "counted" if all(1 - TOLERANCE <= share <= max_share for share in shares) else "miscounted"


class GpuResults(Struct, frozen=True):
    gpus: dict[int, str]
    driver: str | None
    size_bytes: int
    copies: tuple[Copy, ...]
    compared_with: str
    comparison: tuple[LinkComparison, ...]
    notes: tuple[str, ...]

    @property
    def failed(self) -> bool:
        wrong = any(copy.verdict in ("corrupt", "not counted", "miscounted") for copy in self.copies)
        return wrong or any(row.agrees is False for row in self.comparison)


def gpu_sections(results: GpuResults) -> list[list[str]]:
    names = ", ".join(dict.fromkeys(results.gpus.values()))
    title = (
        f"{numbered('GPU', results.gpus)}: {names}, driver {results.driver or DASH}; "
        f"copies of {memory(results.size_bytes)}"
    )
    rows = [["copy", "bandwidth", "copied", "NVLink out", "NVLink in", "PCIe out", "PCIe in", ""]]
    for copy in results.copies:
        counts = (copy.nvlink_tx_bytes, copy.nvlink_rx_bytes, copy.pcie_tx_bytes, copy.pcie_rx_bytes)
        ends = (copy.source, copy.target) * 2
        cells = ["" if end is None else volume(count) for end, count in zip(ends, counts, strict=True)]
        rows.append(
            [copy.name, rate(copy.bytes_per_s), volume(copy.copied_bytes), *cells, copy.verdict or ""]
        )
    return [
        [title],
        aligned(rows, "<>>>>>><"),
        _per_link(results.copies),
        _smi_comparison(results),
        paragraphs([*conclusions(results), *results.notes]),
    ]


def _per_link(copies: tuple[Copy, ...]) -> list[str]:
    sent = {
        copy.name: {link.link: link.tx_bytes for link in copy.links if link.gpu == copy.source}
        for copy in copies
        if copy.source is not None and copy.target is not None
    }
    ids = sorted({link for counts in sent.values() for link, count in counts.items() if count is not None})

    def cell(count: int | None) -> str:
        return number(count and count / 1e9, 0 if not count or count >= 9.95e9 else 1 if count >= 1e9 else 2)

    rows = [[name, *(cell(counts.get(link)) for link in ids)] for name, counts in sent.items()]
    table = aligned([["link", *map(str, ids)], *rows], "<" + ">" * len(ids))
    return ["GB that each link of the sending GPU counted", *table] if ids else []


def _smi_comparison(results: GpuResults) -> list[str]:
    rows = [["GPU", "link", "sent: ours", "nvidia-smi", "received: ours", "nvidia-smi", ""]]
    for row in results.comparison:
        counts = (row.tx_bytes, row.smi_tx_bytes, row.rx_bytes, row.smi_rx_bytes)
        kib = [DASH if count is None else f"{count // 1024:,}" for count in counts]
        rows.append([str(row.gpu), str(row.link), *kib, "differs" if row.agrees is False else ""])
    heading = f"KiB on each link over all copies, beside '{results.compared_with}'"
    return [heading, *aligned(rows, ">>>>>><")] if results.comparison else []


def conclusions(results: GpuResults) -> list[str]:
    groups = grouped((_meaning(copy), copy) for copy in results.copies if copy.verdict)
    lines = [
        meaning.format(copies[0].name if len(copies) == 1 else plural(len(copies), "copy", "copies"))
        for meaning, copies in groups.items()
    ]
    agreements = [row.agrees for row in results.comparison if row.agrees is not None]
    if differing := agreements.count(False):
        lines.append(
            f"nvidia-smi differs on {differing} of {len(agreements)} links. Please report this output."
        )
    elif agreements:
        lines.append(
            f"nvidia-smi agrees on all {len(agreements)} links that both count, "
            f"within {SMI_TOLERANCE:.0%} and {volume(SMI_SLACK_BYTES)}."
        )
    return lines


def _meaning(copy: Copy) -> str:
    if copy.verdict == "not counted":
        if not copy.peer_access:
            return (
                "Linked, but CUDA allows no peer access, so {} went through the host. Check Fabric Manager."
            )
        if copy.bytes_per_s > FASTEST_PCIE_BYTES_PER_S:
            return "The counters do not work: {} ran faster than PCIe can, and the links counted nothing."
        return "The links counted nothing for {}. The counters are broken, or the data took PCIe."
    return {
        "corrupt": "The wrong data arrived in {}. Between GPUs, the usual cause is the IOMMU or PCIe ACS.",
        "counted": "The counters work: for {}, the links at both ends counted what was copied.",
        "miscounted": "For {}, the links' counts are not the bytes copied. Other traffic would explain more.",
        "no counter": "For {}, the links have no counters; only the bandwidth tells NVLink from PCIe.",
        "no link": "No NVLink joins the GPUs of {}.",
    }[copy.verdict or ""]
