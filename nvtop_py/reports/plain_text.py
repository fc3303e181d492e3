"""Tables, paragraphs and findings for commands that print once, and the printing itself."""

import sys
import textwrap
from collections.abc import Iterable, Sequence

import msgspec
from rich.cells import cell_len, set_cell_size

from nvtop_py import __version__
from nvtop_py.core.columns import GAP, Bar, Column, Row, telling, text_of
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


def cut(text: str, width: int) -> str:
    text = printable(text)
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def text_table(columns: Sequence[Column[Row]], rows: Sequence[Row], width: int = WIDTH) -> list[str]:
    """Returns the titles and the rows. Where they are too wide, details go first, and then names are cut."""
    cells = {}
    for column in telling(columns, rows) if rows else ():
        contents = [column.cell(row, width) for row in rows]
        if not any(isinstance(content, Bar) for content in contents):
            cells[column] = [column.title, *(printable(text_of(content)) for content in contents)]
    widths = {column: max(map(cell_len, texts)) for column, texts in cells.items()}

    def excess(long_names: bool) -> int:
        needed = (
            cells if long_names or not column.grow else min(cells, column.width + column.grow // 2)
            for column, cells in widths.items()
        )
        return sum(cells + GAP for cells in needed) - GAP - width

    for column in sorted(cells, key=lambda column: -column.optional):
        if column.optional and excess(long_names=False) > 0:
            del cells[column], widths[column]
    for column in sorted(cells, key=lambda column: -column.grow):
        if column.grow and excess(long_names=True) > 0 and widths[column] > column.width:
            room = max(widths[column] - excess(long_names=True), column.width)
            widths[column] = room
            cells[column][1:] = [cut(text_of(column.cell(row, room)), room) for row in rows]
    return aligned([*zip(*cells.values(), strict=True)], "".join("<" if c.left else ">" for c in cells))


def paragraphs(texts: Iterable[str], first: str = "", later: str | None = None) -> list[str]:
    """Returns each text wrapped, its first line after `first` and the others after `later`."""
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
