"""From a recording's lines to who said what, and when."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec

from nvtop_py.model.encoding import BadMessage, decode
from nvtop_py.model.messages import FORMAT, Event
from nvtop_py.recording.lines import CutOff
from nvtop_py.transport.stream import Arrival

_MESSAGE_TYPES = ("hello", "layout", "sample", "event")
_EVENT_KINDS = get_args(get_type_hints(Event)["kind"])
_LATEST_S = 1e11  # the year 5138


class NewerFormat(Exception):
    """The argument is the format's number."""


class _Heading(msgspec.Struct):
    """As much of a line as tells whether to decode the rest."""

    type: str
    node: str | None = None
    at_s: float | None = None
    again: bool = False
    format: Any = None
    kind: Any = None
    wall_s: Any = None


_headings = msgspec.json.Decoder(_Heading)


class Entry(NamedTuple):
    type: str
    node: str
    at_s: float  # 0 before the first time that is known
    again: bool  # it only repeats, for a reader who starts at this chapter
    line: bytes


def entries_of(lines: Iterable[tuple[bytes, bool]]) -> Iterator[Entry]:
    """The messages that this version knows, and an `end` wherever the recording may rightly stop.

    The output of `collect` has no stamps, so there the host's name and the wall clock stand in.
    """
    node: str | None = None
    at_s = 0.0
    for line, whole in lines:
        try:
            heading = _headings.decode(line)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            if not whole and line.startswith(b"{") and node is not None:
                raise CutOff from None
            raise BadMessage(str(error)) from None
        if heading.type == "hello" and isinstance(heading.format, int) and heading.format > FORMAT:
            raise NewerFormat(heading.format)
        if heading.node is not None:
            node = heading.node
        elif heading.type == "hello":
            node = getattr(decode(line), "host", "")
        if node is None:
            raise BadMessage("it does not begin with a hello")
        time_s = heading.wall_s if heading.at_s is None else heading.at_s
        if isinstance(time_s, int | float):
            if abs(time_s) > _LATEST_S:
                raise BadMessage("a time is out of range")
            at_s = max(at_s, time_s)
        if heading.type in _MESSAGE_TYPES and (heading.type != "event" or heading.kind in _EVENT_KINDS):
            yield Entry(heading.type, node, at_s, heading.again, line)
        if heading.type == "end" or (heading.node is None and heading.kind == "ended"):
            yield Entry("end", node, at_s, False, line)


def arrivals_of(entries: Iterable[Entry], samples_from_s: float, origin_s: float = 0.0) -> Iterator[Arrival]:
    """Decode entries, with times counted from `origin_s`. Early samples are passed over, which is quick."""
    opening = True
    for entry in entries:
        opening = opening and entry.again
        viewer_s = max(entry.at_s - origin_s, 0.0)
        wanted = viewer_s >= samples_from_s if entry.type == "sample" else opening or not entry.again
        if wanted and entry.type != "end":
            yield Arrival(entry.node, decode(entry.line), viewer_s)
