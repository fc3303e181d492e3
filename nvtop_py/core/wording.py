"""Numbers and names as people read them. Unknown (None or NaN) is always a dash."""

import math
import os
import re
import sys
import time
from collections.abc import Iterable

DASH = "–"
# What stands in for each of our glyphs on a terminal that has only ASCII.
ASCII_GLYPHS = str.maketrans(
    {
        **dict.fromkeys("╭╮╰╯├┤┬┴┼┌┐└┘", "+"),
        **dict.fromkeys("─–—−▔", "-"),
        **dict.fromkeys("━═", "="),
        **dict.fromkeys("│┃", "|"),
        **dict.fromkeys("█▉▊▋▌■", "#"),
        **dict.fromkeys("▍▎▏", ":"),
        **dict.fromkeys("●◆•", "*"),
        **dict.fromkeys("◀◂←≤", "<"),
        **dict.fromkeys("▶▸→≥", ">"),
        **dict.fromkeys(map(chr, range(0x2801, 0x2900)), "*"),  # Braille
        "🔎": "> ",
        "↔": "-",
        **dict(zip("▁▂▃▄▅▆▇░▒▓·…×✕✖▲▼↑↓○◇µ≈°⏎", "_,:=+*%:=%.~xXX!v^voou~o<", strict=True)),
    }
)
# Colours, cursor movements and titles.
_ESCAPES = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[()][0-~]|[=>78MDEc])|\x07"


def known(value: float | None) -> float | None:
    """Turns an array's value into a plain float for structs and JSON, and NaN into None."""
    return None if value is None or not math.isfinite(value) else float(value)


def output_has_unicode() -> bool:
    # In the C locale Python writes UTF-8 all the same, so only the variable shows that ASCII was asked for.
    encoding = getattr(sys.stdout, "encoding", None) or "utf"
    return "utf" in encoding.lower() and os.environ.get("LC_ALL") not in ("C", "POSIX")


def with_output_glyphs(text: str) -> str:
    return text if output_has_unicode() else text.translate(ASCII_GLYPHS)


def printable(text: str) -> str:
    """Spells out whatever a terminal would act on in a text from outside."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c in "\t\n" else ascii(c)[1:-1] for c in text)


def visible_line(line: bytes) -> str:
    """Strips the escapes from a line of a job's output. A progress bar keeps only its last state."""
    states = re.sub(_ESCAPES, "", line.decode(errors="replace")).split("\r")
    return next((state for state in reversed(states) if state), "").expandtabs()


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves names such as GPU as they are."""
    return text[:1].upper() + text[1:]


def number(value: float | None, decimals: int = 0, unit: str = "") -> str:
    return DASH if known(value) is None else f"{value:,.{decimals}f}{unit}"


def percent(value_pct: float | None) -> str:
    """Rounds to whole per cent, except that a little is not shown as nothing."""
    return number(value_pct, 1 if value_pct and 0.05 <= value_pct < 0.95 else 0, "%")


def _scaled(value: float | None, step: int, units: tuple[str, ...]) -> str:
    if value is None or known(value) is None:
        return DASH
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.{1 if power and abs(value) < 99.95 else 0}f}{units[power]}"


def count(value: float | None) -> str:
    return _scaled(value, 1000, ("", "k", "M", "G", "T"))


def volume(value_bytes: float | None) -> str:
    """Words bytes that were moved, in decimal units."""
    return _scaled(value_bytes, 1000, (" B", " kB", " MB", " GB", " TB", " PB"))


def rate(bytes_per_s: float | None) -> str:
    return DASH if known(bytes_per_s) is None else f"{volume(bytes_per_s)}/s"


def memory(value_bytes: float | None) -> str:
    """Words bytes that are held, in binary units."""
    return _scaled(value_bytes, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def duration(seconds: float | None) -> str:
    if seconds is None or known(seconds) is None:
        return DASH
    if seconds >= 7200:
        return f"{int(seconds // 3600)} h {int(seconds % 3600 // 60)} min"
    if seconds >= 180:
        return f"{seconds / 60:.0f} min"
    scale, unit = (1e6, "µs") if 0 < seconds < 1e-3 else (1e3, "ms") if 0 < seconds < 1 else (1, "s")
    return f"{seconds * scale:.{1 if 0 < seconds * scale < 9.95 else 0}f} {unit}"


def clock(seconds: float) -> str:
    whole = int(seconds)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def time_of_day(wall_s: float, today_s: float | None = None) -> str:
    """Gives the local time, and the date too if that is not the date of `today_s`."""
    moment = time.localtime(wall_s)
    same_day = today_s is None or time.localtime(today_s)[:3] == moment[:3]
    return time.strftime("%H:%M:%S" if same_day else "%d %b %H:%M:%S", moment)


def plural(amount: int, noun: str, nouns: str | None = None) -> str:
    return f"{amount:,} {noun if amount == 1 else nouns or noun + 's'}"


def ranges(numbers: Iterable[int]) -> str:
    """0, 1, 2, 5 becomes '0-2,5'."""
    runs: list[list[int]] = []
    for value in sorted(set(numbers)):
        if runs and value == runs[-1][1] + 1:
            runs[-1][1] = value
        else:
            runs.append([value, value])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Returns a text such as 'GPU 3' or 'GPUs 0-2,5'."""
    distinct = set(numbers)
    return f"{noun}{'' if len(distinct) == 1 else 's'} {ranges(distinct)}"
