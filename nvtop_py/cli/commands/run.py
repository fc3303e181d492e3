"""`nvtop-py run`: start a job under the probes, watch it, sum it up, and exit with its status."""

import argparse
import functools
import os
import signal
from collections.abc import Mapping, Sequence

from nvtop_py.cli.node_choice import add_node_arguments, choose_nodes_of, node_flags, nodes_chosen
from nvtop_py.cli.record_options import add_record_arguments
from nvtop_py.cli.screen_options import add_screen_arguments, look_of, screen_arguments
from nvtop_py.collectors.probes import FOLDER_VARIABLE, probe_path
from nvtop_py.collectors.processes.job_evidence import RUN_VARIABLE
from nvtop_py.errors import UserError
from nvtop_py.launch.children import PASSED_ON, admit_signals, say
from nvtop_py.launch.command_words import place_of
from nvtop_py.launch.containers import into_container
from nvtop_py.launch.environment import add_probe_arguments, callers_environment, probe_environment
from nvtop_py.launch.other_nodes import passed_on
from nvtop_py.launch.plain_job import run_plain
from nvtop_py.launch.program import add_command_argument, command_of, find_program
from nvtop_py.launch.supervisor import Supervisor
from nvtop_py.launch.terminal import terminal_for_screen
from nvtop_py.launch.watcher import Watcher
from nvtop_py.transport.local import own_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-ui", action="store_true", help="no screen; the job inherits the terminal")
    add_probe_arguments(parser)
    add_record_arguments(parser)
    add_node_arguments(parser)
    add_screen_arguments(parser)
    add_command_argument(parser, "CMD")


def run(args: argparse.Namespace) -> int:
    command = command_of(args, "nvtop-py run -- mpirun -n 4 ./app")
    environment = callers_environment()
    find_program(command[0], environment)
    look_of(args)  # a bad settings file is refused now, rather than by the screen once the job runs
    try:
        choose_nodes_of(command, args)
    except UserError as error:
        say(f"watching this node only: {error}")
    # Where the caller ignores SIGCHLD, the kernel would throw the job's status away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    watcher = Watcher(args, command)
    command, environment = _under_probes(command, {**environment, **watcher.environment}, args)
    supervisor = None if args.no_ui else _supervisor()
    if supervisor:
        supervisor.start(command, environment)
        watcher.started()
        supervisor.open_screen(*_screen(args, environment[RUN_VARIABLE]))
        status = supervisor.follow(watcher.ended)
    else:
        status = run_plain(command, environment, watcher.started)
        watcher.ended(status)
    # The signal that ended the job may come again, and must cost neither the summary nor the status.
    for number in PASSED_ON:
        signal.signal(number, signal.SIG_IGN)
    admit_signals()
    watcher.finish()
    return status


def _under_probes(
    command: Sequence[str], plain: Mapping[str, str], args: argparse.Namespace
) -> tuple[list[str], dict[str, str]]:
    probed = functools.partial(probe_environment, mpi=args.mpi_probe, cuda=args.cuda_probe)
    if (args.mpi_probe or args.cuda_probe) and not (probe_path("mpi") or probe_path("cuda")):
        say("the probes are not built, so kernels and MPI calls go unseen; reinstall with a C compiler")
    other_nodes = nodes_chosen(args) or place_of(command, ("srun", "salloc")) is not None
    command, advice = into_container(command, plain, probed, other_nodes)
    if advice:
        # A preload that the container cannot find would be an error message from every program in it.
        say(f"the probes stay outside the container; {advice}")
    environment = dict(plain) if advice else probed(plain)
    ours = [*probed({}), RUN_VARIABLE, FOLDER_VARIABLE]
    return passed_on(command, environment, [name for name in ours if name in environment], probed)


def _supervisor() -> Supervisor | None:
    terminal = terminal_for_screen()
    try:
        return Supervisor(terminal) if terminal else None
    except OSError as error:
        say(f"no screen, since the job cannot have a terminal and a spool of its own: {error}")
        return None


def _screen(args: argparse.Namespace, run: str) -> tuple[list[str], dict[str, str]]:
    words, folder = own_command()
    # Its flags may name files relative to here, so it cannot move to `folder`.
    start = f"import sys; sys.path[0] = {folder!r}; import nvtop_py.__main__"
    words = [words[0], "-c", start] if folder else words
    return [*words, *node_flags(args), *screen_arguments(args)], {**os.environ, "NVTOP_PY_RUN_SHOWN": run}
