"""Readings of `nvidia-smi nvlink -gt d` or `-gt r`, and the bytes that moved between them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from nvtop_py.core.errors import UserError
from nvtop_py.core.finding import Finding
from nvtop_py.core.grouping import grouped
from nvtop_py.core.wording import numbered, plural
from nvtop_py.triage.explain.pasted import Paste, of_host, unnamed_node

Counter = Literal["payload", "raw"]

# The line above each GPU's links, in all of 'nvidia-smi nvlink'. People often cut its UUID off.
GPU_HEADER = (
    r"\bGPU (?P<gpu>\d{1,4}):(?=(?P<name>[^(:\n]{0,80}))"
    r"(?:[^(:]{0,80}\(UUID:\s*(?P<uuid>[^)\s]*)|$| (?=NVIDIA|Tesla|[A-Z]+\d))"
)
_ITEM = re.compile(
    GPU_HEADER + r"|\bLink\s+(?P<link>\d{1,3}):\s*(?P<counter>Data|Raw)\s+(?P<way>Tx|Rx):\s*"
    r"(?:(?P<kib>\d[\d,]{0,26})\s*KiB|N/A)",
    re.MULTILINE,
)
WHOLE_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class PastedCounters(NamedTuple):
    """One GPU's counters at one moment."""

    source: str
    host: str | None
    gpu: int | None  # None where the line that names the GPU was left out
    uuid: str
    counter: Counter
    counts_bytes: dict[tuple[int, str], int | None]  # by link and "Tx" or "Rx"


class LinkTraffic(Struct, frozen=True, omit_defaults=True):
    gpu: int | None
    link: int
    tx_bytes: int | None
    rx_bytes: int | None
    counter: Counter
    host: str | None = None


def link_readings(paste: Paste) -> list[PastedCounters]:
    if not any("Link" in line and "x:" in line for line in paste.lines):
        return []
    text = "\n".join(line for _, line in paste.numbered())
    readings: list[PastedCounters] = []
    gpu, uuid = None, ""
    current: dict[Counter, PastedCounters] = {}
    unnamed_at: list[int] = []
    for item in _ITEM.finditer(text):
        if item["gpu"]:
            gpu, uuid, current = int(item["gpu"]), item["uuid"] or "", {}
            continue
        counter: Counter = "payload" if item["counter"] == "Data" else "raw"
        key = int(item["link"]), item["way"]
        if counter in current and key in current[counter].counts_bytes:
            del current[counter]
            unnamed_at.append(item.start())
        if counter not in current:
            current[counter] = PastedCounters(paste.name, paste.host, gpu, uuid, counter, {})
            readings.append(current[counter])
        current[counter].counts_bytes[key] = int(item["kib"].replace(",", "")) * 1024 if item["kib"] else None
    # Links that start again with no GPU named are its second reading only if nothing else is possible.
    if unnamed_at and len(readings) > 2:
        line = paste.line_numbers[text.count("\n", 0, unnamed_at[0])]
        raise UserError(
            f"{paste.name}, line {line}: the links start again with no 'GPU N:' line above them, "
            "so they cannot be paired; put those lines back"
        )
    return readings


def link_traffic(readings: Sequence[PastedCounters]) -> Iterator[LinkTraffic | str]:
    """Yields what each link moved from its GPU's first reading to its last, and notes on the rest."""
    series = _by_gpu(readings)
    paired = [group for group in series if len(group) > 1]
    if readings and not paired:
        raise UserError(_why_unpaired(readings))
    changes: list[int] = []
    in_common = False
    for group in paired:
        first, last = group[0], group[-1]
        links = [{link for link, _ in reading.counts_bytes} for reading in (first, last)]
        moved, fell = {}, set()
        for key, before in first.counts_bytes.items():
            if before is not None and (after := last.counts_bytes.get(key)) is not None:
                changes.append(after - before)
                counts = [count for each in group if (count := each.counts_bytes.get(key)) is not None]
                if counts == sorted(counts):
                    moved[key] = after - before
                else:
                    fell.add(key[0])
        for link in sorted(links[0] & links[1]):
            in_common, both = True, (moved.get((link, "Tx")), moved.get((link, "Rx")))
            yield LinkTraffic(last.gpu, link, *both, last.counter, last.host)
        if single := links[0] ^ links[1]:
            yield f"{_name(last.host, last.gpu, single)}: in only one reading, so left out."
        if fell:
            yield f"{_name(last.host, last.gpu, fell)}: a counter went down, as after a reset."
    if paired and not changes:
        raise UserError(
            "every counter reads N/A: this GPU or driver keeps no byte counts per link, as on a V100"
            if in_common
            else "the readings have no link in common; paste the same links in both"
        )
    if changes and max(changes) <= 0 and min(changes) < 0:
        raise UserError(
            "the NVLink counters went down: give the earlier reading first, "
            "or take both again if the GPU was reset between them"
        )
    yield from _pairing_notes(series)


