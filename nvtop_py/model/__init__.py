"""The messages between collector and viewer. docs/internals/format.md describes them."""

# Stands for "not measured" in arrays of integer counters. Arrays of gauges use None.
UNKNOWN = -1


def wrong_lengths(sample: object, **lengths: int) -> list[str]:
    """Returns the names of a sample's arrays that have another length. A table that is left out has none."""
    return [
        name
        for name, length in lengths.items()
        if (values := getattr(sample, name)) is not None and len(values) != length
    ]


def within(values: tuple[int, ...], start: int, stop: int) -> bool:
    distinct = set(values)  # mostly a few, and then this is quicker
    return not distinct or (start <= min(distinct) and max(distinct) < stop)
