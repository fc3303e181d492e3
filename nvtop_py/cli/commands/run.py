"""`nvtop-py run`: start a job under the probes, watch it, sum it up, and exit with its status."""

import argparse
import functools
import os
import signal
from collections.abc import Mapping, Sequence

from nvtop_py.cli.options import (
    add_command_argument,
    add_node_arguments,
    add_probe_arguments,
    add_record_arguments,
    add_screen_arguments,
    collector_options,
    command_of,
    node_choice,
    screen_settings,
)
from nvtop_py.collectors.probes import FOLDER_VARIABLE, probe_path
from nvtop_py.collectors.processes.job_evidence import RUN_VARIABLE
from nvtop_py.errors import UserError
from nvtop_py.launch.children import PASSED_ON, admit_signals, say
from nvtop_py.launch.command_words import place_of
from nvtop_py.launch.containers import into_container
from nvtop_py.launch.environment import callers_environment, probe_environment
from nvtop_py.launch.other_nodes import passed_on
from nvtop_py.launch.plain_job import run_plain
from nvtop_py.launch.program import find_program
from nvtop_py.launch.supervisor import Supervisor
from nvtop_py.launch.terminal import terminal_for_screen
from nvtop_py.launch.watcher import Watcher
from nvtop_py.recording.file import RecordingFile
from nvtop_py.transport.local import own_command
from nvtop_py.transport.nodes import NodeChoice, routes_to, with_nodes_of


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
    screen_settings(args)  # a bad settings file is refused now, rather than by the screen once the job runs
    given = node_choice(args)
    choice = with_nodes_of(command, given)
    try:
        if choice.job != given.job:
            routes_to(choice)
    except UserError as error:
        choice = given
        say(f"watching this node only: {error}")
    # Where the caller ignores SIGCHLD, the kernel would throw the job's status away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    file = RecordingFile(args.record, args.overwrite) if args.record else None
    watcher = Watcher(choice, collector_options(args), args.stall_s, command, file)
    command, environment = _under_probes(command, {**environment, **watcher.environment}, choice, args)
    supervisor = None if args.no_ui else _supervisor()
    if supervisor:
        supervisor.start(command, environment)
        watcher.started()
        supervisor.open_screen(*_screen(choice, args, environment[RUN_VARIABLE]))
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
    command: Sequence[str], plain: Mapping[str, str], choice: NodeChoice, args: argparse.Namespace
) -> tuple[list[str], dict[str, str]]:
    probed = functools.partial(probe_environment, mpi=args.mpi_probe, cuda=args.cuda_probe)
    if (args.mpi_probe or args.cuda_probe) and not (probe_path("mpi") or probe_path("cuda")):
        say("the probes are not built, so kernels and MPI calls go unseen; reinstall with a C compiler")
    other_nodes = not choice.is_default or place_of(command, ("srun", "salloc")) is not None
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


def _screen(choice: NodeChoice, args: argparse.Namespace, run: str) -> tuple[list[str], dict[str, str]]:
    words, folder = own_command()
    # Its flags may name files relative to here, so it cannot move to `folder`.
    start = f"import sys; sys.path[0] = {folder!r}; import nvtop_py.__main__"
    words = [words[0], "-c", start] if folder else words
    for name, value in {
        **choice._asdict(),
        "theme": args.theme,
        "colors": args.colors,
        "stall": args.stall_s,
    }.items():
        flag = name.replace("_", "-").replace("hostfiles", "hostfile")
        words += [f"--{flag}={each}" for each in (value if isinstance(value, list) else [value]) if each]
    words += [flag for flag, on in (("--ascii", args.glyphs), ("--readonly", args.readonly)) if on]
    return [*words, *collector_options(args).arguments()], {**os.environ, "NVTOP_PY_RUN_SHOWN": run}
