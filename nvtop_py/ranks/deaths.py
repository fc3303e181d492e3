"""Which rank of a job died first. The launcher then kills the others, so that one is the one to look at."""

import signal
from collections.abc import Iterable

from msgspec import Struct

from nvtop_py.model.ranks import RankInfo

# Two nodes' clocks may differ by this much, even with NTP.
CLOCK_ERROR_S = 0.05
_LAUNCHERS_SIGNALS = (signal.SIGKILL, signal.SIGTERM)


class Death(Struct, frozen=True):
    rank: int
    host: str
    wall_s: float | None
    signal: int | None
    exit_code: int | None
    abort_code: int | None  # what it gave to MPI_Abort


def first_death(dead: Iterable[tuple[RankInfo, str]]) -> Death | None:
    """`dead` pairs each rank that died with its host. Gives None if the order cannot be told."""
    deaths = [
        Death(info.rank, host, info.ended_wall_s, info.signal, info.exit_code, info.abort_code)
        for info, host in dead
    ]
    if len(deaths) == 1:
        return deaths[0]
    if not deaths or any(death.wall_s is None for death in deaths):
        return None
    deaths.sort(key=lambda death: death.wall_s or 0)
    # A signal to the launcher is passed on to every rank, and then the order means nothing.
    first, second = deaths[:2]
    at_once = _after_s(second, first) <= CLOCK_ERROR_S
    if at_once and first.signal == second.signal and first.signal in (signal.SIGTERM, signal.SIGINT):
        return None
    first_of_node: dict[str, Death] = {}
    for death in deaths:
        if _after_s(death, first) <= CLOCK_ERROR_S:
            first_of_node.setdefault(death.host, death)
    candidates = list(first_of_node.values())
    if len(candidates) > 1:
        candidates = [death for death in candidates if _by_itself(death)]
    return candidates[0] if len(candidates) == 1 else None


def _after_s(death: Death, earlier: Death) -> float:
    return (death.wall_s or 0) - (earlier.wall_s or 0)


def _by_itself(death: Death) -> bool:
    crashed = death.signal is not None and death.signal not in _LAUNCHERS_SIGNALS
    return crashed or death.exit_code is not None or death.abort_code is not None
