"""How every command reads people's text files, and creates files of its own."""

import codecs
import contextlib
import itertools
import os
import stat
from collections.abc import Iterable, Iterator


def decoded_blocks(blocks: Iterable[bytes]) -> Iterator[str]:
    """Decodes a file piece by piece. It is UTF-8 or, as Windows saves files, UTF-16."""
    import json  # the monitor starts sooner without it

    rest = iter(blocks)
    first = next(rest, b"")
    return codecs.iterdecode(itertools.chain([first], rest), json.detect_encoding(first), "replace")


def decoded(data: bytes) -> str:
    """Decodes a whole file, as `decoded_blocks` does."""
    return "".join(decoded_blocks([data]))


def open_private(path: str, flags: int) -> int:
    """Opens a file for writing that only its owner may read. It can be the `opener` of `open`."""
    descriptor = os.open(path, flags, 0o600)
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        with contextlib.suppress(OSError):  # some file systems have no modes
            os.fchmod(descriptor, 0o600)  # a file that is overwritten keeps its old mode otherwise
    return descriptor
