"""Makes a decoded message small, before the next one is decoded. It then encodes as it did before.

A sample is thousands of Python numbers. If many samples wait for the store, those numbers are spread all over
the heap, and making, reading and freeing them takes three times as long.
"""

import math
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeVar, get_type_hints

from msgspec import Struct, structs

from nvtop_py.model import UNKNOWN
from nvtop_py.model.messages import Layout, Sample

Kind = TypeVar("Kind")
# Shorter tuples are not worth a call.
MIN_LENGTH = 24
_last_values: dict[tuple[type, str], object] = {}  # of each field of the layouts


def compact(message: Kind) -> Kind:
    """In a sample, `array`s take the place of long tuples. In a layout, equal values become one object."""
    if isinstance(message, Sample):
        parts = structs.astuple(message)[2:]
        return Sample(message.mono_s, message.wall_s, *[part and _with_arrays(part) for part in parts])  # type: ignore[return-value]
    if isinstance(message, Layout):
        for part in filter(None, structs.astuple(message)):
            _share_equal_values((part,))
            for records in structs.astuple(part):
                if isinstance(records, tuple) and records and isinstance(records[0], Struct):
                    _share_equal_values(records)
    return message


@lru_cache(maxsize=1024)
def _packer(length: int, code: str) -> Callable[..., bytes]:
    return struct.Struct(f"{length}{code}").pack


def int_array(values: Sequence[int]) -> "array[int]":
    """Of C longs, which have 64 bits wherever NVIDIA's driver runs. A larger number is no measurement."""
    if isinstance(values, array):
        return values
    try:
        return array("l", _packer(len(values), "l")(*values))  # three times as fast as array("l", values)
    except struct.error:
        return array("l", [value if abs(value) < 2**63 else UNKNOWN for value in values])


def float_array(values: Sequence[float | None]) -> "array[float]":
    """None becomes NaN."""
    if isinstance(values, array):
        return values
    return array("d", _packer(len(values), "d")(*[math.nan if value is None else value for value in values]))


@cache
def _converters(part: Any) -> list[tuple[str, Callable[[Any], object]]]:
    by_type = {
        tuple[int, ...]: int_array,
        tuple[int, ...] | None: int_array,
        tuple[float | None, ...]: float_array,
    }
    return [(name, by_type[kind]) for name, kind in get_type_hints(part).items() if kind in by_type]


def _with_arrays(part: Struct) -> Any:
    packed = structs.replace(part)
    for name, convert in _converters(type(part)):
        if (values := getattr(part, name)) and len(values) >= MIN_LENGTH:
            structs.force_setattr(packed, name, convert(values))
    return packed


def _share_equal_values(records: tuple[Struct, ...]) -> None:
    """A node's GPUs have the same links, and its ranks the same command. So have the nodes before it."""
    for name, first in zip(records[0].__struct_fields__, structs.astuple(records[0]), strict=True):
        if isinstance(first, str | tuple | dict):
            key = type(records[0]), name
            _last_values[key] = first = last if (last := _last_values.get(key)) == first else first
            for record in records:
                if getattr(record, name) == first:
                    structs.force_setattr(record, name, first)
