"""`nvtop-py doctor`: say what can be measured here, and how to get the rest."""

import argparse

from nvtop_py.reports.plain_text import print_json, print_sections
from nvtop_py.triage.doctor.diagnosis import diagnose, diagnosis_sections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, as for a bug report")


def run(args: argparse.Namespace) -> int:
    diagnosis = diagnose()
    if args.json:
        print_json(diagnosis)
    else:
        print_sections(diagnosis_sections(diagnosis))
    return 0
