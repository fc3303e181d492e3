"""The flags that keep a stream in a file. `run` imports this, so it imports nothing heavy."""

import argparse


def add_overwrite_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def add_record_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("recording")
    group.add_argument("--record", metavar="FILE", help="keep the stream, for 'replay' and 'report'")
    add_overwrite_argument(group)
