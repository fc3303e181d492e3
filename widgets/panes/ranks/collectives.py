"""An NCCL job's table of collectives, and the paths between its ranks."""

from collections.abc import Sequence

from nvtop_py.core.wording import DASH, count, number, percent, ranges, rate, volume
from nvtop_py.nccl.collectives import CollectiveRow
from nvtop_py.nccl.transports import PATHS, TransportRow, pairs_by_path
from nvtop_py.widgets.base.table import Column
from nvtop_py.widgets.base.text import Line, bar, fit, wrapped

NO_LOG = "For the path between each pair of GPUs, start the job with --nccl-log."


def collective_key(row: CollectiveRow) -> tuple[str, str, int]:
    return row.communicator, row.name, row.bytes.bit_length()


def _ranks(row: CollectiveRow, width: int) -> str:
    listed = ranges(row.ranks)
    return listed if len(listed) <= width else f"{len(row.ranks):,} from {row.ranks[0]}"


def _of_links(row: CollectiveRow, width: int) -> Line:
    if row.bus_bytes_per_s is None or not row.link_bytes_per_s:
        return [(DASH, "dim")]
    return bar(min(row.bus_bytes_per_s / row.link_bytes_per_s, 1), width, "transfer")


def _per_s(row: CollectiveRow, _: int) -> str:
    return number(row.calls_per_s, 1) if row.calls_per_s < 99.95 else count(row.calls_per_s)


COLLECTIVE_COLUMNS: tuple[Column[CollectiveRow], ...] = (
    Column("collective", "the NCCL function; calls that a program groups count as one", 13,
           lambda row, _: row.name, lambda row: row.name, left=True),
    Column("ranks", "the members of its communicator", 7, _ranks, lambda row: -row.ranks[0], left=True,
           grow=8),
    Column("size", "the mean bytes of a call, as nccl-tests count them", 7, lambda row, _: volume(row.bytes),
           lambda row: row.bytes),
    Column("algorithm", "NCCL's algorithm and protocol", 11, lambda row, _: row.algorithm or DASH,
           lambda row: row.algorithm, left=True, grow=6, optional=4),
    Column("per s", "a rank's calls per second", 5, _per_s, lambda row: row.calls_per_s, optional=2),
    Column("share", "the share of a rank's time that it takes", 5, lambda row, _: percent(row.time_pct),
           lambda row: row.time_pct),
    Column("waiting", "the share of a rank's time that it waits in it for other ranks", 7,
           lambda row, _: percent(row.wait_pct), lambda row: row.wait_pct, optional=1),
    Column("bus", "nccl-tests' bus bandwidth, over the transfer time alone", 9,
           lambda row, _: rate(row.bus_bytes_per_s), lambda row: row.bus_bytes_per_s),
    Column("NVLink", "what its GPUs' links could carry one way; unknown across nodes", 9,
           lambda row, _: rate(row.link_bytes_per_s), lambda row: row.link_bytes_per_s, optional=3),
    Column("", "", 6, _of_links, left=True, grow=14, optional=5),
)  # fmt: skip


def transport_lines(transports: Sequence[TransportRow], width: int) -> list[Line]:
    if not transports:
        return wrapped(NO_LOG, width, "dim")
    return [
        [("Paths between ranks, from NCCL's log", "heading")],
        *(
            fit(
                [(f"{words:>11}  ", "warning" if words == PATHS["shm"] else "strong"), (pairs, "plain")],
                width,
            )
            for words, pairs in pairs_by_path(transports).items()
        ),
    ]
