"""`nvtop-py record`: keep the stream in a file, without a screen."""

import argparse
import math
import signal
import sys
from contextlib import ExitStack, closing

from nvtop_py.cli.options import (
    add_alert_argument,
    add_finding_arguments,
    add_node_arguments,
    add_overwrite_argument,
    add_pause_argument,
    open_chosen_stream,
    seconds,
)
from nvtop_py.cli.unattended import NodeTally, ending_signals, say
from nvtop_py.core.errors import UserError
from nvtop_py.core.garbage import quick_imports
from nvtop_py.core.wording import clock, plural, volume
from nvtop_py.recording.file import RecordingFile
from nvtop_py.recording.recorder import RecordedStream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="by custom NAME.jsonl.zst")
    parser.add_argument(
        "--duration",
        type=seconds,
        default=math.inf,
        metavar="SECONDS",
        help="default: until Ctrl-C or SIGTERM",
    )
    add_overwrite_argument(parser)
    add_finding_arguments(parser)
    add_alert_argument(parser)
    add_pause_argument(parser)
    add_node_arguments(parser)


def run(args: argparse.Namespace) -> int:
    stop: list[int] = []
    for number in ending_signals():
        signal.signal(number, lambda number, _: stop.append(number))
    # The nodes come first, so that a mistake in them leaves no file, and overwrites none.
    with ExitStack() as closers:
        live = closers.enter_context(closing(open_chosen_stream(args)))
        file, tally = RecordingFile(args.file, args.overwrite), NodeTally()
        stream = closers.enter_context(closing(RecordedStream(live, file, args.stall_s)))
        if args.duration == math.inf and sys.stderr.isatty():
            say(f"recording to {args.file}; Ctrl-C ends it")
        with quick_imports():
            from nvtop_py.reports.summary.saved import log_of, report_to_save
            from nvtop_py.session.alerts import Alerts
            from nvtop_py.session.watch import Watch, WatchSettings

        alerts = Alerts(say, args.on_finding)
        settings = WatchSettings(args.stall_s, args.stacks, args.pause_for_stacks, recording=True)
        watch = Watch(stream, settings, alerts)
        watch.on_arrivals, log = tally.note, log_of(watch)

        def over() -> bool:
            return bool(stop or file.problem) or tally.ended.issuperset(stream.expected)

        watch.until(lambda: over() or tally.first_s < math.inf)
        watch.until(over, tally.first_s + args.duration - stream.now_s())
        watch.finish(stream.finish())
        alerts.close()
        stream.report = b"" if watch.fault else report_to_save(log)
    if file.problem:
        raise UserError(file.problem)
    if not tally.samples:
        raise UserError(f"no node sent a sample, so {args.file} has nothing to replay")
    length, size = clock(stream.now_s() - tally.first_s), volume(file.size_bytes)
    say(f"recorded {plural(tally.samples, 'sample')} in {length} to {args.file} ({size})")
    return 0
