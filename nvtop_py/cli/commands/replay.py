"""`nvtop-py replay`: watch a recording on the live screens, or print each tick as JSON."""

import argparse
import contextlib
import sys

from nvtop_py.cli.options import add_screen_arguments, add_user_arguments, chosen_users, screen_settings
from nvtop_py.core.errors import UserError
from nvtop_py.core.garbage import quick_imports
from nvtop_py.core.wording import printable
from nvtop_py.recording.part import chosen_part
from nvtop_py.recording.recording import Recording
from nvtop_py.recording.time_text import EXAMPLES
from nvtop_py.tui.screen import show, why_no_screen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a recording, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print the status of each tick, one to a line")
    add_part_arguments(parser)
    add_screen_arguments(parser)


def add_part_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a part of the recording", f"A TIME is like {EXAMPLES} (as --from=-10m)."
    )
    group.add_argument("--from", dest="first", metavar="TIME", help="leave out what came before")
    group.add_argument("--to", dest="last", metavar="TIME", help="leave out what came after")
    add_user_arguments(group)


def cut_as_asked(recording: Recording, args: argparse.Namespace) -> None:
    recording.users = chosen_users(args)
    if args.first is not None or args.last is not None:
        recording.cut(*chosen_part(args.first, args.last, recording.wall_s, recording.end_s))


def open_recording(path: str) -> Recording:
    recording = Recording(path)
    for warning in recording.warnings:
        print(f"nvtop-py: warning: {printable(warning)}", file=sys.stderr)
    return recording


def run(args: argparse.Namespace) -> int:
    recording = open_recording(args.path)
    cut_as_asked(recording, args)
    if args.json:
        from nvtop_py.reports.status_json import print_ticks, recorded_ticks

        print_ticks(recorded_ticks(recording, args.stall_s))
        return 0
    if reason := why_no_screen():
        raise UserError(f"{reason}; add --json for each tick's status, or use 'nvtop-py report'")
    return show_recording(recording, args)


def show_recording(recording: Recording, args: argparse.Namespace) -> int:
    with quick_imports():
        from nvtop_py.session.playback.recording_player import RecordingPlayer

    with contextlib.closing(RecordingPlayer(recording, args.stall_s or recording.stall_s)) as player:
        return show(player, screen_settings(args))
