"""`nvtop-py run`: start a job under the probes, watch it, sum it up, and exit with its status."""

import argparse
import functools
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from nvtop_py.cli.options import (
    add_alert_argument,
    add_command_argument,
    add_node_arguments,
    add_pause_argument,
    add_probe_arguments,
    add_record_arguments,
    add_screen_arguments,
    chosen_probes,
    collector_options,
    command_of,
    may_pause,
    node_choice,
    screen_settings,
    whole_number,
)
from nvtop_py.collectors.probes import FOLDER_VARIABLE, make_probe_folder, probe_path
from nvtop_py.collectors.processes.job_evidence import RUN_VARIABLE
from nvtop_py.collectors.processes.probe_folder_access import why_probe_cannot_write
from nvtop_py.core.errors import UserError
from nvtop_py.launch.children import PASSED_ON, CallerSignals, say, unblock_signals
from nvtop_py.launch.command_words import index_of
from nvtop_py.launch.containers import into_container
from nvtop_py.launch.environment import callers_environment, tracer_variable
from nvtop_py.launch.launchers import export_to_ranks
from nvtop_py.launch.nccl_log import log_variables
from nvtop_py.launch.output_tail import MAX_LINES, exec_with_tee
from nvtop_py.launch.plain_job import run_plain
from nvtop_py.launch.program import check_interpreter, find_program
from nvtop_py.launch.recorder_process import RecorderProcess, RunSettings
from nvtop_py.launch.screen_child import Screen
from nvtop_py.launch.supervisor import Supervisor
from nvtop_py.launch.terminal import terminal_for_screen
from nvtop_py.recording.file import RecordingFile
from nvtop_py.transport.channel import Route
from nvtop_py.transport.nodes import NodeChoice, routes_to, with_nodes_of
from nvtop_py.transport.ssh import check_via_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-ui", action="store_true", help="no screen; the job inherits the terminal")
    parser.add_argument(
        "--keep-output",
        type=whole_number("a number of lines", 0, MAX_LINES),
        default=0,
        metavar="N",
        help="with --record, keep the job's last N lines",
    )
    add_probe_arguments(parser)
    add_record_arguments(parser)
    add_node_arguments(parser)
    add_screen_arguments(parser)
    add_alert_argument(parser)
    add_pause_argument(parser)
    add_command_argument(parser, "CMD")


def run(args: argparse.Namespace) -> int:
    command = command_of(args, "nvtop-py run -- mpirun -n 4 ./app")
    if args.keep_output and not args.record:
        raise UserError("--keep-output keeps lines in a recording; add --record FILE", 2)
    environment = callers_environment()
    caller_signals = CallerSignals()
    check_interpreter(find_program(command[0], environment))
    choice, routes = _nodes(command, node_choice(args))
    # Where the caller ignores SIGCHLD, the kernel would throw the job's status away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    run_id = environment[RUN_VARIABLE] = os.urandom(6).hex()
    file = RecordingFile(args.record, args.overwrite) if args.record else None
    if (args.mpi_probe or args.cuda_probe) and (problem := make_probe_folder()):
        say(problem)
    elif (args.mpi_probe or args.cuda_probe) and (problem := why_probe_cannot_write(os.getpid())):
        say(f"each probe {problem}")
    recorder = RecorderProcess(
        RunSettings(
            command,
            run_id,
            routes,
            collector_options(args, routes),
            args.stall_s,
            file,
            args.keep_output,
            may_pause(args),
            args.on_finding,
        )
    )
    if args.stacks:
        environment |= tracer_variable(recorder.pid)
    command, environment = _under_probes(command, environment, choice, args)
    supervisor = None if args.no_ui else _supervisor(recorder)
    exec_job: Callable[[], NoReturn] = functools.partial(caller_signals.exec_job, command, environment)
    if args.keep_output:
        exec_job = functools.partial(exec_with_tee, exec_job, recorder.tee_socket)
    if supervisor:
        supervisor.start(exec_job)
        with recorder.screen_socket as connection:
            show = functools.partial(_show_job, connection, run_id, args)
            supervisor.open_screen(Screen(show, connection.fileno()))
        status = supervisor.follow()
    else:
        recorder.screen_socket.close()
        status = run_plain(exec_job, recorder)
    # The signal that ended the job may come again, and must cost neither the summary nor the status.
    for number in PASSED_ON:
        signal.signal(number, signal.SIG_IGN)
    unblock_signals()
    recorder.print_summary()
    return status


def _nodes(command: Sequence[str], given: NodeChoice) -> tuple[NodeChoice, list[Route]]:
    """A bad choice of the user's is refused. If our own guess fails, the job still runs."""
    if given.via is not None:
        check_via_program(given.via)
    if given.names_nodes:
        return given, routes_to(given)
    try:
        guessed = with_nodes_of(command, given)
        return guessed, routes_to(guessed)
    except UserError as error:
        routes = routes_to(given)
        say(f"watching this node only: {error}")
        return given, routes


def _under_probes(
    command: Sequence[str], plain: Mapping[str, str], choice: NodeChoice, args: argparse.Namespace
) -> tuple[list[str], dict[str, str]]:
    probed = chosen_probes(args)
    if (args.mpi_probe or args.cuda_probe) and not (probe_path("mpi") or probe_path("cuda")):
        say("the probes are not built, so kernels and MPI calls go unseen; reinstall with a C compiler")
    other_nodes = not choice.is_default or index_of(command, ("srun", "salloc")) is not None
    log = log_variables(command, plain) if args.nccl_log else {}
    contained = into_container(command, plain, probed, other_nodes)
    if contained.remark:
        say(contained.remark)
    # A preload that the container cannot find would be an error message from every program in it.
    environment = (dict(plain) if contained.advice else probed(plain)) | log
    ours = [*probed({}), *log, RUN_VARIABLE, FOLDER_VARIABLE]
    names = [name for name in ours if name in environment]
    return export_to_ranks(contained.command, environment, names, probed)


def _supervisor(recorder: RecorderProcess) -> Supervisor | None:
    terminal = terminal_for_screen()
    try:
        return Supervisor(terminal, recorder) if terminal else None
    except OSError as error:
        say(f"no screen, since the job cannot have a terminal and a spool of its own: {error}")
        return None


def _show_job(
    connection: socket.socket, run_id: str, args: argparse.Namespace, job_output: Callable[[], bytes]
) -> int:
    """Runs in the screen's own process, where nothing that goes wrong can stop the job."""
    from nvtop_py.core.garbage import quick_imports
    from nvtop_py.transport.shared import SharedStream
    from nvtop_py.tui.screen import show

    with quick_imports():
        from nvtop_py.session.playback.live_player import LivePlayer

    try:
        settings = screen_settings(args)
    except UserError as error:
        say(f"ignoring the saved settings: {error}")
        settings = screen_settings(args, saved=False)
    os.environ["NVTOP_PY_RUN_SHOWN"] = run_id
    stream = SharedStream(connection)
    return show(LivePlayer(stream, settings.stall_s), settings, stream, job_output)
