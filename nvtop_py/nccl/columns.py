"""The columns of an NCCL job's collectives."""

from nvtop_py.core.columns import Column, bar_of, figure
from nvtop_py.core.wording import DASH, count, number, percent, ranges, rate, volume
from nvtop_py.nccl.collectives import CollectiveRow


def _ranks(row: CollectiveRow, width: int) -> str:
    listed = ranges(row.ranks)
    return listed if len(listed) <= min(width, 24) else f"{len(row.ranks):,} from {row.ranks[0]}"


def _of_links_pct(row: CollectiveRow) -> float | None:
    if row.bus_bytes_per_s is None or not row.link_bytes_per_s:
        return None
    return min(100 * row.bus_bytes_per_s / row.link_bytes_per_s, 100)


def _per_s(calls: float | None) -> str:
    return number(calls, 1) if (calls or 0) < 99.95 else count(calls)


COLLECTIVE_COLUMNS: tuple[Column[CollectiveRow], ...] = (
    Column(
        "collective",
        "the NCCL function; calls that a program groups count as one",
        13,
        lambda row, _: row.name,
        lambda row: row.name,
        left=True,
    ),
    Column(
        "ranks", "the members of its communicator", 7, _ranks, lambda row: -row.ranks[0], left=True, grow=8
    ),
    figure("size", "the mean bytes of a call, as nccl-tests count them", 7, lambda row: row.bytes, volume),
    Column(
        "algorithm",
        "NCCL's algorithm and protocol",
        11,
        lambda row, _: row.algorithm or DASH,
        lambda row: row.algorithm,
        left=True,
        grow=6,
        optional=4,
    ),
    figure("per s", "a rank's calls per second", 5, lambda row: row.calls_per_s, _per_s, 2),
    figure("share", "the share of a rank's time that it takes", 5, lambda row: row.time_pct, percent),
    figure(
        "waiting",
        "the share of a rank's time that it waits in it for other ranks",
        7,
        lambda row: row.wait_pct,
        percent,
        1,
    ),
    figure(
        "bus",
        "nccl-tests' bus bandwidth, over the transfer time alone",
        9,
        lambda row: row.bus_bytes_per_s,
        rate,
    ),
    figure(
        "NVLink",
        "what its GPUs' links could carry one way; unknown across nodes",
        9,
        lambda row: row.link_bytes_per_s,
        rate,
        3,
    ),
    bar_of(_of_links_pct, 6, "transfer", grow=14, optional=5),
)
