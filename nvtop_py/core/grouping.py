"""Sorts values into lists by their keys. Unlike with `itertools.groupby`, they may come in any order."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def grouped(pairs: Iterable[tuple[Key, Value]]) -> defaultdict[Key, list[Value]]:
    """Takes pairs of a key and a value, and keeps the order of both."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
