"""`nvtop-py replay`: watch a recording on the live screens, or print each tick as JSON."""

import argparse
import contextlib
import re
import sys

from nvtop_py.cli.options import add_screen_arguments, screen_settings
from nvtop_py.errors import UserError
from nvtop_py.recording.recording import Recording
from nvtop_py.tui.screen import quick_imports, show, why_no_screen
from nvtop_py.wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a recording, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print the status of each tick, one to a line")
    add_screen_arguments(parser)


def open_recording(path: str) -> Recording:
    recording = Recording(path)
    for warning in recording.warnings:
        print(f"nvtop-py: warning: {printable(warning)}", file=sys.stderr)
    return recording


def run(args: argparse.Namespace) -> int:
    recording = open_recording(args.path)
    if args.json:
        _print_ticks(recording, args.stall_s)
        return 0
    if reason := why_no_screen():
        raise UserError(f"{reason}; add --json for each tick's status, or use 'nvtop-py report'")
    return show_recording(recording, args)


def show_recording(recording: Recording, args: argparse.Namespace) -> int:
    with quick_imports():
        from nvtop_py.playback.recording_player import RecordingPlayer

    with contextlib.closing(RecordingPlayer(recording, args.stall_s)) as player:
        return show(player, screen_settings(args))


def _print_ticks(recording: Recording, stall_s: float | None) -> None:
    import msgspec

    from nvtop_py.analysis.cluster import Cluster
    from nvtop_py.findings.rules import judge
    from nvtop_py.recording.ticks import has_sample, ticks_of
    from nvtop_py.reports.status_json import status_json

    recording.verify()
    cluster = Cluster()
    cluster.stall_s = stall_s or cluster.stall_s
    for tick in ticks_of(recording.read()):
        for arrival in tick:
            cluster.take(*arrival)
        if has_sample(tick):
            cluster.advance(cluster.now_s)
            when = {"at_s": round(cluster.now_s, 3), "wall_s": round(recording.wall_s + cluster.now_s, 3)}
            status = msgspec.to_builtins(status_json(cluster, judge(cluster)))
            print(_in_ascii(msgspec.json.encode(when | status).decode()))


def _in_ascii(line: str) -> str:
    """JSON leaves C1 controls, and characters that turn text round, for a terminal to act on."""
    import json

    return re.sub(r"[^ -~]+", lambda found: json.dumps(found[0])[1:-1], line)
