"""Messages as JSON Lines."""

import msgspec

from nvtop_py.model.messages import Message

MAX_LINE_BYTES = 16 * 2**20
# Ends a message where newlines cannot be trusted. JSON never holds this byte.
END_MARK = b"\x1e"

_encoder = msgspec.json.Encoder(enc_hook=list)  # for the arrays of a compact sample
_decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class BadMessage(ValueError):
    """A line that is no message, or a sample that does not fit its layout."""


def encode(message: Message) -> bytes:
    return _encoder.encode(message) + b"\n"


def decode(line: bytes) -> Message:
    try:
        return _decoder.decode(line)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise BadMessage(str(error)) from None


class LineSplitter:
    """Cuts a byte stream into lines, and refuses one that grows past the limit."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        lines, start = [], 0
        while (end := data.find(b"\n", start)) >= 0:  # `split` looks at one byte at a time
            lines.append(data[start:end])
            start = end + 1
        rest = data[start:]
        if len(self._partial) + len(lines[0] if lines else rest) > MAX_LINE_BYTES:
            self._partial.clear()
            raise BadMessage(f"a line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        return lines
