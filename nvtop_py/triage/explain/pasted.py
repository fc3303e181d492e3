"""Reads pasted text, and removes the escape codes of terminals and forums."""

import html
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvtop_py.core.errors import UserError
from nvtop_py.core.files import decoded

MAX_BYTES = 64 * 2**20
MAX_LINES = 1_000_000
MAX_LINE_CHARS = 2**16  # longer lines are cut: only a templated kernel's name comes near it

# Escape codes, also as pagers and forums spell them once the escape byte is lost.
_SGR = re.compile(r"\[\d[\d;]{0,20}m")  # what is left of a colour code in any spelling
_ESCAPES = re.compile(
    r"(?=[^\w ,.]|E)(?:"  # a fast test that skips most positions
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B"
    rf"|(?:\^\[|\\033|\\x1b|\\e|\\u001b|#033|ESC|[␛�])?{_SGR.pattern}"
    r"|[\ufeff\u200b-\u200d\u2060\x1a\0])"
)
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u3000\ufffd]")  # the last is what a Latin-1 space becomes


class Paste(NamedTuple):
    name: str
    lines: list[str]
    host: str | None = None
    line_numbers: Sequence[int] = range(1, MAX_LINES + 2)  # where each line stands in the file
    rank: int | None = None  # in the whole job, if PyTorch has put it before each line
    label: str | None = None  # its container, file or task, which stands in for a host that nothing names

    def numbered(self) -> Iterator[tuple[int, str]]:
        """Returns each line with its number, and with single spaces between its words."""
        return zip(self.line_numbers, (" ".join(line.split()) for line in self.lines), strict=False)


def read_paste(path: str) -> Paste:
    """`-` is standard input."""
    name = "standard input" if path == "-" else path
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_BYTES or max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise UserError(
            f"{name} is past the limit of {MAX_BYTES >> 20} MiB or {MAX_LINES:,} lines; "
            "give its start, as in: head -n 100000 FILE | nvtop-py explain"
        )
    text = decoded(data)
    # A log that was written over NFS, or cut by a crash, can hold runs of zero bytes.
    start = re.sub("\0+", "\0", text[:4096])
    if "\0" in start and len(re.findall("[\0-\x08\x0e-\x1a]", start)) > len(start) / 50:
        raise UserError(
            f"{name} is not text; unpack an archive first, "
            "and export a profile with: nsys stats --report cuda_gpu_trace --format csv FILE"
        )
    return Paste(name, clean_lines(text))


def clean_lines(text: str) -> list[str]:
    if "&gt;" in text or "&nbsp;" in text:
        text = html.unescape(text)
    text = re.sub(r"\r\r{0,2}\n|\r", "\n", text)  # each copy in text mode can add a CR before the LF
    if not text.isascii() or _SGR.search(text) or any(mark in text for mark in "\x1b\x1a\0"):
        text = _SPACES.sub(" ", _ESCAPES.sub("", text))
    return [line[:MAX_LINE_CHARS].rstrip() for line in text.split("\n")]


def of_host(host: str | None) -> str:
    """Returns what follows 'GPU 0' in a sentence."""
    return f" of {host}" if host else ""


def unnamed_node(number: int) -> str:
    """Returns the name of one of several nodes that the text does not name."""
    return f"unnamed node {number}"


def incomplete_rows(paste: Paste, line_numbers: list[int]) -> list[str]:
    """Returns the note that names the rows which a reader had to leave out, if there are any."""
    lines = ", ".join(map(str, line_numbers[:8])) + (" and more" if len(line_numbers) > 8 else "")
    return [f"{paste.name}: incomplete rows are left out (line {lines})."] if line_numbers else []
