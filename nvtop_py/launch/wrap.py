"""Loads the probes into one rank and executes its program. Every rank waits for what this imports."""

from __future__ import annotations

import os

from nvtop_py.launch.command_words import CONTAINER_RUNTIMES, index_of
from nvtop_py.launch.environment import Probed, callers_environment, probe_environment
from nvtop_py.launch.program import exec_program, find_program, ignored_by_caller

TYPE_CHECKING = False  # importing `typing` takes milliseconds
if TYPE_CHECKING:
    from typing import NoReturn


def wrap(
    command: list[str],
    record: str | None = None,
    probed: Probed = probe_environment,
    nccl_log: bool = False,
    stacks: bool = True,
) -> NoReturn:
    find_program(command[0], os.environ)
    if record:
        from nvtop_py.launch.recorder_election import join_node_recorder

        join_node_recorder(record, stacks)
    environment = callers_environment()
    if nccl_log:
        from nvtop_py.launch.nccl_log import log_variables

        environment |= log_variables(command, environment)
    if index_of(command, CONTAINER_RUNTIMES) is not None:
        from nvtop_py.launch.children import say
        from nvtop_py.launch.containers import into_container

        contained = into_container(command, environment, probed, other_nodes=False)
        if contained.remark:
            say(contained.remark)
        if contained.advice:
            exec_program(command, environment, ignored_by_caller())
        command = contained.command
    exec_program(command, probed(environment), ignored_by_caller())
