"""`nvtop-py wrap`: load the probes into one rank, and execute its program."""

import argparse
from typing import NoReturn

from nvtop_py.cli.options import (
    add_command_argument,
    add_probe_arguments,
    add_stacks_argument,
    chosen_probes,
    command_of,
)
from nvtop_py.launch.wrap import wrap


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--record", metavar="DIR", help="record each node into a file of its own in this folder"
    )
    add_stacks_argument(parser)
    add_probe_arguments(parser)
    add_command_argument(parser, "APP")


def run(args: argparse.Namespace) -> NoReturn:
    command = command_of(args, "mpirun -n 4 nvtop-py wrap -- ./app")
    wrap(command, args.record, chosen_probes(args), args.nccl_log, args.stacks)
