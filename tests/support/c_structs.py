"""Compares a `struct.Struct` with the C struct that it reads."""

import re
import struct


def field_offsets(layout):
    offsets, so_far = [], "="
    for repeat, code in re.findall(r"(\d*)([a-zA-Z])", layout.format):
        for part in [repeat + code] if code in "sx" else [code] * int(repeat or 1):
            offsets += [] if code == "x" else [struct.calcsize(so_far)]
            so_far += part
    return offsets
