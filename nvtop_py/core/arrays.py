"""Helpers for arrays in which NaN, or UNKNOWN among integers, stands for "not measured"."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from nvtop_py.model import UNKNOWN
from nvtop_py.model.compact import float_array, int_array

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Array = NDArray[Any]
Owner = TypeVar("Owner")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def memoized(
    function: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Keeps each result on the first argument, which must be frozen. Never change a result."""

    @wraps(function)
    def remembered(owner: Owner, /, *args: Arguments.args, **named: Arguments.kwargs) -> Result:
        results, key = owner.__dict__.setdefault("_results", {}), (function, *args, *named.items())
        if key not in results:
            results[key] = function(owner, *args, **named)
        result: Result = results[key]
        return result

    return remembered


def ints(*rows: Sequence[int]) -> Ints:
    """Returns the values of all rows, one after the other."""
    return np.frombuffer(bytearray().join(map(int_array, rows)), np.int64)


def with_nan(values: Ints) -> Floats:
    return np.where(values < 0, np.nan, values)


def int_rows(rows: Sequence[Sequence[int]], *shape: int, fill: int = UNKNOWN) -> Ints:
    """Makes one array of this shape of each row. A short row is filled up."""
    return _padded(ints(*rows), rows, shape, fill)


def float_rows(rows: Sequence[Sequence[float | None]], *shape: int) -> Floats:
    return _padded(np.frombuffer(bytearray().join(map(float_array, rows))), rows, shape, np.nan)


def _padded(values: Array, rows: Sequence[Sequence[object]], shape: tuple[int, ...], fill: float) -> Array:
    size = math.prod(shape)
    if len(values) == len(rows) * size:
        return values.reshape(len(rows), *shape)
    padded = np.full((len(rows), size), fill, values.dtype)
    padded[np.arange(size) < np.array([[len(row)] for row in rows])] = values
    return padded.reshape(len(rows), *shape)


def old_indices(old: Iterable[Hashable], new: Iterable[Hashable]) -> Ints:
    """Gives each key of a new layout its index in the old one, or -1."""
    indices = {key: index for index, key in enumerate(old)}
    return np.array([indices.get(key, -1) for key in new], dtype=np.int64)


def reordered(values: Array, indices: Ints, fill: object, axis: int = 0) -> Array:
    """`values` in the order that `old_indices` gave, with `fill` for what is new."""
    shape = (*values.shape[:axis], 1, *values.shape[axis + 1 :])
    return np.concatenate([values, np.full(shape, fill, values.dtype)], axis).take(indices, axis)


def reset(values: Array, indices: Ints, blank: object) -> Array:
    """Sets these rows to `blank`. If they lie past the end, the array is replaced by a longer one."""
    if (needed := int(indices.max()) + 1) > len(values):
        longer = np.full((max(needed, len(values) * 5 // 4), *values.shape[1:]), blank, values.dtype)
        longer[: len(values)] = values
        values = longer
    values[indices] = blank
    return values


def weighted_mean(spans_s: Floats, rows: Floats) -> Floats:
    """Averages the known values over time, which is the last axis of `spans_s` and the same of `rows`."""
    flat = rows.reshape(*spans_s.shape, math.prod(rows.shape[spans_s.ndim :]))
    weights = spans_s.astype(np.float32)[..., None, :]
    sums: Floats = weights @ flat
    known_s = weights.sum(-1, keepdims=True)
    if np.isnan(sums).any():
        known = flat == flat
        sums, known_s = weights @ np.where(known, flat, 0), weights @ known
    known_s[known_s == 0] = np.nan
    mean: Floats = sums / known_s
    return mean.reshape(spans_s.shape[:-1] + rows.shape[spans_s.ndim :])


def known_values(values: Floats) -> Any:
    """Returns an array as lists of plain floats, with None for what is unknown."""
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def known_mean(values: Floats) -> float | None:
    known = values[values == values]
    return float(known.sum() / len(known)) if len(known) else None


def known_sum(values: Floats, axis: int) -> Floats:
    """Sums the known values, and gives NaN where there are none."""
    unknown = np.isnan(values)
    return np.where(unknown.all(axis), np.nan, np.where(unknown, 0, values).sum(axis))


def group_sums(values: Floats, group_of: Array, groups: int) -> Floats:
    """Adds up the known rows of each group: [..., row, k] becomes [..., group, k]. -1 is in no group."""
    members = (np.arange(groups)[:, None] == group_of[..., None, :]).astype(np.float32)
    if (known := values == values).all():
        return np.where(members.any(-1, keepdims=True), members @ values, np.nan)
    return np.where(members @ known, members @ np.where(known, values, 0), np.nan)
