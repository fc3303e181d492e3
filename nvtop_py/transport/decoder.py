"""One node's bytes as messages: past a login's banners, and only as this version can read them."""

import msgspec

from nvtop_py import __version__
from nvtop_py.model.encoding import BadMessage, LineSplitter, decode
from nvtop_py.model.messages import FORMAT, Event, Hello, Layout, Message, Sample
from nvtop_py.model.validation import EMPTY_LAYOUT, validate

_MESSAGE = b'{"type":'
_KINDS = ("hello", "layout", "sample", "event")
# More than any banner, and little enough that a node gone wild costs the others nothing.
MAX_NOISE_BYTES = 2**18
# Between two samples. A collector sends at most 16 Xids for each GPU in a tick, of about 150 bytes each.
MAX_EVENT_BYTES = 2**18


class _Envelope(msgspec.Struct):
    """What every version's messages have in common."""

    type: str
    format: int = FORMAT
    version: str = ""


class StreamDecoder:
    def __init__(self) -> None:
        self.has_hello = False
        self.fault: str | None = None  # once set, nothing more is read
        self.noise = ""  # the last line that was no message
        self._lines = LineSplitter()
        self._noise_bytes = 0
        self._event_bytes = 0
        self._layout = EMPTY_LAYOUT

    def decode(self, data: bytes) -> list[tuple[Message, bytes]]:
        """Returns each message that is now whole, with its line."""
        messages = []
        try:
            for line in () if self.fault else self._lines.feed(data):
                if message := self._read(line):
                    messages.append((message, line))
        except BadMessage as error:
            self.fault = str(error)
        return messages

    def _read(self, line: bytes) -> Message | None:
        if not self.has_hello:
            # A start-up file may have printed something with no newline after it.
            line = line[max(line.find(_MESSAGE), 0) :]
        try:
            message = decode(line)
        except BadMessage as error:
            self._pass_over(line, str(error))
            return None
        if isinstance(message, Hello):
            _check_format(message.format, message.version)
            self.has_hello = True
        elif not self.has_hello:
            self._count_as_noise(line)
            return None
        # A sample that does not fit ends the connection, since only a new one brings the layout again.
        validate(message, self._layout)
        if isinstance(message, Layout):
            self._layout = self._layout.updated(message)
        elif isinstance(message, Sample):
            self._event_bytes = 0
        elif isinstance(message, Event):
            self._event_bytes += len(line)
            if self._event_bytes > MAX_EVENT_BYTES:
                raise BadMessage(f"sent more than {MAX_EVENT_BYTES >> 10} KiB of events between two samples")
        self._noise_bytes, self.noise = 0, ""
        return message

    def _pass_over(self, line: bytes, error: str) -> None:
        """Noise and a newer version's messages do no harm. A damaged message may have been a layout."""
        try:
            envelope = msgspec.json.decode(line, type=_Envelope)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            envelope = None
        if envelope and envelope.type == "hello":
            _check_format(envelope.format, envelope.version)
        newer = envelope and (envelope.type not in _KINDS or (envelope.type == "event" and "$.kind" in error))
        if self.has_hello and _MESSAGE in line and not newer:
            raise BadMessage(f"sent a damaged message ({error[:100]})")
        self._count_as_noise(line)

    def _count_as_noise(self, line: bytes) -> None:
        self.noise = line[:120].decode(errors="replace").strip() or self.noise
        self._noise_bytes += len(line) + 16  # so that a flood of empty lines is cut off as soon
        if self._noise_bytes > MAX_NOISE_BYTES:
            raise BadMessage(f"sends something that is no nvtop-py stream: {self.noise!r}")


def _check_format(theirs: int, version: str) -> None:
    if theirs != FORMAT:
        side = "here" if theirs > FORMAT else "on that node"
        raise BadMessage(
            f"runs nvtop-py {version[:40]} (format {theirs}), and this is {__version__} (format {FORMAT}); "
            f"update nvtop-py {side}"
        )
