"""`nvtop-py doctor`: say what can be measured here, and how to get the rest."""

import argparse

from nvtop_py.doctor.examination import examination_sections, examine
from nvtop_py.reports.plain_text import print_json, print_sections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, as for a bug report")


def run(args: argparse.Namespace) -> int:
    examination = examine()
    if args.json:
        print_json(examination)
    else:
        print_sections(examination_sections(examination))
    return 0
