"""`nvtop-py record`: keep the stream in a file, without a screen."""

import argparse
import contextlib
import math
import signal
import sys

from nvtop_py.cli.options import (
    add_alert_argument,
    add_node_arguments,
    add_overwrite_argument,
    add_pause_argument,
    add_stall_argument,
    open_chosen_stream,
    seconds,
)
from nvtop_py.core.errors import UserError
from nvtop_py.core.garbage import quick_imports
from nvtop_py.core.wording import clock, plural, printable, volume
from nvtop_py.model.messages import Event, Sample
from nvtop_py.recording.file import RecordingFile
from nvtop_py.recording.recorder import RecordedStream
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival

_RULES_EVERY_S = 0.9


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
    add_stall_argument(parser)
    add_alert_argument(parser)
    add_pause_argument(parser)
    add_node_arguments(parser)


class _Progress:
    """Counts samples, and says when a node falls silent, since nobody is looking at a screen."""

    def __init__(self) -> None:
        self.samples = 0
        self.first_s = math.inf
        self.ended: set[str] = set()
        self._lost: set[str] = set()

    def note(self, arrivals: list[Arrival]) -> None:
        for node, message, viewer_s in arrivals:
            if isinstance(message, Sample):
                self.samples += 1
                self.first_s = min(self.first_s, viewer_s)
                self._lost.discard(node)
            elif isinstance(message, Event) and message.kind == "ended":
                self.ended.add(node)
            elif isinstance(message, Event) and message.kind == "lost" and node not in self._lost:
                self._lost.add(node)
                self.first_s = min(self.first_s, viewer_s)
                _say(f"{node}: {message.text}; trying again")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a recording outlives the terminal that it was started in
        print(f"nvtop-py: {printable(text)}", file=sys.stderr)


class _Watch:
    """Runs the rules beside the recording, to tell of warnings and to take stacks while the job runs."""

    def __init__(self, live: LiveStream, args: argparse.Namespace) -> None:
        with quick_imports():
            from nvtop_py.session.alerts import Alerts
            from nvtop_py.session.loop import Session
            from nvtop_py.session.stack_requester import StackRequester

        stacks = StackRequester(live.request, args.pause_for_stacks) if args.stacks else None
        self._session = Session(live.expected, live.now_s(), args.stall_s, stacks=stacks)
        self._alerts = Alerts(_say, args.on_finding)
        self._due_s = 0.0
        self._failed = False

    def ingest(self, arrivals: list[Arrival], now_s: float) -> None:
        if self._failed:
            return
        try:
            self._follow(arrivals, now_s)
        except Exception as error:  # a fault in the analysis must not cost the recording
            self._failed = True
            _say(f"no more findings will be told, but the recording goes on: {error!r}")

    def _follow(self, arrivals: list[Arrival], now_s: float) -> None:
        session = self._session
        session.ingest(arrivals, now_s)
        if now_s >= self._due_s:
            self._due_s = now_s + _RULES_EVERY_S
            self._alerts.update(session.findings, now_s, session.snapshot.wall_s)
        session.ask_for_stacks()

    def close(self) -> None:
        self._alerts.close()


def run(args: argparse.Namespace) -> int:
    stop: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: stop.append(number))
    # The nodes come first, so that a mistake in them leaves no file, and overwrites none.
    live = open_chosen_stream(args)
    try:
        file = RecordingFile(args.file, args.overwrite)
    except UserError:
        live.close()
        raise
    stream, progress = RecordedStream(live, file, args.stall_s), _Progress()
    if args.duration == math.inf and sys.stderr.isatty():
        _say(f"recording to {args.file}; Ctrl-C ends it")
    try:
        watch = _Watch(live, args)
        while not stop and not file.problem and not progress.ended.issuperset(stream.expected):
            if (left_s := progress.first_s + args.duration - stream.now_s()) <= 0:
                break
            progress.note(arrivals := stream.poll(min(left_s, 0.5)))
            watch.ingest(arrivals, live.now_s())
        progress.note(stream.finish())
        watch.close()
    finally:
        stream.close()
    if file.problem:
        raise UserError(file.problem)
    if not progress.samples:
        raise UserError(f"no node sent a sample, so {args.file} has nothing to replay")
    length, size = clock(stream.now_s() - progress.first_s), volume(file.size_bytes)
    _say(f"recorded {plural(progress.samples, 'sample')} in {length} to {args.file} ({size})")
    return 0
