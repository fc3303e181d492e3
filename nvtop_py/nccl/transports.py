"""The paths between ranks that NCCL's log names."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from nvtop_py.core.wording import numbered
from nvtop_py.model.ranks import NcclLog, Via

PATHS: dict[Via, str] = {"p2p": "GPU to GPU", "shm": "host memory", "net": "the network"}
MAX_PAIRS_NAMED = 32


class TransportRow(Struct, frozen=True):
    rank: int
    peer: int | None  # None if the log does not tell which
    via: Via


def transport_rows(logs: Iterable[NcclLog]) -> list[TransportRow]:
    rows = {
        TransportRow(log.rank, transport.peer, transport.via)
        for log in logs
        if log.rank is not None
        for transport in log.transports
    }
    return sorted(rows, key=lambda row: (row.rank, row.peer is None, row.peer, row.via))


def pairs_by_path(transports: Sequence[TransportRow]) -> dict[str, str]:
    """Returns each kind of path that is in use, with its pairs of ranks, such as "0↔1 1↔2"."""
    found = {}
    for via, words in PATHS.items():
        own = [each for each in transports if each.via == via]
        pairs = sorted({(min(t.rank, t.peer), max(t.rank, t.peer)) for t in own if t.peer is not None})
        named = [f"{rank}↔{peer}" for rank, peer in pairs[:MAX_PAIRS_NAMED]]
        if len(pairs) > MAX_PAIRS_NAMED:
            named.append(f"and {len(pairs) - MAX_PAIRS_NAMED:,} more")
        if unnamed := {each.rank for each in own if each.peer is None}:
            named.append(f"({numbered('rank', unnamed)} with peers that the log does not name)")
        if named:
            found[words] = " ".join(named)
    return found
