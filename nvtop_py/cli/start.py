"""The `nvtop-py` command. The usual forms of `wrap` skip argparse, which would double each rank's wait."""

import sys

from nvtop_py.core.errors import UserError


def main() -> int:
    match sys.argv[1:]:
        case ["wrap", "--", program, *arguments] if program:
            _wrap([program, *arguments], None)
        case ["wrap", "--record", folder, "--", program, *arguments] if program and folder[:1] != "-":
            _wrap([program, *arguments], folder)
    from nvtop_py.cli import main as cli

    return cli.main()


def _wrap(command: list[str], record: str | None) -> None:
    """Returns only if the program cannot run; the long way round then says why."""
    from nvtop_py.launch.wrap import wrap

    try:
        wrap(command, record)
    except UserError:
        return
