"""`nvtop-py env`: print the shell commands that put a script's later commands under the probes."""

import argparse
import os
import shlex
import sys
from collections.abc import Mapping

from nvtop_py.cli.options import add_probe_arguments, chosen_probes
from nvtop_py.core.errors import UserError
from nvtop_py.launch.environment import Probed, without_probes
from nvtop_py.launch.launchers import export_to_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'In a batch script, write: eval "$(nvtop-py env)". Do not put it into a login file.'
    parser.add_argument("--unset", action="store_true", help="print what takes the probes out again")
    add_probe_arguments(parser, nccl_log=False)


def run(args: argparse.Namespace) -> int:
    bare = without_probes(os.environ)
    wanted = bare if args.unset else _with_probes(bare, chosen_probes(args))
    # What is set already is printed too, so that the output can be kept in a file.
    for name in sorted({*_differing(bare, wanted), *_differing(os.environ, wanted)}):
        line = f"export {name}={shlex.quote(wanted[name])};" if name in wanted else f"unset {name};"
        sys.stdout.buffer.write(os.fsencode(f"{line}\n"))
    return 0


def _with_probes(bare: Mapping[str, str], probed: Probed) -> dict[str, str]:
    environment = probed(bare)
    if not (names := sorted(_differing(bare, environment))):
        raise UserError("no probe is both chosen and built; 'nvtop-py doctor' says which are built")
    # After `sbatch --export=NONE`, srun passes on only the variables that it is told to.
    return export_to_ranks(["sh"], environment, names, probed)[1]


def _differing(first: Mapping[str, str], second: Mapping[str, str]) -> set[str]:
    return {name for name, _ in first.items() ^ second.items()}
