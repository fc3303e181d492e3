"""Reads pasted text, and removes the quoting, prefixes and escape codes of mail, forums and logs."""

import html
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvtop_py.core.errors import UserError

MAX_BYTES = 64 * 2**20
MAX_LINES = 1_000_000
MAX_LINE_CHARS = 2**16  # longer lines are cut: only a templated kernel's name comes near it

# Escape codes, also as pagers and forums spell them once the escape byte is lost.
_ESCAPES = re.compile(
    r"(?=[^\w ,.]|E)(?:"  # a fast test that skips most positions
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B"
    r"|(?:\^\[|\\033|\\x1b|\\e|\\u001b|#033|ESC|[␛�])?\[\d[\d;]{0,20}m"
    r"|[\ufeff\u200b-\u200d\u2060\x1a\0])"
)
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u3000\ufffd]")  # the last is what a Latin-1 space becomes
_PREFIX = re.compile(
    r"(?:[\s>]"
    r"|\[\d+,\d+\](?:\[[^\]]*\])?<std(?:out|err)>:"  # mpirun --tag-output
    r"|\[\d+\] |\d+: "  # mpiexec -prepend-rank, srun --label
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?"  # a log's time stamp
    r")*"
)
HOST = r"[A-Za-z][\w.-]{0,80}|\d{1,3}(?:\.\d{1,3}){3}"
# pdsh and clush put the host before each line. The driver's own labels look the same.
_HOST_LABEL = re.compile(rf"(?!NVML:|NVRM:|kernel:|nvidia-nvswitch)({HOST}):\s")
# 'dshbak -c' and 'clush -b' put the hosts above their output, between two such rules.
_HOST_RULES = ("-" * 15, "-" * 16)
_HOST_HEADING = re.compile(r"([\w.,\[\]-]+)(?: \(\d+\))?")


class Paste(NamedTuple):
    name: str
    lines: list[str]
    host: str | None = None
    line_numbers: Sequence[int] = range(1, MAX_LINES + 2)  # where each line stands in the file

    def numbered(self) -> Iterator[tuple[int, str]]:
        """Each line with its number, and with single spaces between its words."""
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
    text = data.decode(json.detect_encoding(data), "replace")  # UTF-8, -16 or -32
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
    text = re.sub(r"\r{1,3}\n|\r", "\n", text)  # each copy in text mode can add a CR before the LF
    if "=3D" in text or "=20\n" in text:  # a mail's source, in quoted-printable
        text = text.replace("=\n", "").replace("=20", " ").replace("=09", "\t").replace("=3D", "=")
    text = _SPACES.sub(" ", _ESCAPES.sub("", text))
    return [_strip_markup(line[:MAX_LINE_CHARS]) for line in text.split("\n")]


def split_by_host(paste: Paste) -> list[Paste]:
    """One paste for each host that a parallel shell names, and one for the lines that name none."""
    labels = [_HOST_LABEL.match(line) for line in paste.lines]
    counts = Counter(label[1] for label in labels if label)
    # A plain word that starts only one line, such as 'Before:', is prose.
    hosts = {name for name, count in counts.items() if count > 1 or not name.isalpha()}
    parts: dict[str | None, tuple[list[str], list[int]]] = {}
    heading = None
    for index, (line, label) in enumerate(zip(paste.lines, labels, strict=True)):
        if line in _HOST_RULES and paste.lines[index + 2 : index + 3] == [line]:
            names = _HOST_HEADING.fullmatch(paste.lines[index + 1])
            heading = names[1] if names else heading
        host = heading
        if label and label[1] in hosts:
            host, line = label[1], _strip_markup(line[label.end() :])
        lines, numbers = parts.setdefault(host, ([], []))
        lines.append(line)
        numbers.append(index + 1)
    return [Paste(paste.name, lines, host, numbers) for host, (lines, numbers) in parts.items()]


def of_host(host: str | None) -> str:
    """What follows 'GPU 0' in a sentence."""
    return f" of {host}" if host else ""


def unnamed_node(number: int) -> str:
    """The name of one of several nodes that the text does not name."""
    return f"unnamed node {number}"


def incomplete_rows(paste: Paste, line_numbers: list[int]) -> list[str]:
    """The note that names the rows which a reader had to leave out, if there are any."""
    lines = ", ".join(map(str, line_numbers[:8])) + (" and more" if len(line_numbers) > 8 else "")
    return [f"{paste.name}: incomplete rows are left out (line {lines})."] if line_numbers else []


def _strip_markup(line: str) -> str:
    line = _PREFIX.sub("", line, count=1).rstrip()
    if line.startswith("|"):  # a Markdown table, nsys's boxed one, or an old mailer's quoting
        line = line.replace("|", " ").strip()
    return line.replace("**", "").strip("`") if line.startswith(("**", "`")) else line
