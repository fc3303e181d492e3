"""`nvtop-py explain`: make sense of pasted output."""

import argparse
import os
import re
import sys

from nvtop_py.cli.options import whole_number
from nvtop_py.core.errors import UserError
from nvtop_py.core.garbage import no_garbage
from nvtop_py.kernels.occupancy import LIMITS
from nvtop_py.reports.plain_text import print_json, print_sections
from nvtop_py.triage.explain.explanation import EXPECTED, explain
from nvtop_py.triage.explain.explanation_text import explanation_sections
from nvtop_py.triage.explain.pasted import read_paste


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="earliest first (default: standard input)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    sm_count = whole_number("a number of SMs", 1, 9999)
    parser.add_argument("--sms", type=sm_count, metavar="N", help="the SM count of a trace's GPU")
    parser.add_argument("--cc", type=_capability, metavar="X.Y", help="its compute capability, such as 8.0")


def _capability(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(?:sm_?|compute_)?(\d\d?)[.,]?(\d)[af]?", text.strip().lower())
    if not parts or (int(parts[1]), int(parts[2])) not in LIMITS:
        choices = ", ".join(f"{major}.{minor}" for major, minor in LIMITS)
        raise argparse.ArgumentTypeError(f"'{text}' is no compute capability with known limits: {choices}")
    return int(parts[1]), int(parts[2])


def run(args: argparse.Namespace) -> int:
    paths = args.files or ["-"]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise UserError("a file is given twice, and would be compared with itself; give each once")
    if "-" in paths and sys.stdin is None:
        raise UserError(f"no file is given and standard input is closed; {EXPECTED}")
    if "-" in paths and sys.stdin.isatty():
        print("Paste the output, then press Ctrl-D on a line of its own.", file=sys.stderr)
    with no_garbage():  # a long log makes a million small objects, which all live to the end
        explanation = explain([read_paste(path) for path in paths], args.sms, args.cc)
    if args.json:
        print_json(explanation)
    else:
        print_sections(explanation_sections(explanation))
    return 0
