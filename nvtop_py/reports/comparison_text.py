"""What changed between two runs, as text."""

from collections.abc import Sequence

from nvtop_py.reports import summary_wording as say
from nvtop_py.reports.plain_text import aligned
from nvtop_py.reports.summary.comparison import Change, Comparison, KernelChange
from nvtop_py.reports.summary_text import cut_middle

MAX_ROWS = 6


def comparison_sections(changes: Comparison, names: Sequence[str], full: bool) -> list[list[str]]:
    """`names` are those of the run and of the one that it is set against."""
    most = None if full else MAX_ROWS
    moved = [link for link in changes.links if link.value != link.against]
    findings = (("Only in A", changes.new_findings), ("Only in B", changes.gone_findings))
    endings = (("A", changes.ended_early), ("B", changes.against_ended_early))
    return [
        [f"{run} {how}, so its figures may cover only part of a run." for run, how in endings if how],
        [f"A: {names[0]}", f"B: {names[1]}"],
        _table("", changes.totals, None),
        _table("MPI function", changes.functions, most),
        _table("NCCL bus bandwidth", changes.collectives, most),
        _table("Sent on a link", moved, most),
        _kernel_lines(changes.kernels, most),
        [f"{label}: {', '.join(ids)}" for label, ids in findings if ids],
    ]


def _rows(heading: str, changes: Sequence[Change]) -> list[str]:
    rows = [
        (
            cut_middle(say.label(c), 40),
            say.figure(c.value, c.unit),
            say.figure(c.against, c.unit),
            say.difference(c),
        )
        for c in changes
    ]
    return aligned([(f"{heading:22}", f"{'A':>10}", f"{'B':>10}", " A against B "), *rows], "<>>>")


def _rest(rows: int, most: int | None) -> list[str]:
    return [f"and {rows - most} smaller changes (--full)"] if most and rows > most else []


def _table(heading: str, changes: Sequence[Change], most: int | None) -> list[str]:
    return [*_rows(heading, changes[:most]), *_rest(len(changes), most)] if changes else []


def _kernel_lines(kernels: Sequence[KernelChange], most: int | None) -> list[str]:
    if not kernels:
        return []
    # A new grid matters even where the time has hardly moved.
    shown = sorted(kernels, key=lambda kernel: not (kernel.reshaped and kernel.time.change_pct is not None))[
        :most
    ]
    heading, *rows = _rows("Kernel", [kernel.time for kernel in shown])
    lines = [heading]
    for kernel, row in zip(shown, rows, strict=True):
        lines.append(row)
        if kernel.reshaped:
            lines += [
                f"  A: {say.launches(kernel.launches)}",
                f"  B: {say.launches(kernel.against_launches)}",
            ]
    return [*lines, *_rest(len(kernels), most)]
