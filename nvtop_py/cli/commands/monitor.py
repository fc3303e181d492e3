"""`nvtop-py`: the live monitor."""

import argparse
import sys
from contextlib import ExitStack

from nvtop_py.cli.commands.status import WINDOW_S, print_status
from nvtop_py.cli.options import (
    add_alert_argument,
    add_node_arguments,
    add_pause_argument,
    add_record_arguments,
    add_screen_arguments,
    may_pause,
    open_chosen_stream,
    screen_settings,
)
from nvtop_py.core.errors import UserError
from nvtop_py.core.garbage import quick_imports
from nvtop_py.transport.live import LiveStream
from nvtop_py.tui.screen import show, why_no_screen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_node_arguments(parser)
    add_screen_arguments(parser)
    add_alert_argument(parser)
    add_pause_argument(parser)
    add_record_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.record and (reason := why_no_screen()):
        raise UserError(f"{reason}; to record without a screen, use 'nvtop-py record FILE'")
    screen_settings(args)  # a bad settings file is refused before anything starts
    return show_or_look(open_chosen_stream(args, fork=True), args)


def show_or_look(stream: LiveStream, args: argparse.Namespace, window_s: float = WINDOW_S) -> int:
    """Shows the screen, or without a terminal one look that lasts `window_s`. Closes the stream."""
    if reason := why_no_screen():
        print(f"nvtop-py: {reason}, so here is one look instead of the live screen", file=sys.stderr)
        return print_status(stream, window_s, args.stall_s, pause=may_pause(args))
    with ExitStack() as closers:
        closers.callback(stream.close)
        file = recorded = None
        if args.record:
            from nvtop_py.recording.file import RecordingFile
            from nvtop_py.recording.recorder import RecordedStream

            file = RecordingFile(args.record, args.overwrite)
            recorded = RecordedStream(stream, file, args.stall_s)
            closers.callback(recorded.close)
        watched = recorded or stream
        with quick_imports():
            from nvtop_py.session.alerts import Alerts
            from nvtop_py.session.playback.live_player import LivePlayer
            from nvtop_py.session.watch import LAST_SAMPLE_TIMEOUT_S

        alerts = Alerts(lambda line: None, command := getattr(args, "on_finding", None))
        closers.callback(alerts.close)
        player = LivePlayer(watched, args.stall_s, alerts, stacks=True, pause=may_pause(args))
        if recorded:
            from nvtop_py.reports.summary.saved import log_of, report_to_save

            log = log_of(player.watch)
        status = show(
            player,
            screen_settings(args),
            stream,
            trouble=lambda: (file.problem if file else None) or alerts.problem,
        )
        if command or recorded:  # otherwise nobody is left to tell, and quitting need not wait
            player.watch.finish(watched.finish(LAST_SAMPLE_TIMEOUT_S))
        if recorded:
            recorded.report = report_to_save(log)
    if file and file.problem:
        raise UserError(file.problem)
    return status
