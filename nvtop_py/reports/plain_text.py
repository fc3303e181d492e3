"""Tables, paragraphs and findings for commands that print once, and the printing itself."""

import sys
import textwrap
from collections.abc import Iterable, Sequence

import msgspec

from nvtop_py import __version__
from nvtop_py.core.finding import Finding
from nvtop_py.core.wording import printable, with_output_glyphs

WIDTH = 100


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Columns, each against the side that its character of `sides` points to."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)
        ).rstrip()
        for row in cells
    ]


def paragraphs(texts: Iterable[str], first: str = "", later: str | None = None) -> list[str]:
    """Each text wrapped, its first line after `first` and the others after `later`."""
    wrapper = textwrap.TextWrapper(
        WIDTH,
        first,
        " " * len(first) if later is None else later,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line for text in texts for line in wrapper.wrap(printable(text))]


def finding_lines(findings: Iterable[Finding], indent: str = "") -> list[str]:
    lines: list[str] = []
    for finding in findings:
        lines += [
            "",
            *paragraphs([f"{finding.severity} {finding.id}: {finding.summary}"], indent, f"{indent}  "),
            *paragraphs(finding.evidence.split("\n"), f"{indent}    "),
            *paragraphs([finding.advice], f"{indent}    Try: "),
        ]
    return lines[1:]


def print_sections(sections: Iterable[Sequence[str]]) -> None:
    """Lines, with a blank one between sections."""
    text = "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)
    encoding = sys.stdout.encoding or "utf-8"
    print(with_output_glyphs(text).encode(encoding, "replace").decode(encoding))


def print_json(report: object) -> None:
    """A struct or a dictionary, with the program's version as its first key."""
    import json

    print(json.dumps({"version": __version__, **msgspec.to_builtins(report)}, indent=2))
