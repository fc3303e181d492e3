"""A job's threads, memory and I/O, as the probe noted them at the end, or else as /proc last showed them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from nvtop_py.processes.history import ProcessUsage


class Usage(NamedTuple):
    """What one process has used since it began."""

    host: str
    name: str  # such as "rank 3"
    final: bool  # noted as it ended, so nothing is missing
    threads: int | None
    peak_resident_bytes: int | None
    peak_virtual_bytes: int | None
    read_bytes: int | None
    written_bytes: int | None

    def of_part(self) -> "Usage":
        """How many of its bytes fell into a part of the run is not known."""
        return self._replace(read_bytes=None, written_bytes=None)


MEASURES = Usage._fields[3:]


class Spread(Struct, frozen=True):
    """How the peaks of several ranks or nodes compare. A node's peak is the sum of its ranks'."""

    peak_bytes: int
    peak_at: str
    mean_bytes: int


class Footprint(Struct, frozen=True):
    per_node: Spread | None
    per_rank: Spread | None


def usage_of(host: str, name: str, seen: ProcessUsage | None, final: Mapping[str, float | None]) -> Usage:
    """`final` is what the probe noted, by the names in MEASURES."""
    sampled = {measure: getattr(seen, measure, None) for measure in MEASURES}
    sampled["threads"] = seen.most_threads if seen else None
    # The probe's I/O leaves out the megabytes that MPI_Init writes to shared memory; /proc's does not.
    sampled |= {
        measure: None for measure in ("read_bytes", "written_bytes") if final.get(measure) is not None
    }
    known = [[v for v in (final.get(measure), sampled[measure]) if v is not None] for measure in MEASURES]
    most = [round(max(values)) if values else None for values in known]
    return Usage(host, name, final.get("peak_resident_bytes") is not None, *most)


def total(values: Iterable[float | None]) -> int | None:
    known = [value for value in values if value is not None]
    return round(sum(known)) if known else None


def extremes(values: Iterable[float | None]) -> tuple[int, int] | None:
    known = [round(value) for value in values if value is not None]
    return (min(known), max(known)) if known else None


def footprint(usages: Sequence[Usage], measure: str) -> Footprint:
    by_rank = [(usage, value) for usage in usages if (value := getattr(usage, measure)) is not None]
    by_node: dict[str, float] = {}
    for usage, value in by_rank:
        by_node[usage.host] = by_node.get(usage.host, 0) + value
    return Footprint(_spread([*by_node.items()]), _spread([(usage.name, value) for usage, value in by_rank]))


def _spread(named: Sequence[tuple[str, float]]) -> Spread | None:
    if not named:
        return None
    where, peak = max(named, key=lambda pair: pair[1])
    return Spread(round(peak), where, round(sum(value for _, value in named) / len(named)))
