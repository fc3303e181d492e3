"""`nvtop-py report`: a recording's summary as text, JSON or an HTML page, or set against another's."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import msgspec

from nvtop_py.cli.commands.replay import add_part_arguments, open_part
from nvtop_py.cli.options import add_finding_arguments, add_overwrite_argument, chosen_users
from nvtop_py.core.errors import UserError
from nvtop_py.core.files import open_private
from nvtop_py.core.garbage import collect_less_often
from nvtop_py.core.wording import clock
from nvtop_py.recording.recording import Recording
from nvtop_py.reports.comparison_text import comparison_sections
from nvtop_py.reports.plain_text import print_json, print_sections
from nvtop_py.reports.summary.comparison import compare
from nvtop_py.reports.summary.saved import summary_of
from nvtop_py.reports.summary.summary import Summary
from nvtop_py.reports.summary.time_series import TimeSeries
from nvtop_py.reports.summary.verdict import verdict
from nvtop_py.reports.summary_tables import full_sections
from nvtop_py.reports.summary_text import summary_lines
from nvtop_py.reports.timeline_text import is_eventful, timeline_lines

_PROGRESS_EVERY_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a recording, or a folder of them")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--full", action="store_true", help="add every rank, function, kernel, link and finding"
    )
    form.add_argument("--json", action="store_true", help="print all of it as JSON")
    form.add_argument("--html", metavar="FILE", help="write one self-contained page with charts")
    add_overwrite_argument(parser)
    parser.add_argument("--against", metavar="PATH", help="show what changed since this other recording")
    parser.add_argument("--only", metavar="JOB", help="of several jobs, the one with this id or program")
    add_part_arguments(parser)
    for end, meaning in (("from", "before"), ("to", "after")):
        parser.add_argument(
            f"--against-{end}",
            metavar="TIME",
            help=f"compare with a part of the same or the other recording: leave out what came {meaning}",
        )
    add_finding_arguments(parser)


def run(args: argparse.Namespace) -> int:
    collect_less_often(nodes=1000)  # how many there are is not known before the reading
    recordings = [open_part(args.path, users := chosen_users(args), args.first, args.last)]
    if (args.against, args.against_from, args.against_to) != (None, None, None):
        other = args.path if args.against is None else args.against
        recordings.append(open_part(other, users, args.against_from, args.against_to))
    if args.html is not None:
        _check_page(Path(args.html), args.overwrite, [args.path, args.against])
    (summary, *others), series = zip(*(_read(recording, args) for recording in recordings), strict=True)
    names = [_name(recording, run) for recording, run in zip(recordings, (summary, *others), strict=True)]
    changes = compare(summary, others[0]) if others else None
    if args.json:
        extra = {"against": _as_json(others[0]), "changes": changes} if others else {}
        print_json(_as_json(summary) | extra)
    elif args.html is not None:
        from nvtop_py.reports.summary_html import summary_page

        _write_page(Path(args.html), summary_page(summary, series[0], changes, names[-1]))
    elif changes:
        print_sections(comparison_sections(changes, names, args.full))
    else:
        output = (
            ["The job's last lines:", *(f"  {line}" for line in summary.output)] if summary.output else []
        )
        opening = timeline_lines(summary, args.full) if is_eventful(summary) else []
        print_sections(
            [opening, summary_lines(summary), *(full_sections(summary) if args.full else ()), output]
        )
    return 0


def _name(recording: Recording, summary: Summary) -> str:
    part = f" from {clock(recording.part[0])} to {clock(recording.part[1])}" if recording.part else ""
    return f"{recording.path}{part}{' (simulated)' if summary.simulated else ''}"


def _read(recording: Recording, args: argparse.Namespace) -> tuple[Summary, TimeSeries]:
    """On a terminal, a long reading says how far it has come."""
    shown, due_s = "", time.monotonic() + _PROGRESS_EVERY_S

    def show(at_s: float) -> None:
        nonlocal shown, due_s
        if time.monotonic() >= due_s and sys.stderr and sys.stderr.isatty():
            shown = f"read {clock(at_s)} of {clock(recording.end_s)}"
            due_s = time.monotonic() + _PROGRESS_EVERY_S
            print(shown, end="\r", file=sys.stderr, flush=True)

    try:
        return summary_of(recording, args.stall_s, args.only, show)
    finally:
        if shown:
            print(" " * len(shown), end="\r", file=sys.stderr, flush=True)


def _as_json(summary: Summary) -> dict[str, Any]:
    return {"verdict": verdict(summary), **msgspec.to_builtins(summary)}


def _check_page(path: Path, overwrite: bool, sources: list[str | None]) -> None:
    """Refuses a bad name for the page before the reading, which may be long."""
    if not path.parent.is_dir() or path.is_dir():
        raise UserError(f"cannot write {path}: name a file in a folder that exists")
    if path.is_file() and any(source and path.samefile(source) for source in sources):
        raise UserError(f"{path} is the recording itself; give the page another name")
    if path.is_file() and path.stat().st_size and not overwrite:
        raise UserError(f"{path} exists; choose another name, or add --overwrite")


def _write_page(path: Path, page: str) -> None:
    try:
        with open(path, "w", encoding="utf-8", errors="replace", opener=open_private) as file:
            file.write(page)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
