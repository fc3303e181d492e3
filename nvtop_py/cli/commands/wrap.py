"""`nvtop-py wrap`: load the probes and become the program. Every rank waits for what this imports."""

from __future__ import annotations

import os
from collections.abc import Mapping

from nvtop_py.launch.command_words import CONTAINER_RUNTIMES, place_of
from nvtop_py.launch.environment import add_probe_arguments, callers_environment, probe_environment
from nvtop_py.launch.program import add_command_argument, become, command_of, find_program

TYPE_CHECKING = False  # `wrap` imports this in every rank, and these take milliseconds
if TYPE_CHECKING:
    import argparse
    from typing import NoReturn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--record", metavar="DIR", help="record each node into a file of its own in this folder"
    )
    add_probe_arguments(parser)
    add_command_argument(parser, "APP")


def run(args: argparse.Namespace) -> NoReturn:
    command = command_of(args, "mpirun -n 4 nvtop-py wrap -- ./app")
    wrap(command, args.record, args.mpi_probe, args.cuda_probe)


def wrap(command: list[str], record: str | None = None, mpi: bool = True, cuda: bool = True) -> NoReturn:
    def probed(environment: Mapping[str, str]) -> dict[str, str]:
        return probe_environment(environment, mpi, cuda)

    find_program(command[0], os.environ)
    if record:
        from nvtop_py.launch.node_recorder import join_node_recorder

        join_node_recorder(record)
    environment = callers_environment()
    if place_of(command, CONTAINER_RUNTIMES) is not None:
        from nvtop_py.launch.containers import into_container

        command = into_container(command, environment, probed, other_nodes=False).command
    become(command, probed(environment))
