"""A moment of a recording as people type it: a clock time, or a distance from the start or the end."""

import math
import re
from datetime import datetime, time, timedelta

from nvtop_py.core.errors import UserError
from nvtop_py.core.wording import time_of_day

EXAMPLES = "02:30, '2026-03-01 02:30', 90s, 1h10m, +00:01:30 or -10m"
_NUMBER = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)"
_IN_UNITS = re.compile(rf"(?:{_NUMBER}h)? ?(?:{_NUMBER}m(?:in)?)? ?(?:{_NUMBER}s?)?")
_AS_CLOCK = re.compile(r"([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9]))?")
_MAX_DAYS = 400


def chosen_part(first: str | None, last: str | None, wall_s: float, length_s: float) -> tuple[float, float]:
    """Returns the ends that `--from` and `--to` choose, in seconds from the start of the recording."""
    from_s = 0.0 if first is None else offset_of(first, wall_s, length_s)
    to_s = length_s if last is None else offset_of(last, wall_s, length_s, after_s=max(from_s, 0) + 60)
    from_s, to_s = max(from_s, 0.0), min(to_s, length_s)
    if from_s >= to_s:
        raise UserError(
            f"--from and --to leave nothing of a recording that runs {span_text(wall_s, length_s)}", 2
        )
    return from_s, to_s


def offset_of(text: str, start_wall_s: float, length_s: float, after_s: float = 0.0) -> float:
    """Seconds from the start, which may lie outside the recording.

    A time of day is its first occurrence from `after_s` on, or else the nearest. A report also prints
    distances from the start as 00:00:03, so that is one unless the recording has that time of day.
    """
    text = text.strip()
    sign, rest = (text[0], text[1:]) if text[:1] in ("+", "-") else ("", text)
    if rest and (found := _IN_UNITS.fullmatch(rest) or (sign and _AS_CLOCK.fullmatch(rest))):
        hours, minutes, seconds = (float(part or 0) for part in found.groups())
        distance_s = 3600 * hours + 60 * minutes + seconds
        return length_s - distance_s if sign == "-" else distance_s
    try:
        if found := _AS_CLOCK.fullmatch(text):
            hour, minute, second = (int(part or 0) for part in found.groups())
            at_s = _occurrence(time(hour, minute, second), start_wall_s, length_s, after_s)
            distance_s = 3600 * hour + 60 * minute + second
            as_distance = found[3] and not -1 < at_s <= length_s and (distance_s <= length_s or not hour)
            return distance_s if as_distance else at_s
        return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp() - start_wall_s
    except (ValueError, OverflowError):
        raise UserError(f"'{text[:40]}' is not a time; try {EXAMPLES}", 2) from None


def _occurrence(of_day: time, start_wall_s: float, length_s: float, after_s: float) -> float:
    first = datetime.fromtimestamp(start_wall_s).date()
    days = (first + timedelta(day) for day in range(-1, min(math.ceil(length_s / 86_400), _MAX_DAYS) + 2))
    offsets_s = [datetime.combine(day, of_day).timestamp() - start_wall_s for day in days]
    # 02:30 is still within a recording that began at 02:30:20.
    return min(offsets_s, key=lambda offset_s: max(after_s - 60 - offset_s, offset_s - length_s, 0))


def span_text(start_wall_s: float, length_s: float) -> str:
    return (
        f"from {time_of_day(start_wall_s, today_s=0)} to {time_of_day(start_wall_s + length_s, start_wall_s)}"
    )
