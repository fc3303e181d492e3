"""`nvtop-py status`: one look, as text or JSON."""

import argparse
from contextlib import closing
from typing import TYPE_CHECKING

from nvtop_py.cli.options import (
    add_finding_arguments,
    add_node_arguments,
    add_pause_argument,
    open_chosen_stream,
    seconds,
)
from nvtop_py.core.errors import UserError
from nvtop_py.core.garbage import quick_imports
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.reports.check import check
from nvtop_py.transport.live import LiveStream

if TYPE_CHECKING:
    from nvtop_py.session.session import Session

WINDOW_S = 1.0
LONGEST_WINDOW_S = 200.0  # history holds a little more at the default interval


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--watch", action="store_true", help="with --json: a line at each tick")
    parser.add_argument(
        "--window",
        dest="window_s",
        type=lambda text: seconds(text, most=LONGEST_WINDOW_S),
        default=WINDOW_S,
        metavar="SECONDS",
        help="how long to watch (default: 1); findings about a job need 10",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="judge each node, never its jobs; exit with 0 fine, 1 warning, 2 critical, 3 could not tell",
    )
    parser.add_argument(
        "--fail-on",
        choices=("warning", "critical"),
        help="with --check: 'critical' exits with 0 for anything less, as a Slurm prolog needs",
    )
    add_finding_arguments(parser)
    add_pause_argument(parser)
    add_node_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.watch:
        return _watch(args)
    if args.check or args.fail_on:
        return check(lambda: _look(open_chosen_stream(args), args.window_s), args.json, args.fail_on)
    return print_status(
        open_chosen_stream(args), args.window_s, args.stall_s, args.json, args.pause_for_stacks
    )


def _watch(args: argparse.Namespace) -> int:
    if not args.json or args.check or args.fail_on or args.window_s != WINDOW_S:
        raise UserError("--watch needs --json, and does not go with --check or --window", 2)
    with closing(open_chosen_stream(args)) as stream:
        from nvtop_py.reports.status_json import live_ticks, print_ticks

        print_ticks(live_ticks(stream, args.stall_s, args.pause_for_stacks))
    return 0


def _look(
    stream: LiveStream, window_s: float, stall_s: float | None = None, pause: bool = False
) -> "Session":
    """numpy is imported only now, while the collectors start."""
    with quick_imports():
        from nvtop_py.session.watch import WatchSettings, look

    return look(stream, window_s, WatchSettings(stall_s, pause=pause))


def _lacks_gpus(layout: GpuLayout, chosen: str | None) -> bool:
    return layout.broken or layout.starting or (chosen is not None and not layout.gpus)


def print_status(
    stream: LiveStream, window_s: float, stall_s: float | None, as_json: bool = False, pause: bool = False
) -> int:
    session = _look(stream, window_s, stall_s, pause)

    from nvtop_py.reports.plain_text import print_json, print_sections
    from nvtop_py.reports.status_json import status_json
    from nvtop_py.reports.status_text import status_sections

    snapshot, findings = session.snapshot, session.findings
    # One tick more than the window, since that starts at a sample and ends just after one.
    seconds = window_s + 2 * stream.options.interval_s
    if as_json:
        print_json(status_json(snapshot, findings, seconds))
    else:
        print_sections(status_sections(snapshot, findings, seconds))
    failures = [
        f"{node.name}: {node.gpus.layout.note if node.samples else node.cause}"
        for node in snapshot.nodes.values()
        if not node.samples or _lacks_gpus(node.gpus.layout, stream.options.gpus)
    ]
    if failures:
        raise UserError(failures[0] + (f" (and {len(failures) - 1} more)" if failures[1:] else ""))
    return 0
