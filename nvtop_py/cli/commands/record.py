"""`nvtop-py record`: keep the stream in a file, without a screen."""

import argparse
import math
import signal
import sys
from collections.abc import Callable

from nvtop_py.cli.options import (
    add_node_arguments,
    add_overwrite_argument,
    add_pause_argument,
    add_stall_argument,
    open_chosen_stream,
    seconds,
)
from nvtop_py.errors import UserError
from nvtop_py.garbage import quick_imports
from nvtop_py.model.messages import Event, Sample
from nvtop_py.recording.file import RecordingFile
from nvtop_py.recording.recorder import RecordedStream
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.stream import Arrival
from nvtop_py.wording import clock, plural, printable, volume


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
    print(f"nvtop-py: {printable(text)}", file=sys.stderr)


def _stack_taker(live: LiveStream, args: argparse.Namespace) -> Callable[[list[Arrival]], None]:
    """Stacks can be taken only while the job runs, so a session follows the stream to ask for them."""
    if not args.stacks:
        return lambda arrivals: None
    with quick_imports():
        from nvtop_py.session import Session
        from nvtop_py.stack_requester import StackRequester

    stacks = StackRequester(live.request, args.pause_for_stacks)
    session = Session(live.expected, live.now_s(), args.stall_s, stacks=stacks)

    def follow(arrivals: list[Arrival]) -> None:
        session.ingest(arrivals, live.now_s())
        session.ask_for_stacks()

    return follow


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
        look_for_trouble = _stack_taker(live, args)
        while not stop and not file.problem and not progress.ended.issuperset(stream.expected):
            if (left_s := progress.first_s + args.duration - stream.now_s()) <= 0:
                break
            progress.note(arrivals := stream.poll(min(left_s, 0.5)))
            look_for_trouble(arrivals)
        progress.note(stream.finish())
    finally:
        stream.close()
    if file.problem:
        raise UserError(file.problem)
    if not progress.samples:
        raise UserError(f"no node sent a sample, so {args.file} has nothing to replay")
    length, size = clock(stream.now_s() - progress.first_s), volume(file.size_bytes)
    _say(f"recorded {plural(progress.samples, 'sample')} in {length} to {args.file} ({size})")
    return 0
