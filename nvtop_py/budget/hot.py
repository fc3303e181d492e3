"""The functions that hold a job's time."""

import re
from collections.abc import Iterable

from msgspec import Struct

from nvtop_py.model.stacks import Frame, ProcessStacks, Stack
from nvtop_py.stacks.causes import running_stacks, stacks_of_worker

MAX_PLACES = 10
MIN_TIME_PCT = 1.0
# Maths routines, a language's runtime, and code that Python has generated.
_NO_PLACE = re.compile(r"/lib(m|mvec|svml|imf|gfortran)[.-][^/]*$|^<(?!string|stdin)")


class HotPlace(Struct, frozen=True):
    """The innermost function of the user's own that runs, or else the library's, with its busiest line."""

    function: str
    file: str | None  # the source file or, without debug information, the binary
    line: int | None
    time_pct: float  # of the sampled time of the threads that work


def _place(stack: Stack) -> Frame | None:
    """A script's top level is no function, and says little if it only calls a library."""
    frames = [frame for frame in stack.frames if not _NO_PLACE.search(frame.file)]
    own = (frame for frame in frames if not frame.library and frame.function != "<module>")
    return next(own, frames[0] if frames else None)


def _pct(share: float) -> float:
    """Shares of few samples often end in 5. Noise in the last bit must not round those now up, now down."""
    return round(round(100 * share, 8), 2)


def hot_places(weighted: Iterable[tuple[ProcessStacks, float]]) -> list[HotPlace]:
    """Each profile comes with the time that it stands for. Time in MPI and NCCL counts for no function."""
    lines: dict[tuple[str, str], dict[int | None, float]] = {}
    total = 0.0
    for profile, weight in weighted:
        for stack in (*running_stacks(profile), *stacks_of_worker(profile)):
            total += weight * stack.share
            if stack.activity not in ("communication", "transfer") and (place := _place(stack)):
                own = lines.setdefault((place.function, place.file), {})
                own[place.line] = own.get(place.line, 0) + weight * stack.share
    places = [
        HotPlace(function, file or None, max(own, key=own.__getitem__), _pct(sum(own.values()) / total))
        for (function, file), own in lines.items()
        if total
    ]
    large = (place for place in places if place.time_pct >= MIN_TIME_PCT)
    return sorted(large, key=lambda place: -place.time_pct)[:MAX_PLACES]
