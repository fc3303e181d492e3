"""The command line. Only the chosen command's module is imported, so that each starts quickly."""

import argparse
import errno
import importlib
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from nvtop_py import __version__
from nvtop_py.cli.options import chosen_finding_settings
from nvtop_py.core.errors import UserError, discard_output
from nvtop_py.core.garbage import no_garbage
from nvtop_py.core.settings import FindingSettings, judging_by
from nvtop_py.core.wording import capitalised, printable

# Each is a module of nvtop_py.cli.commands with `add_arguments(parser)` and `run(args) -> int`.
COMMANDS = {
    "run": "start a job under the probes, watch it and sum it up",
    "wrap": "load the probes into one rank; goes before the program inside mpirun or srun",
    "env": "print the variables that put a batch script's later commands under the probes",
    "attach": "show the kernels of a job that is already running (experimental)",
    "demo": "take a tour that needs no GPU",
    "status": "take one look, with findings",
    "stacks": "show where every rank is now",
    "record": "keep the stream in a file, without a screen",
    "replay": "watch a recording",
    "report": "sum up a recording",
    "collect": "write this node's stream to standard output",
    "serve": "offer this node's stream on a socket",
    "doctor": "say what can be measured here, and how to get the rest",
    "bench": "measure MPI latency or GPU copies",
    "explain": "make sense of pasted nvidia-smi, dmesg, NCCL, IMB, OSU or Nsight output",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Status 2 would read as "critical" to whatever runs `status --check`.
        raise UserError(f"{message}; see '{self.prog} --help'", 3 if "--check" in sys.argv else 2)


def _parser(command: str | None) -> _Parser:
    if command:
        summary = COMMANDS[command]
        return _Parser(prog=f"nvtop-py {command}", description=f"{capitalised(summary)}.")
    parser = _Parser(
        prog="nvtop-py",
        usage="nvtop-py [options]\n       nvtop-py COMMAND [options]",
        description="Watch NVLink, SMs, kernels and MPI ranks live.",
        epilog="commands:\n" + "\n".join(f"  {name:9} {summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"nvtop-py {__version__}")
    return parser


def _finding_settings(args: argparse.Namespace, command: str | None) -> FindingSettings:
    if not hasattr(args, "warn_at"):
        return FindingSettings()
    try:
        return chosen_finding_settings(args)
    except UserError as error:
        if command != "run":
            raise
        # A mistake in the settings file must not keep a job from starting. One in the flags still does.
        settings = chosen_finding_settings(args, saved=False)
        print(f"nvtop-py: ignoring the saved settings: {printable(str(error))}", file=sys.stderr)
        return settings


def _dispatch(words: list[str]) -> int:
    command = words.pop(0) if words and not words[0].startswith("-") else None
    if command is not None and command not in COMMANDS:
        raise UserError(f"no command '{command}'; choose from {', '.join(COMMANDS)}", 2)
    with no_garbage():
        module = importlib.import_module(f"nvtop_py.cli.commands.{command or 'monitor'}")
    parser = _parser(command)
    module.add_arguments(parser)
    args = parser.parse_args(words)
    with judging_by(_finding_settings(args, command)):
        status: int = module.run(args)
    if sys.stdout:
        sys.stdout.flush()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        print(f"nvtop-py: {printable(str(error))}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        discard_output()
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        where = error.filename or ("cannot write the output" if error.errno == errno.ENOSPC else "failed")
        print(f"nvtop-py: {printable(f'{where}: {error.strerror or error}')}", file=sys.stderr)
        return 1
