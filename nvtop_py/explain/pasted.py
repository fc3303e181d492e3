"""Reads pasted text, and removes the quoting, prefixes and escape codes of mail, forums and logs."""

import codecs
import html
import re
import sys
from typing import NamedTuple

from nvtop_py.errors import UserError

MAX_BYTES = 64 * 2**20
MAX_LINES = 1_000_000
MAX_LINE_CHARS = 2**16  # longer lines are cut: only a templated kernel's name comes near it

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Escape codes, also as pagers and forums spell them once the escape byte is lost.
_ESCAPES = re.compile(
    r"(?=[^\w ,.]|E)(?:"  # a fast test that skips most positions
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B"
    r"|(?:\^\[|\\033|\\x1b|\\e|\\u001b|#033|ESC|[␛�])?\[\d[\d;]{0,20}m"
    r"|[\ufeff\u200b-\u200d\u2060\x1a\0])"
)
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
_PREFIX = re.compile(
    r"(?:[\s>]"
    r"|\[\d+,\d+\](?:\[[^\]]*\])?<std(?:out|err)>:"  # mpirun --tag-output
    r"|\[\d+\] |\d+: "  # mpiexec -prepend-rank, srun --label
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?"  # a log's time stamp
    r")*"
)


class Paste(NamedTuple):
    name: str
    lines: list[str]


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
    text = _decode(data)
    # A log that was written over NFS, or cut by a crash, can hold runs of zero bytes.
    start = re.sub("\0+", "\0", text[:4096])
    if "\0" in start and len(re.findall("[\0-\x08\x0e-\x1a]", start)) > len(start) / 50:
        raise UserError(
            f"{name} is not text; unpack an archive first, "
            "and export a profile with: nsys stats --report cuda_gpu_trace --format csv FILE"
        )
    return Paste(name, clean_lines(text))


def _decode(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    start = data[:512]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) * 0.4 and not min(even, odd):
        return data.decode("utf-16-be" if even else "utf-16-le", "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def clean_lines(text: str) -> list[str]:
    if "&gt;" in text or "&nbsp;" in text:
        text = html.unescape(text)
    text = re.sub(r"\r{1,3}\n|\r", "\n", text)  # each copy in text mode can add a CR before the LF
    if "=3D" in text or "=20\n" in text:  # a mail's source, in quoted-printable
        text = text.replace("=\n", "").replace("=20", " ").replace("=09", "\t").replace("=3D", "=")
    text = _SPACES.sub(" ", _ESCAPES.sub("", text))
    return [_strip_markup(line[:MAX_LINE_CHARS]) for line in text.split("\n")]


def _strip_markup(line: str) -> str:
    line = _PREFIX.sub("", line, count=1).rstrip()
    if line.startswith("|"):  # a Markdown table, nsys's boxed one, or an old mailer's quoting
        line = line.replace("|", " ").strip()
    return line.replace("**", "").strip("`") if line.startswith(("**", "`")) else line
