"""Names the tables that a paste holds and that no reader took, so that none is dropped in silence."""

import re
from collections.abc import Collection, Iterator

from nvtop_py.triage.explain.p2p_test import TITLE as P2P_TITLE
from nvtop_py.triage.explain.pasted import Paste

# How the first line of each kind of table starts.
HEADERS = {
    "nccl-tests": r"size count type .*busbw",
    "IMB or OSU": r"bytes [#\\]*repetitions|(?<!\w )Size .{0,30}(?:Latency|Bandwidth|MB/s)",
    "p2pBandwidthLatencyTest": P2P_TITLE.pattern,
    "nvidia-smi topo": r"GPU0 X [A-Z]",
    "nsys": r"Start ?\(.*GrdX",
}
_HEADERS = {kind: re.compile(pattern) for kind, pattern in HEADERS.items()}
_MAY_BE_HEADER = re.compile("busbw|repetitions|Size|Matrix|GPU0|GrdX")
_NUMBERS = re.compile(r"(?: -?\d[\d.,]*%?(?= )){3}")
_MIN_ROWS = 3


def unread_tables(paste: Paste, read: Collection[str]) -> Iterator[str]:
    """`read` has the kinds in `HEADERS` of which a reader has taken, or refused, a table in this paste."""
    # The words in each of the first rows after a known header. Later rows that are as wide belong to it.
    known: list[int] = [0] * _MIN_ROWS
    run: list[int] = []  # the words in each row of numbers since the last line of text
    named = False
    for number, line in paste.numbered():
        for kind, pattern in _HEADERS.items() if _MAY_BE_HEADER.search(line) else ():
            if not (header := pattern.search(line)):
                continue
            before = line[: header.start()].strip("#\\ \"'")
            if kind not in read or (before and kind != "nsys"):
                why = f"; take '{before[:40]}' off the start of its lines" if before else ""
                yield f"{paste.name}, line {number}: a table of {kind} was seen and not read{why}."
            known = known if kind == "nvidia-smi topo" else []  # the others have rows of numbers
        if named or not line:
            continue
        run = [*run[:_MIN_ROWS], line.count(" ") + 1] if _NUMBERS.search(f" {line} ") else []
        if len(known) < _MIN_ROWS and (run or line[0].isdecimal()):
            known += [line.count(" ") + 1]
        elif 0 < len(known) < _MIN_ROWS:  # a short table has ended
            known *= _MIN_ROWS
        if named := len(run) == _MIN_ROWS and set(run).isdisjoint(known):
            yield f"{paste.name}, line {number}: a table of no known kind, or with no header, was not read."
