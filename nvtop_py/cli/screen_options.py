"""The flags of every command that opens the screen. `run` imports this, so it imports nothing heavy."""

import argparse

from nvtop_py.collectors.options import seconds
from nvtop_py.settings import CHOICES, Look, chosen_look


def add_stall_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--stall",
        dest="stall_s",
        type=lambda text: seconds(text, least=1),
        metavar="SECONDS",
        help="how long ranks may stand still before that is a finding (default: 30)",
    )


def add_screen_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the screen")
    group.add_argument("--theme", choices=CHOICES["theme"])
    group.add_argument("--colors", choices=CHOICES["colors"], help="'colorblind' avoids red against green")
    group.add_argument("--ascii", dest="glyphs", action="store_const", const="ascii", help="draw only ASCII")
    group.add_argument("--readonly", action="store_true", help="send no signals, and leave DCGM as it is")
    add_stall_argument(group)


def screen_arguments(args: argparse.Namespace) -> list[str]:
    """The same choices, for a screen that runs as a child."""
    values = {"--theme": args.theme, "--colors": args.colors, "--stall": args.stall_s}
    switches = {"--ascii": args.glyphs, "--readonly": args.readonly}
    return [f"{flag}={value}" for flag, value in values.items() if value] + [
        f for f, on in switches.items() if on
    ]


def look_of(args: argparse.Namespace) -> Look:
    return chosen_look({name: getattr(args, name) for name in CHOICES})
