"""Stands in for `statistics`, whose import would delay the first frame by two milliseconds."""

from collections.abc import Iterable


def fmean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / len(listed)


def median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
