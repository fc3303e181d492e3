"""`nvtop-py collect`: the collector, on standard output."""

import argparse
import os
from functools import partial

from nvtop_py.cli.options import (
    add_collector_arguments,
    add_simulation_arguments,
    collector_options,
)
from nvtop_py.collectors.loop import run_collector, send_to_output
from nvtop_py.collectors.sources import build_collector
from nvtop_py.model.encoding import END_MARK


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--until-eof", action="store_true", help="end when standard input does")
    parser.add_argument(
        "--end-mark", action="store_true", help="end each message with byte 30, for srun, which cuts lines"
    )
    add_collector_arguments(parser)
    add_simulation_arguments(parser)


def run(args: argparse.Namespace) -> int:
    send = partial(send_to_output, line_end=END_MARK * args.end_mark + b"\n")
    # A way in that passes no input on leaves /dev/null, and then only a failed write can end the collector.
    lifeline = 0 if args.until_eof and not os.path.samestat(os.fstat(0), os.stat(os.devnull)) else None
    run_collector(build_collector(collector_options(args)), send, lifeline)
    return 0
