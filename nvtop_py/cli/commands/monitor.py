"""`nvtop-py`: the live monitor."""

import argparse
import io
import os
import sys
from contextlib import ExitStack
from functools import partial

from nvtop_py.cli.commands.status import WINDOW_S, print_status
from nvtop_py.cli.options import (
    add_node_arguments,
    add_record_arguments,
    add_screen_arguments,
    open_chosen_stream,
    screen_settings,
)
from nvtop_py.errors import UserError
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Stream
from nvtop_py.tui.screen import quick_imports, show, why_no_screen

OUTPUT_TAIL_BYTES = 128 * 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_node_arguments(parser)
    add_screen_arguments(parser)
    add_record_arguments(parser)
    parser.add_argument("--job-output", help=argparse.SUPPRESS)  # `run` passes its spool


def run(args: argparse.Namespace) -> int:
    if args.record and (reason := why_no_screen()):
        raise UserError(f"{reason}; to record without a screen, use 'nvtop-py record FILE'")
    screen_settings(args)  # a bad settings file is refused before anything starts
    return watch(open_chosen_stream(args, fork=True), args)


def watch(stream: LiveStream, args: argparse.Namespace, window_s: float = WINDOW_S) -> int:
    """The screen, or without a terminal one look that lasts `window_s`. Closes the stream."""
    if reason := why_no_screen():
        print(f"nvtop-py: {reason}, so here is one look instead of the live screen", file=sys.stderr)
        return print_status(stream, window_s, args.stall_s)
    with ExitStack() as closers:
        closers.callback(stream.close)
        watched: Stream = stream
        file = None
        if args.record:
            from nvtop_py.recording.file import RecordingFile
            from nvtop_py.recording.recorder import RecordedStream

            file = RecordingFile(args.record, args.overwrite)
            watched = RecordedStream(stream, file)
            closers.pop_all()
            closers.callback(watched.close)
        spool = getattr(args, "job_output", None)
        job_output = partial(_read_on, closers.enter_context(open(spool, "rb", 0))) if spool else None
        with quick_imports():
            from nvtop_py.playback.live_player import LivePlayer

        status = show(
            LivePlayer(watched),
            screen_settings(args),
            stream,
            job_output,
            lambda: file.problem if file else None,
        )
    if file and file.problem:
        raise UserError(file.problem)
    return status


def _read_on(spool: io.FileIO) -> bytes:
    """What has been added; of a flood, only the end."""
    spool.seek(max(spool.tell(), os.fstat(spool.fileno()).st_size - OUTPUT_TAIL_BYTES))
    return spool.read(OUTPUT_TAIL_BYTES)
