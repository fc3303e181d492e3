"""The messages between collector and viewer. docs/internals/format.md describes them."""

from functools import lru_cache

# Stands for "not measured" in arrays of integer counters. Arrays of gauges use None.
UNKNOWN = -1
_SHORT_RANGE = 256


def wrong_lengths(sample: object, **lengths: int) -> list[str]:
    """Returns the names of a sample's arrays that have another length. A table that is left out has none."""
    return [
        name
        for name, length in lengths.items()
        if (values := getattr(sample, name)) is not None and len(values) != length
    ]


def within(values: tuple[int, ...], start: int, stop: int) -> bool:
    if stop - start <= _SHORT_RANGE:
        return _numbers(start, stop).issuperset(values)
    return not values or (start <= min(values) and max(values) < stop)


@lru_cache(maxsize=128)
def _numbers(start: int, stop: int) -> frozenset[int]:
    return frozenset(range(start, stop))