def _name(host: str | None, gpu: int | None, links: Iterable[int]) -> str:
    return f"{'The GPU' if gpu is None else f'GPU {gpu}'}{of_host(host)}, {numbered('link', links)}"


def _by_gpu(readings: Sequence[PastedCounters]) -> list[list[PastedCounters]]:
    # A container renumbers GPUs, so the UUID is the better key; but people blank it, or mask all alike.
    indices = defaultdict(set)
    for reading in readings:
        indices[reading.source, reading.uuid].add((reading.host, reading.gpu))
    by_uuid = all(WHOLE_UUID.fullmatch(uuid) and len(gpus) == 1 for (_, uuid), gpus in indices.items())
    named = {reading.gpu for reading in readings} - {None}
    only_gpu = named.pop() if len(named) == 1 else None
    groups: dict[object, list[PastedCounters]] = defaultdict(list)
    for reading in readings:
        reading = reading._replace(gpu=only_gpu) if reading.gpu is None else reading
        groups[reading.uuid if by_uuid else (reading.host, reading.gpu), reading.counter].append(reading)
    return _with_hosts([_without_repeats(group) for group in groups.values()])


def _with_hosts(series: list[list[PastedCounters]]) -> list[list[PastedCounters]]:
    """Gives all readings of a GPU its host. Different GPUs with one index are on different nodes."""
    same_index = defaultdict(list)
    for group in series:
        if host := next((reading.host for reading in group if reading.host), None):
            group[:] = [reading._replace(host=host) for reading in group]
        elif len(group) > 1:
            same_index[group[-1].gpu, group[0].counter].append(group)
    if any(len(groups) > 1 for groups in same_index.values()):
        for groups in same_index.values():
            for number, group in enumerate(groups, 1):
                group[:] = [reading._replace(host=unnamed_node(number)) for reading in group]
    return series


def _without_repeats(group: list[PastedCounters]) -> list[PastedCounters]:
    """Drops exact copies of a reading, which appear when a reply quotes the original mail."""
    distinct: dict[object, PastedCounters] = {}
    for reading in group:
        distinct.setdefault(frozenset(reading.counts_bytes.items()), reading)
    return list(distinct.values()) if len(distinct) > 1 else group[:2]


def _why_unpaired(readings: Sequence[PastedCounters]) -> str:
    if len({reading.counter for reading in readings}) > 1:
        return (
            "a payload reading (-gt d) cannot be paired with a raw one (-gt r), "
            "which also counts protocol overhead; take both with the same flag"
        )
    if len({r.source for r in readings}) > 1 or len({(r.host, r.gpu) for r in readings}) < len(readings):
        return "the NVLink readings are of different GPUs; take both on the same node, for the same GPUs"
    flag = "d" if readings[0].counter == "payload" else "r"
    return (
        f"{readings[0].source} holds only one NVLink reading of {plural(len(readings), 'GPU')}, and the "
        f"counters are running totals; run 'nvidia-smi nvlink -gt {flag}' again later, and give both readings"
    )


def _pairing_notes(series: list[list[PastedCounters]]) -> Iterator[str]:
    firsts = (first for first, *later in series if not later)
    single = grouped(((first.host, first.counter), first.gpu) for first in firsts if first.gpu is not None)
    for (host, counter), gpus in single.items():
        yield f"{numbered('GPU', gpus)}{of_host(host)}: only one {counter} reading, so left out."
    if any(len(group) > 2 for group in series):
        yield "Of more than two readings of a GPU, the first and the last are compared."
    if any(group[0].gpu is None for group in series):
        yield "No line names the GPU; the readings are taken to be of the same one."
    if any(len(group) > 1 and group[0].counter == "raw" for group in series):
        yield (
            "Raw counters include protocol overhead: an idle link still counts about 1 MiB a second. "
            "Use -gt d to see payload alone."
        )


def unused_links(traffic: Sequence[LinkTraffic]) -> Iterator[Finding]:
    for host, links in grouped((link.host, link) for link in traffic).items():
        # Raw counters tick on an idle link, so payload decides wherever it was read.
        compared = [link for link in links if link.counter == "payload"] or links
        idle = grouped((link.gpu, link.link) for link in compared if 0 in (link.tx_bytes, link.rx_bytes))
        if not idle or any(link.tx_bytes or link.rx_bytes for link in compared):
            continue
        evidence = [f"{_name(host, gpu, ids)}: the same counts in both." for gpu, ids in idle.items()]
        yield Finding(
            "nvlink-unused",
            "warning",
            "No listed link moved a byte between the two readings.",
            "\n".join([*evidence, "Links, GPUs and counters that are not listed are unknown."]),
            "If a job used several of these GPUs meanwhile, it sent its data another way. "
            "'nvtop-py status --window 10' looks for the cause while the job runs, "
            "and 'nvtop-py bench gpu' shows whether the counters work.",
            host=host,
            gpus=tuple(gpu for gpu in idle if gpu is not None),
        )
