"""`nvtop-py demo`: a tour that needs no GPU."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import nvtop_py
from nvtop_py.cli.commands.monitor import show_or_look
from nvtop_py.cli.options import add_record_arguments, add_screen_arguments, screen_settings
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.probes import FOLDER_VARIABLE, probe_path
from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.core.errors import UserError
from nvtop_py.launch.children import within
from nvtop_py.launch.environment import probe_environment, tracer_variable
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.local import local_route, own_command
from nvtop_py.tui.screen import why_no_screen

RECORDED = {"h100": "a recording of two CuPy and mpi4py ranks on a real H100"}
RANKS = 4
START_TIMEOUT_S = 20.0
STATUS_WINDOW_S = 10.0  # without a terminal: long enough for the findings
SLOWDOWN_WINDOW_S = 44.0
# Open MPI refuses root, and more ranks than cores, unless told. Other MPIs ignore these.
_OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    summaries = {name: scenario.summary for name, scenario in SCENARIOS.items()} | RECORDED
    parser.epilog = "scenarios:\n" + "\n".join(f"  {name:12} {text}" for name, text in summaries.items())
    parser.add_argument("scenario", nargs="?", default="tour", choices=summaries, metavar="SCENARIO")
    add_screen_arguments(parser)
    add_record_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.scenario in RECORDED:
        return _replay(os.path.join(nvtop_py.__path__[0], "demo", f"{args.scenario}.jsonl.zst"), args)
    screen_settings(args)  # a bad settings file is refused before anything starts
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        real_ranks = False
        if args.scenario == "tour":
            os.environ[FOLDER_VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory(prefix="nvtop-py-"))
            if obstacle := _start_mpi_job(stack):
                print(f"nvtop-py: the ranks are simulated too: {obstacle}", file=sys.stderr)
            real_ranks = not obstacle
        options = Options(simulate=args.scenario, real_ranks=real_ranks)
        window_s = SLOWDOWN_WINDOW_S if args.scenario == "slowdown" else STATUS_WINDOW_S
        return show_or_look(LiveStream([local_route("sim-01")], options), args, window_s)


def _replay(path: str, args: argparse.Namespace) -> int:
    from nvtop_py.cli.commands import replay, report

    if args.record:
        raise UserError(f"this scenario is a recording already; copy {path}")
    if reason := why_no_screen():
        print(f"nvtop-py: {reason}, so here is the recording's report", file=sys.stderr)
        parser = argparse.ArgumentParser()
        report.add_arguments(parser)
        return report.run(parser.parse_args([path]))
    return replay.show_recording(replay.open_part(path, (), None, None), args)


def _start_mpi_job(stack: contextlib.ExitStack) -> str | None:
    """Returns why the real job cannot run, if it cannot. It runs until the stack closes."""
    # The launcher that pip installed beside this Python is the one that goes with its MPI library.
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    launcher = shutil.which("mpiexec", path=folders)
    if not launcher or not importlib.util.find_spec("mpi4py"):
        return "for a real job, install mpi4py and an MPI (pip install mpi4py mpich)"
    if not probe_path("mpi"):
        return "the MPI probe was not built; install again with a C compiler"
    (*python, _), folder = own_command()
    job = subprocess.Popen(
        [launcher, "-n", str(RANKS), *python, "nvtop_py.demo.job", str(os.getpid())],
        env=probe_environment({**_OPEN_MPI_SETTINGS, **os.environ, "PATH": folders}, cuda=False)
        | tracer_variable(os.getpid()),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    stack.callback(_stop, job)
    files = os.environ[FOLDER_VARIABLE]
    in_time = within(START_TIMEOUT_S, lambda: job.poll() is not None or len(os.listdir(files)) >= RANKS)
    if in_time and job.poll() is None:
        return None
    _stop(job)
    return f"'{launcher} -n {RANKS}' did not start an mpi4py job; see 'nvtop-py doctor'"


def _stop(job: "subprocess.Popen[bytes]") -> None:
    job.terminate()
    try:
        job.wait(5)
    except subprocess.TimeoutExpired:
        job.kill()
        job.wait()
