"""`nvtop-py replay`: watch a recording on the live screens, or print each tick as JSON."""

import argparse
import contextlib

from nvtop_py.cli.options import add_screen_arguments, add_user_arguments, chosen_users, screen_settings
from nvtop_py.cli.unattended import say
from nvtop_py.core.errors import UserError
from nvtop_py.core.garbage import quick_imports
from nvtop_py.recording.recording import Recording
from nvtop_py.recording.time_text import EXAMPLES, chosen_part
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


def open_part(path: str, users: tuple[str, ...], first: str | None, last: str | None) -> Recording:
    recording = Recording(path)
    for warning in recording.warnings:
        say(f"warning: {warning}")
    recording.users = users
    if first is not None or last is not None:
        recording.cut(*chosen_part(first, last, recording.wall_s, recording.end_s))
    return recording


def run(args: argparse.Namespace) -> int:
    recording = open_part(args.path, chosen_users(args), args.first, args.last)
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
